"""A run answered again at other ratios, so that the slider can show real answers."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from kvdemo.api.runs import final_report
from kvdemo.engine.context import Context
from kvdemo.engine.controls import Controls, Stopped
from kvdemo.engine.decode import Run
from kvdemo.engine.plan import Plan
from kvdemo.engine.scheduler import stream_run
from kvdemo.engine.tracer import DETAIL_BYTES, Tracer
from kvdemo.models.model import Model
from kvdemo.schema.events import Event
from kvdemo.schema.report import Report

# From coarse to fine, so that those done at any moment span the slider.
RATIOS = (0.95, 0.5, 0.75, 0.9, 0.3, 0.8, 0.6, 0.1, 0.85, 0.7, 0.4, 0.2, 0.98)
MOST_CELLS = 2**27  # lanes × new tokens × positions: the bytes of attention that a browser is sent
MOST_REFITTED = 640  # entries per head; a refit's time grows with them and with the context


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
        """The lanes that a slider run runs. One that refits sits out where that would take long."""
        quick = len(self.plan.prompt.context) * (1 - ratio) <= MOST_REFITTED
        return [index for index, recipe in enumerate(self.plan.recipes) if quick or not recipe.refits]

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

    def answer(self, model: Model, context: Context, ratio: float, controls: BackgroundControls) -> SliderRun:
        """Run one slider run on the visible run's prefill. It raises Stopped if it has to give way."""
        moved, indices = self.plan.at_ratio(ratio).within_reach(model), self.lanes_at(ratio)
        plan = moved.vary(lanes=[moved.lanes[index].lane for index in indices])
        tracer = Tracer(model.spec, plan, previews=False, detail_bytes=DETAIL_BYTES // len(RATIOS))
        private = replace(context, checkpoints={})  # the visible run's refitted caches stay, for follow-up questions
        events = list(stream_run(Run(model, plan, controls, tracer, private)))
        if _was_stopped(final_report(events)):
            raise Stopped("The slider run gave way.")
        return SliderRun(plan, ratio, indices, events)


def _was_stopped(report: Report) -> bool:
    return any(lane.finish == "stopped" for lane in report.lanes)


def nearest(ratios: Collection[float], slider: float) -> float:
    return min(ratios, key=lambda ratio: abs(ratio - slider))
