"""Tasks on ZeroGPU, where each call runs in a forked worker and is charged to the visitor's quota.

No cache outlives its call. Moving a context out of the worker and back would take longer than the GPU needs to read it
again: for SmolLM2-1.7B, 200 kB against 3 billion operations for each token.
"""

import contextlib
import functools
import html
import logging
import math
import multiprocessing
import os
import re
import time
from collections.abc import Hashable, Iterator, MutableSequence, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import gradio as gr
import psutil
import spaces

from kvdemo.engine.controls import Controls, Stopped
from kvdemo.engine.decode import Run
from kvdemo.engine.scheduler import stream_run
from kvdemo.errors import KVDemoError, RequestError, explain
from kvdemo.limits import megabytes
from kvdemo.models.load import load_model, precision_of
from kvdemo.models.model import Model
from kvdemo.schema.events import Finished, Notify
from kvdemo.schema.report import Report
from kvdemo.server.hosts import before_fork
from kvdemo.server.hosts.gpu_time import CostModel, Observed
from kvdemo.server.hosts.host import TokenExpired
from kvdemo.server.sessions.sessions import Session
from kvdemo.server.sessions.stream import Stream
from kvdemo.server.tasks.gpu_pace import START_SECONDS
from kvdemo.server.tasks.queue import TaskQueue
from kvdemo.server.tasks.slider_runs import BackgroundControls, SliderRun
from kvdemo.server.tasks.task import Results, Task

SEATS = 4
OURS = "kvdemo"  # the title of errors that are already worded
_BUSY_OR_RUNS = re.compile("(?P<busy>No GPU was available)|runs limit")  # ZeroGPU titles both "quota exceeded"
LAST_SECONDS = 1  # of a call, in which no slider run goes on


@dataclass(frozen=True)
class _Call:
    """What a worker is sent."""

    model: str
    task: Task
    seat: int
    seconds: int
    slider_bytes: int  # the memory for slider runs, or 0 for none
    ports: frozenset[int] = field(default_factory=lambda: _listening_ports())  # the server's


class ZeroGPUHost:
    metered = True

    def __init__(self, names: Sequence[str]) -> None:
        """Made at import: only weights placed by then reach the GPU, and only memory shared by then a worker."""
        self.queue = TaskQueue(SEATS, megabytes("KVDEMO_RUN_MB", 24000))
        self.precisions = [precision_of()]
        self._cells = cast(MutableSequence[float], multiprocessing.RawArray("d", 2 * SEATS))
        self._models: dict[str, Model | str] = {}
        for name in names:
            try:
                self._models[name] = load_model(name)
            except KVDemoError as error:  # the other models still work
                logging.getLogger(__name__).error("%s", error)
                self._models[name] = str(error)
        before_fork.prepare([model for model in self._models.values() if isinstance(model, Model)])

        self._costs, self._forked_at = CostModel(), math.nan
        os.register_at_fork(after_in_child=lambda: setattr(self, "_forked_at", time.monotonic()))

        def on_gpu(call: _Call) -> Iterator[Any]:
            began, self._forked_at = self._forked_at, math.nan
            if math.isnan(began):  # the worker has served an earlier call
                began = time.monotonic()
            else:
                _release_connections(call.ports)
                yield Observed({"start": START_SECONDS}, {"start": time.monotonic() - began})
            try:
                yield from _in_worker(self.model(call.model), call, Controls(self._cells, 2 * call.seat), began)
            except Stopped:
                return  # an exception would cost the worker
            except Exception as error:
                raise gr.Error(explain(error), title=OURS) from error

        self._on_gpu = spaces.GPU(duration=lambda call: call.seconds)(on_gpu)

    def loaded(self, name: str, dtype: str | None = None) -> Model | None:
        return self.model(name, None, dtype)

    def model(self, name: str, notify: Notify | None = None, dtype: str | None = None) -> Model:
        if isinstance(model := self._models[name], str):
            raise KVDemoError(model)
        if dtype not in (None, model.precision):
            raise RequestError(f"This server runs its models in {model.precision} only, not in {dtype}.")
        return model

    def check(self, model: Model, task: Task, session: Session) -> None:
        self._costs.seconds(model, task)

    def group(self, model: Model) -> Hashable:
        return None  # each call has a GPU slice of its own

    def tidy(self) -> None:
        """Caches live and die with the workers."""

    def perform(self, model: Model, task: Task, stream: Stream, seat: int, session: Session) -> Results:
        seconds = self._costs.seconds(model, task)
        extras = dict.fromkeys([self._costs.slider_runs_seconds(model, task, seconds), 0])
        stream.move_controls(Controls(self._cells, 2 * seat))
        try:
            for extra in extras:
                stream.status(f"Asking for {seconds + extra} s of GPU time")
                memory = task.admitted_bytes(model, self.queue.share) if extra else 0
                try:
                    yield from self._call(model, _Call(model.name, task, seat, seconds + extra, memory))
                    return
                except gr.Error as error:  # the quota is checked before any work, so nothing is done twice
                    if not (extra and _is_about_quota(error)):
                        raise _reworded(error) from None
        finally:
            stream.move_controls(Controls())  # the seat's cells go to the next visitor

    def _call(self, model: Model, call: _Call) -> Results:
        began, finished = time.monotonic(), False
        try:
            with contextlib.closing(self._on_gpu(call)) as results:
                for result in results:
                    if isinstance(result, Observed):
                        self._costs.learn(model, result)
                    else:
                        finished |= isinstance(result, Finished)
                        yield result
        except gr.Error as error:
            if "aborted" not in str(error.message) or time.monotonic() - began < call.seconds:
                raise
            if not finished:  # it ran out of time, and nobody knows in which stage
                guessed = call.task.gpu_seconds(model)
                doubled = {stage: 2 * estimate for stage, estimate in self._costs.corrected(model, guessed).items()}
                self._costs.learn(model, Observed(guessed, doubled))
                raise

    def idle_slider_runs(
        self, model: Model, task: Task, shown: Report, stream: Stream, session: Session
    ) -> Iterator[SliderRun]:
        """None: each would cost a call of its own."""
        return iter(())


