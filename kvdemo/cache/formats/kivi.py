"""KIVI (arXiv:2402.02750): keys quantised per channel and values per token, with a group and a residual of 32."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvdemo.cache.formats.base import NUMBER_BYTES, Counts, Format, TokenFormat
from kvdemo.cache.formats.bits import pack_bits, packed_bytes, quantise, read_halves, unpack_bits

GROUP = 32
SCALE_BYTES = 2 * NUMBER_BYTES  # a step and a minimum


@dataclass(frozen=True)
class KiviKeys(Format):
    """Each channel has one scale for a group of entries, so the newest wait unquantised until their group is full."""

    bits: int

    def nbytes(self, counts: Counts, head_dim: int, groups: int | None = None) -> int:
        """`groups` is the number of groups in all heads, if eviction has left more than the entries need."""
        groups = int(np.ceil(counts / GROUP).sum()) if groups is None else groups
        return int(counts.sum()) * packed_bytes(head_dim, self.bits) + groups * head_dim * SCALE_BYTES

    @property
    def residual(self) -> int:
        return GROUP

    def residual_start(self, seen: int) -> int:
        return seen // GROUP * GROUP

    def encode(self, keys: Tensor, held: Tensor) -> tuple[Tensor, Tensor]:
        """Keys [group, 32, head_dim], of which `held` [group, 32] count → codes [group × 32, bytes] and scales."""
        keys, absent = keys.float(), ~held[..., None]
        low = keys.masked_fill(absent, torch.inf).amin(1, keepdim=True).nan_to_num(posinf=0)
        high = keys.masked_fill(absent, -torch.inf).amax(1, keepdim=True).nan_to_num(neginf=0)
        codes, step, low = quantise(keys, low, high, self.bits)
        return pack_bits(codes.flatten(0, 1), self.bits), torch.cat([step, low], 1)

    def decode(self, codes: Tensor, scales: Tensor) -> Tensor:
        """Codes [n, bytes], each with its group's scales [n, 2, head_dim] → float32 [n, head_dim]."""
        step, low = scales.float().unbind(1)
        return low.addcmul(unpack_bits(codes, self.bits, step.shape[1]), step)


@dataclass(frozen=True)
class KiviValues(TokenFormat):
    """A vector's bytes are the steps and minima of its groups of channels, and then its codes."""

    bits: int

    @property
    def residual(self) -> int:
        return GROUP

    def vector_bytes(self, head_dim: int) -> int:
        return _channel_groups(head_dim) * SCALE_BYTES + packed_bytes(head_dim, self.bits)

    def encode(self, vectors: Tensor) -> Tensor:
        grouped = vectors.float().unflatten(1, (_channel_groups(vectors.shape[1]), -1))
        low, high = grouped.aminmax(dim=2, keepdim=True)
        codes, step, low = quantise(grouped, low, high, self.bits)
        return torch.cat(
            [torch.cat([step, low], 2).flatten(1).view(torch.uint8), pack_bits(codes.flatten(1), self.bits)], 1
        )

    def decode(self, codes: Tensor, head_dim: int) -> Tensor:
        groups = _channel_groups(head_dim)
        scales, packed = codes[:, : groups * SCALE_BYTES], codes[:, groups * SCALE_BYTES :]
        step, low = read_halves(scales).view(-1, groups, 2, 1).unbind(2)
        return low.addcmul(unpack_bits(packed, self.bits, head_dim).unflatten(1, (groups, -1)), step).flatten(1)


def _channel_groups(head_dim: int) -> int:
    return 1 if head_dim < GROUP else head_dim // math.gcd(head_dim, GROUP)
