"""llama.cpp's q8_0 and q4_0, byte for byte: blocks of 32 numbers, each a float16 scale followed by its codes.

llama.cpp refuses a width that is no multiple of 32. Here zeros fill up the last block, and count in the size.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from kvdemo.cache.formats.base import NUMBER_BYTES, TokenFormat
from kvdemo.cache.formats.bits import read_halves
from kvdemo.cache.formats.rotation import Hadamard

BLOCK = 32
# It rotates only widths that are multiples of 64: keys in blocks as large as they can be, and values in blocks of 64.
KEY_ROTATION, VALUE_ROTATION = Hadamard(least=64), Hadamard(least=64, most=64)


@dataclass(frozen=True)
class BlockFormat(TokenFormat):
    code_bytes: ClassVar[int]  # of one block

    def vector_bytes(self, head_dim: int) -> int:
        return -(-head_dim // BLOCK) * (NUMBER_BYTES + self.code_bytes)

    def encode(self, vectors: Tensor) -> Tensor:
        blocks = F.pad(vectors.float(), (0, -vectors.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
        scales = self._scales(blocks)
        codes = self._codes(blocks * torch.where(scales == 0, 0, 1 / scales))
        return torch.cat([scales.half().view(torch.uint8), codes], 2).flatten(1)

    def decode(self, codes: Tensor, head_dim: int) -> Tensor:
        scales, packed = codes.unflatten(1, (-1, NUMBER_BYTES + self.code_bytes)).split(
            [NUMBER_BYTES, self.code_bytes], 2
        )
        return self._levels(packed).mul_(read_halves(scales)).flatten(1)[:, :head_dim]

    def _scales(self, blocks: Tensor) -> Tensor:
        raise NotImplementedError

    def _codes(self, scaled: Tensor) -> Tensor:
        raise NotImplementedError

    def _levels(self, codes: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class Q8Blocks(BlockFormat):
    """The largest magnitude becomes 127, and halves round away from zero."""

    code_bytes = BLOCK

    def _scales(self, blocks: Tensor) -> Tensor:
        return blocks.abs().amax(2, keepdim=True) / 127

    def _codes(self, scaled: Tensor) -> Tensor:
        return (scaled.trunc() + (2 * scaled.frac()).trunc()).to(torch.int8).view(torch.uint8)

    def _levels(self, codes: Tensor) -> Tensor:
        return codes.view(torch.int8).float()


@dataclass(frozen=True)
class Q4Blocks(BlockFormat):
    """The number of the largest magnitude becomes −8, whatever its sign. The first 16 codes take the low bits."""

    code_bytes = BLOCK // 2

    def _scales(self, blocks: Tensor) -> Tensor:
        return blocks.gather(2, blocks.abs().argmax(2, keepdim=True)) / -8

    def _codes(self, scaled: Tensor) -> Tensor:
        low, high = (scaled + 8.5).clamp_(0, 15).to(torch.uint8).chunk(2, 2)
        return low | high << 4

    def _levels(self, codes: Tensor) -> Tensor:
        return torch.cat([codes & 15, codes >> 4], 2).float().sub_(8)