def _listening_ports() -> frozenset[int]:
    return frozenset(one.laddr.port for one in psutil.Process().net_connections() if one.status == psutil.CONN_LISTEN)


def _release_connections(ports: frozenset[int]) -> None:
    """In a new worker. While it holds a connection, the browser does not see the server close it, and sends into it.

    `spaces` closes those that it listed before the fork, and so misses any that the server accepted in between.
    """
    held = psutil.Process().net_connections()
    with open(os.devnull, "rb") as nothing:
        for connection in held:
            if connection.laddr.port in ports:
                os.dup2(nothing.fileno(), connection.fd)  # if it were closed, its object might later close another file


def _in_worker(model: Model, call: _Call, controls: Controls, began: float) -> Iterator[Any]:
    """The task's results, and what the main process should learn."""
    return filter(None, call.task.perform(model, controls, None, functools.partial(_answer, call, controls, began)))


def _answer(call: _Call, controls: Controls, began: float, run: Run) -> Iterator[Any]:
    """The run, and then as many of the task's slider runs as fit into the call."""
    model, task = run.model, call.task
    for event in stream_run(run):
        if isinstance(event, Finished):  # this comes first, as the page may ask its next question as soon as it ends
            yield Observed.of_run(task.gpu_seconds(model), event.report)
        yield event
    assert isinstance(event, Finished) and run.context
    deadline = began + call.seconds - LAST_SECONDS
    until_deadline = BackgroundControls(lambda: controls.stopped or time.monotonic() >= deadline)
    missing = task.slider_runs.missing(event.report, controls.ratio) if task.slider_runs and call.slider_bytes else []
    timing = event.report.timing
    each = timing["first_token_s"] - timing["prefill_s"] + timing["decode_s"]
    while missing and task.slider_runs:
        # A batch that the deadline cuts short is lost whole.
        fitting = max(1, int((deadline - time.monotonic()) / each))
        batch = task.slider_runs.next_batch(model, missing[:fitting], call.slider_bytes)
        yield from batch.answer(model, run.context, until_deadline)
        del missing[: len(batch.ratios)]


def _is_about_quota(error: gr.Error) -> bool:
    """Whether a shorter call might be admitted."""
    return "illegal duration" in error.title or ("quota" in error.title and not _BUSY_OR_RUNS.search(error.message))


def _reworded(error: gr.Error) -> KVDemoError:
    text = str(error.message)
    if error.title == OURS:
        return KVDemoError(text)
    text = html.unescape(re.sub(r"<[^>]*>", "", text)).strip().rstrip(".")
    if "Expired" in text:
        return TokenExpired("The request waited so long that its token for the GPU quota expired. Send it again.")
    if "illegal duration" in error.title:
        advice = "Shorten the context, ask for fewer new tokens or lanes, or sign in to Hugging Face for more."
        return KVDemoError(f"The request needs more GPU time than you can get in one call. {advice}")
    if other := _BUSY_OR_RUNS.search(text):
        if other["busy"]:
            return KVDemoError("All of ZeroGPU's GPUs are busy. Try again in a moment.")
        advice = "Sign in to Hugging Face for more, wait, or run kvdemo locally."
        return KVDemoError(f"ZeroGPU limits the number of runs as well as their time, and yours are used up. {advice}")
    if _is_about_quota(error):
        advice = "Sign in to Hugging Face for more, wait, or run kvdemo locally."
        return KVDemoError(f"The GPU quota is spent. {advice} ({text}.)")
    if "aborted" in text:
        advice = "Try again, with fewer new tokens if it happens twice."
        return KVDemoError(f"The GPU worker was stopped before it finished. {advice}")
    return KVDemoError(f"The GPU could not run this ({text}). Try again in a moment.")
