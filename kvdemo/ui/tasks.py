"""The kinds of work that a visitor can start, and what each needs in memory and GPU time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from kvdemo.engine.batch import stream_run
from kvdemo.engine.controls import Controls
from kvdemo.engine.footprint import run_room
from kvdemo.engine.prompt import Job
from kvdemo.engine.run import Run
from kvdemo.events import Event
from kvdemo.models.model import Model
from kvdemo.studies import alone, sweep, thinking

Kind = Literal["run", "sweep", "alone", "think"]
Result = Event | sweep.Sweep | alone.Alone | thinking.Thought

# Guesses at an eager GPU's pace, on the slow side. None was measured.
START_SECONDS = 8  # attaching the GPU and moving the weights
LAYER_STEP_SECONDS = 0.0004  # one layer of a decoding step, and as much again for each lane in it
LAYER_TOKEN_SECONDS = 0.00001  # one layer of the prefill, per token


@dataclass(frozen=True)
class Task:
    """Checked against its model. It pickles."""

    kind: Kind
    job: Job
    watch: bool = False
    study: thinking.Study | None = None

    def perform(self, model: Model, controls: Controls) -> Iterator[Result]:
        if self.study:
            return thinking.think(model, self.study, controls)
        if self.kind == "sweep":
            return sweep.sweep(model, self.job, controls)
        if self.kind == "alone":
            return alone.time_alone(model, self.job, controls)
        return stream_run(Run(model, self.job, controls, self.watch))

    def room(self, model: Model) -> int:
        """Bytes of keys and values with nothing pruned, and the working copies of strategies that reread."""
        cache = model.geometry.cache_bytes(self.job.end, model.decoder.dtype)
        rereading = len({strategy for lane in self.job.request.lanes if (strategy := lane.build()).passes()})
        lanes = cache * (sweep.LANES_AT_ONCE + 1) if self.kind == "sweep" else run_room(model, self.job)
        return lanes + 4 * rereading * cache

    def gpu_seconds(self, model: Model) -> int:
        request, length = self.job.request, self.job.prompt.length
        lanes, steps = len(request.lanes), request.steps
        tokens = length * (1 + sum(strategy.passes() for strategy in {lane.build() for lane in request.lanes}))
        if self.study:
            rounds = tokens // length
            tokens += rounds * sum(map(len, self.study.queries))
            lanes, steps = len(self.study.queries), rounds
        elif self.kind == "sweep":
            lanes = math.ceil(len(sweep.sweep_lanes(request.lanes)) * 1.25) + 2
        elif self.kind == "alone":
            tokens, lanes, steps = tokens + length * lanes, 2 * lanes, min(steps, alone.STEPS)
        per_layer = tokens * (1 + length / 8000) * LAYER_TOKEN_SECONDS + steps * (1 + lanes) * LAYER_STEP_SECONDS
        return math.ceil(START_SECONDS + model.geometry.layers * per_layer)
