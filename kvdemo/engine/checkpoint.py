"""What compression leaves, and all that decoding needs."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from kvdemo.cache.compressed import CompressedCache
from kvdemo.cache.memory import Memory
from kvdemo.engine.eviction import Eviction, room
from kvdemo.models.decoder import Positioning


class Room(NamedTuple):
    """How far a cache can read before it has to grow."""

    prompt_end: int  # nothing is evicted before it
    horizon: int
    memory: Memory


class Compression(NamedTuple):
    """For the report: how a cache stood just after its context was compressed."""

    kept: Tensor  # the mask [layer, kv_head, context]
    size: float
    details: dict[str, Any]


@dataclass(eq=False)
class Checkpoint:
    """A compressed cache with the ids that it has read. Decoding writes to it, so whoever keeps one hands out forks."""

    ids: list[int]
    cache: CompressedCache
    eviction: Eviction | None  # what holds it to its budget
    positioning: Positioning
    compression: Compression

    def fork(self, space: Room) -> "Checkpoint":
        fork = replace(self, ids=list(self.ids))
        fork.grow(space)
        return fork

    def grow(self, space: Room) -> None:
        self.cache = self.cache.fork(room(self.eviction, space.prompt_end, space.horizon), space.memory)
