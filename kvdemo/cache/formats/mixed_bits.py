"""The format of `auto`: each vector has its own number of bits. One that is not compacted yet has the most.

A vector is rotated, and rounded to a uniform grid around its head's centre. Its bytes are a header of 16 bits,
with the grid's step and the number of bits, and one plane for each bit, which holds that bit of every channel.
"""

import functools
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from kvdemo.cache.formats.base import NUMBER_BYTES, Counts, Format
from kvdemo.cache.formats.bits import packed_bytes
from kvdemo.cache.formats.rotation import Hadamard
from kvdemo.cache.transfer import upload

FEWEST_BITS, MOST_BITS = 2, 8
BITS_FIELD = 7  # the header is the step as a float16, whose lowest three bits are replaced by the number of bits − 1
# By the number of bits: the step of least squared error for normally distributed numbers (Max, 1960).
STEPS = (0.0, 1.596, 0.9957, 0.586, 0.3352, 0.1881, 0.1041, 0.0569, 0.0308)
UNCLIPPED = 6  # from this many bits on, the grid always reaches the largest number


@dataclass(frozen=True)
class Grid:
    """What one layer's keys, or its values, are rounded to."""

    bits: Tensor  # [kv_head, entry]
    steps: Tensor  # [kv_head, entry]
    centres: Tensor  # [kv_head, head_dim], rotated

    def of_entries(self, index: Tensor) -> "Grid":
        """For the entries `index` [kv_head, slot]."""
        return Grid(self.bits.gather(1, index), self.steps.gather(1, index), self.centres)


@dataclass(frozen=True)
class MixedBits(Format):
    bits: ClassVar[range] = range(FEWEST_BITS, MOST_BITS + 1)  # that a vector can have

    centred: bool = False  # otherwise the centre is 0, and is not stored

    def nbytes(self, counts: Counts, head_dim: int, planes: int = 0) -> int:
        """`planes` is the sum of the vectors' bits."""
        centres = self.centred * int((counts > 0).sum()) * head_dim
        return (int(counts.sum()) + centres) * NUMBER_BYTES + planes * packed_bytes(head_dim, 1)

    def centre(self, vectors: Tensor) -> Tensor:
        """For each head's vectors […, n, head_dim]."""
        return self.rotated(vectors.mean(-2) * self.centred).half().float()

    def rounded(
        self, vectors: Tensor, bits: Tensor, centre: Tensor, metric: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each head's vectors […, n, head_dim] as they will be read back, and their steps […, n].

        `centre` is […, head_dim]. An error e costs e · `metric` · e, with a metric […, head_dim, head_dim].
        """
        offsets = self.rotated(vectors) - centre[..., None, :]
        steps = offsets.square().mean(-1).sqrt() * upload(STEPS, offsets.device, torch.float32)[bits]
        steps = steps.maximum((bits >= UNCLIPPED) * offsets.abs().amax(-1) / 2.0 ** (bits.float() - 1))
        steps = read_headers(headers(steps.clamp(2**-14, 2**15), bits))[0]
        if metric is not None:  # finer grids have too little error to gain by it
            spread = _with_feedback(offsets, steps, bits, self.rotated(self.rotated(metric).mT))
            offsets = spread.where(bits[..., None] < UNCLIPPED, offsets)
        return self.unrotated(levels(codes(offsets, steps, bits), steps, bits) + centre[..., None, :]), steps


KEYS, VALUES = MixedBits(centred=True, rotation=Hadamard()), MixedBits(rotation=Hadamard())


def _with_feedback(offsets: Tensor, steps: Tensor, bits: Tensor, metric: Tensor) -> Tensor:
    """Round channel by channel, and move the later ones to make up for each error, as GPTQ does with weights."""
    factor = torch.linalg.cholesky_ex(metric.flip(-2, -1)).L.flip(-2, -1)
    feedback = (factor / factor.diagonal(0, -2, -1)[..., None, :]).mT.reshape(-1, *factor.shape[-2:])
    channels = (offsets / steps[..., None]).reshape(len(feedback), *offsets.shape[-2:]).mT.contiguous()
    top = 2.0 ** (bits.float().view(len(feedback), 1, -1) - 1) - 0.5
    errors, bottom = torch.empty_like(channels), -top
    for at, (channel, row, error) in enumerate(
        zip(*(part.split(1, 1) for part in (channels, feedback, errors)), strict=True)
    ):
        target = torch.baddbmm(channel, row[..., :at], errors[:, :at], alpha=-1)
        torch.sub(target.floor_().add_(0.5).clamp_(bottom, top), channel, out=error)
    return channels.add_(errors).mT.reshape(offsets.shape) * steps[..., None]


def finest(offsets: Tensor) -> tuple[Tensor, Tensor]:
    """The steps and bits for vectors [n, head_dim] that are stored as they come. The kernel does the same."""
    steps = (offsets.abs().amax(1) / (2 ** (MOST_BITS - 1) - 1)).clamp(2**-14, 2**15)
    return read_headers(headers(steps, torch.full_like(steps, MOST_BITS, dtype=torch.long)))


def headers(steps: Tensor, bits: Tensor) -> Tensor:
    """int16 [n]. A header of 0 stands for no vector."""
    return steps.half().view(torch.int16) & ~BITS_FIELD | (bits - 1).to(torch.int16)


def read_headers(data: Tensor) -> tuple[Tensor, Tensor]:
    """The steps and the bits."""
    bits = (data & BITS_FIELD).long()
    return (data & ~BITS_FIELD).view(torch.float16).float(), bits + (bits > 0)


def codes(offsets: Tensor, steps: Tensor, bits: Tensor) -> Tensor:
    half = 2.0 ** (bits[..., None].float() - 1)
    return ((offsets / steps[..., None]).floor().clamp(-half, half - 1) + half).to(torch.uint8)


def levels(numbers: Tensor, steps: Tensor, bits: Tensor) -> Tensor:
    return (numbers - (2.0 ** (bits[..., None].float() - 1) - 0.5)).mul_(steps[..., None])


def all_planes(numbers: Tensor) -> Tensor:
    """Codes [n, head_dim] → uint8 [n, MOST_BITS, bytes], each vector's lowest bit first."""
    words = F.pad(numbers, (0, -numbers.shape[1] % 8)).contiguous().view(torch.int64)
    # Each word is a table of eight codes by eight bits. Three swaps across its diagonal transpose it.
    for shift, mask in ((7, 0x00AA00AA00AA00AA), (14, 0x0000CCCC0000CCCC), (28, 0x00000000F0F0F0F0)):
        swapped = (words ^ (words >> shift)) & mask
        words = words ^ swapped ^ (swapped << shift)
    return words.view(torch.uint8).unflatten(1, (-1, 8)).mT


def from_planes(planes: Tensor, head_dim: int) -> Tensor:
    """Planes [n, MOST_BITS, bytes], with zeros for those that a vector lacks → codes [n, head_dim]."""
    table, offsets = _spread_bits(planes.device)
    words = table.index_select(0, (planes + offsets).flatten()).view(planes.shape)
    return words.sum(1).view(torch.uint8)[:, :head_dim]


@functools.cache
def _spread_bits(device: torch.device) -> tuple[Tensor, Tensor]:
    """For each plane and byte, a word of eight codes that have only those bits. And where each plane's words start."""
    shifts = torch.arange(8, dtype=torch.uint8)
    table = (torch.arange(256, dtype=torch.uint8)[:, None] >> shifts & 1) << shifts[:, None, None]
    return upload(table.view(torch.int64).flatten(), device), upload(256 * shifts.int()[:, None], device)
