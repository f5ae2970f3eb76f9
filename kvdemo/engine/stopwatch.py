"""Tells apart the time of each piece of work that lanes share, so that each lane can be charged for what it used."""

import time
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import torch

from kvdemo.engine.timer import wait_for
from kvdemo.steps import Steps, T

PREFILL = "prefill"


class Stopwatch:
    """Work inside other work counts only for itself: the probes that a scorer asks for are not the scorer's time."""

    def __init__(self, device: torch.device | None = None) -> None:
        """Without a device it is off, since it has to wait for a GPU at each change of work."""
        self.seconds = defaultdict[Hashable, float](float)
        self._device, self._since, self._open = device, 0.0, list[Hashable]()

    @contextmanager
    def timing(self, work: Hashable) -> Iterator[None]:
        self._lap()
        self._open.append(work)
        try:
            yield
        finally:
            self._lap()
            self._open.pop()

    def timed(self, work: Hashable, steps: Steps[T]) -> Steps[T]:
        """The same steps. Their pauses do not count."""
        return self._timed(work, steps) if self._device else steps

    def _timed(self, work: Hashable, steps: Steps[T]) -> Steps[T]:
        while True:
            try:
                with self.timing(work):
                    event = next(steps)
            except StopIteration as end:
                return end.value
            yield event

    def _lap(self) -> None:
        if self._device:
            wait_for(self._device)
            before, self._since = self._since, time.perf_counter()
            if self._open:
                self.seconds[self._open[-1]] += self._since - before
