"""The values of latent attention, which are the first channels of its keys and so take no storage."""

from typing import Self

import torch
from torch import Tensor

from kvdemo.cache.memory import Memory
from kvdemo.cache.stores.base import Shape, Store


class LatentValues(Store):
    def __init__(self, keys: Store, shape: Shape, memory: Memory) -> None:
        super().__init__(keys.format, shape, memory)
        self._keys = keys

    def read(self, layer: int) -> list[Tensor]:
        return [keys[..., : self.head_dim].to(self.dtype) for keys in self._keys.read(layer)]

    def entries(self, layer: int, positions: Tensor, seen: int) -> Tensor:
        return self._keys.entries(layer, positions, seen)[..., : self.head_dim]

    def held_bytes(self, positions: Tensor, counts: Tensor, seen: int) -> Tensor:
        return torch.zeros((), dtype=torch.long)

    def load(self, layer: int, vectors: Tensor, positions: Tensor) -> None:
        pass

    def copy_from(self, other: Self) -> None:
        pass

    def expect(self, length: int) -> None:
        pass

    def write(self, layer: int, vectors: Tensor) -> None:
        pass
