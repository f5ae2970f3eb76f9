"""Continuous batching: runs join when a slot is free, and all their lanes share each decoding step.

A run is either decoding or preparing: prefilling its context, compressing it or growing its caches. Preparation goes in
small steps. One that takes long shares the time equally with the decoding and the other preparations.
"""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from kvdemo.cache.memory import Arena, Lease, Memory
from kvdemo.engine.controls import Stopped
from kvdemo.engine.decode import Run
from kvdemo.engine.model_runner import Forward
from kvdemo.engine.peak_bytes import cache_bytes, working_bytes
from kvdemo.engine.report_builder import Answered, last_event
from kvdemo.errors import RequestError
from kvdemo.models.model import Model
from kvdemo.schema.events import Event
from kvdemo.steps import Steps, finish

Outcome = tuple[Run, Event | Answered | Exception]  # Finished, Answered or an exception is a run's last

SLICE_SECONDS = 0.05  # `step` returns after preparing for this long, so that its caller can add runs
SERVER_PATIENCE = 0.25  # seconds for which a visitor's prefill may hold up the others' next token


@dataclass
class _Preparation:
    steps: Steps[None]
    seconds: float = 0.0  # spent on it so far


class Scheduler:
    def __init__(self, model: Model, slots: int = 1, memory: int | None = None, patience: float = 1.0) -> None:
        """With `memory`, keys and values live in one static block of that many bytes.

        A preparation may hold up the others for `patience` seconds before it has to share the time.
        """
        self.model, self._patience = model, patience
        self.slots = slots if model.decoder.mixes_requests else 1
        self.arena = Arena(memory, model.decoder.device) if memory else None
        self._waiting: deque[Run] = deque()
        self._preparing: dict[Run, _Preparation] = {}
        self._decoding: list[Run] = []
        self._leases: dict[Run, Lease] = {}
        self._working: dict[Run, int] = {}  # the working memory of runs that have no token yet
        self._forward: Forward | None = None
        self._owed_to_decoding = 0.0  # seconds

    def __len__(self) -> int:
        return len(self._waiting) + len(self._preparing) + len(self._decoding)

    def add(self, run: Run) -> None:
        if self.arena and (needed := cache_bytes(self.model, run.plan)) > len(self.arena.block):
            budget = len(self.arena.block)
            raise RequestError(
                f"The request needs {needed / 1e6:,.1f} MB of cache; the budget is {budget / 1e6:,.1f} MB."
            )
        self._waiting.append(run)

    @torch.inference_mode()
    def step(self) -> Iterator[Outcome]:
        """Prepare for a moment, and if it is their turn, give every decoding run one token."""
        yield from self._end_finished()
        yield from self._prepare()
        yield from self._end_finished()
        for run in list(self._decoding):
            if steps := run.preparation():
                self._decoding.remove(run)
                self._preparing[run], self._forward = _Preparation(steps), None
        all_long = all(preparation.seconds >= self._patience for preparation in self._preparing.values())
        if not self._preparing or (all_long and self._owed_to_decoding > 0):
            yield from self._decode()
            yield from self._end_finished()

    def _admit(self) -> None:
        while self._waiting and len(self._preparing) + len(self._decoding) < self.slots:
            run, memory = self._waiting[0], Memory(self.model.decoder.device)
            if self.arena:  # working memory comes on top of the block, and is held to the same size
                working = working_bytes(self.model, run.plan)
                if self._working and working + sum(self._working.values()) > len(self.arena.block):
                    return
                if not (lease := self.arena.lease(cache_bytes(self.model, run.plan))):
                    return
                memory = self._leases[run] = lease
                self._working[run] = working
            self._preparing[self._waiting.popleft()] = _Preparation(run.start(memory))

    def _prepare(self) -> Iterator[Outcome]:
        deadline = time.perf_counter() + SLICE_SECONDS
        self._admit()
        while self._preparing and time.perf_counter() < deadline:
            run = min(self._preparing, key=self._priority)
            preparation = self._preparing[run]
            sharing = preparation.seconds >= self._patience and bool(self._decoding)
            if run.controls.stopped or (sharing and self._owed_to_decoding > 0):
                return
            began, event = time.perf_counter(), None
            try:
                event = next(preparation.steps)
            except StopIteration:
                del self._preparing[run]
                self._working.pop(run, None)
                self._decoding.append(run)
                self._admit()
            except Exception as error:  # one run's failure is its own
                yield self._end(run, error)
            seconds = time.perf_counter() - began
            preparation.seconds += seconds
            self._owed_to_decoding = self._owed_to_decoding + seconds if sharing else 0.0
            if event is not None:
                yield run, event

    def _priority(self, run: Run) -> tuple[bool, float]:
        """New preparations go first, the shortest prompt ahead. Long ones take turns."""
        seconds = self._preparing[run].seconds
        return (False, run.plan.prompt.length) if seconds < self._patience else (True, seconds)

    def _end_finished(self) -> Iterator[Outcome]:
        """A long context's report takes several steps' time, so the last tokens have gone out before it."""
        stopped = [run for run in (*self._waiting, *self._preparing, *self._decoding) if run.controls.stopped]
        for run in dict.fromkeys(stopped + [run for run in self._decoding if not run.running]):
            last: Event | Answered | Exception = Stopped("Stopped before the first token.")
            if run.index:
                try:
                    run.stop()
                    last = last_event(run)
                except Exception as error:
                    last = error
            yield self._end(run, last)

    def _decode(self) -> Iterator[Outcome]:
        if not (runs := list(self._decoding)):
            return
        began = time.perf_counter()
        try:
            feeds = [run.feed() for run in runs]
            if not (self._forward and self._forward.fits(feeds)):
                self._forward = None  # its buffers go first
                self._forward = Forward(self.model.decoder, feeds)
            outputs = finish(self._forward.run(feeds))
        except Exception as error:
            yield from [self._end(run, error) for run in runs]
            return
        outcomes: list[Outcome] = []
        for run, output in zip(runs, outputs, strict=True):
            try:
                outcomes.append((run, run.advance(output)))
                run.timing.add_step(
                    time.perf_counter() - began, output.source.mode, output.source.kernel, len(runs) - 1
                )
            except Exception as error:
                outcomes.append(self._end(run, error))
        self._owed_to_decoding -= time.perf_counter() - began
        yield from outcomes

    def _end(self, run: Run, last: Event | Answered | Exception) -> Outcome:
        for runs in (self._waiting, self._decoding):
            if run in runs:
                runs.remove(run)
        self._preparing.pop(run, None)
        self._working.pop(run, None)
        if self.arena and run in self._leases:
            self.arena.release(self._leases.pop(run))
            run.context = None  # it lay in the lease
        self._forward = None
        run.release()
        return run, last


def run_alone(run: Run) -> Iterator[Event | None]:
    """A run's events, with None wherever it can pause."""
    scheduler = Scheduler(run.model)
    scheduler.add(run)
    while scheduler:
        for _, event in scheduler.step():
            if isinstance(event, Exception):
                raise event
            assert not isinstance(event, Answered)
            yield event
        yield None


def stream_run(run: Run) -> Iterator[Event]:
    return (event for event in run_alone(run) if event is not None)


def stream_together(scheduler: Scheduler, runs: Iterable[Run]) -> Iterator[tuple[Run, Event | Answered]]:
    """The events of runs that share each decoding step. One's failure ends all."""
    for run in runs:
        scheduler.add(run)
    while scheduler:
        for run, event in scheduler.step():
            if isinstance(event, Exception):
                raise event
            yield run, event
