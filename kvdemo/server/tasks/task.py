"""The kinds of work that a visitor can start, and the memory that each needs."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Literal, get_args

from kvdemo.engine.context import Context
from kvdemo.engine.controls import Controls
from kvdemo.engine.decode import Run
from kvdemo.engine.peak_bytes import cache_bytes, peak_bytes, working_bytes
from kvdemo.engine.plan import Plan
from kvdemo.engine.tracer import Tracer
from kvdemo.models.model import Model
from kvdemo.schema.events import Event
from kvdemo.server.tasks.slider_runs import SliderRun, SliderRuns
from kvdemo.studies import few_shot, sweep

Kind = Literal["run", "sweep", "think"]
FOLLOW_UP = "ask"  # a run, ordered under a name of its own so that it does not stop the first question's slider runs
KINDS: tuple[str, ...] = (*get_args(Kind), FOLLOW_UP)
Result = Event | SliderRun | sweep.Sweep | few_shot.Thought
Results = Generator[Result, None, None]


@dataclass(frozen=True)
class Task:
    """Checked against its model. It pickles."""

    kind: Kind
    plan: Plan
    drawn: bool = False  # a page draws it, and so needs its masks and attention
    slider_runs: SliderRuns | None = None
    study: few_shot.Study | None = None
    example: bool = False  # the server's own, and no visitor's
    slider: float | None = None  # where it stands, which a lane at its smallest size does not show
    follow_up: bool = False  # another question about a context whose previews the page has

    def open_run(self, model: Model, controls: Controls, context: Context | None = None) -> Run:
        tracer = Tracer(model.spec, self.plan, previews=not self.follow_up) if self.drawn else None
        if context:  # what it keeps is for follow-up questions, which have the latest lanes
            wanted = {lane.key for lane in self.plan.lanes}
            context.checkpoints = {key: kept for key, kept in context.checkpoints.items() if key in wanted}
        return Run(model, self.plan, controls, tracer, context, keep=lambda lane: self.drawn and lane.recipe.refits)

    def run_study(self, model: Model, controls: Controls) -> Iterator[Result | None]:
        """Any kind but a run. It yields None wherever it can pause."""
        if self.study:
            return few_shot.think(model, self.study, controls)
        return sweep.run_sweep(model, self.plan, controls)

    def peak_bytes(self, model: Model) -> int:
        """The most memory that it can take, working memory included."""
        plan = self.plan
        if self.kind == "sweep":
            lanes = sweep.sweep_lanes([lane.lane for lane in plan.lanes])
            analysed = plan.vary(lanes=[lane.lane for lane in plan.lanes if not lane.is_full])
            at_once = plan.vary(lanes=lanes[: sweep.LANES_AT_ONCE], drift=True)
            return cache_bytes(model, at_once) + max(working_bytes(model, variant) for variant in (analysed, at_once))
        return peak_bytes(model, plan)
