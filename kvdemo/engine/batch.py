"""Continuous batching: runs join when a slot is free, and all their lanes share each decoding step."""

import time
from collections import deque
from collections.abc import Iterator

import torch

from kvdemo.cache.memory import Arena, Memory, Slot
from kvdemo.engine.controls import Stopped
from kvdemo.engine.footprint import run_room
from kvdemo.engine.forward import Forward
from kvdemo.engine.run import Run
from kvdemo.errors import RequestError
from kvdemo.events import Event, Finished
from kvdemo.models.model import Model

Outcome = tuple[Run, Event | Exception]  # Finished or an exception is a run's last


class Batch:
    def __init__(self, model: Model, slots: int = 1, memory: int | None = None, patience: float | None = None) -> None:
        """With `memory`, keys and values live in one static block of that many bytes.

        A prefill holds up the others' decoding for at most `patience` seconds at a time; None lets it finish.
        """
        self.model, self.slots, self._patience = model, slots, patience
        self.arena = Arena(memory, model.decoder.device) if memory else None
        self.waiting: deque[Run] = deque()
        self.decoding: list[Run] = []
        self._starting: dict[Run, Iterator[Event]] = {}
        self._leases: dict[Run, Slot] = {}
        self._forward: Forward | None = None

    def __len__(self) -> int:
        return len(self.waiting) + len(self._starting) + len(self.decoding)

    def add(self, run: Run) -> None:
        if self.arena and (room := run_room(self.model, run.job)) > len(self.arena.block):
            budget = len(self.arena.block)
            raise RequestError(
                f"The request needs {room / 1e6:,.1f} MB of cache; the budget is {budget / 1e6:,.1f} MB."
            )
        self.waiting.append(run)

    @torch.inference_mode()
    def step(self) -> Iterator[Outcome]:
        """Admit what fits, work on prefills, then give every decoding run one token."""
        yield from self._admit()
        yield from self._start()
        yield from self._finish()
        yield from self._decode()
        yield from self._finish()

    def _admit(self) -> Iterator[Outcome]:
        for run in [run for run in self.waiting if run.controls.stopped]:
            self.waiting.remove(run)
            yield run, Stopped("Stopped before the first token.")
        while self.waiting and len(self._starting) + len(self.decoding) < self.slots:
            run, memory = self.waiting[0], Memory(self.model.decoder.device)
            if self.arena:
                if not (slot := self.arena.lease(run_room(self.model, run.job))):
                    return
                memory = self._leases[run] = slot
            self._starting[self.waiting.popleft()] = run.start(memory)

    def _start(self) -> Iterator[Outcome]:
        began = time.perf_counter()
        # Shortest first, so that a long context keeps nobody waiting.
        for run in sorted(self._starting, key=lambda run: 0 if run.controls.stopped else run.job.prompt.length):
            try:
                for event in self._starting[run]:
                    yield run, event
                    if self._patience is not None and time.perf_counter() - began > self._patience and not run.index:
                        return
            except Exception as error:  # one run's failure is its own
                yield self._end(run, error)
                continue
            del self._starting[run]
            self.decoding.append(run)

    def _finish(self) -> Iterator[Outcome]:
        """A long context's report takes several steps' time, so the last tokens have gone out before it."""
        for run in [run for run in self.decoding if run.controls.stopped or not run.running]:
            last: Event | Exception
            try:
                run.stop()
                last = Finished(run.report())
            except Exception as error:
                last = error
            yield self._end(run, last)

    def _decode(self) -> Iterator[Outcome]:
        feeds = {}
        for run in list(self.decoding):
            try:
                feeds[run] = run.feed()
            except Exception as error:
                yield self._end(run, error)
        if not feeds:
            return
        try:
            if not (self._forward and self._forward.fits(list(feeds.values()))):
                self._forward = Forward(self.model.decoder, list(feeds.values()))
            mode, logits = self._forward, self._forward(list(feeds.values()))
        except Exception as error:
            yield from [self._end(run, error) for run in feeds]
            return
        outcomes: list[Outcome] = []
        for run, own in zip(feeds, logits.split([len(feed.tokens) for feed in feeds.values()]), strict=True):
            run.note_step(mode.mode, len(feeds) - 1)
            try:
                outcomes.append((run, run.advance(own)))
            except Exception as error:
                outcomes.append(self._end(run, error))
        yield from outcomes

    def _end(self, run: Run, last: Event | Exception) -> Outcome:
        self._starting.pop(run, None)
        if run in self.decoding:
            self.decoding.remove(run)
        if self.arena and run in self._leases:
            self.arena.release(self._leases.pop(run))
            run.context = None  # it lay in the slot
        self._forward = None
        run.release()
        return run, last


def stream_run(run: Run) -> Iterator[Event]:
    """Drive one run alone."""
    batch = Batch(run.model)
    batch.add(run)
    while batch:
        for _, event in batch.step():
            if isinstance(event, Exception):
                raise event
            yield event
