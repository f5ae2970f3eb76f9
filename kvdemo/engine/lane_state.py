"""One lane of a run: its cache or its row of the full cache, and what it has written."""

from dataclasses import dataclass, field

from torch import Tensor

from kvdemo.engine.checkpoint import Checkpoint, Compression
from kvdemo.engine.lane_plan import LanePlan
from kvdemo.engine.ratio_change import Recompressor
from kvdemo.models.text_stream import StoppingStream
from kvdemo.schema.events import Token


@dataclass(frozen=True)
class Holding:
    """What a lane's cache holds at one moment. It may lie on the device, so that no step waits for it."""

    mask: Tensor  # [layer, kv_head, position]
    held_bytes: Tensor
    index_bytes: int


@dataclass(eq=False)
class LaneState:
    plan: LanePlan
    compression: Compression  # the first
    text: StoppingStream
    ratio: float | None  # the slider's, as it is in force
    checkpoint: Checkpoint | None = None  # None for `full`
    recompressor: Recompressor | None = None  # only if the ratio may change
    reference_row: int | None = None  # the row of the full cache that reads this lane's tokens
    tokens: list[Token] = field(default_factory=list)
    departed: bool = False  # it has written a token that the full cache would not have
    finish: str | None = None
    final: Holding | None = None
