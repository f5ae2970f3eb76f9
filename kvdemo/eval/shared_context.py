"""Any number of lanes over one prefill."""

from collections.abc import Iterator
from typing import Any

import torch

from kvdemo.cache.allocator import Memory
from kvdemo.engine.analysis import Context, analyse
from kvdemo.engine.controls import Controls
from kvdemo.engine.generation import Run
from kvdemo.engine.plan import Plan, check_lanes, resolve_lane
from kvdemo.engine.scheduler import run_alone
from kvdemo.models.model import Model
from kvdemo.schema.events import Finished
from kvdemo.schema.lane import Lane
from kvdemo.schema.report import Report
from kvdemo.steps import Steps


class SharedContext:
    def __init__(self, model: Model, plan: Plan, lanes: list[Lane], controls: Controls | None = None) -> None:
        """`lanes` are all that will be run, more than a request holds if need be."""
        self._model, self._plan, self._controls = model, plan, controls or Controls()
        resolved = list(map(resolve_lane, lanes))
        check_lanes(model, plan.prompt, resolved)
        self._recipes = [lane.recipe for lane in resolved]
        self._context: Context | None = None

    @torch.inference_mode()
    def read(self) -> Steps[Context]:
        """The prefill, unless it is done. `reader` can then run the model behind it."""
        if not self._context:
            steps = analyse(self._model, self._plan, self._recipes, Memory(self._model.decoder.device), self._controls)
            self._context, self.reader = yield from self._controls.guard(steps)
        return self._context

    def run(self, lanes: list[Lane], **changes: Any) -> Steps[Report]:
        context = yield from self.read()
        for event in run_alone(Run(self._model, self._plan.vary(lanes=lanes, **changes), context=context)):
            if isinstance(event, Finished):
                report = event.report
            self._controls.check()
            yield
        return report


def in_groups(lanes: list[Lane], size: int) -> Iterator[list[Lane]]:
    return (lanes[first : first + size] for first in range(0, len(lanes), size))
