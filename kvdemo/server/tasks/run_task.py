"""One request answered by all of its lanes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from kvdemo.engine.context import Context
from kvdemo.engine.controls import Controls
from kvdemo.engine.decode import Run
from kvdemo.engine.plan import resolve
from kvdemo.engine.tracer import Tracer
from kvdemo.errors import RequestError
from kvdemo.models.model import Model
from kvdemo.schema.request import Request
from kvdemo.schema.slider import SliderPlace
from kvdemo.server.sessions.sessions import Session
from kvdemo.server.tasks import gpu_pace
from kvdemo.server.tasks.run_messages import RunMessages
from kvdemo.server.tasks.slider_runs import MOST_CELLS, SliderRuns, attention_cells
from kvdemo.server.tasks.task import Answer, Order, Task
from kvdemo.validation import convert
from kvdemo.viz.page_messages import Message


@dataclass(frozen=True)
class RunTask(Task):
    previews: ClassVar[bool] = True  # whether the page is sent what each lane would keep at any ratio

    slider: float | None = None  # where it stands, which a lane at its smallest size does not show

    @classmethod
    def planned(cls, model: Model, request: Request, order: Order) -> "RunTask":
        """If the order says which ratios the page has `answered`, the slider's others follow."""
        answered = convert(order.get("answered"), list[float] | None, "answered")
        plan = replace(resolve(model, request, on_slider=True), adjustable=True)
        if (cells := attention_cells(plan)) > MOST_CELLS:
            raise RequestError(
                f"The heatmaps would have {cells:,} cells, and the page draws at most {MOST_CELLS:,}. "
                "Ask for fewer new tokens, or run it with the kvdemo command."
            )
        slider_runs = None if answered is None else SliderRuns(plan, frozenset(answered))
        return cls(plan, drawn=True, slider_runs=slider_runs, slider=SliderPlace.of(request).start)

    def gpu_seconds(self, model: Model) -> gpu_pace.Stages:
        plan = self.plan
        opening = gpu_pace.opening(model, plan, plan.prompt.length * gpu_pace.passes(plan))
        return (
            opening
            | gpu_pace.building(model, plan)
            | gpu_pace.decoding(model, plan, len(plan.lanes), plan.decoding.steps)
        )

    def perform(self, model: Model, controls: Controls, context: Context | None, answer: Answer) -> Iterator[Any]:
        return answer(self.open_run(model, controls, context))

    def open_run(self, model: Model, controls: Controls, context: Context | None = None) -> Run:
        tracer = Tracer(model.spec, self.plan, previews=self.previews) if self.drawn else None
        if context:  # what it keeps is for follow-up questions, which have the latest lanes
            wanted = {lane.key for lane in self.plan.lanes}
            context.checkpoints = {key: kept for key, kept in context.checkpoints.items() if key in wanted}
        return Run(model, self.plan, controls, tracer, context, keep=lambda lane: self.drawn and lane.recipe.refits)

    def messages(self, model: Model, results: Iterator[Any], session: Session) -> Iterator[Message]:
        encode = RunMessages(model, self.plan, self.slider, self.slider_runs, session)
        for result in results:
            yield from encode(result)
