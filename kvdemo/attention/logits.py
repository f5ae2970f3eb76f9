"""Attention logits, always in float32.

Some models reach logits in the tens of thousands, where bfloat16 moves in steps of 128. Rounded so, they would lose the
differences between keys, which are all that the softmax reads.
"""

import torch
from torch import Tensor


def attention_logits(queries: Tensor, keys: Tensor, scale: float, out: Tensor | None = None) -> Tensor:
    """Queries [batch, q, d] against keys [batch, d, n], of any one precision."""
    if queries.is_cuda and queries.dtype != torch.float32:  # a GPU sums in float32 without a wider copy of the keys
        return torch.bmm(queries, keys, torch.float32, out=out).mul_(scale)
    return torch.bmm(queries.float() * scale, keys.float(), out=out)
