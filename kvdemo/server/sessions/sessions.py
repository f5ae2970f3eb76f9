"""The open pages, and what is held for them within one memory budget."""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from kvdemo.engine.context import Context
from kvdemo.errors import unknown
from kvdemo.limits import megabytes
from kvdemo.server.sessions.attention_log import AttentionLog
from kvdemo.server.sessions.stream import Stream

MOST_SESSIONS = 2000
STREAMS_PER_KIND = 2  # the newest task's, and the one before, whose last messages may be unread
MOST_LOGS = 32  # a run, its slider runs, and some runs between them


def memory_budget() -> int:
    """In bytes, for all sessions together."""
    return megabytes("KVDEMO_VISITOR_MB", 1500)


@dataclass(eq=False)
class Session:
    gradio_id: str | None = None  # by which its leaving is announced
    streams: dict[str, dict[int, Stream]] = field(default_factory=lambda: defaultdict(dict))  # by kind and number
    context: Context | None = None  # of the last run, so that the next needs no prefill
    context_dropped: bool = False  # its memory went to other visitors
    attention: dict[str, AttentionLog] = field(default_factory=dict)  # by the run's id, oldest first
    working: int = 0

    @property
    def all_streams(self) -> list[Stream]:
        return [stream for of_kind in list(self.streams.values()) for stream in list(of_kind.values())]

    @property
    def nbytes(self) -> int:
        parts = [self.context, *list(self.attention.values()), *self.all_streams]
        return sum(part.nbytes for part in parts if part)

    def log_attention(self, run: str) -> AttentionLog:
        log = self.attention[run] = AttentionLog()
        for older in list(self.attention)[:-MOST_LOGS]:
            self.attention.pop(older, None)
        return log


class Sessions:
    def __init__(self, budget: int, kinds: Collection[str]) -> None:
        """A page has streams for each of those `kinds` of task."""
        self._budget, self._kinds = budget, kinds
        self._sessions: OrderedDict[str, Session] = OrderedDict()
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._sessions)

    def find(self, secret: str) -> Session | None:
        return self._sessions.get(secret)

    def session(self, secret: str) -> Session:
        """Each page makes up a secret, and only its holder reaches the session."""
        with self._lock:
            if secret not in self._sessions:
                idle = [key for key, session in self._sessions.items() if not session.working]
                for key in idle[: max(0, len(self._sessions) + 1 - MOST_SESSIONS)]:
                    del self._sessions[key]
                self._sessions[secret] = Session()
            self._sessions.move_to_end(secret)
            return self._sessions[secret]

    def stream(self, secret: str, kind: str, number: int) -> Stream:
        """A page numbers its tasks, and a newer one stops those of its kind. Any call may be the first to name one."""
        if kind not in self._kinds:
            raise unknown("kind of task", kind, self._kinds)
        with self._lock:
            streams = self.session(secret).streams[kind]
            stream = streams.setdefault(number, Stream())
            for older in sorted(streams)[:-1]:
                streams[older].stop()
            for older in sorted(streams)[:-STREAMS_PER_KIND]:
                del streams[older]
            return stream

    def trim(self) -> None:
        """Get within the budget, starting with those who have been idle longest."""
        with self._lock:
            sizes = {key: session.nbytes for key, session in self._sessions.items()}
            total = sum(sizes.values())
            for key, size in sizes.items():
                if total <= self._budget:
                    return
                session = self._sessions[key]
                session.context_dropped |= session.context is not None
                session.context, session.attention = None, {}
                if not session.working:
                    session.streams.clear()
                total -= size - session.nbytes

    def leave(self, gradio_id: str | None) -> None:
        with self._lock:
            for key in [key for key, session in self._sessions.items() if session.gradio_id == gradio_id]:
                for stream in self._sessions.pop(key).all_streams:
                    stream.stop()
