"""torch's float8_e4m3fn, with a scale of 1."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from kvdemo.cache.formats.base import TokenFormat

LARGEST = 448.0  # the type has no infinity, so larger numbers saturate


@dataclass(frozen=True)
class E4M3(TokenFormat):
    def vector_bytes(self, head_dim: int) -> int:
        return head_dim

    def encode(self, vectors: Tensor) -> Tensor:
        """By arithmetic, because a Mac's GPU has no such type."""
        vectors = vectors.float().contiguous()
        sizes = vectors.abs().clamp(max=LARGEST)
        exponents = (sizes.view(torch.int32) >> 23).clamp(min=127 - 6)  # as float32 biases them
        steps = (sizes / (exponents - 3 << 23).view(torch.float32)).round().int()  # 8 to 16, or fewer if it is denormal
        return ((exponents - (127 - 6)) * 8 + steps + 128 * (vectors.view(torch.int32) < 0)).to(torch.uint8)

    def decode(self, codes: Tensor, head_dim: int) -> Tensor:
        return _numbers(codes.device).index_select(0, codes.flatten().int()).view(codes.shape)


@functools.cache
def _numbers(device: torch.device) -> Tensor:
    """Of each byte. On a CPU, looking them up is faster than torch's own conversion."""
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).float().to(device)
