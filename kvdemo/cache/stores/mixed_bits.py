"""Vectors with bits of their own: a header for each slot, and planes that lie one vector after another."""

from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from kvdemo.cache.formats import mixed_bits
from kvdemo.cache.formats.base import NUMBER_BYTES
from kvdemo.cache.formats.bits import packed_bytes
from kvdemo.cache.formats.mixed_bits import MOST_BITS, Grid, MixedBits
from kvdemo.cache.layout import ABSENT
from kvdemo.cache.memory import Memory
from kvdemo.cache.stores.base import Shape
from kvdemo.cache.stores.encoded import EncodedStore


class MixedBitsStore(EncodedStore):
    """The loaded vectors' planes come first, slot after slot. Those of later tokens follow, token after token."""

    format: MixedBits

    def __init__(self, format: MixedBits, shape: Shape, memory: Memory) -> None:
        super().__init__(format, shape, memory, NUMBER_BYTES, ring=0)
        layout = self.layout
        self._loaded_planes: Tensor | int = 0
        self.tensors["planes"] = memory.zeros((layout.planes + 1, packed_bytes(self.head_dim, 1)), torch.uint8)
        if format.centred:
            self.tensors["centres"] = memory.zeros((layout.capacity.numel(), self.head_dim), torch.float16)

    @property
    def _headers(self) -> Tensor:
        return self._codes.view(torch.int16)[:, 0]

    @cached_property
    def _firsts(self) -> Tensor:
        """Each row's first plane."""
        bits = mixed_bits.read_headers(self._headers)[1]
        return (bits.cumsum(0) - bits).int()

    def _centres(self, layer: int) -> Tensor:
        """[kv_head, head_dim]."""
        layers, heads = self.layout.capacity.shape
        if not self.format.centred:
            return torch.zeros((heads, self.head_dim), dtype=torch.float32, device=self.device)
        return self.tensors["centres"].view(layers, heads, -1)[layer].float()

    def load_on_grid(self, layer: int, vectors: Tensor, positions: Tensor, grid: Grid | None) -> None:
        """As `load`, with the grid's bits and steps by slot. Layers must be loaded in order."""
        if grid and self.format.centred:
            self.tensors["centres"].view(-1, *grid.centres.shape)[layer] = grid.centres
        rows, slots = self.layout.layer_rows(layer), self._slots(layer)
        offsets = self.format.rotated(vectors[slots]) - self._centres(layer)[slots[0]]
        steps, bits = mixed_bits.finest(offsets)
        if grid:  # a vector with no bits on it has not been rounded yet
            rounded = grid.bits[slots] > 0
            steps, bits = grid.steps[slots].where(rounded, steps), grid.bits[slots].where(rounded, bits)
        held = positions[slots] < ABSENT
        self._headers[rows] = mixed_bits.headers(steps, bits) * held
        ends = self._loaded_planes + (bits * held).cumsum(0)
        self._put(mixed_bits.codes(offsets, steps, bits) * held[:, None], ends - bits, bits * held)
        self._loaded_planes = ends[-1] if len(ends) else self._loaded_planes

    def _put(self, codes: Tensor, firsts: Tensor, bits: Tensor) -> None:
        """The planes that a vector lacks are zeros, and go to the last plane."""
        planes = mixed_bits.all_planes(codes).flatten(0, 1)
        self.tensors["planes"].index_copy_(0, self._planes_of(firsts, bits).flatten(), planes)

    def grid(self, layer: int, positions: Tensor) -> Grid:
        """By slot, for the layer's `positions` [kv_head, slot]."""
        headers = self._padded(layer, self._headers[self.layout.layer_rows(layer).start :])
        steps, bits = mixed_bits.read_headers(headers.masked_fill(positions[:, : headers.shape[1]] >= ABSENT, 0))
        return Grid(bits, steps, self._centres(layer))

    def bits(self, positions: Tensor) -> Tensor:
        """[layer, kv_head, slot], for the whole table of `positions`."""
        rows = self._heads[0, ..., None] + torch.arange(positions.shape[2], device=self.device)
        headers = self._headers[rows.clamp_(max=self.layout.rows)].masked_fill_(positions >= ABSENT, 0)
        return mixed_bits.read_headers(headers)[1]

    def copy_from(self, other: Self) -> None:
        super().copy_from(other)
        for name in self.tensors.keys() - {"codes", "ring"}:
            self.tensors[name][: len(other.tensors[name])] = other.tensors[name]
        self._firsts = torch.zeros_like(self._headers, dtype=torch.int32)
        self._firsts[self._rows_of(other)] = other._firsts[:-1]

    def packed(self, rows: Tensor, seen: int) -> dict[str, Tensor]:
        bits = mixed_bits.read_headers(self._headers[rows])[1]
        index = self._planes_of(self._firsts[rows], bits)
        index = torch.cat([index[index < self.layout.planes], index.new_tensor([self.layout.planes])])
        return super().packed(rows, seen) | {"planes": self.tensors["planes"][index]}

    def expect(self, length: int) -> None:
        super().expect(length)
        heads = self.layout.capacity
        self._order = MOST_BITS * torch.arange(length * heads.numel(), device=self.device).view(length, *heads.shape)
        self._order, self._firsts = self._order.permute(1, 2, 0).flatten().int(), self._firsts

    def claim(self, slots: Tensor, seen: int) -> None:
        super().claim(slots, seen)
        first = self.layout.planes - (self.layout.horizon - seen) * self.layout.capacity.numel() * MOST_BITS
        self._firsts.index_copy_(0, self._fresh_rows.flatten(), self._order + first)

    @property
    def lookup(self) -> tuple[Tensor, Tensor]:
        """The planes, and each row's index into them."""
        return self.tensors["planes"], self._firsts

    def _planes_of(self, firsts: Tensor, bits: Tensor) -> Tensor:
        """[row, MOST_BITS]. A bit that a vector lacks points at the last plane, which is all zeros."""
        bit = torch.arange(MOST_BITS, device=self.device)
        return torch.where(bit < bits[:, None], firsts[:, None] + bit, self.layout.planes)

    def write(self, layer: int, vectors: Tensor) -> None:
        offsets = (self.format.rotated(vectors) - self._centres(layer)[:, None]).flatten(0, 1)
        (steps, bits), rows = mixed_bits.finest(offsets), self._fresh_rows[layer].flatten()
        self._put(mixed_bits.codes(offsets, steps, bits), self._firsts[rows], bits)
        self._headers.index_copy_(0, rows, mixed_bits.headers(steps, bits))

    def _decode(self, layer: int) -> Tensor:
        rows = self.layout.layer_rows(layer)
        steps, bits = mixed_bits.read_headers(self._headers[rows])
        planes = self.tensors["planes"].index_select(0, self._planes_of(self._firsts[rows], bits).flatten())
        codes = mixed_bits.from_planes(planes.unflatten(0, (-1, MOST_BITS)), self.head_dim)
        vectors = mixed_bits.levels(codes, steps, bits)
        return vectors.add_(self._centres(layer)[self._slots(layer)[0]]) if self.format.centred else vectors

    def held_bytes(self, positions: Tensor, counts: Tensor, seen: int) -> Tensor:
        layout, heads, held = self.layout, counts.numel(), counts.sum()
        planes: Tensor | int = layout.planes - (layout.horizon - seen) * heads * MOST_BITS
        if not (counts.is_cpu and held == layout.loaded.sum() + (seen - layout.loaded_after) * heads):  # some have gone
            planes = self.bits(positions).sum()
        centres = (counts > 0).sum() * self.head_dim * self.format.centred
        return (held + centres) * NUMBER_BYTES + planes * packed_bytes(self.head_dim, 1)
