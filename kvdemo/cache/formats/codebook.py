"""TurboQuant's codes. A vector's bytes are its float16 length, and then a code for each coordinate of its direction.

After a random rotation, every coordinate of a unit vector has the same known distribution, so one Lloyd–Max codebook
serves them all.
"""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvdemo.cache.formats.base import NUMBER_BYTES, TokenFormat
from kvdemo.cache.formats.bits import pack_bits, packed_bytes, read_halves, unpack_bits

GRID, ITERATIONS = 1 << 16, 2000


@dataclass(frozen=True)
class Codebook(TokenFormat):
    bits: int

    @property
    def _parts(self) -> list[int]:
        """Three bits are packed as the low one and then the high two."""
        return [part for part in (1, 2, 4) if self.bits & part]

    def vector_bytes(self, head_dim: int) -> int:
        return NUMBER_BYTES + sum(packed_bytes(head_dim, part) for part in self._parts)

    def encode(self, vectors: Tensor) -> Tensor:
        levels, lengths = (
            codebook(vectors.shape[1], self.bits, vectors.device),
            vectors.float().norm(dim=1, keepdim=True),
        )
        units = (vectors / lengths.clamp(min=1e-30)).contiguous()
        codes = torch.bucketize(units, (levels[1:] + levels[:-1]) / 2).to(torch.uint8)
        pieces = [lengths.clamp(max=torch.finfo(torch.float16).max).half().view(torch.uint8)]
        for part in self._parts:
            pieces.append(pack_bits(codes & 2**part - 1, part))
            codes = codes >> part
        return torch.cat(pieces, 1)

    def decode(self, codes: Tensor, head_dim: int) -> Tensor:
        lengths, *pieces = codes.split([NUMBER_BYTES, *(packed_bytes(head_dim, part) for part in self._parts)], 1)
        numbers = unpack_bits(pieces[0], self._parts[0], head_dim)
        if len(pieces) > 1:
            numbers.add_(unpack_bits(pieces[1], self._parts[1], head_dim), alpha=2 ** self._parts[0])
        levels = codebook(head_dim, self.bits, codes.device).index_select(0, numbers.flatten().int())
        return levels.view(-1, head_dim).mul_(read_halves(lengths))


@functools.cache
def codebook(head_dim: int, bits: int, device: torch.device) -> Tensor:
    """The levels of least squared error for one coordinate x of a random unit vector.

    Its density is proportional to (1 − x²)^((head_dim − 3) / 2).
    """
    edges = np.linspace(-1, 1, GRID + 1)
    x = (edges[1:] + edges[:-1]) / 2
    density = (1 - x**2) ** ((head_dim - 3) / 2)
    mass, moment = (np.concatenate([[0], np.cumsum(weights)]) for weights in (density, density * x))
    levels = np.interp((np.arange(2**bits) + 0.5) / 2**bits * mass[-1], mass, edges)
    for _ in range(ITERATIONS):
        bounds = np.concatenate([[-1], (levels[1:] + levels[:-1]) / 2, [1]])
        levels = np.diff(np.interp(bounds, edges, moment)) / np.diff(np.interp(bounds, edges, mass))
    return torch.from_numpy(levels).float().to(device)
