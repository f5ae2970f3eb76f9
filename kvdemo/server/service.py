"""Takes a task from its order to its last message: checks it, queues it, and has the host perform it."""

import logging
import threading
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from typing import Any

from kvdemo.engine.controls import Stopped
from kvdemo.engine.plan import resolve
from kvdemo.errors import KVDemoError, explain
from kvdemo.models.model import Model
from kvdemo.schema.events import Finished, Progress
from kvdemo.schema.request import Request
from kvdemo.server import admission
from kvdemo.server.examples import read_examples
from kvdemo.server.hosts.host import Host, TokenExpired
from kvdemo.server.recordings import messages_json, recorded_models
from kvdemo.server.sessions.sessions import Session, Sessions, memory_budget
from kvdemo.server.sessions.stream import Stream
from kvdemo.server.tasks.follow_up_task import FollowUpTask
from kvdemo.server.tasks.run_task import RunTask
from kvdemo.server.tasks.sweep_task import SweepTask
from kvdemo.server.tasks.task import Order, Results, Task
from kvdemo.server.tasks.think_task import ThinkTask

TASKS: dict[str, type[Task]] = {"run": RunTask, "ask": FollowUpTask, "sweep": SweepTask, "think": ThinkTask}


class Service:
    def __init__(self, host: Host, models: Sequence[str]) -> None:
        self.host, self.models = host, models
        self.sessions = Sessions(memory_budget(), TASKS)

    def warm_up(self) -> None:
        """Unpack the default model's recordings and load it, so that the first visitor waits for neither."""

        def load() -> None:
            for example in read_examples(self.models):
                if name := recorded_models(example.name).get(self.models[0]):
                    messages_json(name)
            with suppress(KVDemoError):  # a visitor who asks for the model is told
                self.host.model(self.models[0], lambda stage, fraction: None)

        threading.Thread(target=load, daemon=True).start()

    def work(self, order: Order, gradio_id: str | None) -> None:
        """Do a page's task to its end. Its results and any failure go to its stream."""
        with self._working(gradio_id, **order["task"]) as (session, stream), stream.while_pulled():
            self._work(order, session, stream)

    def run(self, data: Any, gradio_id: str | None, hung_up: Future[None]) -> dict[str, Any]:
        """The API's route: a request in, a report out. It stops, or leaves the queue, once the client has `hung_up`."""
        with self._working(gradio_id, uuid.uuid4().hex, "run", 0) as (session, stream):
            hung_up.add_done_callback(lambda _: stream.stop())
            try:
                request = admission.admit(data, self.models)
                model = self._model(request, stream)
                results = self._perform(model, RunTask(resolve(model, request)), session, stream)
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

    def _work(self, order: Order, session: Session, stream: Stream) -> None:
        try:
            stream.status("Starting")
            model, task = self._plan(order, stream)
            with closing(self._perform(model, task, session, stream)) as results:
                for message in task.messages(model, _without_progress(results, stream), session):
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

    def _model(self, request: Request, stream: Stream) -> Model:
        def notify(stage: str, fraction: float) -> None:
            stream.controls.check()
            stream.status(stage, fraction)

        model = self.host.model(request.model, notify, request.dtype)
        admission.require_vision(model, request, self.models)
        return model

    def _plan(self, order: Order, stream: Stream) -> tuple[Model, Task]:
        kind, request = TASKS[order["task"]["kind"]], admission.admit(order["request"], self.models)
        admission.require_context(request)
        kind.check_request(request)
        model = self._model(request, stream)
        return model, kind.planned(model, request, order)

    def _perform(self, model: Model, task: Task, session: Session, stream: Stream) -> Results:
        def wait(place: int) -> None:
            stream.controls.check()
            stream.status(f"Waiting: you are number {place} in the queue")

        result = None
        self.host.check(model, task, session)
        with self.host.queue.seat(
            self.host.group(model), task.admitted_bytes(model, self.host.queue.share), wait, stream.renewed
        ) as seat:
            stream.controls.check()
            with closing(self.host.perform(model, task, stream, seat, session)) as results:
                for result in results:
                    yield result
        if isinstance(result, Finished):
            self.sessions.trim()
            yield from self.host.idle_slider_runs(model, task, result.report, stream, session)


def _without_progress(results: Results, stream: Stream) -> Iterator[Any]:
    """That goes to the status line."""
    for result in results:
        if isinstance(result, Progress):
            stream.status(result.stage, result.fraction)
        else:
            yield result


def worded(error: Exception) -> str:
    if not isinstance(error, KVDemoError):
        logging.getLogger(__name__).error("A task failed", exc_info=error)
    return explain(error)
