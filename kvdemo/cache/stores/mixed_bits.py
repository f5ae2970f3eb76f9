"""Vectors with bits of their own. The context's lie in planes, slot after slot, and later ones in the residual."""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from kvdemo.cache.formats import mixed_bits
from kvdemo.cache.formats.base import NUMBER_BYTES, Format
from kvdemo.cache.formats.bits import packed_bytes
from kvdemo.cache.formats.mixed_bits import MOST_BITS, Grid, MixedBits
from kvdemo.cache.layout import ABSENT
from kvdemo.cache.memory import Memory
from kvdemo.cache.stores.base import Shape
from kvdemo.cache.stores.encoded import EncodedStore


class MixedBitsStore(EncodedStore):
    """Its rows of codes are only the headers. Its ring starts where the context ends, and never wraps around."""

    format: MixedBits

    def __init__(self, format: MixedBits, shape: Shape, memory: Memory) -> None:
        layout = shape.layout
        super().__init__(format, shape, memory, NUMBER_BYTES, layout.horizon - layout.context, layout.context)
        self.tensors["planes"] = memory.zeros((layout.planes + 1, packed_bytes(self.head_dim, 1)), torch.uint8)
        if format.centred:
            self.tensors["centres"] = memory.zeros((layout.capacity.numel(), self.head_dim), torch.float16)

    @property
    def _headers(self) -> Tensor:
        return self._codes.view(torch.int16)[:, 0]

    def _residual_start(self, seen: int) -> int:
        return self.layout.context

    def load_on_grid(self, layer: int, vectors: Tensor, positions: Tensor, grid: Grid | None) -> None:
        """As `load`, with the grid's bits and steps by slot. Layers must be loaded in order."""
        self._load_residual(layer, vectors, positions)
        if not grid:  # the context is empty
            return
        rows, coded = self.layout.layer_rows(layer), positions < self.layout.context
        bits, steps = grid.bits[coded], grid.steps[coded]
        numbers = mixed_bits.codes((self.format.rotated(vectors) - grid.centres[:, None])[coded], steps, bits)
        first, planes = int(mixed_bits.read_headers(self._headers)[1].sum()), mixed_bits.to_planes(numbers, bits)
        self.tensors["planes"][first : first + len(planes)] = planes
        self._headers[rows][coded[positions != ABSENT]] = mixed_bits.headers(steps, bits)
        if self.format.centred:
            self.tensors["centres"].view(-1, *grid.centres.shape)[layer] = grid.centres

    def copy_from(self, other: Self) -> None:
        super().copy_from(other)
        for name in self.tensors.keys() - {"codes", "ring"}:
            self.tensors[name].copy_(other.tensors[name])

    def expect(self, length: int) -> None:
        super().expect(length)
        self._steps, self._bits = mixed_bits.read_headers(self._headers)
        bit, none = torch.arange(MOST_BITS, device=self.device), self.layout.planes  # the last plane is all zeros
        planes = (self._bits.cumsum(0) - self._bits)[:, None] + bit
        self._planes_of = torch.where(bit < self._bits[:, None], planes, none).clamp(max=none).int()
        self._head_of = torch.repeat_interleave(self.layout.capacity.flatten()).int().to(self.device)

    @property
    def lookup(self) -> tuple[Tensor, Tensor]:
        """The planes, and each row's indices into them."""
        return self.tensors["planes"], self._planes_of

    def _decode(self, rows: slice) -> Tensor:
        planes = self.tensors["planes"].index_select(0, self._planes_of[rows].flatten())
        numbers = mixed_bits.from_planes(planes.unflatten(0, (-1, MOST_BITS)), self.head_dim)
        vectors = mixed_bits.levels(numbers, self._steps[rows], self._bits[rows])
        if self.format.centred:
            vectors += self.tensors["centres"].index_select(0, self._head_of[rows])
        return vectors

    def held_bytes(self, positions: Tensor, seen: int) -> int:
        held, later = self._counts(positions, seen)
        coded = F.pad(positions[positions != ABSENT] < self.layout.context, (0, 1))
        planes = int(mixed_bits.read_headers(self._headers)[1][coded].sum())
        return self.format.nbytes(held - later, self.head_dim, planes) + Format().nbytes(later, self.head_dim)
