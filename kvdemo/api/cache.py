"""A context that was compressed once."""

import contextlib
import copy
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, overload

import torch

from kvdemo.api import cache_file
from kvdemo.api.cache_header import to_saved
from kvdemo.api.cache_info import CacheInfo
from kvdemo.api.chat import Chat
from kvdemo.api.hf_generate import generate_inputs
from kvdemo.api.questions import OnText, answers, as_asked
from kvdemo.api.turns import Begun, Turns
from kvdemo.engine.checkpoint import Checkpoint
from kvdemo.engine.kept_cache import extended
from kvdemo.engine.plan import Decoding, token_limit
from kvdemo.engine.position_limit import require_room
from kvdemo.errors import RequestError
from kvdemo.models.prompt import check_ids, encode_query, frame, refuse_huge
from kvdemo.models.writer import Writer
from kvdemo.schema.events import Notify, follow
from kvdemo.schema.messages import Message, is_conversation, read_messages
from kvdemo.schema.report import LaneReport
from kvdemo.schema.request import ContextSpec, context_field
from kvdemo.steps import finish
from kvdemo.validation import build

Question = str | list[int] | list[Message]
Texts = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | list[int]


class Cache:
    """It holds only the compressed entries, and nothing changes it. `compress` and `load_cache` make one."""

    def __init__(self, info: CacheInfo, checkpoint: Checkpoint) -> None:
        """The checkpoint is packed."""
        self.model, self.info, self.checkpoint = info.model, info, checkpoint
        self._base = checkpoint  # the context with the system prompt that was last asked for

    @property
    def size(self) -> float:
        """As a report's: its share of the same context unpruned, both at 16 bits."""
        return self.checkpoint.compression.size

    @property
    def held_bytes(self) -> int:
        """As a report's: the compressed document and any system prompt, with an unquantised number at 16 bits."""
        return self.checkpoint.held_bytes

    @property
    def nbytes(self) -> int:
        """Of every tensor that it holds, in the model's precision, with each entry's position."""
        return self.checkpoint.nbytes

    @property
    def details(self) -> dict[str, Any]:
        """As a report's: what only this strategy has to say, such as the choice that `auto` made."""
        return copy.deepcopy(self.checkpoint.compression.details)

    @property
    def context_ids(self) -> list[int]:
        return list(self.checkpoint.ids)

    def __repr__(self) -> str:
        return (
            f"<kvdemo.Cache of {len(self.context_ids):,} tokens, {self.info.lane.lane.strategy}, "
            f"size {self.size:.3f}, {self.held_bytes / 1e6:,.2f} MB, for {self.model.name}>"
        )

    @overload
    def ask(self, question: Question, *, on_text: OnText | None = None, **keywords: Any) -> LaneReport: ...

    @overload
    def ask(self, question: list[str] | list[list[int]] | list[list[Message]], **keywords: Any) -> list[LaneReport]: ...

    @torch.inference_mode()
    def ask(self, question: Any, *, on_text: OnText | None = None, **keywords: Any) -> LaneReport | list[LaneReport]:
        """Answer a text, ids or messages, or a list of those as one batch. `on_text` hears each piece of one answer."""
        several = isinstance(question, list | tuple) and all(isinstance(one, str | list) for one in question)
        if several and on_text:
            raise RequestError("on_text goes with one question, not with a batch.")
        runs = [self._begin(one, keywords).run() for one in (question if several else [question])]
        found = {run: event.answer for run, event in answers(runs, on_text)} if runs else {}
        return [found[run] for run in runs] if several else found[runs[0]]

    @torch.inference_mode()
    def extend(self, context: Texts, *, notify: Notify | None = None) -> "Cache":
        """A new cache whose context goes on with a blank line and more text, at the same size."""
        model, info, recipe = self.model, self.info, self.info.lane.recipe
        if not recipe.grows:
            raise RequestError(
                f"The strategy {info.lane.lane.strategy} compresses once, so its cache cannot grow. Give compress all "
                "the texts together, or use auto, a format, or a strategy that prunes while decoding."
            )
        spec, text = build(ContextSpec, context_field(context), "context"), Writer(model.tokenizer, info.tail)
        if not (spec.context.strip() or spec.context_ids):
            raise RequestError("The text is empty, so there is nothing to add.")
        refuse_huge(model, "text", spec.context, token_limit(model, recipe, info.picture))
        check_ids(model, context=spec.context_ids)
        ids = spec.context_ids or text.add("\n\n" + spec.context, literal=True)
        model.check_unchanged()
        longer = follow(extended(model, self.checkpoint.unpacked(), ids, recipe), notify)
        return Cache(replace(info, tail="" if spec.context_ids else text.before), longer.packed())

    @torch.inference_mode()
    def chat(self, memory_mb: float | None = None) -> Chat:
        """A new conversation. Its first user turn is the context, a newline and the first question."""
        return Chat(finish(Turns.within(self.info, self.checkpoint, memory_mb)))

    def save(self, path: str | os.PathLike[str]) -> None:
        cache_file.write(path, *to_saved(self.info, self.checkpoint))

    @contextlib.contextmanager
    def for_generate(
        self, hf_model: Any, question: Question = "", answer_prefix: str = "", **template: Any
    ) -> Iterator[dict[str, Any]]:
        """The arguments for one call of `hf_model.generate`, inside the block, that answers from this cache."""
        for name in template.keys() - {"tools", "chat_template_kwargs"}:
            raise RequestError(f"for_generate does not take {name}. Give that to generate.")
        begun = self._begin(question, template | {"answer_prefix": answer_prefix, "max_new_tokens": 1})
        with generate_inputs(hf_model, self.model, begun.start.unpacked, begun.following) as inputs:
            yield inputs

    @torch.inference_mode()
    def _begin(self, question: Any, keywords: dict[str, Any]) -> Begun:
        model, info, checkpoint, asked = self.model, self.info, self.checkpoint, as_asked(keywords)
        if is_conversation(question) or asked.template_settings:
            turns, known = Turns(info, checkpoint), [self._base]
            begun = finish(turns.begin(known, turns.check(known, read_messages(question), 0, asked)))
            self._base = begun.base
            return begun
        # As `run` reads it.
        asked = as_asked(keywords, **{"question_ids" if isinstance(question, list) else "question": question})
        if not (following := encode_query(model, frame(model, info.system, info.picture), info.tail, asked)):
            raise RequestError("The question is empty, and this model has no chat template to go on with. Give one.")
        check_ids(model, question=following, forced_ids=asked.forced_ids)
        require_room(model, checkpoint.unpacked(), len(following), asked.steps)
        return Begun(info, checkpoint, checkpoint, checkpoint, following, Decoding.of(asked))
