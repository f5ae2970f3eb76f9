"""Torch's fused attention, where it is the fastest and is sure not to build a matrix of all weights."""

from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor

from kvdemo import kernels
from kvdemo.attention import tiled
from kvdemo.attention.logits import cuda_has_bfloat16
from kvdemo.attention.mask import Visibility
from kvdemo.schema.spec import LayerSpec
from kvdemo.steps import Steps

# Query heads × queries × keys × head_dim in one call, by device: about 0.1 s on two cores.
STEP_WORK = defaultdict(lambda: 1 << 42, cpu=1 << 32)
MASK_CELLS = 1 << 22  # in the mask of one call


def serves(spec: LayerSpec, device: torch.device, dtype: torch.dtype) -> bool:
    if spec.slopes or not spec.is_standard:  # it would round ALiBi's biases to the model's precision
        return False
    if device.type == "cuda":  # the limits of its memory-efficient kernel; beyond them it builds the matrix
        return not spec.key_width % 8 and (dtype != torch.bfloat16 or cuda_has_bfloat16(device))
    faster = (dtype == torch.bfloat16 and kernels.multiplies_bfloat16()) or not tiled.is_compiled(spec, device)
    return device.type == "cpu" and faster


def fused(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Queries [kv_head, group, q, head_dim], causal unless they have a `mask` [q, n].

    A group's keys are one tensor seen several times. With `enable_gqa`, CUDA would in many cases build the matrix.
    The group is torch's batch axis: along its head axis, CUDA would give a last block of one query the wrong row of
    the mask (pytorch issue 191937).
    """
    queries = queries.transpose(0, 1)
    keys, values = (part.expand(len(queries), -1, -1, -1) for part in (keys, values))
    found = F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=mask is None, scale=scale)
    return found.transpose(0, 1)


def attend(spec: LayerSpec, queries: Tensor, keys: Tensor, values: Tensor) -> Steps[Tensor]:
    """The queries belong to the last of the keys. Behind a cache or within a window, they go in chunks."""
    (heads, group, length, head_dim), n, device = queries.shape, keys.shape[1], keys.device
    size = STEP_WORK[device.type] // (heads * group * n * head_dim)
    if size >= length == n and spec.is_plain(n):
        return fused(queries, keys, values, None, spec.scale)
    size, output = max(32, min(size, MASK_CELLS // n) // 32 * 32), queries.new_empty(queries.shape)
    visibility, positions = Visibility(spec, device), torch.arange(n, device=device)
    for start in range(0, length, size):
        first, end = n - length + start, min(n, n - length + start + size)
        rows, columns = slice(start, start + size), slice(spec.first_visible(first), end)
        masked = first if spec.is_plain(end) else columns.start
        mask = visibility.mask(positions[first:end], positions[None, masked:end])[0].to(queries.dtype)
        mask = F.pad(mask, (masked - columns.start, 0))
        output[:, :, rows] = fused(queries[:, :, rows], keys[:, columns], values[:, columns], mask, spec.scale)
        yield
    return output
