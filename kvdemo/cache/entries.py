"""The entries that a cache is loaded with."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kvdemo.cache.formats.mixed_bits import Grid
from kvdemo.cache.layout import ABSENT
from kvdemo.cache.transfer import upload

NOT_HELD = -1e4  # the bias of an entry that has already gone


@dataclass(frozen=True)
class KV:
    """One layer's entries: keys and values [kv_head, entry, head_dim], with an optional logit bias [kv_head, entry].

    Unless they have `positions`, they are the newest of the context: all of it, or as many as the layer's window
    reaches.
    """

    keys: Tensor
    values: Tensor
    bias: Tensor | None = None
    grids: tuple[Grid, ...] = ()  # of the keys and the values, if they were rounded to bits of their own
    channels: Tensor | None = None  # [kv_head, head_dim]: the keys' channels from best to worst, if some are to go
    # They ascend. If all heads have the same, they are [entry] on the host. Otherwise they are [kv_head, entry] on the
    # device, and a head with fewer entries ends in ABSENT.
    positions: Tensor | None = None

    @property
    def positions_by_head(self) -> Tensor:
        assert self.positions is not None
        return upload(self.positions, self.keys.device).expand(len(self.keys), -1)

    def at(self, index: Tensor) -> "KV":
        """The entries `index` [kv_head, entry]."""
        keys, values = (_gather(vectors, index) for vectors in (self.keys, self.values))
        bias = None if self.bias is None else self.bias.gather(1, index)
        positions = None if self.positions is None else self.positions_by_head.gather(1, index)
        return KV(keys, values, bias, tuple(grid.of_entries(index) for grid in self.grids), self.channels, positions)

    def between(self, start: int, stop: int) -> "KV":
        """With a place for each position from `start` to `stop`. One that is not held gets the bias NOT_HELD."""
        assert self.positions is not None
        if self.positions.ndim == 1 and len((inside := self._part(start, stop)).keys[0]) == stop - start:
            return replace(inside, positions=None)
        wanted = torch.arange(start, stop, dtype=torch.int32, device=self.keys.device).repeat(len(self.keys), 1)
        source = self if self.keys.shape[1] else _nothing_held(self)
        slots = torch.searchsorted(source.positions_by_head.contiguous(), wanted).clamp(max=source.keys.shape[1] - 1)
        found = source.at(slots)
        bias = torch.zeros_like(wanted, dtype=torch.float32) if found.bias is None else found.bias
        return replace(found, bias=bias.masked_fill(found.positions_by_head != wanted, NOT_HELD), positions=None)

    def without(self, start: int, stop: int) -> "KV":
        """The entries before position `start` and from `stop` on."""
        assert self.positions is not None
        if self.positions.ndim == 1:
            return joined([self._part(0, start), self._part(stop, ABSENT)])
        positions = self.positions.masked_fill((self.positions >= start) & (self.positions < stop), ABSENT)
        return replace(self, positions=positions).at(positions.argsort(dim=1, stable=True))

    def _part(self, start: int, stop: int) -> "KV":
        assert self.positions is not None and not self.grids
        part = slice(*torch.searchsorted(self.positions, torch.tensor([start, stop], dtype=torch.int32)).tolist())
        bias = None if self.bias is None else self.bias[:, part]
        return KV(self.keys[:, part], self.values[:, part], bias, (), self.channels, self.positions[part])


def span_of(start: int, stop: int) -> Tensor:
    """The `positions` of entries that follow one another in all heads."""
    return torch.arange(start, stop, dtype=torch.int32)


def joined(parts: list[KV]) -> KV:
    """The entries of all the parts, in the order of their positions.

    Where a part has no bias or grid, it gets zeros.
    """
    if len(parts := [part for part in parts if part.keys.shape[1]] or parts[-1:]) == 1:
        return parts[0]

    def side_by_side(tables: list[Tensor | None]) -> Any:
        if (like := next((table for table in tables if table is not None), None)) is None:
            return None
        pairs = zip(parts, tables, strict=True)
        return torch.cat([like.new_zeros(part.keys.shape[:2]) if table is None else table for part, table in pairs], 1)

    grids = []
    for side, like in enumerate(next((part.grids for part in parts if part.grids), ())):
        bits = side_by_side([part.grids[side].bits if part.grids else None for part in parts])
        grids.append(
            Grid(bits, side_by_side([part.grids[side].steps if part.grids else None for part in parts]), like.centres)
        )
    keys, values = torch.cat([part.keys for part in parts], 1), torch.cat([part.values for part in parts], 1)
    channels = next((part.channels for part in parts if part.channels is not None), None)
    whole = KV(keys, values, side_by_side([part.bias for part in parts]), tuple(grids), channels)
    shared = [part.positions for part in parts if part.positions is not None and part.positions.ndim == 1]
    if len(shared) == len(parts) and (torch.cat(shared).diff() > 0).all():
        return replace(whole, positions=torch.cat(shared))
    positions = torch.cat([part.positions_by_head for part in parts], 1)
    return replace(whole, positions=positions).at(positions.argsort(dim=1, stable=True))


def _nothing_held(empty: KV) -> KV:
    keys, values = (F.pad(vectors, (0, 0, 0, 1)) for vectors in (empty.keys, empty.values))
    return KV(keys, values, positions=span_of(ABSENT, ABSENT + 1))


def _gather(vectors: Tensor, index: Tensor) -> Tensor:
    """Of [kv_head, entry, head_dim], along whichever axis lies last in memory."""
    if vectors.stride(2) == 1:
        return vectors[torch.arange(len(vectors), device=index.device)[:, None], index]
    return vectors.mT.gather(2, index[:, None].expand(-1, vectors.shape[2], -1)).mT
