"""Answers from the checkpoints of one cache."""

from collections.abc import Callable, Iterator
from typing import Any

from kvdemo.engine.checkpoint import Checkpoint
from kvdemo.engine.decode import Run
from kvdemo.engine.lane_plan import LanePlan
from kvdemo.engine.plan import Decoding, Plan
from kvdemo.engine.report_builder import Answered
from kvdemo.engine.scheduler import Scheduler, stream_together
from kvdemo.errors import RequestError, unknown
from kvdemo.limits import MAX_TOKENS
from kvdemo.models.model import Model
from kvdemo.models.prompt import Prompt, check_fits
from kvdemo.schema.events import Step
from kvdemo.schema.request import Query

KEYWORDS = ("max_new_tokens", "answer_prefix", "forced_ids", "ignore_eos", "temperature", "top_p", "seed")
SLOTS = 16  # questions that decode together, each with a fork of the cache

OnText = Callable[[str], object]


def as_query(question: Any, keywords: dict[str, Any]) -> Query:
    """Checks a question, which is a text or a list of ids, and the keywords that go with it."""
    for name in keywords.keys() - set(KEYWORDS):
        raise unknown("keyword", name, KEYWORDS)
    return Query(**{"question_ids" if isinstance(question, list) else "question": question}, **keywords)


def check_room(model: Model, ids: list[int], following: list[int], query: Query) -> Prompt:
    if not following:
        raise RequestError("The question is empty, and this model has no chat template to go on with. Give one.")
    prompt = Prompt(ids, following, 0, [])
    check_fits(model, prompt, query.steps, query.forced_ids, MAX_TOKENS)
    return prompt


def open_run(model: Model, lane: LanePlan, start: Checkpoint, following: list[int], query: Query) -> Run:
    return Run(model, Plan(check_room(model, start.ids, following, query), [lane], Decoding.of(query)), start=start)


def answers(runs: list[Run], on_text: OnText | None = None) -> Iterator[tuple[Run, Answered]]:
    """The runs share each decoding step. Each comes as it ends."""
    for run, event in stream_together(Scheduler(runs[0].model, SLOTS), runs):
        if isinstance(event, Step) and on_text:
            on_text(event.tokens[0].text)
        elif isinstance(event, Answered):
            yield run, event
