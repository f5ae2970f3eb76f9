"""Attention logits and their softmax, always in float32.

Some models reach logits in the tens of thousands, where bfloat16 moves in steps of 128. Rounded so, they would lose the
differences between keys, which are all that the softmax reads.
"""

import torch
from torch import Tensor

from kvdemo.cache.transfer import upload
from kvdemo.schema.spec import LayerSpec


def cuda_has_bfloat16(device: torch.device) -> bool:
    """A T4 does not. It can emulate some operations, so torch's `is_bf16_supported` says that it does."""
    return torch.cuda.get_device_capability(device)[0] >= 8


def _sums_in_float32(queries: Tensor, keys: Tensor) -> bool:
    narrow = queries.dtype == torch.float16 or (queries.dtype == torch.bfloat16 and cuda_has_bfloat16(queries.device))
    return narrow and keys.dtype == queries.dtype


def attention_logits(
    queries: Tensor, keys: Tensor, scale: float, softcap: float | None = None, *, out: Tensor | None = None
) -> Tensor:
    """Queries [batch, q, d] against keys [batch, d, n], each in any precision."""
    if queries.is_cuda and _sums_in_float32(queries, keys):  # which needs no wider copy of the keys
        logits = torch.bmm(queries, keys, torch.float32, out=out).mul_(scale)
    else:
        logits = torch.bmm(queries.float() * scale, keys.float(), out=out)
    return logits.div_(softcap).tanh_().mul_(softcap) if softcap else logits


def softmax_(logits: Tensor, sink_logits: Tensor | None) -> Tensor:
    """In place, over the last axis. `sink_logits` take their share too; they broadcast to a width of 1."""
    if sink_logits is None:
        return torch.softmax(logits, -1, out=logits)
    left = (logits.logsumexp(-1, keepdim=True) - sink_logits).sigmoid_()
    return torch.softmax(logits, -1, out=logits).mul_(left)


def sink_table(spec: LayerSpec, device: torch.device) -> Tensor | None:
    """[kv_head, group, 1, 1]."""
    return upload(spec.sink_logits, device, torch.float32).view(spec.kv_heads, -1, 1, 1) if spec.sink_logits else None
