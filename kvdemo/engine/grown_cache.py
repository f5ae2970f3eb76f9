"""A compressed cache with more text read behind it, and the way from that to a new cache.

It is decoded one layer at a time, so the old entries never exist unquantised all at once.
"""

from collections.abc import Callable, Sequence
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
        self,
        held: Tensor,
        bits: Tensor | None,
        change: Callable[[int, KV], Steps[KV]] | None = None,
        changed: Sequence[int] = (),
    ) -> Steps[CompressedCache]:
        """A cache with no room to spare. It has the entries in `held`. `change` gives those at `changed` positions."""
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
            group.take_codes(earlier, changed)
        return cache


def with_tokens_moved(
    decoder: Decoder, cache: CompressedCache, positioning: Positioning, ids: list[int], moved: list[int], to: int
) -> Steps[CompressedCache]:
    """The tokens at the positions `moved` are read again, as if they stood side by side from position `to` on.

    Rotating their stored keys would round them once more at every move.
    """
    device, fresh = decoder.device, list[Layer]()

    def attend(index: int, projected: Tensor) -> Steps[Tensor]:
        fresh.append(Layer.from_projected(cache.spec.layers[index], index, projected))
        return fresh[-1].rows()

    x = decoder.tokens(torch.tensor([ids[position] for position in moved], device=device))
    yield from decoder.forward(Batch(x, to + torch.arange(len(x), device=device), [positioning], [{}]), attend, None)
    sources = torch.full((cache.seen + 1,), -1)
    sources[moved] = torch.arange(len(moved))

    def move(layer: int, entries: KV) -> Steps[KV]:
        assert entries.positions is not None
        source = sources.to(device)[entries.positions.clamp(max=cache.seen).long()]
        new, is_moved = KV(fresh[layer].keys, fresh[layer].values).at(source.clamp(min=0)), source[..., None] >= 0
        yield
        return replace(
            entries, keys=new.keys.where(is_moved, entries.keys), values=new.values.where(is_moved, entries.values)
        )

    grown = GrownCache.of(cache)
    return (yield from grown.rebuilt(*grown.tables(), move, moved))
