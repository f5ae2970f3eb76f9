"""Answers each request as the next turn of a chat, and remembers the turns that a later request may go on from."""

import itertools
import math
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from kvdemo.api.chat import Chat
from kvdemo.api.questions import SLOTS
from kvdemo.engine.checkpoint import Checkpoint
from kvdemo.engine.controls import Controls
from kvdemo.engine.report_builder import Answered
from kvdemo.schema.events import Step
from kvdemo.schema.messages import Message
from kvdemo.server.engine_thread import EngineThread
from kvdemo.server.openai.protocol import ApiError, Ending, Order
from kvdemo.steps import Steps

MOST_OPEN = 64  # requests, of which SLOTS are worked on
# The turns that are remembered; the oldest go first. With the allocator's gaps, the process grows by under 1 GB.
MOST_TURNS, MOST_BYTES = 256, 500_000_000

LONG_QUESTION = 64  # tokens, from which on a question is remembered too, in case the client asks for another answer
# An empty text says that the request is accepted. Pieces of the answer follow, and then the last that is heard.
News = str | Ending | Exception


@dataclass(eq=False)
class Job:
    order: Order
    tell: Callable[[News], None]
    controls: Controls = field(default_factory=Controls)

    def hear(self, event: object) -> None:
        if isinstance(event, Step):
            self.tell(event.tokens[0].text)


class _Turn(NamedTuple):
    messages: list[Message]  # that it answered
    before: tuple[Checkpoint, ...]  # the states that another answer to those messages can start from
    after: Checkpoint

    @property
    def states(self) -> tuple[Checkpoint, ...]:
        return *self.before, self.after


class Worker:
    def __init__(self, chat: Chat) -> None:
        """Every conversation goes on from the turns that the `chat` has had."""
        self.model, self._turns, self._history = chat.turns.info.model, chat.turns, chat.history
        self._engine = EngineThread(SLOTS)
        self._places = threading.BoundedSemaphore(MOST_OPEN)
        self._remembered: deque[_Turn] = deque(maxlen=MOST_TURNS)

    def submit(self, job: Job) -> None:
        """It is checked at once, however many are ahead of it."""
        if not self._places.acquire(blocking=False):
            raise ApiError(429, f"{MOST_OPEN} requests are open already. Try again soon.", "rate_limit_exceeded")

        def on_end(ended: Future[None]) -> None:
            self._places.release()
            if isinstance(error := ended.exception(), Exception):
                job.tell(error)

        self._engine.submit(self._answer(job)).add_done_callback(on_end)

    def close(self) -> None:
        self._engine.close()

    def _answer(self, job: Job) -> Steps[None]:
        order, guard = job.order, job.controls.guard
        messages = self._history.messages + order.messages
        earlier = max(at for at, message in enumerate([{"role": "user"}, *messages]) if message["role"] == "user") - 1
        turn = self._turns.check(self._known(messages), messages, max(0, earlier), order.asked, ceiling=True)
        job.tell("")
        yield
        begun = yield from guard(self._turns.begin(self._known(messages), turn))
        before: tuple[Checkpoint, ...] = begun.base, begun.start
        if len(begun.following) >= LONG_QUESTION:
            begun = yield from guard(begun.with_question_read())
            before += (begun.start,) * (begun.start.held_bytes <= (self._turns.memory or math.inf))
        run = begun.run(job.controls)
        end = yield from self._engine.answer(run, job.hear)
        assert isinstance(end, Answered) and end.checkpoint
        latest = yield from guard(self._turns.rest(end.checkpoint))
        self._remember(_Turn(messages, before, latest))
        tokens = run.plan.prompt.length, begun.cached, len(end.answer.token_ids)
        job.tell(Ending(end.answer.finish, *tokens, latest.held_bytes, self._remembered_bytes()))

    def _known(self, messages: list[Message]) -> list[Checkpoint]:
        """The states of this conversation's latest turns, and the document with its system prompt."""
        earlier = [turn for turn in self._remembered if turn.messages == messages[: len(turn.messages)]]
        # The same messages again want another answer, from the same start.
        repeats = [state for turn in earlier if turn.messages == messages for state in turn.before]
        longest = max((len(turn.messages) for turn in earlier if turn.messages != messages), default=0)
        latest = [state for turn in earlier if len(turn.messages) == longest for state in turn.states]
        opening = list(itertools.takewhile(lambda message: message["role"] != "user", messages))
        bases = [turn.before[0] for turn in self._remembered if turn.messages[: len(opening)] == opening]
        return list(dict.fromkeys([*repeats, *latest, *bases, *(state for _, state in self._history.states)]))

    def _remember(self, turn: _Turn) -> None:
        self._remembered.append(turn)
        while len(self._remembered) > 1 and self._remembered_bytes() > MOST_BYTES:
            self._remembered.popleft()

    def _remembered_bytes(self) -> int:
        return sum(state.nbytes for state in {state for turn in self._remembered for state in turn.states})
