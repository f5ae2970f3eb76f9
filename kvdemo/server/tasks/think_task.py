"""Deep-Thinking's study, as the page orders it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kvdemo.engine.context import Context
from kvdemo.engine.controls import Controls
from kvdemo.models.model import Model
from kvdemo.schema.lane import Lane
from kvdemo.schema.request import Request
from kvdemo.server.sessions.sessions import Session
from kvdemo.server.tasks import gpu_pace
from kvdemo.server.tasks.task import Answer, Order, Task
from kvdemo.studies import few_shot
from kvdemo.validation import convert, plain
from kvdemo.viz.page_messages import Message


@dataclass(frozen=True, kw_only=True)
class ThinkTask(Task):
    study: few_shot.Study

    @classmethod
    def planned(cls, model: Model, request: Request, order: Order) -> "ThinkTask":
        """Of the request it reads only the first lane's options and the seed. The order may bring `examples`."""
        given = convert(order.get("examples"), list[few_shot.Example] | None, "examples", strict=False)
        lane = Lane("deep_thinking", options=request.lanes[0].options)
        study = few_shot.design(model, given or few_shot.built_in_examples(), lane, request.seed)
        return cls(study.plan, study=study)

    def gpu_seconds(self, model: Model) -> gpu_pace.Stages:
        """Each round reads the demonstrations again, and then every example."""
        rounds, queries = gpu_pace.passes(self.plan), self.study.queries
        tokens = rounds * (self.plan.prompt.length + sum(map(len, queries)))
        return gpu_pace.opening(model, self.plan, tokens) | gpu_pace.decoding(model, self.plan, len(queries), rounds)

    def perform(self, model: Model, controls: Controls, context: Context | None, answer: Answer) -> Iterator[Any]:
        return few_shot.think(model, self.study, controls)

    def messages(self, model: Model, results: Iterator[Any], session: Session) -> Iterator[Message]:
        thoughts = []
        for thought in results:
            thoughts.append(thought)
            summary = few_shot.verdict(thoughts, len(thought.logprobs))
            yield {"type": "thought", **plain(thought), "logprobs": None, "verdict": summary}
