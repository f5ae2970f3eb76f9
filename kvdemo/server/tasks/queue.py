"""The queue: first come, first served, with several at once where they can share the machine."""

import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from kvdemo.errors import KVDemoError, RequestError

MOST_WAITING = 48


@dataclass(eq=False)
class _Ticket:
    group: Hashable
    room: int
    seat: int = -1


class TaskQueue:
    def __init__(self, seats: int, memory: int) -> None:
        self._seats, self._memory = seats, memory
        self.share = memory // seats  # what each task can have with every seat taken
        self._waiting: list[_Ticket] = []
        self._seated: list[_Ticket] = []
        self._changed = threading.Condition()
        self._last_left = 0.0

    def __len__(self) -> int:
        return len(self._waiting) + len(self._seated)

    @property
    def idle_seconds(self) -> float:
        """For how long nothing has been waiting or running."""
        return 0.0 if len(self) else time.monotonic() - self._last_left

    @contextmanager
    def seat(self, group: Hashable, room: int, on_wait: Callable[[int], None], first: bool = False) -> Iterator[int]:
        """Wait for a seat, and give its number. Only tickets of one `group` sit together, within the memory.

        `on_wait` hears the place in the queue, from 1, ten times a second. It may raise to leave the queue.
        A ticket that has already waited its turn goes `first`.
        """
        if room > self._memory:
            raise RequestError(
                f"The request needs {room / 1e6:,.0f} MB of memory, and this server allows {self._memory / 1e6:,.0f}. "
                "Shorten the context, or use fewer lanes or a smaller model."
            )
        ticket = _Ticket(group, room)
        try:
            with self._changed:
                if len(self._waiting) >= MOST_WAITING and not first:
                    raise KVDemoError(f"{MOST_WAITING} runs are already waiting. Try again in a minute.")
                self._waiting.insert(0 if first else len(self._waiting), ticket)
                while not self._admits(ticket):
                    on_wait(self._waiting.index(ticket) + 1)
                    self._changed.wait(0.1)
                ticket.seat = min(set(range(self._seats)) - {other.seat for other in self._seated})
                self._seated.append(self._waiting.pop(0))
                self._changed.notify_all()
            yield ticket.seat
        finally:
            with self._changed:
                self._last_left = time.monotonic()
                for tickets in (self._waiting, self._seated):
                    if ticket in tickets:
                        tickets.remove(ticket)
                self._changed.notify_all()

    def _admits(self, ticket: _Ticket) -> bool:
        return (
            ticket is self._waiting[0]
            and len(self._seated) < self._seats
            and all(other.group == ticket.group for other in self._seated)
            and ticket.room + sum(other.room for other in self._seated) <= self._memory
        )
