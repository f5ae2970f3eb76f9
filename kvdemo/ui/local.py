"""Tasks on this machine's own CPU or GPU. One thread computes, and simultaneous runs share its steps."""

import threading
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

from kvdemo.engine.batch import Batch
from kvdemo.engine.run import Run
from kvdemo.engine.shelf import Shelf, megabytes
from kvdemo.events import Event, Finished
from kvdemo.models.hub import Notify
from kvdemo.models.model import Model
from kvdemo.studies.peak import return_free_memory
from kvdemo.ui.channel import Channel
from kvdemo.ui.line import Line
from kvdemo.ui.tasks import Result, Task
from kvdemo.ui.visitors import Visit

SEATS = 8
TIDY_SECONDS = 1.0  # by then a stopped run has let go of its caches
PATIENCE = 0.25  # seconds for which a newcomer's prefill may hold up the others' next token


class LocalHost:
    metered = False

    def __init__(self) -> None:
        self.line = Line(SEATS, megabytes("KVDEMO_RUN_MB", 6000))
        self._shelf = Shelf()
        self._thread = ThreadPoolExecutor(1, "kvdemo-engine")
        self._batch: Batch | None = None
        self._tidying: threading.Timer | None = None
        self._inboxes: dict[Run, SimpleQueue[Event | Exception]] = {}

    def model(self, name: str, notify: Notify | None = None) -> Model:
        return self._shelf.get(name, notify)

    def group(self, model: Model, task: Task) -> Hashable:
        """Runs on one model share a batch. A study has the machine to itself, so that its timings are its own."""
        return model if task.kind == "run" else object()

    def tidy(self) -> None:
        """Give freed memory back to the system, once nothing is running."""
        if not self._tidying:
            self._tidying = threading.Timer(TIDY_SECONDS, self._tidy_if_idle)
            self._tidying.daemon = True
            self._tidying.start()

    def _tidy_if_idle(self) -> None:
        self._tidying = None
        if len(self.line):
            self.tidy()
        else:
            return_free_memory()

    def perform(self, model: Model, task: Task, channel: Channel, seat: int, visit: Visit) -> Iterator[Result]:
        if task.kind != "run":
            results = task.perform(model, channel.controls)
            while (result := self._thread.submit(next, results, None).result()) is not None:
                yield result
            return
        run = Run(model, task.job, channel.controls, task.watch, visit.context)
        visit.context = run.context  # one that does not serve goes before the next is made
        inbox: SimpleQueue[Event | Exception] = SimpleQueue()
        self._thread.submit(self._join, run, inbox)
        event = None
        try:
            while not isinstance(event, Finished):
                if isinstance(event := inbox.get(), Exception):
                    raise event
                visit.context = run.context if task.watch else None
                yield event
        finally:
            if not isinstance(event, Finished | Exception):  # the seat is free only once the run has ended
                channel.stop()
                while not isinstance(inbox.get(), Finished | Exception):
                    pass

    def _join(self, run: Run, inbox: SimpleQueue[Event | Exception]) -> None:
        if self._batch is None:
            self._batch = Batch(run.model, SEATS, patience=PATIENCE)
            self._thread.submit(self._step, self._batch)
        self._inboxes[run] = inbox
        self._batch.add(run)

    def _step(self, batch: Batch) -> None:
        try:
            for run, event in batch.step():
                ended = isinstance(event, Finished | Exception)
                (self._inboxes.pop(run) if ended else self._inboxes[run]).put(event)
        except Exception as error:  # no run's own failure, so nobody may be left waiting
            while self._inboxes:
                self._inboxes.popitem()[1].put(error)
        if self._inboxes:
            self._thread.submit(self._step, batch)
        else:
            self._batch = None
