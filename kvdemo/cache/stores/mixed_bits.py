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
        rows, held = self.layout.layer_rows(layer), positions < ABSENT
        offsets = (self.format.rotated(vectors) - self._centres(layer)[:, None])[held]
        steps, bits = mixed_bits.finest(offsets)
        if grid:  # a vector with no bits on it has not been rounded yet
            rounded = grid.bits[held] > 0
            steps, bits = torch.where(rounded, grid.steps[held], steps), torch.where(rounded, grid.bits[held], bits)
        planes = mixed_bits.to_planes(mixed_bits.codes(offsets, steps, bits), bits)
        first = int(mixed_bits.read_headers(self._headers[: rows.start])[1].sum())
        self.tensors["planes"][first : first + len(planes)] = planes
        self._headers[rows][held[positions != ABSENT]] = mixed_bits.headers(steps, bits)

    def grid(self, layer: int, positions: Tensor) -> Grid:
        """By slot, for the layer's `positions` [kv_head, slot]."""
        headers = torch.zeros_like(positions, dtype=torch.int16)
        headers.masked_scatter_(positions != ABSENT, self._headers[self.layout.layer_rows(layer)])
        steps, bits = mixed_bits.read_headers(headers.masked_fill(positions >= ABSENT, 0))
        return Grid(bits, steps, self._centres(layer))

    def copy_from(self, other: Self) -> None:
        super().copy_from(other)
        for name in self.tensors.keys() - {"codes", "ring"}:
            self.tensors[name][: len(other.tensors[name])] = other.tensors[name]
        self._firsts = torch.zeros_like(self._headers, dtype=torch.int32)
        self._firsts[other.layout.rows_in(self.layout)] = other._firsts[:-1]

    def packed(self, rows: Tensor, seen: int) -> dict[str, Tensor]:
        bits = mixed_bits.read_headers(self._headers[rows])[1]
        index = self._planes_of(rows, bits)
        index = torch.cat([index[index < self.layout.planes], index.new_tensor([self.layout.planes])])
        return super().packed(rows, seen) | {"planes": self.tensors["planes"][index]}

    def expect(self, length: int) -> None:
        super().expect(length)
        heads = self.layout.capacity
        self._head_of = torch.repeat_interleave(heads.flatten()).int().to(self.device)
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

    def _planes_of(self, rows: slice | Tensor, bits: Tensor) -> Tensor:
        """[row, MOST_BITS]. A bit that a vector lacks points at the last plane, which is all zeros."""
        bit = torch.arange(MOST_BITS, device=self.device)
        return torch.where(bit < bits[:, None], self._firsts[rows, None] + bit, self.layout.planes)

    def write(self, layer: int, vectors: Tensor) -> None:
        offsets = (self.format.rotated(vectors) - self._centres(layer)[:, None]).flatten(0, 1)
        (steps, bits), rows = mixed_bits.finest(offsets), self._fresh_rows[layer].flatten()
        planes = mixed_bits.all_planes(mixed_bits.codes(offsets, steps, bits))
        self.tensors["planes"].index_copy_(0, self._planes_of(rows, bits).flatten(), planes.flatten(0, 1))
        self._headers.index_copy_(0, rows, mixed_bits.headers(steps, bits))

    def _decode(self, rows: slice) -> Tensor:
        steps, bits = mixed_bits.read_headers(self._headers[rows])
        planes = self.tensors["planes"].index_select(0, self._planes_of(rows, bits).flatten())
        vectors = mixed_bits.levels(
            mixed_bits.from_planes(planes.unflatten(0, (-1, MOST_BITS)), self.head_dim), steps, bits
        )
        if self.format.centred:
            vectors += self.tensors["centres"].index_select(0, self._head_of[rows])
        return vectors

    def held_bytes(self, positions: Tensor, seen: int) -> int:
        bits = mixed_bits.read_headers(self._headers[:-1])[1][positions[positions != ABSENT] < ABSENT]
        return self.format.nbytes(self._counts(positions, seen)[0], self.head_dim, int(bits.sum()))
