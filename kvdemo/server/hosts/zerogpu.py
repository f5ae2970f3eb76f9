"""Tasks on ZeroGPU, where each call runs in a forked worker and is charged to the visitor's quota."""

import contextlib
import html
import logging
import multiprocessing
import pickle
import re
import time
from collections.abc import Hashable, Iterator, MutableSequence, Sequence
from typing import cast

import gradio as gr
import spaces

from kvdemo.engine.controls import Controls, Stopped
from kvdemo.engine.generation import Run
from kvdemo.engine.scheduler import stream_run
from kvdemo.errors import KVDemoError, RequestError, explain
from kvdemo.limits import megabytes
from kvdemo.models.hub import Notify
from kvdemo.models.load import load_model
from kvdemo.models.model import Model
from kvdemo.schema.events import Finished
from kvdemo.schema.report import Report
from kvdemo.server.hosts.gpu_time import MOST_SECONDS, ladder_allowances, task_seconds
from kvdemo.server.sessions.packed_context import PackedContext
from kvdemo.server.sessions.sessions import Session, memory_budget
from kvdemo.server.sessions.stream import Stream
from kvdemo.server.tasks.ladder import BackgroundControls, Rung
from kvdemo.server.tasks.queue import TaskQueue
from kvdemo.server.tasks.task import Result, Results, Task

SEATS = 4
OURS = "kvdemo"  # the title of errors that are already worded


class ZeroGPUHost:
    metered = True

    def __init__(self, names: Sequence[str]) -> None:
        """Made at import: only weights placed by then reach the GPU, and only memory shared by then a worker."""
        self.queue = TaskQueue(SEATS, megabytes("KVDEMO_RUN_MB", 24000))
        self._cells = cast(MutableSequence[float], multiprocessing.RawArray("d", 2 * SEATS))
        self._models: dict[str, Model | str] = {}
        for name in names:
            try:
                self._models[name] = load_model(name)
            except KVDemoError as error:  # the other models still work
                logging.getLogger(__name__).error("%s", error)
                self._models[name] = str(error)

        def seconds(name: str, task: Task, context: PackedContext | None, seat: int, ladder_seconds: int) -> int:
            return task_seconds(self.model(name), task, context) + ladder_seconds

        def on_gpu(
            name: str, task: Task, context: PackedContext | None, seat: int, ladder_seconds: int
        ) -> Iterator[Result | PackedContext]:
            try:
                yield from _in_worker(self.model(name), task, context, Controls(self._cells, 2 * seat), ladder_seconds)
            except Stopped:
                return  # an exception would cost the worker
            except Exception as error:
                raise gr.Error(explain(error), title=OURS) from error

        self._on_gpu = spaces.GPU(duration=seconds)(on_gpu)

    def loaded(self, name: str) -> Model | None:
        return self.model(name)

    def model(self, name: str, notify: Notify | None = None) -> Model:
        if isinstance(model := self._models[name], str):
            raise KVDemoError(model)
        return model

    def group(self, model: Model, task: Task) -> Hashable:
        return None  # each call has a GPU slice of its own

    def tidy(self) -> None:
        """Caches live and die with the workers, and a packed context is plain bytes."""

    def perform(self, model: Model, task: Task, stream: Stream, seat: int, session: Session) -> Results:
        held = session.context if task.drawn else None
        context = held if isinstance(held, PackedContext) and held.serves(model, task.plan) else None
        if (seconds := task_seconds(model, task, context)) > MOST_SECONDS:
            raise RequestError(
                f"The request may take {seconds} s of GPU time, and one call gets at most {MOST_SECONDS}. "
                "Ask for fewer new tokens or lanes, or shorten the context."
            )
        allowances = ladder_allowances(model, task, context)
        stream.move_controls(Controls(self._cells, 2 * seat))
        try:
            for ladder_seconds in allowances:
                stream.status(f"Asking for {seconds + ladder_seconds} s of GPU time")
                try:
                    with contextlib.closing(self._on_gpu(model.name, task, context, seat, ladder_seconds)) as results:
                        for result in results:
                            if isinstance(result, PackedContext):
                                session.context = result
                            else:
                                yield result
                    return
                except gr.Error as error:  # the quota is checked before any work, so nothing is done twice
                    if not _is_about_quota(error) or ladder_seconds == allowances[-1]:
                        raise KVDemoError(_advise(error)) from None
        finally:
            stream.move_controls(Controls())  # the seat's cells go to the next visitor

    def idle_rungs(self, model: Model, task: Task, shown: Report, stream: Stream, session: Session) -> Iterator[Rung]:
        """None: each would cost a call of its own."""
        return iter(())


def _in_worker(
    model: Model, task: Task, context: PackedContext | None, controls: Controls, ladder_seconds: int
) -> Iterator[Result | PackedContext]:
    """The task, and then as many rungs of its ladder as fit into `ladder_seconds`."""
    if task.kind != "run":
        yield from filter(None, task.run_study(model, controls))
        return
    run = task.open_run(model, controls, context.unpack() if context else None)
    holds_news = not context or any(map(context.lacks_refit, task.plan.lanes))
    for event in stream_run(run):
        if isinstance(event, Finished) and task.drawn and holds_news:
            yield from _packed(run)  # first, because the page may ask its next question as soon as this one ends
        yield event
    assert isinstance(event, Finished) and run.context
    deadline = time.monotonic() + ladder_seconds
    until_deadline = BackgroundControls(lambda: controls.stopped or time.monotonic() >= deadline)
    if task.ladder:
        for ratio in task.ladder.missing(event.report, controls.ratio):
            yield task.ladder.answer(model, run.context, ratio, until_deadline)


def _packed(run: Run) -> Iterator[PackedContext]:
    """The run's context, unless no session could hold it, or it has a plug-in's rewriter that cannot be pickled."""
    if run.context and run.context.nbytes <= memory_budget():
        with contextlib.suppress(pickle.PicklingError):
            yield PackedContext.of(run.context, run.plan)


def _is_about_quota(error: gr.Error) -> bool:
    return "quota" in error.title.lower()


def _advise(error: gr.Error) -> str:
    text = str(error.message)
    if error.title == OURS:
        return text
    text = html.unescape(re.sub(r"<[^>]*>", "", text)).strip().rstrip(".")
    if _is_about_quota(error):
        return f"The GPU quota is spent. Sign in to Hugging Face for more, wait, or run kvdemo locally. ({text}.)"
    if "aborted" in text:
        return "The GPU worker was stopped before it finished. Try again, with fewer new tokens if it happens twice."
    return f"The GPU could not run this ({text}). Try again in a moment."
