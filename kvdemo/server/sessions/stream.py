"""One task's link with its browser: messages out, the slider and Stop in."""

import contextlib
import json
import threading
import time
from collections.abc import Iterator
from typing import Any

from kvdemo.engine.controls import Controls

POLL_SECONDS = 2.0
SILENT_SECONDS = 30.0  # without a pull, after which a page counts as gone
ENCODING_SECONDS = 0.03  # are left for a batch of events to become messages
URGENT = ("finished", "done", "error", "renew")  # these do not wait for more messages to gather


class Stream:
    """The browser pulls, so a slow one gets its messages in larger batches and never falls behind."""

    def __init__(self) -> None:
        self.controls = Controls()
        self.renewed = False  # its task has had its turn in the queue, and was ordered again for a fresh token
        self._messages: list[str] = []
        self._dropped = 0  # messages that the browser has confirmed
        self._urgent = 0  # how many messages there were, up to the last urgent one
        self._last_status: tuple[str, int] | None = None
        self._pulled = self._due = time.monotonic()
        lock = threading.RLock()
        self._changed = threading.Condition(lock)
        self._hurried = threading.Condition(lock)  # apart, because each thread that wakes holds up the model

    @property
    def nbytes(self) -> int:
        return sum(map(len, list(self._messages)))

    @property
    def _sent(self) -> int:
        return self._dropped + len(self._messages)

    @property
    def spare_seconds(self) -> float:
        """How long a message can wait and still join the batch that is gathering."""
        return max(0.0, self._due - ENCODING_SECONDS - time.monotonic())

    def send(self, message: dict[str, Any]) -> None:
        text = json.dumps(message, separators=(",", ":"))
        with self._changed:
            self._messages.append(text)
            if message["type"] in URGENT:
                self._urgent = self._sent
                self._hurried.notify_all()
            self._changed.notify_all()

    def status(self, text: str, fraction: float = 0.0) -> None:
        if (shown := (text, int(fraction * 10))) != self._last_status:
            self._last_status = shown
            self.send({"type": "status", "text": text, "fraction": fraction})

    def pull(self, received: int, gather: float = 0) -> str:
        """A JSON list of the messages after the first `received`. They `gather` for some seconds first."""
        with self._changed:
            self._pulled = time.monotonic()
            if not self._dropped <= received <= self._sent:
                return json.dumps([{"type": "error", "text": "The connection was lost. Press Generate to run again."}])
            del self._messages[: received - self._dropped]
            self._dropped = received
            self._due = self._pulled + min(gather, POLL_SECONDS)
            self._hurried.wait_for(lambda: self._urgent > received, self._due - self._pulled)
            self._changed.wait_for(lambda: self._sent > received, POLL_SECONDS)
            return f"[{','.join(self._messages[received - self._dropped :])}]"

    @contextlib.contextmanager
    def while_pulled(self) -> Iterator[None]:
        """Stop the task if its page falls silent. A cut network closes no connection, so nothing else would."""
        ended = threading.Event()

        def watch() -> None:
            while not ended.wait(SILENT_SECONDS / 3):
                if time.monotonic() - self._pulled > SILENT_SECONDS:
                    return self.stop()

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    def set_ratio(self, ratio: float) -> None:
        with self._changed:
            self.controls.ratio = ratio

    def stop(self) -> None:
        with self._changed:
            self.controls.stop()

    def move_controls(self, controls: Controls) -> None:
        """Carry the state over to other cells, and leave the old ones alone from now on."""
        with self._changed:
            controls.reset()
            controls.ratio = self.controls.ratio
            if self.controls.stopped:
                controls.stop()
            self.controls = controls
