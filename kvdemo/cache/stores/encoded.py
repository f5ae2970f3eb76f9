"""Quantised vectors, a row of bytes for each slot, with the newest also kept whole in a ring: the residual."""

from typing import Self, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from kvdemo.cache.formats.base import Format, TokenFormat
from kvdemo.cache.layout import ABSENT
from kvdemo.cache.memory import Memory
from kvdemo.cache.stores.base import Shape, Store
from kvdemo.cache.transfer import upload

Position = TypeVar("Position", int, Tensor)


class EncodedStore(Store):
    """Reading decodes one layer into scratch space, and lays the residual over it."""

    def __init__(self, format: Format, shape: Shape, memory: Memory, row_bytes: int, ring: int) -> None:
        super().__init__(format, shape, memory)
        self._ring_size, self._decoded = ring, shape.decoded or shape.dtype
        self._spare_row = self.layout.rows  # takes the writes for entries that are not held
        self.tensors["codes"] = memory.zeros((self.layout.rows + 1, row_bytes), torch.uint8)
        # [layer, kv_head, place, head_dim]
        self.tensors["ring"] = memory.zeros((*self.layout.capacity.shape, ring, self.head_dim), self.dtype)

    @property
    def _codes(self) -> Tensor:
        return self.tensors["codes"]

    @property
    def _ring(self) -> Tensor:
        return self.tensors["ring"]

    def _decode(self, layer: int) -> Tensor:
        """The layer's rows [row, head_dim] in float32, still rotated."""
        raise NotImplementedError

    def entries(self, layer: int, positions: Tensor, seen: int) -> Tensor:
        vectors = self._padded(layer, self.format.unrotated(self._decode(layer)))
        if not self._ring_size:
            return vectors
        positions = positions[:, : vectors.shape[1], None]
        whole = self._ring[layer].take_along_dim(self._place(positions).long(), 1)
        return torch.where(positions >= self._residual_start(seen), whole.float(), vectors)

    def _place(self, positions: Position) -> Position:
        return positions % max(1, self._ring_size)

    def _load_residual(self, layer: int, vectors: Tensor, positions: Tensor) -> None:
        if size := self._ring_size:
            newest = (positions >= self._residual_start(self.layout.loaded_after)) & (positions < ABSENT)
            places = torch.where(newest, self._place(positions), size).long()[..., None].expand_as(vectors)
            ring = F.pad(self._ring[layer], (0, 0, 0, 1)).scatter_(1, places, vectors.to(self.dtype))
            self._ring[layer] = ring[:, :size]

    def _rows_of(self, other: Self) -> Tensor:
        """For each of its rows, the row of the same slot here."""
        return upload(other.layout.rows_in(self.layout), self.device)

    def copy_from(self, other: Self) -> None:
        self._codes[self._rows_of(other)] = other._codes[:-1]
        self._ring.copy_(other._ring)

    def packed(self, rows: Tensor, seen: int) -> dict[str, Tensor]:
        return self.tensors | {"codes": F.pad(self._codes[rows], (0, 0, 0, 1))}

    def expect(self, length: int) -> None:
        self._starts = self._heads[0, ..., None]
        widest = int(self.layout.capacity.sum(1).max())
        self._scratch = torch.zeros((widest + 1, self.head_dim), dtype=self._decoded, device=self.device)
        self._fresh_rows = torch.zeros((*self._starts.shape[:2], length), dtype=torch.long, device=self.device)
        self._fresh_places = torch.zeros(length, dtype=torch.long, device=self.device)
        self.ring_start = torch.zeros((), dtype=torch.long)  # during the pass; on the CPU
        self._ring_targets = torch.zeros(self._ring.shape[:3], dtype=torch.long, device=self.device)
        self._views = [
            [self._scratch[s.start - spans[0].start :][: s.stop - s.start].view(*s.shape, self.head_dim) for s in spans]
            if not self.layout.is_padded(layer, self.device)
            else []
            for layer, spans in enumerate(self.layout.spans)
        ]

    def claim(self, slots: Tensor, seen: int) -> None:
        torch.add(self._starts, slots, out=self._fresh_rows)
        if self._ring_size:
            length, place = slots.shape[2], self._place(seen)
            torch.arange(place, place + length, out=self._fresh_places)  # a pass never wraps around the ring
            self.ring_start.fill_(self._ring_start(seen, length))

    def locate(self, slots: Tensor, positions: Tensor) -> None:
        if self._ring_size:
            rows, held = self._ring_rows(positions, int(self.ring_start))
            self._ring_targets.copy_(torch.where(held, rows - self._starts[:, :1], len(self._scratch) - 1))

    def _ring_start(self, seen: int, length: int) -> int:
        """The first position that the ring holds during a pass."""
        return self._residual_start(seen + length)

    def _ring_rows(self, positions: Tensor, start: int) -> tuple[Tensor, Tensor]:
        """For each place in the ring, [layer, kv_head, ring]: its entry's row, and whether that entry is held."""
        size = self._ring_size
        places = torch.where((positions >= start) & (positions < ABSENT), self._place(positions), size).long()
        slots = torch.full((*places.shape[:2], size + 1), -1, device=self.device)
        slots.scatter_(2, places, torch.arange(places.shape[2], device=self.device).expand_as(places))
        return slots[..., :size] + self._starts, slots[..., :size] >= 0

    def write(self, layer: int, vectors: Tensor) -> None:
        self._ring[layer].index_copy_(1, self._fresh_places, vectors)

    def read(self, layer: int) -> list[Tensor]:
        rows = self.layout.layer_rows(layer)
        self._scratch[: rows.stop - rows.start] = self.format.unrotated(self._decode(layer))
        if self._ring_size:
            residual = self._ring[layer].flatten(0, 1).to(self._decoded)
            self._scratch.index_copy_(0, self._ring_targets[layer].flatten(), residual)
        return self._views[layer] or [self._padded(layer, self._scratch)]


class TokenStore(EncodedStore):
    """For any format that encodes each vector on its own."""

    format: TokenFormat

    def __init__(self, format: TokenFormat, shape: Shape, memory: Memory) -> None:
        super().__init__(format, shape, memory, format.vector_bytes(shape.head_dim), format.residual)

    def load(self, layer: int, vectors: Tensor, positions: Tensor) -> None:
        self._codes[self.layout.layer_rows(layer)] = self._encode(vectors[self._slots(layer)])
        self._load_residual(layer, vectors, positions)

    def write(self, layer: int, vectors: Tensor) -> None:
        if self._ring_size:
            super().write(layer, vectors)
        else:
            self._codes.index_copy_(0, self._fresh_rows[layer].flatten(), self._encode(vectors.flatten(0, 1)))

    def commit(self, positions: Tensor, seen: int) -> None:
        if self._ring_size:  # the ring has served this pass, so all layers can be encoded at once
            fresh = self._ring.index_select(2, self._fresh_places)
            self._codes.index_copy_(0, self._fresh_rows.flatten(), self._encode(fresh.flatten(0, 2)))

    def _encode(self, vectors: Tensor) -> Tensor:
        if not len(vectors):  # a layer can be left with none, and torch cannot view an empty tensor as bytes
            return self._codes[:0]
        return self.format.encode(self.format.rotated(vectors))

    def _decode(self, layer: int) -> Tensor:
        return self.format.decode(self._codes[self.layout.layer_rows(layer)], self.head_dim)
