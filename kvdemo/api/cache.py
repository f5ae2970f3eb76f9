"""A context that was compressed once."""

import contextlib
import copy
import os
from collections.abc import Iterator
from typing import Any, overload

import torch

from kvdemo.api import cache_file
from kvdemo.api.cache_state import CacheState
from kvdemo.api.chat import Chat
from kvdemo.api.hf_generate import generate_inputs
from kvdemo.api.questions import OnText, answers, as_query, check_room, open_run
from kvdemo.errors import RequestError
from kvdemo.models.prompt import encode_query, frame
from kvdemo.schema.report import LaneReport
from kvdemo.schema.request import Query

Question = str | list[int]


class Cache:
    """It holds only the compressed entries, and nothing changes it. `compress` and `load_cache` make one."""

    def __init__(self, state: CacheState) -> None:
        self.model, self.state = state.model, state

    @property
    def size(self) -> float:
        """As a report's: its share of the same context unpruned, both at 16 bits."""
        return self.state.header.size

    @property
    def nbytes(self) -> int:
        """Of every tensor that it holds, in the model's precision, with each entry's position."""
        return sum(tensor.nbytes for tensor in self.state.tensors.values())

    @property
    def details(self) -> dict[str, Any]:
        """As a report's: what only this strategy has to say, such as the choice that `auto` made."""
        return copy.deepcopy(self.state.header.details)

    @property
    def context_ids(self) -> list[int]:
        return self.state.ids

    def __repr__(self) -> str:
        return (
            f"<kvdemo.Cache of {len(self.context_ids):,} tokens, {self.state.lane.lane.strategy}, "
            f"size {self.size:.3f}, {self.nbytes / 1e6:,.1f} MB, for {self.model.name}>"
        )

    @overload
    def ask(self, question: Question, *, on_text: OnText | None = None, **keywords: Any) -> LaneReport: ...

    @overload
    def ask(self, question: list[str] | list[list[int]], **keywords: Any) -> list[LaneReport]: ...

    @torch.inference_mode()
    def ask(self, question: Any, *, on_text: OnText | None = None, **keywords: Any) -> LaneReport | list[LaneReport]:
        """Answer a text or a list of ids, or a list of those as one batch. `on_text` hears each piece of one answer."""
        several = isinstance(question, list | tuple) and all(isinstance(one, str | list) for one in question)
        if several and on_text:
            raise RequestError("on_text goes with one question, not with a batch.")
        queries = [as_query(one, keywords) for one in (question if several else [question])]
        start = self.state.checkpoint()
        runs = [open_run(self.model, self.state.lane, start, self._following(one), one) for one in queries]
        found = {run: event.answer for run, event in answers(runs, on_text)} if runs else {}
        return [found[run] for run in runs] if several else found[runs[0]]

    def chat(self) -> Chat:
        """A new conversation. Its first user turn is the context, a newline and the first question."""
        return Chat(self.state)

    def save(self, path: str | os.PathLike[str]) -> None:
        cache_file.write(path, self.state.header, self.state.tensors)

    @contextlib.contextmanager
    def for_generate(self, hf_model: Any, question: Question = "", answer_prefix: str = "") -> Iterator[dict[str, Any]]:
        """The arguments for one call of `hf_model.generate`, inside the block, that answers from this cache."""
        query = as_query(question, {"answer_prefix": answer_prefix, "max_new_tokens": 1})
        prompt = check_room(self.model, self.context_ids, self._following(query), query)
        with generate_inputs(hf_model, self.model, self.state.checkpoint, prompt.question) as inputs:
            yield inputs

    def _following(self, query: Query) -> list[int]:
        """The ids that `run` reads after the context."""
        header = self.state.header
        return encode_query(self.model, frame(self.model, header.system, header.picture), header.tail, query)
