"""Any number of lanes over one prefill."""

from collections.abc import Generator, Iterator
from typing import Any

import torch

from kvdemo.cache.memory import Memory
from kvdemo.engine.api import final_report
from kvdemo.engine.batch import stream_run
from kvdemo.engine.context import Context, prefill
from kvdemo.engine.controls import Controls
from kvdemo.engine.prompt import Job
from kvdemo.engine.run import Run
from kvdemo.events import Progress
from kvdemo.models.model import Model
from kvdemo.report import Report
from kvdemo.request import Lane


class SharedContext:
    def __init__(self, model: Model, job: Job, lanes: list[Lane], controls: Controls | None = None) -> None:
        """`lanes` are all that will be run, more than a request holds if need be."""
        self._model, self._job, self._controls = model, job, controls
        self._strategies = [lane.build() for lane in [Lane("full"), *lanes]]
        for strategy in self._strategies:
            strategy.check(model.geometry, len(job.prompt.context), model.max_positions, bool(model.decoder.rotary))
        self.context: Context | None = None

    @torch.inference_mode()
    def read(self) -> Generator[Progress, None, None]:
        memory, controls = Memory(self._model.decoder.device), self._controls or Controls()
        self.context, self.reader = yield from prefill(self._model, self._job, self._strategies, memory, controls)

    def run(self, lanes: list[Lane], **changes: Any) -> Report:
        if not self.context:
            list(self.read())
        job = Job(self._job.request.replace(lanes=lanes, **changes), self._job.prompt)
        report = final_report(stream_run(Run(self._model, job, self._controls, context=self.context)))
        if self._controls:
            self._controls.check()
        return report


def in_groups(lanes: list[Lane], size: int) -> Iterator[list[Lane]]:
    return (lanes[first : first + size] for first in range(0, len(lanes), size))
