"""Asymmetric integer quantisation, and packing its codes into bytes."""

import torch
import torch.nn.functional as F
from torch import Tensor


def quantise(x: Tensor, low: Tensor, high: Tensor, bits: int) -> tuple[Tensor, Tensor, Tensor]:
    """uint8 codes, with the float16 step and minimum that give x back as minimum + code × step."""
    top = 2**bits - 1
    step, low = ((high - low) / top).half(), low.half()
    codes = ((x - low) / step.float().clamp(min=1e-12)).round().clamp(0, top)
    return codes.to(torch.uint8), step, low


def packed_bytes(head_dim: int, bits: int) -> int:
    return -(-head_dim * bits // 8)


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """[n, head_dim] → [n, packed_bytes]. The first codes take the low bits of every byte, so a few shifts unpack."""
    parts = F.pad(codes, (0, -codes.shape[1] % (8 // bits))).chunk(8 // bits, 1)
    return torch.stack([part << bits * index for index, part in enumerate(parts)]).sum(0, dtype=torch.uint8)


def unpack_bits(packed: Tensor, bits: int, head_dim: int) -> Tensor:
    """[n, packed_bytes] → float32 [n, head_dim]."""
    if bits < 8:
        packed = torch.cat([packed >> shift for shift in range(0, 8, bits)], 1).bitwise_and_(2**bits - 1)
    return packed[:, :head_dim].float()


def read_halves(data: Tensor) -> Tensor:
    """uint8 […, 2 × n], the bytes of float16 numbers → float32 […, n]."""
    return data.new_empty(data.shape).copy_(data).view(torch.float16).float()
