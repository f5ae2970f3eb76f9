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


def packed_bytes(width: int, bits: int) -> int:
    return -(-width * bits // 8)


def pack(codes: Tensor, bits: int) -> Tensor:
    """[n, width] → [n, packed_bytes]. The first codes take the low bits of every byte, so unpacking is a few shifts."""
    parts = F.pad(codes, (0, -codes.shape[1] % (8 // bits))).chunk(8 // bits, 1)
    return torch.stack([part << bits * index for index, part in enumerate(parts)]).sum(0, dtype=torch.uint8)


def unpack(packed: Tensor, bits: int, width: int) -> Tensor:
    """[n, packed_bytes] → float32 [n, width]."""
    if bits < 8:
        packed = torch.cat([packed >> shift for shift in range(0, 8, bits)], 1).bitwise_and_(2**bits - 1)
    return packed[:, :width].float()


def read_halves(data: Tensor) -> Tensor:
    """uint8 […, 2 × n], the bytes of float16 numbers → float32 […, n]."""
    return data.new_empty(data.shape).copy_(data).view(torch.float16).float()
