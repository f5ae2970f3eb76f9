"""What the service needs of the place where tasks run."""

from collections.abc import Hashable, Iterator
from typing import Protocol

from kvdemo.errors import KVDemoError
from kvdemo.models.model import Model
from kvdemo.schema.events import Notify
from kvdemo.schema.report import Report
from kvdemo.server.sessions.sessions import Session
from kvdemo.server.sessions.stream import Stream
from kvdemo.server.tasks.queue import TaskQueue
from kvdemo.server.tasks.slider_runs import SliderRun
from kvdemo.server.tasks.task import Results, Task


class TokenExpired(KVDemoError):
    """The token that names the visitor's quota grew too old in the queue. Only a new order brings a new one."""


class Host(Protocol):
    metered: bool  # whether a run costs the visitor quota
    precisions: list[str]  # that a request may name, the usual one first
    queue: TaskQueue

    def loaded(self, name: str, dtype: str | None = None) -> Model | None:
        """The model, if it is ready."""

    def model(self, name: str, notify: Notify, dtype: str | None = None) -> Model:
        """Wait for the model. `notify` hears of progress, and may raise to stop waiting."""

    def check(self, model: Model, task: Task, session: Session) -> None:
        """Refuse a task that could never be done here, before it queues."""

    def group(self, model: Model) -> Hashable:
        """Only tasks of one group run at the same time."""

    def perform(self, model: Model, task: Task, stream: Stream, seat: int, session: Session) -> Results:
        """Do a task that has its seat."""

    def idle_slider_runs(
        self, model: Model, task: Task, shown: Report, stream: Stream, session: Session
    ) -> Iterator[SliderRun]:
        """After the seat is given up: the slider runs that `perform` has left for idle time."""

    def tidy(self) -> None:
        """A visitor has left."""
