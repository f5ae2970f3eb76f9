"""Takes a task from its order to its last message: checks it, queues it, and has the host perform it."""

import logging
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

from kvdemo.engine.controls import Stopped
from kvdemo.engine.plan import resolve
from kvdemo.errors import KVDemoError, RequestError, explain
from kvdemo.models.model import Model
from kvdemo.schema.events import Finished, Progress
from kvdemo.schema.lane import Lane
from kvdemo.schema.request import Request
from kvdemo.server import admission
from kvdemo.server.examples import ExampleResults, read_examples
from kvdemo.server.hosts.base import Host, TokenExpired
from kvdemo.server.messages import Encoder
from kvdemo.server.sessions.sessions import Session, Sessions, memory_budget
from kvdemo.server.sessions.stream import Stream
from kvdemo.server.tasks.slider_runs import MOST_CELLS, SliderRuns, attention_cells
from kvdemo.server.tasks.task import FOLLOW_UP, Results, Task
from kvdemo.studies import few_shot, sweep
from kvdemo.validation import convert
from kvdemo.viz.messages import slider_of

Order = dict[str, Any]  # `task` (the page's secret, a kind and a number), `request`, and what that kind adds


class Service:
    def __init__(self, host: Host, models: Sequence[str]) -> None:
        self.host, self.models = host, models
        self.sessions = Sessions(memory_budget())
        self.examples = ExampleResults(read_examples(models), self._work_on_example, self.sessions)

    def work(self, order: Order, gradio_id: str | None) -> None:
        """Do a page's task to its end. Its results and any failure go to its stream."""
        with self._working(gradio_id, **order["task"]) as (session, stream), stream.while_pulled():
            self._work(lambda: self._plan(order, stream), session, stream)

    def run(self, data: Any, gradio_id: str | None, hung_up: Future[None]) -> dict[str, Any]:
        """The API's route: a request in, a report out. It stops, or leaves the queue, once the client has `hung_up`."""
        with self._working(gradio_id, uuid.uuid4().hex, "run", 0) as (session, stream):
            hung_up.add_done_callback(lambda _: stream.stop())
            try:
                request = admission.admit(data, self.models)
                model = self._model(request, stream)
                results = self._perform(model, Task("run", resolve(model, request)), session, stream)
                reports = [result.report for result in results if isinstance(result, Finished)]
                if not reports:
                    raise Stopped("Stopped before the first token.")
                return reports[0].to_dict()
            except Exception as error:
                raise KVDemoError(worded(error)) from None

    def leave(self, gradio_id: str | None) -> None:
        self.sessions.leave(gradio_id)
        self.host.tidy()

    @contextmanager
    def _working(self, gradio_id: str | None, secret: str, kind: str, number: int) -> Iterator[tuple[Session, Stream]]:
        session = self.sessions.session(secret)
        session.gradio_id, session.working = gradio_id, session.working + 1
        try:
            yield session, self.sessions.stream(secret, kind, number)
        finally:
            self.sessions.trim()  # while it still counts as working, so that its unread messages stay
            session.working -= 1

    def _work_on_example(self, request: Request, session: Session, stream: Stream) -> bool:
        def plan() -> tuple[Model, Task]:
            model = self._model(request, stream)
            return model, replace(_drawn(model, request, answered=[]), example=True)

        return self._work(plan, session, stream)

    def _work(self, plan: Callable[[], tuple[Model, Task]], session: Session, stream: Stream) -> bool:
        """Whether it ended without a failure."""
        try:
            stream.status("Starting")
            model, task = plan()
            if task.follow_up and not (session.context and session.context.serves(model, task.plan)):
                session.context = self.examples.context(model, task.plan)
            encode = Encoder(model, task, session)
            with closing(self._perform(model, task, session, stream)) as results:
                for result in results:
                    if isinstance(result, Progress):
                        stream.status(result.stage, result.fraction)
                    for message in encode(result):
                        stream.send(message)
            stream.send({"type": "done", "stopped": stream.controls.stopped})
        except Stopped:
            stream.send({"type": "done", "stopped": True})
        except Exception as error:
            if isinstance(error, TokenExpired) and not stream.renewed:
                stream.renewed = True
                stream.send({"type": "renew"})  # the page sends the same order again
            else:
                stream.send({"type": "error", "text": worded(error)})
            return False
        return True

    def _model(self, request: Request, stream: Stream) -> Model:
        def notify(stage: str, fraction: float) -> None:
            stream.controls.check()
            stream.status(stage, fraction)

        model = self.host.model(request.model, notify, request.dtype)
        admission.require_vision(model, request, self.models)
        return model

    def _plan(self, order: Order, stream: Stream) -> tuple[Model, Task]:
        kind, request = order["task"]["kind"], admission.admit(order["request"], self.models)
        admission.require_context(request)
        if kind == "sweep":
            sweep.sweep_lanes(request.lanes)  # refuses lanes that have nothing to sweep
        model = self._model(request, stream)
        if kind == "think":
            given = convert(order.get("examples"), list[few_shot.Example] | None, "examples", strict=False)
            lane = Lane("deep_thinking", options=request.lanes[0].options)
            study = few_shot.design(model, given or few_shot.built_in_examples(), lane, request.seed)
            return model, Task("think", study.plan, study=study)
        if kind == FOLLOW_UP:
            return model, replace(_drawn(model, request, None), follow_up=True)
        if kind == "run":
            return model, _drawn(model, request, convert(order.get("answered"), list[float] | None, "answered"))
        return model, Task(kind, resolve(model, request, on_slider=True))

    def _perform(self, model: Model, task: Task, session: Session, stream: Stream) -> Results:
        def wait(place: int) -> None:
            stream.controls.check()
            stream.status(f"Waiting: you are number {place} in the queue")

        result = None
        self.host.check(model, task, session)
        with self.host.queue.seat(self.host.group(model, task), task.peak_bytes(model), wait, stream.renewed) as seat:
            stream.controls.check()
            with closing(self.host.perform(model, task, stream, seat, session)) as results:
                for result in results:
                    yield result
        if isinstance(result, Finished):
            self.sessions.trim()
            yield from self.host.idle_slider_runs(model, task, result.report, stream, session)


def _drawn(model: Model, request: Request, answered: list[float] | None) -> Task:
    """A run for the page. If it says which ratios it has `answered`, the slider's others follow."""
    plan = replace(resolve(model, request, on_slider=True), adjustable=True)
    if (cells := attention_cells(plan)) > MOST_CELLS:
        raise RequestError(
            f"The heatmaps would have {cells:,} cells, and the page draws at most {MOST_CELLS:,}. "
            "Ask for fewer new tokens, or run it with the kvdemo command."
        )
    slider_runs = None if answered is None else SliderRuns(plan, frozenset(answered))
    return Task("run", plan, drawn=True, slider_runs=slider_runs, slider=slider_of(request.lanes))


def worded(error: Exception) -> str:
    if not isinstance(error, KVDemoError):
        logging.getLogger(__name__).error("A task failed", exc_info=error)
    return explain(error)
