"""A run answered again at other ratios, all in one batch, so that the slider can show real answers."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from kvdemo.api.runs import final_report
from kvdemo.engine.context import Context
from kvdemo.engine.controls import Controls, Stopped
from kvdemo.engine.decode import Run
from kvdemo.engine.lane_plan import LanePlan
from kvdemo.engine.peak_bytes import answering_bytes
from kvdemo.engine.plan import Plan
from kvdemo.engine.scheduler import stream_run
from kvdemo.engine.tracer import DETAIL_BYTES, Tracer
from kvdemo.models.model import Model
from kvdemo.schema.events import Event, Finished, Started, Step
from kvdemo.schema.report import Report

# From coarse to fine, so that those done at any moment span the slider.
RATIOS = (0.95, 0.5, 0.75, 0.9, 0.3, 0.8, 0.6, 0.1, 0.85, 0.7, 0.4, 0.2, 0.98)
MOST_CELLS = 2**27  # lanes × new tokens × positions: the bytes of attention that a browser is sent
MOST_REFITTED = 640  # entries per head in a refit to a replay, whose time grows with them and with the context
MOST_FITTED = 13 * 640  # tokens that one batch refits, so that little is lost when it has to give way


@dataclass(frozen=True)
class SliderRun:
    """One whole run at one ratio. It pickles."""

    plan: Plan
    ratio: float
    lanes: list[int]  # for each of its lanes, that lane's index in the visitor's request
    events: list[Event]


class BackgroundControls(Controls):
    """For work that the slider does not move, and that ends as soon as `gives_way()` is true."""

    def __init__(self, gives_way: Callable[[], bool]) -> None:
        super().__init__()
        self._gives_way = gives_way

    @property
    def stopped(self) -> bool:
        return self._gives_way()


def attention_cells(plan: Plan) -> int:
    return len(plan.lanes) * plan.decoding.steps * plan.end


@dataclass(frozen=True)
class SliderRuns:
    plan: Plan
    answered: frozenset[float]  # ratios that the page already has

    def lanes_at(self, ratio: float) -> list[int]:
        """The lanes that a slider run runs. One that refits to a replay sits out where that would take long."""
        quick = len(self.plan.prompt.context) * (1 - ratio) <= MOST_REFITTED
        return [
            index
            for index, recipe in enumerate(self.plan.recipes)
            if quick or not (recipe.refits and "replay" in recipe.needs)
        ]

    @property
    def ratios(self) -> list[float]:
        return list(filter(self._moves_a_lane, RATIOS))[: MOST_CELLS // attention_cells(self.plan)]

    def _moves_a_lane(self, ratio: float) -> bool:
        return any(self.plan.lanes[index].movable for index in self.lanes_at(ratio))

    @property
    def note(self) -> str:
        """Why it has fewer slider runs than usual, if it has."""
        lanes = self.plan.lanes
        absent = {lane.title for index, lane in enumerate(lanes) if index not in self.lanes_at(min(RATIOS))}
        notes = [
            f"{title} answers at fewer ratios: it refits for each, which is slow on a text this long."
            for title in sorted(absent)
        ]
        if MOST_CELLS // attention_cells(self.plan) < len(RATIOS):
            notes.append("Answers this long are made at fewer ratios, to keep the page light.")
        return " ".join(notes)

    def missing(self, shown: Report, slider: float | None) -> list[float]:
        """The ratios left to answer after the run `shown`. If the slider has moved meanwhile, its ratio comes first."""
        if _was_stopped(shown) or not self.ratios:
            return []
        done = set() if shown.request.ratio_changes else {lane.slider for lane in shown.request.lanes if lane.movable}
        wanted = dict.fromkeys(self.ratios if slider is None else [slider, *self.ratios])
        return [ratio for ratio in wanted if ratio not in self.answered | done and self._moves_a_lane(ratio)]

    def next_batch(self, model: Model, ratios: Sequence[float], memory: int) -> "Batch":
        """For the first of the `ratios`, and as many of the next as fit into `memory` with it."""
        plans, n = {}, len(self.plan.prompt.context)
        for ratio in ratios:
            moved = self.plan.at_ratio(ratio).within_reach(model)
            plan = moved.vary(lanes=[moved.lanes[index].lane for index in self.lanes_at(ratio)])
            plans[ratio] = replace(plan, adjustable=False), self.lanes_at(ratio)

        def is_too_large(count: int) -> bool:
            plan = Batch(dict(list(plans.items())[:count])).plan
            return (
                n * sum(recipe.refits for recipe in plan.recipes) > MOST_FITTED or answering_bytes(model, plan) > memory
            )

        count = (
            bisect_left(range(2, len(plans)), True, key=is_too_large) + 1 if is_too_large(len(plans)) else len(plans)
        )
        return Batch(dict(list(plans.items())[:count]))


@dataclass(frozen=True)
class Batch:
    """Several ratios as the lanes of one run. A lane that is the same at all of them, such as `full`, is there once."""

    ratios: dict[float, tuple[Plan, list[int]]]  # each one's own plan, and its lanes' indices in the visitor's request

    @cached_property
    def plan(self) -> Plan:
        plans, lanes = [plan for plan, _ in self.ratios.values()], list[LanePlan]()
        for lane in (lane for plan in plans for lane in plan.lanes):
            lanes += [lane] * (lane not in lanes)
        return replace(plans[0], lanes=lanes)

    def answer(
        self, model: Model, context: Context, controls: BackgroundControls, detail_bytes: int = DETAIL_BYTES
    ) -> list[SliderRun]:
        """On the visible run's prefill. It raises Stopped if it has to give way.

        The whole slider's attention by layer and head is kept within `detail_bytes`.
        """
        tracer = Tracer(
            model.spec, self.plan, previews=False, detail_bytes=detail_bytes * len(self.ratios) // len(RATIOS)
        )
        private = replace(context, checkpoints={})  # the visible run's refitted caches stay, for follow-up questions
        events = list(stream_run(Run(model, self.plan, controls, tracer, private)))
        if _was_stopped(final_report(events)):
            raise Stopped("The slider run gave way.")
        return [
            SliderRun(plan, ratio, lanes, list(self._part(events, plan)))
            for ratio, (plan, lanes) in self.ratios.items()
        ]

    def _part(self, events: list[Event], plan: Plan) -> Iterator[Event]:
        """The events that a run of `plan` alone would have had."""
        places = list(map(self.plan.lanes.index, plan.lanes))
        for event in events:
            if isinstance(event, Started):
                yield Started([event.lanes[place] for place in places])
            elif isinstance(event, Step):
                written = {token.lane: token for token in event.tokens}
                if tokens := [replace(written[place], lane=at) for at, place in enumerate(places) if place in written]:
                    yield replace(event, tokens=tokens)
            elif isinstance(event, Finished) and plan.request:
                lanes = [event.report.lanes[place] for place in places]
                yield Finished(replace(event.report, request=plan.request, lanes=lanes))


def _was_stopped(report: Report) -> bool:
    return any(lane.finish == "stopped" for lane in report.lanes)
