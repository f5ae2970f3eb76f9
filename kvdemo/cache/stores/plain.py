"""Unquantised vectors. Each head lies as [width, capacity]: on a CPU both products then run at the speed of memory."""

from functools import cached_property
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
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

    def _numbers(self, layer: int, heads: Tensor, slots: Tensor) -> Tensor:
        """[row, head_dim]: where the numbers of those slots lie in the data."""
        starts, capacity = self._heads[:, layer, heads, None]
        return (starts * self.head_dim + slots[:, None]).addcmul(
            torch.arange(self.head_dim, device=self.device), capacity
        )

    def load(self, layer: int, vectors: Tensor, positions: Tensor) -> None:
        self._put(layer, vectors)

    def _put(self, layer: int, vectors: Tensor) -> None:
        if self.layout.is_padded(layer, self.device):
            slots = self._slots(layer)
            self._data[self._numbers(layer, *slots)] = vectors[slots].to(self.dtype)
            return
        for span, view in zip(self.layout.spans[layer], self._views[layer], strict=True):
            view.copy_(vectors[span.heads, : span.capacity])

    def copy_from(self, other: Self) -> None:
        for layer, width in enumerate(self.layout.widths):
            ours, theirs = ([heads for heads, _ in store.layout.blocks(layer, self.device)] for store in (self, other))
            if ours == theirs and not self.layout.is_padded(layer, self.device):
                for target, source in zip(self._views[layer], other.read(layer), strict=True):
                    target[:, : source.shape[1]] = source
            else:
                self._put(layer, other._whole(layer, width))

    def _whole(self, layer: int, width: int) -> Tensor:
        """[kv_head, width, head_dim]."""
        blocks = [
            block if block.shape[1] == width else F.pad(block, (0, 0, 0, width - block.shape[1]))
            for block in self.read(layer)
        ]
        return torch.cat(blocks) if len(blocks) > 1 else blocks[0]

    def entries(self, layer: int, positions: Tensor, seen: int) -> Tensor:
        return self._whole(layer, self.layout.widths[layer]).float()

    def packed(self, rows: Tensor, seen: int) -> dict[str, Tensor]:
        starts = self.layout.starts.flatten()
        by_head = rows.tensor_split(torch.searchsorted(rows.cummax(0).values.cpu(), starts[1:]))
        heads = (head for spans in self._views for span in spans for head in span)
        parts = (
            head.mT[:, held - start].flatten()
            for head, held, start in zip(heads, by_head, starts.tolist(), strict=True)
        )
        return {"data": torch.cat(list(parts))}

    def expect(self, length: int) -> None:
        starts, capacity = self._heads[..., None]
        first_slot = starts * self.head_dim + torch.arange(self.head_dim, device=self.device) * capacity
        self._first_slot = first_slot.unsqueeze(2)  # [layer, kv_head, 1, head_dim]
        self._index = self._first_slot.repeat(1, 1, length, 1)

    def locate(self, slots: Tensor, positions: Tensor) -> None:
        torch.add(self._first_slot, slots[..., None], out=self._index)

    def write(self, layer: int, vectors: Tensor) -> None:
        self._data.index_copy_(0, self._index[layer].flatten(), vectors.flatten())

    def read(self, layer: int) -> list[Tensor]:
        if self.layout.is_padded(layer, self.device):
            return [self._padded(layer, self._data[self._numbers(layer, *self._slots(layer))])]
        return self._views[layer]
