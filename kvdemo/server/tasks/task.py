"""What the service and the hosts need of any work that a visitor can start."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

from kvdemo.engine.context import Context
from kvdemo.engine.controls import Controls
from kvdemo.engine.decode import Run
from kvdemo.engine.peak_bytes import peak_bytes
from kvdemo.engine.plan import Plan
from kvdemo.models.model import Model
from kvdemo.schema.request import Request
from kvdemo.server.sessions.sessions import Session
from kvdemo.server.tasks.gpu_pace import Stages
from kvdemo.server.tasks.slider_runs import SliderRuns
from kvdemo.viz.page_messages import Message

Order = dict[str, Any]  # `task` (the page's secret, a kind and a number), `request`, and what that kind adds
Results = Generator[Any, None, None]  # each task has its own, and any may have `Progress` among them
SLIDER_FACTOR = 5  # all ratios together hold about so many times what one run may
Answer = Callable[[Run], Iterator[Any]]  # how a host decodes a run


@dataclass(frozen=True)
class Task(ABC):
    """It has been checked against its model, and it pickles."""

    plan: Plan
    drawn: bool = False  # a page draws its masks and attention, and its context is kept for the page's next task
    slider_runs: SliderRuns | None = None  # what to answer afterwards

    @classmethod  # noqa: B027
    def check_request(cls, request: Request) -> None:
        """Refuse what no model could do, before one is loaded."""

    @classmethod
    @abstractmethod
    def planned(cls, model: Model, request: Request, order: Order) -> "Task":
        """From a page's order. Every other refusal comes from here."""

    def peak_bytes(self, model: Model) -> int:
        """The most memory that it can take, working memory included."""
        return peak_bytes(model, self.plan)

    def admitted_bytes(self, model: Model, share: int) -> int:
        """What the queue sets aside for it.

        Slider runs go together in whatever that is, so they take a seat's `share`.
        """
        needed = self.peak_bytes(model)
        return max(needed, min(share, SLIDER_FACTOR * needed)) if self.slider_runs else needed

    @abstractmethod
    def gpu_seconds(self, model: Model) -> Stages:
        """A guess for each stage."""

    @abstractmethod
    def perform(self, model: Model, controls: Controls, context: Context | None, answer: Answer) -> Iterator[Any]:
        """Its results, with None wherever it can pause. The `context` is an earlier run's that serves its plan."""

    @abstractmethod
    def messages(self, model: Model, results: Iterator[Any], session: Session) -> Iterator[Message]:
        """What the page is sent of the `results`."""
