"""The one thread that computes for a server. Its jobs take turns, and their runs share each decoding step."""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from kvdemo.engine.decode import Run
from kvdemo.engine.report_builder import Answered
from kvdemo.engine.scheduler import SERVER_PATIENCE, Scheduler
from kvdemo.kernels.thread_teams import work_alone
from kvdemo.models.model import Model
from kvdemo.schema.events import Event, Finished
from kvdemo.steps import Steps, T


@dataclass
class _Listener:
    hear: Callable[[Event | Answered], None]
    last: Finished | Answered | Exception | None = None


class EngineThread:
    """A job is a generator that pauses often. In each round the jobs go on to their next pause, and then the runs
    that they have handed to `answer` take a step."""

    def __init__(self, slots: int) -> None:
        """It works on that many jobs at once. Any others wait, after their first step."""
        self._slots = slots
        self._thread = ThreadPoolExecutor(1, "kvdemo-engine")
        # Only that thread touches the rest.
        self._jobs: dict[Iterator[Any], Future[None]] = {}
        self._schedulers: dict[Model, Scheduler] = {}
        self._listeners: dict[Run, _Listener] = {}
        self._round_is_due = False

    def submit(self, job: Iterator[Any]) -> Future[None]:
        """The future ends with the job, and holds its failure. The job's first step is taken at once.

        The calling thread leaves the cores to the engine, and does its own small sums on one.
        """
        work_alone()
        ended = Future[None]()
        self._thread.submit(self._begin, job, ended)
        return ended

    def call(self, work: Callable[[], T]) -> T:
        """Wait for work that has no pauses. It holds up every job, so it must be short or give way by itself."""
        return self._thread.submit(work).result()

    def answer(self, run: Run, hear: Callable[[Event | Answered], None]) -> Steps[Finished | Answered]:
        """For a job to `yield from`. `hear` gets each of the run's events as it comes, and the last is returned."""
        if run.model not in self._schedulers:
            self._schedulers[run.model] = Scheduler(run.model, self._slots, patience=SERVER_PATIENCE)
        self._schedulers[run.model].add(run)
        listener = self._listeners[run] = _Listener(hear)
        while listener.last is None:
            yield
        if isinstance(listener.last, Exception):
            raise listener.last
        return listener.last

    def close(self) -> None:
        """Return once the thread has ended. Jobs that are unfinished stay so."""
        self._thread.shutdown(cancel_futures=True)

    def _begin(self, job: Iterator[Any], ended: Future[None]) -> None:
        self._jobs[job] = ended
        self._advance(job)
        self._plan_round()

    def _plan_round(self) -> None:
        """Each round queues behind whatever has been submitted meanwhile."""
        if self._jobs and not self._round_is_due:
            self._round_is_due = True
            self._thread.submit(self._round)

    def _round(self) -> None:
        self._round_is_due = False
        for job in list(itertools.islice(self._jobs, self._slots)):
            self._advance(job)
        for model in list(self._schedulers):
            self._step(model)
        self._plan_round()

    @torch.inference_mode()
    def _advance(self, job: Iterator[Any]) -> None:
        try:
            next(job)
        except StopIteration:
            self._jobs.pop(job).set_result(None)
        except Exception as error:  # one job's failure is its own
            self._jobs.pop(job).set_exception(error)

    def _step(self, model: Model) -> None:
        try:
            for run, event in self._schedulers[model].step():
                if not isinstance(event, Exception):
                    self._listeners[run].hear(event)
                if isinstance(event, Finished | Answered | Exception):
                    self._listeners.pop(run).last = event
        except Exception as error:  # it is no single run's failure, and none may be left waiting
            for run in self._runs_of(model):
                self._listeners.pop(run).last = error
        if not self._runs_of(model):
            del self._schedulers[model]  # so that the model can be unloaded

    def _runs_of(self, model: Model) -> list[Run]:
        return [run for run in self._listeners if run.model is model]
