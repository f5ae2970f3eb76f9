"""What the server holds for each visitor, within one memory budget."""

import threading
from collections import OrderedDict
from dataclasses import dataclass, field

from kvdemo.engine.context import Context
from kvdemo.ui.attention import AttentionLog
from kvdemo.ui.channel import Channel

MOST_VISITS = 2000
VISIT_CHANNELS = 2  # the newest task's, and the one before, whose last messages may be unread


@dataclass(eq=False)
class Visit:
    session: str | None = None  # Gradio's name for it, by which its leaving is announced
    channels: dict[int, Channel] = field(default_factory=dict)
    context: Context | None = None  # of the last run, so that the next needs no prefill
    attention: tuple[int, AttentionLog] | None = None  # the last run's number, and its attention by layer and head
    working: int = 0

    @property
    def nbytes(self) -> int:
        parts = [self.context, self.attention and self.attention[1], *self.channels.values()]
        return sum(part.nbytes for part in parts if part)


class Visitors:
    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._visits: OrderedDict[str, Visit] = OrderedDict()
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._visits)

    def visit(self, secret: str) -> Visit:
        """Each page makes up a secret, and only its holder reaches the visit."""
        with self._lock:
            if secret not in self._visits:
                idle = [key for key, visit in self._visits.items() if not visit.working]
                for key in idle[: max(0, len(self._visits) + 1 - MOST_VISITS)]:
                    del self._visits[key]
                self._visits[secret] = Visit()
            self._visits.move_to_end(secret)
            return self._visits[secret]

    def channel(self, secret: str, number: int) -> Channel:
        """A page numbers its tasks, and a newer one stops the rest. Any call may be the first to name one."""
        with self._lock:
            channels = self.visit(secret).channels
            channel = channels.setdefault(number, Channel())
            for older in sorted(channels)[:-1]:
                channels[older].stop()
            for older in sorted(channels)[:-VISIT_CHANNELS]:
                del channels[older]
            return channel

    def trim(self) -> None:
        """Get within the budget, starting with those who have been idle longest."""
        with self._lock:
            sizes = {key: visit.nbytes for key, visit in self._visits.items()}
            total = sum(sizes.values())
            for key, size in sizes.items():
                if total <= self._budget:
                    return
                visit = self._visits[key]
                visit.context = visit.attention = None
                if not visit.working:
                    visit.channels.clear()
                total -= size - visit.nbytes

    def leave(self, session: str | None) -> None:
        with self._lock:
            for key in [key for key, visit in self._visits.items() if visit.session == session]:
                for channel in self._visits.pop(key).channels.values():
                    channel.stop()
