"""What every store does."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from kvdemo.cache.formats.base import NUMBER_BYTES, Format
from kvdemo.cache.layout import ABSENT, Layout
from kvdemo.cache.memory import Memory
from kvdemo.cache.transfer import upload


@dataclass(frozen=True)
class Shape:
    layout: Layout
    head_dim: int
    dtype: torch.dtype
    # Of what `read` decodes. Keys get float32: with a large bias, rounding one again would undo its fit or its codes.
    decoded: torch.dtype | None = None


class Store:
    """A pass calls `claim` and `locate`, then `write` and `read` for each layer, then `commit`.

    `write` and `read` may be captured in a CUDA graph, so they use only buffers that are made before them. The CPU's
    kernel reads and writes the tensors itself, and needs only `claim` and `commit`.
    """

    def __init__(self, format: Format, shape: Shape, memory: Memory) -> None:
        self.format, self.device = format, memory.device
        self.layout, self.head_dim, self.dtype = shape.layout, shape.head_dim, shape.dtype
        self.tensors: dict[str, Tensor] = {}  # the vectors and their scales
        self.tables: dict[str, Tensor] = {}  # what it takes to find them

    def load(self, layer: int, vectors: Tensor, positions: Tensor) -> None:
        """Fill a layer with `vectors` [kv_head, slot, head_dim], whose `positions` [kv_head, slot] ascend."""
        raise NotImplementedError

    def copy_from(self, other: Self) -> None:
        """Take over the entries of a store in which no head has more room."""
        raise NotImplementedError

    def packed(self, rows: Tensor, seen: int) -> dict[str, Tensor]:
        """The tensors and tables of a store that has only these `rows`, which go head by head, and no room."""
        return {}

    def expect(self, length: int) -> None:
        """Make the buffers for passes of `length` tokens."""
        raise NotImplementedError

    def claim(self, slots: Tensor, seen: int) -> None:
        """Aim the pass that follows `seen` tokens at `slots` [layer, kv_head, length]."""

    def locate(self, slots: Tensor, positions: Tensor) -> None:
        """Work out the indices that `write` and `read` use. `positions` already lists the pass's tokens."""

    def write(self, layer: int, vectors: Tensor) -> None:
        """Store the pass's `vectors` [kv_head, length, head_dim]."""
        raise NotImplementedError

    def read(self, layer: int) -> list[Tensor]:
        """For each of the layout's `blocks`, its vectors [head, slot, head_dim]. They are valid until the next read."""
        raise NotImplementedError

    def commit(self, positions: Tensor, seen: int) -> None:
        """Finish the pass, which has brought the tokens to `seen`."""

    def entries(self, layer: int, positions: Tensor, seen: int) -> Tensor:
        """Between passes: the vectors [kv_head, slot, head_dim] in float32, at `positions` [kv_head, slot]."""
        raise NotImplementedError

    def held_bytes(self, positions: Tensor, counts: Tensor, seen: int) -> Tensor:
        """Of the entries in `positions` [layer, kv_head, slot], counted as every size is. Each head has `counts`."""
        each = self._vector_bytes()
        total = counts.sum() * each
        if not self.format.residual:
            return total
        residual = ((positions >= self._residual_start(seen)) & (positions < ABSENT)).sum()
        return total + residual * (self.head_dim * NUMBER_BYTES - each)

    def _vector_bytes(self) -> int:
        return self.format.nbytes(np.ones((1, 1), np.int64), self.head_dim)

    def _residual_start(self, seen: int) -> int:
        return self.format.residual_start(seen)

    @cached_property
    def _heads(self) -> Tensor:
        """[2, layer, kv_head] on the device: each head's first row, and its capacity."""
        return upload(torch.stack([self.layout.starts, self.layout.capacity]), self.device)

    def _slots(self, layer: int) -> tuple[Tensor, Tensor]:
        """For each of the layer's rows, its head and its slot."""
        (starts, capacity), rows = self._heads[:, layer], self.layout.layer_rows(layer)
        heads = torch.repeat_interleave(capacity, output_size=rows.stop - rows.start)
        return heads, torch.arange(rows.start, rows.stop, device=self.device) - starts[heads]

    def _padded(self, layer: int, by_row: Tensor) -> Tensor:
        """From a layer's rows [row, …] to [kv_head, slot, …]. A slot that a head lacks repeats some other row."""
        rows, slots = self.layout.layer_rows(layer), torch.arange(self.layout.widths[layer], device=self.device)
        return by_row[(self._heads[0, layer, :, None] - rows.start + slots).clamp_(max=len(by_row) - 1)]
