"""Another question about a context that has been compressed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kvdemo.models.model import Model
from kvdemo.schema.request import Request
from kvdemo.server.sessions.sessions import Session
from kvdemo.server.tasks.run_task import RunTask
from kvdemo.server.tasks.task import Order
from kvdemo.viz.page_messages import Message


@dataclass(frozen=True)
class FollowUpTask(RunTask):
    """It is ordered under a name of its own, so that it does not stop the first question's slider runs."""

    previews = False  # the page has those of the first question

    @classmethod
    def planned(cls, model: Model, request: Request, order: Order) -> RunTask:
        """It is answered only where the slider stands."""
        return super().planned(model, request, order | {"answered": None})

    def messages(self, model: Model, results: Iterator[Any], session: Session) -> Iterator[Message]:
        reason = self._why_recompressed(model, session)
        for message in super().messages(model, results, session):
            if reason and message["type"] == "finished" and not message["results"]["timing"]["prefill_reused"]:
                yield {"type": "recompressed", "text": reason}
            yield message

    def _why_recompressed(self, model: Model, session: Session) -> str | None:
        """None where the server never held the caches: on ZeroGPU, or after a recorded example."""
        if self.plan.request and self.plan.request.question_visible:
            return "The question is compressed with the context, so the context was compressed again."
        if model.decoder.rotary and model.decoder.rotary.follows_length:
            return "This model's positions depend on the prompt's length, so the context was compressed again."
        if session.context_dropped:
            return "The server no longer had the caches in memory, so it compressed the context again in the same way."
        return None
