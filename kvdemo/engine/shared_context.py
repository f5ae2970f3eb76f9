"""Any number of lanes over one prefill."""

import math
from collections.abc import Hashable, Iterator
from typing import Any, TypeVar

import torch

from kvdemo.cache.memory import Memory
from kvdemo.engine.analyse import prefill
from kvdemo.engine.context import Context, prefilled
from kvdemo.engine.controls import Controls
from kvdemo.engine.decode import Run
from kvdemo.engine.lane_plan import resolve_lane
from kvdemo.engine.peak_bytes import cache_bytes
from kvdemo.engine.plan import Plan, check_lanes
from kvdemo.engine.scheduler import Scheduler, run_alone, stream_together
from kvdemo.engine.stopwatch import PREFILL
from kvdemo.models.model import Model
from kvdemo.schema.events import Finished
from kvdemo.schema.lane import Lane
from kvdemo.schema.report import Report
from kvdemo.steps import Steps, finish

T = TypeVar("T")

ROWS_AT_ONCE = 64  # lanes × questions in one decoding step
FORKS_BYTES = 4 * 10**9  # their caches, if nothing were removed


class SharedContext:
    def __init__(
        self, model: Model, plan: Plan, lanes: list[Lane], controls: Controls | None = None, timed: bool = False
    ) -> None:
        """`lanes` are all that will be run, more than a request holds if need be. Only if `timed` does it know their
        `compress_seconds`.
        """
        self._timed = timed
        self._model, self._plan, self._controls = model, plan, controls or Controls()
        resolved = list(map(resolve_lane, lanes))
        check_lanes(model, plan.prompt, resolved)
        self._recipes = [lane.recipe for lane in resolved]
        self._context: Context | None = None

    @torch.inference_mode()
    def read(self) -> Steps[Context]:
        """The prefill, unless it is done. `reader` can then run the model behind it."""
        if not self._context:
            model, plan = self._model, self._plan
            memory = Memory(model.decoder.device)
            steps = prefill(
                model, plan.prompt, plan.decoding.seed, self._recipes, memory, self._controls, timed=self._timed
            )
            self._context, self.reader = yield from self._controls.guard(steps)
        return self._context

    def run(self, lanes: list[Lane], **changes: Any) -> Steps[Report]:
        context = yield from self.read()
        for event in run_alone(Run(self._model, self._plan.vary(lanes=lanes, **changes), start=context)):
            if isinstance(event, Finished):
                report = event.report
            self._controls.check()
            yield
        return report

    def ask(self, plans: list[Plan], lanes: list[Lane]) -> Iterator[tuple[int, Report]]:
        """Run plans that differ in their questions, and yield each's index as it ends. A lane compresses once."""
        context, plans = finish(self.read()), [plan.vary(lanes=lanes) for plan in plans]
        slots = min(ROWS_AT_ONCE // len(lanes), FORKS_BYTES // max(cache_bytes(self._model, plan) for plan in plans))
        # With no end to its patience, one run has built the caches before the next one looks for them.
        scheduler = Scheduler(self._model, max(1, slots), patience=math.inf)
        runs = {Run(self._model, plan, start=context, keep=lambda lane: True): at for at, plan in enumerate(plans)}
        for run, event in stream_together(scheduler, runs):
            if isinstance(event, Finished):
                yield runs.pop(run), event.report
        context.checkpoints.clear()

    def compress_seconds(self, lane: Lane) -> float:
        """What a lane that has been asked would have taken alone: the prefill, its own analysis, and its cache."""
        assert self._context
        plan, seconds = resolve_lane(lane), self._context.stopwatch.seconds
        work: set[Hashable] = {plan.key}
        for recipe in prefilled([plan.recipe], self._plan.prompt):
            reads_alone = not recipe.scorer and recipe.rewrite and recipe.rewrite.replaces_prefill
            work |= {*recipe.needs, *recipe.scorers, recipe.rewrite, *[PREFILL] * (not reads_alone)}
        return sum(seconds[one] for one in work)


def in_groups(lanes: list[T], size: int) -> Iterator[list[T]]:
    return (lanes[first : first + size] for first in range(0, len(lanes), size))
