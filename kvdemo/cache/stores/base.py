"""What every store does."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from kvdemo.cache.encoding import vectors_bytes
from kvdemo.cache.formats.base import Counts, Format
from kvdemo.cache.layout import ABSENT, Layout
from kvdemo.cache.memory import Memory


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
        """For each of the layer's spans, its vectors [head, capacity, head_dim]. They are valid until the next read."""
        raise NotImplementedError

    def commit(self, positions: Tensor, seen: int) -> None:
        """Finish the pass, which has brought the tokens to `seen`."""

    def held_bytes(self, positions: Tensor, seen: int) -> int:
        """Of the entries in `positions` [layer, kv_head, slot], counted as every size is."""
        return vectors_bytes(self.format, self.head_dim, *self._counts(positions, seen))

    def _residual_start(self, seen: int) -> int:
        return self.format.residual_start(seen)

    def _counts(self, positions: Tensor, seen: int) -> tuple[Counts, Counts]:
        """Each head's entries, and how many of them are in the residual."""
        held = positions < ABSENT
        residual = held & (positions >= self._residual_start(seen))
        return held.sum(2).cpu().numpy(), residual.sum(2).cpu().numpy()
