"""KIVI's keys, whose scales are shared by groups of entries.

Each slot points at the scales that it was quantised with, so an evicted slot is reused without touching its neighbours.
"""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from kvdemo.cache.formats.bits import packed_bytes
from kvdemo.cache.formats.kivi import GROUP, SCALE_BYTES, KiviKeys
from kvdemo.cache.memory import Memory
from kvdemo.cache.stores.base import Shape
from kvdemo.cache.stores.encoded import EncodedStore
from kvdemo.cache.transfer import upload


class KiviKeyStore(EncodedStore):
    format: KiviKeys

    def __init__(self, format: KiviKeys, shape: Shape, memory: Memory) -> None:
        super().__init__(format, shape, memory, packed_bytes(shape.head_dim, format.bits), GROUP)
        layout = self.layout
        # The scales of the groups that are loaded come first. Then every head gains one group at each boundary.
        self._loaded_groups = -(-layout.loaded.clamp(max=format.residual_start(layout.loaded_after)) // GROUP)
        groups = self._groups_after(layout.horizon)
        self.tensors["scales"] = memory.zeros((groups + 1, 2, self.head_dim), torch.float16)
        self.tables["group_of"] = torch.zeros(layout.rows + 1, dtype=torch.int32, device=self.device)
        self.tables["unused_groups"] = torch.zeros((), dtype=torch.int32)  # of the loaded ones

    @property
    def _scales(self) -> Tensor:
        return self.tensors["scales"]

    @property
    def _group_of(self) -> Tensor:
        return self.tables["group_of"]

    @property
    def _unused_groups(self) -> Tensor:
        return self.tables["unused_groups"]

    @property
    def lookup(self) -> tuple[Tensor, Tensor]:
        """The scales, and each row's index into them."""
        return self._scales, self._group_of

    def _groups_after(self, seen: int) -> int:
        boundaries = seen // GROUP - self.layout.loaded_after // GROUP
        return int(self._loaded_groups.sum()) + boundaries * self.layout.capacity.numel()

    def load(self, layer: int, vectors: Tensor, positions: Tensor) -> None:
        self._load_residual(layer, vectors, positions)
        padding = -positions.shape[1] % GROUP
        old = F.pad(positions < self.format.residual_start(self.layout.loaded_after), (0, padding))
        old = old.unflatten(1, (-1, GROUP))  # [kv_head, group, 32]
        used = old.any(2)
        rows = self.layout.starts[layer, :, None] + torch.arange(positions.shape[1] + padding)
        rows = upload(rows, self.device).view(old.shape)
        keys = F.pad(vectors, (0, 0, 0, padding)).unflatten(1, (-1, GROUP))
        self._encode(keys[used], rows[used], old[used], int(self._loaded_groups[:layer].sum()))
        self._unused_groups.add_(int(self._loaded_groups[layer].sum()) - int(used.sum()))

    def copy_from(self, other: Self) -> None:
        super().copy_from(other)
        self._scales[: len(other._scales)] = other._scales
        self._group_of[self._rows_of(other)] = other._group_of[:-1]
        self._unused_groups.copy_(other._unused_groups)

    def packed(self, rows: Tensor, seen: int) -> dict[str, Tensor]:
        scales = F.pad(self._scales[: self._groups_after(seen)], (0, 0, 0, 0, 0, 1))
        return (
            super().packed(rows, seen)
            | self.tables
            | {"scales": scales, "group_of": F.pad(self._group_of[rows], (0, 1))}
        )

    def _ring_start(self, seen: int, length: int) -> int:
        return self.format.residual_start(seen)  # a group that this pass fills is quantised only afterwards

    def commit(self, positions: Tensor, seen: int) -> None:
        if seen % GROUP == 0:
            rows, held = self._ring_rows(positions, seen - GROUP)
            self._encode(self._ring.flatten(0, 1), rows.flatten(0, 1), held.flatten(0, 1), self._groups_after(seen - 1))

    def _encode(self, keys: Tensor, rows: Tensor, held: Tensor, first_group: int) -> None:
        """Store keys [group, 32, head_dim] in `rows` [group, 32], as the groups from `first_group` on."""
        rows = torch.where(held, rows, self._spare_row).flatten()
        groups = slice(first_group, first_group + len(keys))
        self._codes[rows], self._scales[groups] = self.format.encode(self.format.rotated(keys), held)
        self._group_of[rows] = (first_group + torch.arange(len(rows), device=self.device) // GROUP).int()

    def _decode(self, layer: int) -> Tensor:
        rows = self.layout.layer_rows(layer)
        return self.format.decode(self._codes[rows], self._scales.index_select(0, self._group_of[rows]))

    def _vector_bytes(self) -> int:
        return self._codes.shape[1]

    def held_bytes(self, positions: Tensor, counts: Tensor, seen: int) -> Tensor:
        """A group's scales stay when its entries are evicted."""
        groups = self._groups_after(seen) - int(self._unused_groups)
        return super().held_bytes(positions, counts, seen) + groups * self.head_dim * SCALE_BYTES
