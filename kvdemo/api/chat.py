"""A conversation about a compressed context."""

import threading
from typing import Any

import torch

from kvdemo.api.cache_state import CacheState
from kvdemo.api.questions import OnText, answers, as_query, open_run
from kvdemo.engine.checkpoint import Checkpoint
from kvdemo.engine.sequences import read_on
from kvdemo.errors import RequestError
from kvdemo.limits import MAX_TOKENS
from kvdemo.models.chat_template import Turn
from kvdemo.models.conversation import encode_turns
from kvdemo.models.prompt import refuse_huge, shared_length
from kvdemo.schema.report import LaneReport
from kvdemo.steps import finish


class Chat:
    """Each turn renders the whole conversation, and reads only what is new.

    A template may write an earlier turn differently once another follows it, and an answer's text may encode to
    other ids than were generated. The chat then goes back to a checkpoint that still holds, and reads on from there.
    """

    def __init__(self, cache: CacheState) -> None:
        self._cache = cache
        self._turns: list[Turn] = []
        self._lock, self._answering = threading.RLock(), False
        self._latest: Checkpoint | None = None  # after the last answer
        self._settled: Checkpoint | None = None  # where the conversation last differed from what had been read

    @property
    def messages(self) -> list[dict[str, str]]:
        """The turns so far, without the system prompt and the context."""
        return [{"role": role, "content": text} for role, text in self._turns]

    @torch.inference_mode()
    def ask(self, question: str, *, on_text: OnText | None = None, **keywords: Any) -> LaneReport:
        """As `Cache.ask`, and the turn is remembered. One that fails or is interrupted is not. Threads take turns."""
        with self._lock:
            if self._answering:
                raise RequestError(
                    "The chat is still answering. Ask the next question after this answer, not during it."
                )
            self._answering = True
            try:
                return self._ask(question, on_text, keywords)
            finally:
                self._answering = False

    def _ask(self, question: str, on_text: OnText | None, keywords: dict[str, Any]) -> LaneReport:
        if not isinstance(question, str):
            raise RequestError(f"A chat takes one question at a time, as a text, not {type(question).__name__}.")
        cache, model, query = self._cache, self._cache.model, as_query(question, keywords)
        if self._turns and not question.strip():
            raise RequestError("The question is empty. Give one.")
        limit = min(model.max_positions, MAX_TOKENS)
        refuse_huge(model, "question", question + query.answer_prefix, limit)
        turns, header = [*self._turns, Turn("user", question)], cache.header
        later = encode_turns(model, header.system, header.picture, header.tail, turns, query.answer_prefix)
        ids = cache.ids + later
        if len(ids) + query.steps > limit:
            raise RequestError(
                f"Too many tokens: the conversation would have {len(ids)}, and {query.steps} new ones would pass "
                f"the limit of {limit} positions, which compression does not raise. The turn is not kept: "
                "ask for fewer new tokens, shorten the question or start a new chat."
            )
        start = self._start(ids)
        [(_, end)] = answers([open_run(model, cache.lane, start, ids[len(start.ids) :], query)], on_text)
        answer = end.answer
        self._turns, self._latest = [*turns, Turn("assistant", query.answer_prefix + answer.text)], end.checkpoint
        return answer

    def _start(self, ids: list[int]) -> Checkpoint:
        """The checkpoint to go on from, which has read a part of `ids` and nothing else."""
        cache, latest = self._cache, self._latest
        if latest and _leads_to(latest, ids):
            return latest
        start = self._settled if self._settled and _leads_to(self._settled, ids) else cache.checkpoint()
        agreed = shared_length(latest.ids, ids[:-1]) if latest else 0
        if agreed > len(start.ids):  # so that the next turn need not go back as far
            start = self._settled = finish(read_on(cache.model.decoder, start, ids[len(start.ids) : agreed]))
        return start


def _leads_to(checkpoint: Checkpoint, ids: list[int]) -> bool:
    return checkpoint.ids == ids[:-1][: len(checkpoint.ids)]
