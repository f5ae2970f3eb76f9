"""Unquantised vectors. Each head lies as [width, capacity]: on a CPU both products then run at the speed of memory."""

from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvdemo.cache.formats.base import Format
from kvdemo.cache.memory import Memory
from kvdemo.cache.stores.base import Shape, Store


class PlainStore(Store):
    def __init__(self, format: Format, shape: Shape, memory: Memory) -> None:
        super().__init__(format, shape, memory)
        self.tensors["data"] = memory.zeros((self.layout.rows * self.head_dim,), self.dtype)

    @property
    def _data(self) -> Tensor:
        return self.tensors["data"]

    @cached_property
    def _views(self) -> list[list[Tensor]]:
        head_dim = self.head_dim
        return [
            [
                self._data[s.start * head_dim : s.stop * head_dim].view(s.shape[0], head_dim, s.capacity).mT
                for s in spans
            ]
            for spans in self.layout.spans
        ]

    def addresses(self) -> NDArray[np.int64]:
        """[layer, kv_head]: where each head starts in memory."""
        return self._data.data_ptr() + self._data.itemsize * self.head_dim * self.layout.starts.numpy()

    def load(self, layer: int, vectors: Tensor, positions: Tensor) -> None:
        for span, view in zip(self.layout.spans[layer], self._views[layer], strict=True):
            view.copy_(vectors[span.heads, : span.capacity])

    def copy_from(self, other: Self) -> None:
        for ours, theirs in zip(self._views, other._views, strict=True):
            heads = ([head for span in spans for head in span] for spans in (ours, theirs))
            for target, source in zip(*heads, strict=True):
                target[: len(source)] = source

    def packed(self, rows: Tensor, seen: int) -> dict[str, Tensor]:
        starts = self.layout.starts.flatten()
        by_head = rows.tensor_split(torch.searchsorted(rows.cummax(0).values.cpu(), starts[1:]))
        heads = (head for spans in self._views for span in spans for head in span)
        parts = (
            head.mT[:, own - start].flatten() for head, own, start in zip(heads, by_head, starts.tolist(), strict=True)
        )
        return {"data": torch.cat(list(parts))}

    def expect(self, length: int) -> None:
        starts, capacity = (table.to(self.device)[..., None] for table in (self.layout.starts, self.layout.capacity))
        first_slot = starts * self.head_dim + torch.arange(self.head_dim, device=self.device) * capacity
        self._first_slot = first_slot.unsqueeze(2)  # [layer, kv_head, 1, head_dim]
        self._index = self._first_slot.repeat(1, 1, length, 1)

    def locate(self, slots: Tensor, positions: Tensor) -> None:
        torch.add(self._first_slot, slots[..., None], out=self._index)

    def write(self, layer: int, vectors: Tensor) -> None:
        self._data.index_copy_(0, self._index[layer].flatten(), vectors.flatten())

    def read(self, layer: int) -> list[Tensor]:
        return self._views[layer]
