"""A lane's keys and values, flat, with a capacity of its own for every head."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvdemo.cache.memory import Memory


@dataclass(frozen=True)
class Layout:
    """How much room a lane needs."""

    held: Tensor  # [layer, kv_head]: entries at the start
    capacity: Tensor  # [layer, kv_head]
    seen: int  # tokens at the start
    end: int  # tokens fed by the end of the run
    head_dim: int
    dtype: torch.dtype
    bits: int | None = None
    biased: bool = False


class Span(NamedTuple):
    """Neighbouring heads of one capacity, which one batched product serves. Most layers are a single span."""

    heads: slice
    capacity: int
    start: int  # first entry, in the lane's flat storage

    @property
    def stop(self) -> int:
        return self.start + (self.heads.stop - self.heads.start) * self.capacity


class Store:
    """What the plain and the packed storage share."""

    def __init__(self, layout: Layout, memory: Memory) -> None:
        self.layout = layout
        self.device = memory.device
        self.entries = int(layout.capacity.sum())
        self.bias = memory.zeros((self.entries,), torch.float32) if layout.biased else None
        self.tensors: list[Tensor] = [] if self.bias is None else [self.bias]

    @property
    def nbytes(self) -> int:
        """Measured from the tensors: keys, values, scales and biases, reserved room included."""
        return sum(tensor.nbytes for tensor in self.tensors)

    def open(self) -> None:
        """Build the tables that address the storage. A store made only to be measured skips this."""
        capacity = self.layout.capacity
        self.starts = (capacity.flatten().cumsum(0).view(capacity.shape) - capacity).to(self.device)
        self.spans: list[list[Span]] = []
        start = 0
        for row in capacity.tolist():
            self.spans.append([])
            head = 0
            for size, heads in itertools.groupby(row):
                span = Span(slice(head, head + len(list(heads))), size, start)
                self.spans[-1].append(span)
                head, start = span.heads.stop, span.stop

    def fill(self, layer: int, span: Span, keys: Tensor, values: Tensor, positions: Tensor) -> None:
        """Load a span's first entries: keys and values [head, capacity, d], sorted by `positions` [head, capacity]."""
        raise NotImplementedError

    def views(self, layer: int, span: Span) -> tuple[Tensor, Tensor]:
        """Keys [head, d, capacity] and values [head, capacity, d], valid after `update(layer)`."""
        raise NotImplementedError

    def bind(self, length: int) -> None:
        """Make the index buffers for passes of `length` tokens."""
        raise NotImplementedError

    def claim(self, slots: Tensor, positions: Tensor, first: int) -> None:
        """Aim the next pass, whose first position is `first`, at `slots` [layer, kv_head, length]."""
        raise NotImplementedError

    def update(self, layer: int, fresh: Tensor) -> None:
        """Write the pass's keys and values, [2, kv_head, length, d]."""
        raise NotImplementedError

    def settle(self, positions: Tensor, seen: int) -> None:
        """Finish a pass, after its evictions."""


class PlainStore(Store):
    """Full precision. Each head lies as [d, capacity]: on a CPU both products then run at the speed of memory."""

    def __init__(self, layout: Layout, memory: Memory) -> None:
        super().__init__(layout, memory)
        self.data = memory.zeros((2 * self.entries * layout.head_dim,), layout.dtype)
        self.tensors.append(self.data)

    def open(self) -> None:
        super().open()
        dim = self.layout.head_dim
        channels = torch.arange(dim, device=self.device)
        first, capacity = self.starts[..., None] * dim, self.layout.capacity.to(self.device)[..., None]
        keys = first + channels * capacity
        self._base = torch.stack([keys, keys + self.entries * dim], 1).unsqueeze(3)  # slot 0: [layer, 2, kv_head, 1, d]

    def fill(self, layer: int, span: Span, keys: Tensor, values: Tensor, positions: Tensor) -> None:
        own_keys, own_values = self.views(layer, span)
        own_keys.copy_(keys.mT)
        own_values.copy_(values)

    def views(self, layer: int, span: Span) -> tuple[Tensor, Tensor]:
        dim = self.layout.head_dim
        keys, values = self.data.view(2, -1)[:, span.start * dim : span.stop * dim]
        return keys.view(-1, dim, span.capacity), values.view(-1, dim, span.capacity).mT

    def addresses(self) -> NDArray[np.int64]:
        """[2, layer, kv_head]: where each head's keys and values start."""
        return self.data.data_ptr() + self.data.itemsize * self._base[..., 0, 0].transpose(0, 1).numpy()

    def bind(self, length: int) -> None:
        self._index = self._base.repeat(1, 1, 1, length, 1)
        self._layer_index = self._index.unbind()

    def claim(self, slots: Tensor, positions: Tensor, first: int) -> None:
        torch.add(self._base, slots[:, None, :, :, None], out=self._index)

    def update(self, layer: int, fresh: Tensor) -> None:
        self.data.put_(self._layer_index[layer], fresh)
