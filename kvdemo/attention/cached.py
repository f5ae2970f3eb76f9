"""Attention of new tokens over a cache, in torch.

The kernels do most steps of one token, and are checked against this.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from kvdemo.attention.buffers import Buffers
from kvdemo.attention.logits import attention_logits, sink_table, softmax_
from kvdemo.attention.mask import Visibility
from kvdemo.cache.group import CacheGroup
from kvdemo.cache.shared_prefix import PrefixGroup
from kvdemo.schema.spec import LayerGroup


@dataclass(frozen=True)
class Weighting:
    """How one layer gets from queries and keys to weights."""

    scale: float
    softcap: float | None = None
    sink_logits: Tensor | None = None  # [kv_head, group, 1, 1]

    @classmethod
    def of_each(cls, layers: LayerGroup, device: torch.device) -> list["Weighting"]:
        sinks = [sink_table(replace(layers.spec, sink_logits=logit), device) for logit in layers.sink_logits]
        return [cls(scale, layers.spec.softcap, sinks[i] if sinks else None) for i, scale in enumerate(layers.scales)]

    def logits(self, queries: Tensor, keys: Tensor) -> Tensor:
        return attention_logits(queries, keys.mT, self.scale, self.softcap)

    def for_heads(self, heads: slice) -> "Weighting":
        return self if self.sink_logits is None else replace(self, sink_logits=self.sink_logits[heads])


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, weighting: Weighting, out: Tensor) -> Tensor:
    """Queries [head, group, T, d] over keys and values [head, C, d], under a mask [head, T, C].

    It writes `out` [head, group × T, d], and returns the weights [head, group, T, C].
    """
    logits = weighting.logits(queries.flatten(1, 2), keys).unflatten(1, queries.shape[1:3])
    weights = softmax_(logits.add_(mask[:, None]), weighting.sink_logits)
    torch.bmm(weights.flatten(1, 2).to(values.dtype), values, out=out)
    return weights


def attend_shared(
    queries: Tensor,
    prefix: tuple[Tensor, Tensor],
    tails: tuple[Tensor, Tensor],
    mask: Tensor,
    weighting: Weighting,
    out: Tensor,
) -> Tensor:
    """As `attend`, with a leading axis of rows on all but the mask and the `prefix` that the rows share.

    Both the prefix and the `tails` that follow it are keys and values.
    """
    (rows, heads), by_head = queries.shape[:2], queries.transpose(0, 1).flatten(1, 3)
    shared = weighting.logits(by_head, prefix[0]).unflatten(1, (rows, -1)).transpose(0, 1)
    tail = weighting.logits(queries.flatten(0, 1).flatten(1, 2), tails[0].flatten(0, 1))
    logits = torch.cat([shared, tail.unflatten(0, (rows, heads))], 3).unflatten(2, queries.shape[2:4])
    weights = softmax_(logits.add_(mask[:, None]), weighting.sink_logits)
    shared, tail = weights.flatten(2, 3).to(out.dtype).split([shared.shape[3], tail.shape[2]], 3)
    from_prefix = torch.bmm(shared.transpose(0, 1).flatten(1, 2), prefix[1]).unflatten(1, (rows, -1))
    torch.add(tail @ tails[1], from_prefix.transpose(0, 1), out=out)
    return weights


class CompressedAttention:
    """Ties one group of a compressed cache to a pass's buffers. With `record`, the cache keeps its attention."""

    def __init__(self, cache: CacheGroup, buffers: Buffers, record: bool) -> None:
        self.cache, self.buffers = cache, buffers
        self.record = record or cache.total is not None
        self._visibility = Visibility(cache.layers.spec, buffers.out.device)
        self._weightings = Weighting.of_each(cache.layers, buffers.out.device)
        self._queries, self._keys, self._values = (view[:, 0] for view in buffers.views())
        self.positions = torch.zeros(buffers.length, dtype=torch.long, device=buffers.out.device)  # the pass's
        self.in_torch = True  # or else a kernel attends for it
        cache.expect(buffers.length)

    @cached_property
    def mask(self) -> Tensor:
        """For passes of one token. A longer one's is made layer by layer."""
        return torch.zeros_like(self.cache.latest)

    def begin(self, positions: Tensor) -> None:
        """Before each pass, with its tokens' positions."""
        self.positions.copy_(positions)
        self.cache.append(positions)
        if not self.in_torch:
            return
        for store in self.cache.stores:
            store.locate(self.cache.slots, self.cache.positions)
        if len(positions) == 1:
            self.mask.copy_(self._masks(slice(None))[:, :, 0])

    def _masks(self, layers: int | slice) -> Tensor:
        mask = self._visibility.mask(self.positions, self.cache.positions[layers])
        return mask if self.cache.bias is None else mask.add_(self.cache.bias[layers].unsqueeze(-2))

    def attend(self, layer: int) -> None:
        cache, single = self.cache, self.buffers.length == 1
        cache.keys.write(layer, self._keys[layer])
        cache.values.write(layer, self._values[layer])
        masks, weighting = self.mask[layer, :, None] if single else self._masks(layer), self._weightings[layer]
        entries = zip(
            cache.layout.blocks(layer, masks.device), cache.keys.read(layer), cache.values.read(layer), strict=True
        )
        for (heads, capacity), keys, values in entries:
            queries, out = self._queries[layer, heads], self.buffers.out[0, heads]
            weights = attend(queries, keys, values, masks[heads, :, :capacity], weighting.for_heads(heads), out)
            if self.record:
                torch.sum(weights[:, :, -1], 1, out=cache.latest[layer, heads, :capacity])
                if cache.peak is not None:
                    torch.amax(weights[:, :, -1], 1, out=cache.peak[layer, heads, :capacity])
                if not single:
                    cache.received[layer, heads, :capacity] = weights.sum((1, 2))


