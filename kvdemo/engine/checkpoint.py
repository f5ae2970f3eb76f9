"""The one holder of a cache: the tokens that it has read, their entries, and the rules by which it goes on."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kvdemo.cache.compressed import CompressedCache
from kvdemo.cache.entries import KV, joined, span_of
from kvdemo.cache.memory import Memory
from kvdemo.cache.packed import PackedCache
from kvdemo.cache.shared_prefix import Prefix
from kvdemo.cache.state import State
from kvdemo.engine.eviction import Eviction, room
from kvdemo.engine.phrases import Phrases
from kvdemo.engine.protected import Protected
from kvdemo.models.decoder import Positioning
from kvdemo.parts import Compaction, Recipe
from kvdemo.schema.spec import ModelSpec


class Room(NamedTuple):
    """How far a cache can read before it has to grow."""

    prompt_end: int  # nothing is evicted before it
    horizon: int
    memory: Memory


class Compression(NamedTuple):
    """For the report: how a cache stood just after its document was compressed."""

    kept: Tensor | None = None  # the mask [layer, kv_head, context]; a packed checkpoint does without it
    size: float = 1.0
    details: dict[str, Any] = {}  # noqa: RUF012
    protected: int = 0  # the first tokens, a system prompt, which count in neither its size nor its ratio

    @property
    def mask(self) -> Tensor:
        assert self.kept is not None
        return self.kept


@dataclass(frozen=True)
class Growth:
    """What a recipe with a compaction needs to go on."""

    recipe: Recipe
    compaction: Compaction
    size: float  # for new text
    phrases: Phrases
    protected: Protected  # the sinks and the system prompts, which are never compacted
    compacted: int  # the tokens from it on have not been compacted yet

    @classmethod
    def of(cls, recipe: Recipe, size: float, phrases: Phrases, protected: Protected, n: int) -> "Growth | None":
        if not (recipe.compaction and recipe.scorer):
            return None
        protected = replace(protected, opening=max(protected.opening, recipe.scorer.sinks))
        return cls(recipe, recipe.compaction, size, phrases, protected, max(n, protected.opening, protected.stop))


@dataclass(eq=False)
class Checkpoint:
    """The entries of its older tokens are `stored` in the lane's formats. Those that `read` has added are `fresh`.

    A context that was only prefilled has nothing stored, and a checkpoint that decodes has nothing fresh. Decoding
    writes to it, so whoever keeps one hands out forks.
    """

    spec: ModelSpec
    positioning: Positioning
    protected: Protected = field(default_factory=Protected)
    ids: list[int] = field(default_factory=list)
    stored: CompressedCache | PackedCache | None = None
    fresh: list[list[Prefix]] = field(default_factory=list)  # for each reading, and each group of layers
    fresh_state: State = field(default_factory=dict)  # of recurrent layers, after the fresh tokens
    compression: Compression = field(default_factory=Compression)
    eviction: Eviction | None = None  # what holds it to its budget
    growth: Growth | None = None  # or what compacts it
    memory: Memory | None = None  # its own part of static memory, if it lies there

    @property
    def cache(self) -> CompressedCache:
        assert isinstance(self.stored, CompressedCache)
        return self.stored

    @property
    def state(self) -> State:
        return self.cache.states[0] if self.stored and not self.fresh else self.fresh_state

    @property
    def held_bytes(self) -> int:
        return self.stored.held_bytes if self.stored else 0

    @property
    def nbytes(self) -> int:
        """Of its keys and values as this machine holds them."""
        return (self.stored.nbytes if self.stored else 0) + sum(part.nbytes for read in self.fresh for part in read)

    def entries(self, layer: int) -> KV:
        """All of a layer's, with their positions. Stored ones are decoded, so call it for one layer at a time."""
        (group, index), spec = self.spec.places[layer], self.spec.layers[layer]
        parts = [self.cache.entries(layer)] if self.stored else []
        for prefix in (read[group] for read in self.fresh):
            parts.append(KV(prefix.keys[index], prefix.values[index], positions=span_of(prefix.first, prefix.n)))
        nothing = (
            torch.zeros((spec.kv_heads, 0, width), dtype=torch.float32) for width in (spec.key_width, spec.value_width)
        )
        return joined(parts or [KV(next(nothing), next(nothing), positions=span_of(0, 0))])

    def tables(self) -> tuple[Tensor, Tensor | None]:
        """[layer, kv_head, position] on the host: the mask, and with mixed bits each entry's. A fresh one has none."""
        held = torch.from_numpy(self.spec.full_mask(len(self.ids)))
        if not self.stored:
            return held, None
        cache = self.cache
        held[..., : cache.seen] &= cache.held(cache.seen).cpu()
        mixed = cache.encoding.has_mixed_bits
        return held, F.pad(cache.bits().cpu(), (0, len(self.ids) - cache.seen)) * held if mixed else None

    def protecting(self, count: int) -> "Checkpoint":
        """The same checkpoint, in which the next `count` tokens will be protected: a conversation's system prompt."""
        start, stop, eviction, growth = len(self.ids), len(self.ids) + count, self.eviction, self.growth
        protected = replace(self.protected, start=start, stop=stop)
        return replace(
            self,
            protected=protected,
            eviction=eviction and replace(eviction, protected=protected),
            growth=growth and Growth.of(growth.recipe, growth.size, growth.phrases, protected, growth.compacted),
        )

    def packed(self) -> "Checkpoint":
        """A copy at rest, with no spare room and no padding. It is what a `Cache` keeps, and what a file holds."""
        compression = self.compression._replace(kept=None)
        return replace(
            self, ids=list(self.ids), stored=PackedCache.of(self.cache), compression=compression, memory=None
        )

    def unpacked(self, spec: ModelSpec | None = None) -> "Checkpoint":
        """To be forked or compressed, but not fed. `spec` is that of another backend for the same model."""
        assert isinstance(self.stored, PackedCache)
        cache = replace(self.stored, spec=spec or self.spec).unpacked()
        compression = self.compression._replace(kept=cache.held(cache.seen).cpu())
        return replace(self, spec=cache.spec, ids=list(self.ids), stored=cache, compression=compression)

    def fork(self, space: Room) -> "Checkpoint":
        fork = replace(self, ids=list(self.ids), memory=None)
        fork.grow(space)
        return fork

    def grow(self, space: Room) -> None:
        """In static memory, only a cache that was rebuilt elsewhere can."""
        if self.memory:
            self.memory.reset()
        self.stored = self.cache.fork(room(self.eviction, space.prompt_end, space.horizon), self.memory or space.memory)

    def become(self, rebuilt: "Checkpoint", space: Room) -> None:
        """Go on decoding from what was `rebuilt` of this checkpoint."""
        self.stored, self.eviction, self.growth = rebuilt.stored, rebuilt.eviction, rebuilt.growth
        self.grow(space)
