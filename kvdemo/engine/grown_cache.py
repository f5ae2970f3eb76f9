"""A compressed cache with more text read behind it, and the way from that to a new cache.

It is decoded one layer at a time, so the old entries never exist unquantised all at once.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from kvdemo.attention.held import attend_held
from kvdemo.attention.layer import Layer
from kvdemo.cache.compressed import CompressedCache
from kvdemo.cache.entries import KV
from kvdemo.cache.memory import Memory
from kvdemo.cache.state import State
from kvdemo.engine.eviction import room
from kvdemo.models.decoder import Batch, Decoder, Positioning
from kvdemo.steps import Steps


@dataclass
class GrownCache:
    """Indexed by a layer, it gives that layer's entries with their positions."""

    cache: CompressedCache
    n: int  # the tokens seen, with the fresh ones
    state: State
    fresh: list[KV] = field(default_factory=list)  # for each layer

    @classmethod
    def of(cls, cache: CompressedCache) -> "GrownCache":
        return cls(cache, cache.seen, cache.states[0])

    @classmethod
    def read(
        cls, decoder: Decoder, cache: CompressedCache, positioning: Positioning, ids: list[int]
    ) -> Steps["GrownCache"]:
        """One pass over `ids`."""
        grown = cls(cache, cache.seen + len(ids), {})
        positions = torch.arange(cache.seen, grown.n, device=decoder.device)

        def attend(index: int, projected: Tensor) -> Steps[Tensor]:
            layer = Layer.from_projected(cache.spec.layers[index], index, projected)
            grown.fresh.append(KV(layer.keys.clone(), layer.values.clone()))
            found = yield from attend_held(layer.spec, layer.queries, grown[index], grown.n, positions)
            return found.outputs.to(projected.dtype).permute(2, 0, 1, 3).flatten(1)

        x = decoder.tokens(torch.tensor(ids, device=decoder.device))
        batch = Batch(x, positions, [positioning], [cache.states[0]])
        yield from decoder.forward(batch, attend, None)
        grown.state = batch.states[0]
        return grown

    def __getitem__(self, layer: int) -> KV:
        held = self.cache.entries(layer)
        return held.followed_by(self.fresh[layer], self.cache.seen) if self.fresh else held

    def tables(self) -> tuple[Tensor, Tensor | None]:
        """[layer, kv_head, position]: the mask, and with mixed bits each entry's. A fresh one has none yet."""
        cache, added = self.cache, (0, self.n - self.cache.seen)
        held = F.pad(cache.held(cache.seen).cpu(), added, value=True) & torch.from_numpy(cache.spec.full_mask(self.n))
        return held, F.pad(cache.bits().cpu(), added) * held if cache.encoding.has_mixed_bits else None

    def rebuilt(
        self, held: Tensor, bits: Tensor | None, change: Callable[[int, KV], Steps[KV]] | None = None
    ) -> Steps[CompressedCache]:
        """A cache with no room to spare. It has the entries in `held`, as `change` gives each layer's."""
        old, like, n = self.cache, self.cache.groups[0], self.n
        memory = Memory(like.positions.device)
        cache = CompressedCache.empty(
            old.spec, old.encoding, held.sum(2), n, room(None, n, n), like.dtype, memory, n, bits
        )
        cache.states = [self.state]
        for index, spec in enumerate(old.spec.layers):
            entries = (yield from change(index, self[index])) if change else self[index]
            assert entries.positions is not None
            stays = F.pad(held[index, : spec.kv_heads], (0, 1)).gather(1, entries.positions.clamp(max=n).long().cpu())
            cache.load(index, stays, entries)
            yield
        for group, earlier in zip(cache.groups, old.groups, strict=True):
            group.removals = earlier.removals + 1
        return cache


def with_keys_moved(cache: CompressedCache, positioning: Positioning, first: int, by: int) -> Steps[CompressedCache]:
    """The keys of the `first` positions are rotated as if they stood `by` positions later."""

    def move(layer: int, entries: KV) -> Steps[KV]:
        assert positioning.rope and entries.positions is not None
        keys, distances = entries.keys[:, :first], entries.positions.new_full((min(first, entries.keys.shape[1]),), by)
        moved = positioning.rope.rotate(layer, keys, distances, gain_power=0)
        keys = torch.where(entries.positions[:, :first, None] < first, moved, keys)
        yield
        return replace(entries, keys=torch.cat([keys, entries.keys[:, first:]], 1))

    grown = GrownCache.of(cache)
    return (yield from grown.rebuilt(*grown.tables(), move))
