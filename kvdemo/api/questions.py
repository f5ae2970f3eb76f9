"""Answers from the checkpoints of one cache."""

from collections.abc import Callable, Iterator
from typing import Any

from kvdemo.engine.decode import Run
from kvdemo.engine.report_builder import Answered
from kvdemo.engine.scheduler import Scheduler, stream_together
from kvdemo.errors import unknown
from kvdemo.models.model import Model
from kvdemo.schema.events import Step
from kvdemo.schema.messages import Asked

KEYWORDS = (
    *("max_new_tokens", "answer_prefix", "forced_ids", "ignore_eos", "stop"),
    *("temperature", "top_p", "top_k", "repetition_penalty", "presence_penalty", "frequency_penalty", "seed"),
    *("tools", "chat_template_kwargs"),
)
SLOTS = 16  # questions that decode together, each with a fork of the cache

OnText = Callable[[str], object]


def as_asked(keywords: dict[str, Any], **question: Any) -> Asked:
    for name in keywords.keys() - set(KEYWORDS):
        raise unknown("keyword", name, KEYWORDS)
    return Asked(**question, **keywords)


def in_chat(model: Model, keywords: dict[str, Any]) -> Asked:
    """With the model's own settings where the keywords say nothing."""
    return as_asked(model.generation_settings | keywords)


def answers(runs: list[Run], on_text: OnText | None = None) -> Iterator[tuple[Run, Answered]]:
    """The runs share each decoding step. Each comes as it ends."""
    for run, event in stream_together(Scheduler(runs[0].model, SLOTS), runs):
        if isinstance(event, Step) and on_text:
            on_text(event.tokens[0].text)
        elif isinstance(event, Answered):
            yield run, event
