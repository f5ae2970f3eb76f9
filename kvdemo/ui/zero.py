"""Tasks on ZeroGPU, where each call runs in a forked worker and is charged to the visitor's quota."""

import html
import logging
import multiprocessing
import re
from collections.abc import Hashable, Iterator, MutableSequence, Sequence
from typing import cast

import gradio as gr
import spaces

from kvdemo.engine.controls import Controls, Stopped
from kvdemo.engine.shelf import megabytes
from kvdemo.errors import KVDemoError, RequestError, explain
from kvdemo.models.hub import Notify
from kvdemo.models.model import Model, load_model
from kvdemo.ui.channel import Channel
from kvdemo.ui.line import Line
from kvdemo.ui.tasks import Result, Task
from kvdemo.ui.visitors import Visit

SEATS = 4
MOST_SECONDS = 120
OURS = "kvdemo"  # the title of errors that are already worded


class ZeroHost:
    metered = True

    def __init__(self, names: Sequence[str]) -> None:
        """Made at import: only weights placed by then reach the GPU, and only memory shared by then a worker."""
        self.line = Line(SEATS, megabytes("KVDEMO_RUN_MB", 24000))
        self._cells = cast(MutableSequence[float], multiprocessing.RawArray("d", 2 * SEATS))
        self._models: dict[str, Model | str] = {}
        for name in names:
            try:
                self._models[name] = load_model(name)
            except KVDemoError as error:  # the other models still work
                logging.getLogger(__name__).error("%s", error)
                self._models[name] = str(error)

        def seconds(name: str, task: Task, seat: int) -> int:
            return task.gpu_seconds(self.model(name))

        def on_gpu(name: str, task: Task, seat: int) -> Iterator[Result]:
            try:
                yield from task.perform(self.model(name), Controls(self._cells, 2 * seat))
            except Stopped:
                return  # an exception would cost the worker
            except Exception as error:
                raise gr.Error(explain(error), title=OURS) from error

        self._on_gpu = spaces.GPU(duration=seconds)(on_gpu)

    def model(self, name: str, notify: Notify | None = None) -> Model:
        if isinstance(model := self._models[name], str):
            raise KVDemoError(model)
        return model

    def group(self, model: Model, task: Task) -> Hashable:
        return None  # each call has a GPU slice of its own

    def tidy(self) -> None:
        """Caches live and die with the workers."""

    def perform(self, model: Model, task: Task, channel: Channel, seat: int, visit: Visit) -> Iterator[Result]:
        if (seconds := task.gpu_seconds(model)) > MOST_SECONDS:
            raise RequestError(
                f"The request may take {seconds} s of GPU time, and one call gets at most {MOST_SECONDS}. "
                "Ask for fewer new tokens or lanes, or shorten the context."
            )
        channel.status(f"Asking for {seconds} s of GPU time")
        channel.move_controls(Controls(self._cells, 2 * seat))
        try:
            yield from self._on_gpu(model.name, task, seat)
        except gr.Error as error:
            raise KVDemoError(_advise(error)) from None
        finally:
            channel.move_controls(Controls())  # the seat's cells go to the next visitor


def _advise(error: gr.Error) -> str:
    text = str(error.message)
    if error.title == OURS:
        return text
    text = html.unescape(re.sub(r"<[^>]*>", "", text)).strip().rstrip(".")
    if "quota" in error.title.lower():
        return f"The GPU quota is spent. Sign in to Hugging Face for more, wait, or run kvdemo locally. ({text}.)"
    if "aborted" in text:
        return "The GPU worker was stopped before it finished. Try again, with fewer new tokens if it happens twice."
    return f"The GPU could not run this ({text}). Try again in a moment."
