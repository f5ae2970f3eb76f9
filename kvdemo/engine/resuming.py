"""Running on from a cache that already exists."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from kvdemo.engine.compression import Compressed
from kvdemo.engine.generation import Run
from kvdemo.engine.lane import LaneState
from kvdemo.engine.plan import Plan
from kvdemo.models.decoder import Positioning
from kvdemo.models.model import Model
from kvdemo.models.text_stream import TextStream
from kvdemo.steps import Steps


@dataclass(frozen=True)
class Checkpoint:
    """A cache with the ids that it has read. Runs work on a fork, so it never changes."""

    ids: list[int]
    compressed: Compressed
    positioning: Positioning
    # As they were just after compression, for the report:
    kept: Tensor
    size: float
    details: dict[str, Any]


class ResumedRun(Run):
    """One lane without drift. The plan's context is the checkpoint's ids."""

    def __init__(self, model: Model, plan: Plan, checkpoint: Checkpoint, keep_end: bool = False) -> None:
        super().__init__(model, plan)
        self._checkpoint, self._keep_end = checkpoint, keep_end
        self.end: Checkpoint | None = None  # with `keep_end`, once the run is over; its last token is not read

    def _open_lanes(self) -> Steps[Positioning]:
        start, prompt, [plan] = self._checkpoint, self.plan.prompt, self.plan.lanes
        text = TextStream(self.model.tokenizer, prompt.question)
        fork = start.compressed.fork(prompt.length, self.horizon, self._memory)
        self.lanes = [LaneState(plan, start.kept, start.size, text, plan.lane.slider, fork, details=start.details)]
        yield
        return start.positioning

    def release(self) -> None:
        if self._keep_end and self.lanes and (lane := self.lanes[0]).finish and lane.compressed:
            ids = self.plan.prompt.context + self.plan.prompt.question + [token.id for token in lane.tokens[:-1]]
            self.end = dataclasses.replace(self._checkpoint, ids=ids, compressed=lane.compressed)
        super().release()
