"""A conversation about a compressed context."""

import contextlib
import copy
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from kvdemo.api import cache_file
from kvdemo.api.cache_header import ChatHeader, to_saved
from kvdemo.api.questions import OnText, answers, in_chat
from kvdemo.api.turns import Turns
from kvdemo.engine.checkpoint import Checkpoint
from kvdemo.engine.report_builder import listed_positions
from kvdemo.errors import RequestError
from kvdemo.io.files import check_output, saved_chat_metadata, writing_alone
from kvdemo.schema.messages import Asked, Message, read_messages
from kvdemo.schema.report import LaneReport, Positions
from kvdemo.steps import finish


@dataclass(frozen=True)
class History:
    """It is replaced as a whole, so a turn that is interrupted leaves no trace."""

    turns: list[list[Message]]  # what each call of `ask` added
    states: list[tuple[int, Checkpoint]]  # the newest last, each with the number of turns that it has read

    @property
    def messages(self) -> list[Message]:
        return [message for turn in self.turns for message in turn]


class Chat:
    """Besides the document's cache, it keeps those from before and after the last turn."""

    def __init__(self, turns: Turns, history: History | None = None, files: dict[Path, str] | None = None) -> None:
        """`files` has the checksum that each file had when this chat last read or wrote it."""
        self._files = files or {}
        self.turns, self.history = turns, history or History([], [])
        self._lock, self._saving, self._answering = threading.RLock(), threading.Lock(), False

    @property
    def messages(self) -> list[Message]:
        """The turns so far, without the cache's own system prompt and the context."""
        return copy.deepcopy(self.history.messages)

    @property
    def held_bytes(self) -> int:
        """Counted as a report's."""
        return (self.history.states[-1][1] if self.history.states else self.turns.origin).held_bytes

    @torch.inference_mode()
    def ask(self, question: str | list[Message], *, on_text: OnText | None = None, **keywords: Any) -> LaneReport:
        """As `Cache.ask`, and the turn is remembered. One that fails or is interrupted is not. Threads take turns."""
        new, asked = read_messages(question), in_chat(self.turns.info.model, keywords)
        with self._alone():
            before = self.history
            try:
                return self._answer(question, new, asked, on_text)
            except BaseException:  # an interrupt can come at any line, also after the history has been replaced
                self.history = before
                raise

    def _answer(self, question: object, new: list[Message], asked: Asked, on_text: OnText | None) -> LaneReport:
        history, origin, done = self.history, self.turns.origin, len(self.history.turns)
        if isinstance(question, str) and not question.strip() and (done or self.turns.info.empty):
            raise RequestError("The question is empty. Give one.")
        known = [state for _, state in history.states]
        turn = self.turns.check(known, history.messages + new, len(history.messages), asked)
        begun = finish(self.turns.begin(known, turn))
        [(_, end)] = answers([begun.run()], on_text)
        assert end.checkpoint
        latest = finish(self.turns.rest(end.checkpoint))
        end.answer.held_bytes = latest.held_bytes
        end.answer.final_kept = _positions_of(latest) if self.turns.memory else end.answer.final_kept
        states = {begun.start: done} | {begun.base: 0, latest: done + 1}
        kept = sorted(((count, state) for state, count in states.items() if state is not origin), key=_order)
        reply = {"role": "assistant", "content": asked.answer_prefix + end.answer.text}
        self.history = History([*history.turns, [*new, reply]], kept)
        return end.answer

    def undo(self) -> None:
        """Forget the last turn."""
        with self._alone():
            if not (turns := self.history.turns):
                raise RequestError("The chat has no turn to undo.")
            states = [(done, state) for done, state in self.history.states if done < len(turns)]
            self.history = History(turns[:-1], states if turns[:-1] else [])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all the turns that have ended. If another chat has since saved to this one's file, that is refused."""
        history = self.history
        states = [self.turns.origin, *(state for _, state in history.states)]
        done = [count for count, _ in history.states]
        headers, parts = zip(*(to_saved(self.turns.info, state) for state in states), strict=True)
        header = ChatHeader(list(headers), done, history.turns, self.turns.memory)
        tensors = {f"{at}/{name}": tensor for at, part in enumerate(parts) for name, tensor in part.items()}
        check_output(path, is_chat=True)
        with self._saving, writing_alone(path):
            file, found = Path(path).expanduser().resolve(), saved_chat_metadata(path).get(cache_file.CHECKSUM_KEY)
            if found and self._files.get(file, found) != found:
                raise RequestError(
                    f"Another chat has saved to {path} since, and its turns would be lost. Choose another name."
                )
            self._files[file] = cache_file.write(path, header, tensors)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        with self._lock:
            if self._answering:
                raise RequestError("The chat is still answering. Go on after this answer, not during it.")
            self._answering = True
            try:
                yield
            finally:
                self._answering = False


def _order(kept: tuple[int, Checkpoint]) -> tuple[int, int]:
    return kept[0], len(kept[1].ids)


def _positions_of(state: Checkpoint) -> Positions:
    return listed_positions(state.spec, state.unpacked().compression.mask)
