"""Where key and value tensors live: on the heap, or in a lease of one static block."""

import math

import torch
from torch import Tensor

ALIGN = 256


def aligned(size: int) -> int:
    return -(-size // ALIGN) * ALIGN


class Memory:
    """Hands out zeroed tensors. A masked entry still enters a matrix product, so it must never be NaN."""

    static = False  # whether it has no room for a second, larger copy of a cache, so that caches cannot grow

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def part(self, size: int) -> "Memory":
        """Set aside `size` bytes that can be `reset` on their own."""
        return self

    def reset(self) -> None:
        """Declare everything handed out so far dead."""


class Lease(Memory):
    """A stretch of an arena, used front to back."""

    static = True

    def __init__(self, block: Tensor, start: int = 0) -> None:
        super().__init__(block.device)
        self.block = block
        self.start = start
        self._used = 0

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._take(math.prod(shape) * dtype.itemsize).view(dtype).view(shape).zero_()

    def part(self, size: int) -> "Lease":
        return Lease(self._take(size))

    def reset(self) -> None:
        self._used = 0

    def _take(self, size: int) -> Tensor:
        if self._used + size > len(self.block):
            raise MemoryError(f"A lease of {len(self.block)} bytes cannot hold {self._used + size}")
        taken = self.block[self._used : self._used + size]
        self._used += aligned(size)
        return taken


class Arena:
    """One block, allocated once, that leases stretches of any size, first fit."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.block = torch.empty(size, dtype=torch.uint8, device=device)
        self._leases: list[Lease] = []

    def lease(self, size: int) -> Lease | None:
        start = index = 0
        for lease in self._leases:
            if lease.start - start >= size:
                break
            start, index = aligned(lease.start + len(lease.block)), index + 1
        if start + size > len(self.block):
            return None
        self._leases.insert(index, Lease(self.block[start : start + size], start))
        return self._leases[index]

    def release(self, lease: Lease) -> None:
        self._leases.remove(lease)
