"""What compression leaves, and all that decoding needs."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from kvdemo.cache.compressed import CompressedCache
from kvdemo.cache.memory import Memory
from kvdemo.engine.eviction import Eviction, room
from kvdemo.engine.probe_runner import ProbeFrame
from kvdemo.engine.protected import Protected
from kvdemo.models.decoder import Positioning
from kvdemo.parts import Compaction, Recipe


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
    protected: int = 0  # the first tokens, a system prompt, which count in neither its size nor its ratio


@dataclass(frozen=True)
class Growth:
    """What a recipe with a compaction needs to go on."""

    recipe: Recipe
    compaction: Compaction
    size: float  # for new text
    probes: ProbeFrame
    protected: Protected  # the sinks and the system prompts, which are never compacted
    compacted: int  # the tokens from it on have not been compacted yet

    @classmethod
    def of(cls, recipe: Recipe, size: float, probes: ProbeFrame, protected: Protected, n: int) -> "Growth | None":
        if not (recipe.compaction and recipe.scorer):
            return None
        protected = replace(protected, opening=max(protected.opening, recipe.scorer.sinks))
        return cls(recipe, recipe.compaction, size, probes, protected, max(n, protected.opening, protected.stop))


@dataclass(eq=False)
class Checkpoint:
    """A compressed cache with the ids that it has read. Decoding writes to it, so whoever keeps one hands out forks."""

    ids: list[int]
    cache: CompressedCache
    eviction: Eviction | None  # what holds it to its budget
    positioning: Positioning
    compression: Compression
    growth: Growth | None = None
    memory: Memory | None = None  # its own part of static memory, if it lies there

    def fork(self, space: Room) -> "Checkpoint":
        fork = replace(self, ids=list(self.ids), memory=None)
        fork.grow(space)
        return fork

    def grow(self, space: Room) -> None:
        """In static memory, only a cache that was rebuilt elsewhere can."""
        if self.memory:
            self.memory.reset()
        self.cache = self.cache.fork(room(self.eviction, space.prompt_end, space.horizon), self.memory or space.memory)