class SharedPrefixAttention:
    """The same for one group of the full cache."""

    def __init__(self, cache: PrefixGroup, buffers: Buffers, record: bool) -> None:
        self.cache, self.buffers, self.record = cache, buffers, record
        self._visibility = Visibility(cache.layers.spec, buffers.out.device)
        self._weightings = Weighting.of_each(cache.layers, buffers.out.device)
        self._queries, self._keys, self._values = buffers.views()
        # The pass's, and those in the tails.
        self.positions, self.slots = cache.positions.new_zeros((2, buffers.length), dtype=torch.long)
        self.in_torch = True
        self.mask = self._visibility.mask(self.slots, cache.positions[None])  # [kv_head or 1, T, entry]

    def begin(self, positions: Tensor) -> None:
        torch.sub(positions, self.cache.prefix.n, out=self.slots)
        self.positions.copy_(positions)
        if self.in_torch:
            self.mask.copy_(self._visibility.mask(positions, self.cache.positions[None]))

    def attend(self, layer: int) -> None:
        cache, out = self.cache, self.buffers.out
        tails = (
            cache.keys[layer, : len(out)].index_copy_(2, self.slots, self._keys[layer]),
            cache.values[layer, : len(out)].index_copy_(2, self.slots, self._values[layer]),
        )
        prefix = cache.prefix.keys[layer], cache.prefix.values[layer]
        weights = attend_shared(self._queries[layer], prefix, tails, self.mask, self._weightings[layer], out)
        if self.record:
            torch.sum(weights[:, :, :, -1], 2, out=cache.latest[layer, : len(out)])
        if cache.peak is not None:
            torch.amax(weights[:, :, :, -1], 2, out=cache.peak[layer, : len(out)])


Attention = CompressedAttention | SharedPrefixAttention


def bind(cache: CacheGroup | PrefixGroup, buffers: Buffers, record: bool, peaks: bool = False) -> Attention:
    if peaks and cache.peak is None:
        cache.peak = torch.zeros_like(cache.latest)
    if isinstance(cache, CacheGroup):
        return CompressedAttention(cache, buffers, record)
    return SharedPrefixAttention(cache, buffers, record)
