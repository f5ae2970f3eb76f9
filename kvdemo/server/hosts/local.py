"""Tasks on this machine's own CPU or GPU. One thread computes, and simultaneous runs share its steps."""

import contextlib
import functools
import threading
import time
from collections.abc import Hashable, Iterator
from concurrent.futures import wait
from queue import Empty, SimpleQueue
from typing import Any

from kvdemo.bench.peak_memory import return_free_memory
from kvdemo.engine.context import Context
from kvdemo.engine.controls import Stopped
from kvdemo.engine.decode import Run
from kvdemo.limits import megabytes
from kvdemo.models.load import placement, precision_of
from kvdemo.models.loaded_models import ModelRegistry
from kvdemo.models.model import Model
from kvdemo.schema.events import Notify
from kvdemo.schema.report import Report
from kvdemo.schema.request import INT8
from kvdemo.schema.slider import SliderPlace
from kvdemo.server.engine_thread import EngineThread
from kvdemo.server.sessions.sessions import Session
from kvdemo.server.sessions.stream import Stream
from kvdemo.server.tasks.queue import TaskQueue
from kvdemo.server.tasks.slider_runs import BackgroundControls, SliderRun
from kvdemo.server.tasks.task import Results, Task
from kvdemo.steps import Steps

SEATS = 8
TIDY_SECONDS = 1.0  # by then a stopped run has let go of its caches
IDLE_SECONDS = 0.5  # before a slider run starts; a browser on the same machine needs them to draw the last run
POLL_SECONDS = 0.05


class LocalHost:
    metered = False

    def __init__(self) -> None:
        self.queue = TaskQueue(SEATS, megabytes("KVDEMO_RUN_MB", 6000))
        offered = ["float32", "bfloat16", *[INT8] * (placement()[0].type == "cpu")]
        self.precisions = list(dict.fromkeys([precision_of(), *offered]))
        self._models = ModelRegistry()
        self._engine = EngineThread(SEATS)
        self._tidying: threading.Timer | None = None

    def loaded(self, name: str, dtype: str | None = None) -> Model | None:
        return self._models.loaded(name, dtype)

    def model(self, name: str, notify: Notify, dtype: str | None = None) -> Model:
        """A download cannot be interrupted. So it has a thread of its own, and goes on if nobody waits any more."""
        if model := self.loaded(name, dtype):
            return model
        news: SimpleQueue[tuple[str, float] | Model | Exception] = SimpleQueue()

        def load() -> None:
            try:
                news.put(self._models.get(name, lambda stage, fraction: news.put((stage, fraction)), dtype))
            except Exception as error:
                news.put(error)

        threading.Thread(target=load, daemon=True).start()
        latest: tuple[str, float] | Model | Exception = f"Loading {name}", 0.0
        while isinstance(latest, tuple):
            notify(*latest)
            with contextlib.suppress(Empty):
                latest = news.get(timeout=POLL_SECONDS)
        if isinstance(latest, Exception):
            raise latest
        return latest

    def check(self, model: Model, task: Task, session: Session) -> None:
        """Time is not limited here."""

    def group(self, model: Model) -> Hashable:
        """Runs and studies on one model take turns."""
        return model

    def tidy(self) -> None:
        """Give freed memory back to the system, once nothing is running."""
        if not self._tidying:
            self._tidying = threading.Timer(TIDY_SECONDS, self._tidy_if_idle)
            self._tidying.daemon = True
            self._tidying.start()

    def _tidy_if_idle(self) -> None:
        self._tidying = None
        if len(self.queue):
            self.tidy()
        else:
            return_free_memory()

    def perform(self, model: Model, task: Task, stream: Stream, seat: int, session: Session) -> Results:
        inbox: SimpleQueue[Any] = SimpleQueue()

        def answer(run: Run) -> Steps[Any]:
            def hear(event: object) -> None:
                session.context, session.context_dropped = run.context if task.drawn else None, False
                inbox.put(event)

            session.context = run.context  # one that does not serve goes before the next is made
            return self._engine.answer(run, hear)

        def job() -> Steps[None]:
            for result in task.perform(model, stream.controls, _serving(session, model, task), answer):
                if result is not None:
                    inbox.put(result)
                yield

        ended = self._engine.submit(job())
        ended.add_done_callback(inbox.put)
        try:
            while (result := inbox.get()) is not ended:
                yield result
                if inbox.empty():  # waking for every token would hold up the model each time
                    wait([ended], stream.spare_seconds)
        finally:
            if not ended.done():  # the seat is free only once the task has ended
                stream.stop()
                wait([ended])
        ended.result()

    def idle_slider_runs(
        self, model: Model, task: Task, shown: Report, stream: Stream, session: Session
    ) -> Iterator[SliderRun]:
        """Nearest to the slider first. A batch is given up for any real request, and starts again afterwards."""
        if not task.slider_runs:
            return
        missing = task.slider_runs.missing(shown, stream.controls.ratio)
        start = SliderPlace.of(shown.request).start or 0.0
        controls = BackgroundControls(lambda: stream.controls.stopped or len(self.queue) > 0)
        while missing:
            while self.queue.idle_seconds < IDLE_SECONDS and not stream.controls.stopped:
                time.sleep(POLL_SECONDS)
            context = _serving(session, model, task)
            if stream.controls.stopped or not context:  # or its memory has gone to other visitors
                return
            slider = start if stream.controls.ratio is None else stream.controls.ratio
            missing.sort(key=lambda ratio: abs(ratio - slider))
            batch = task.slider_runs.next_batch(model, missing, task.admitted_bytes(model, self.queue.share))
            with contextlib.suppress(Stopped):
                yield from self._engine.call(functools.partial(batch.answer, model, context, controls))
                del missing[: len(batch.ratios)]
            del context  # while this waits, the session's budget decides whether it stays


def _serving(session: Session, model: Model, task: Task) -> Context | None:
    context = session.context
    return context if context and context.serves(model, task.plan) else None
