"""What the fused kernel needs to know about one KV head of one cache."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

CHANNELS = 8  # the kernel takes this many at once, so a head's width must be a multiple

_ADDRESSES = (
    "queries",  # [group, d]
    "fresh_key",  # [d]
    "fresh_value",
    "out",  # [group, d]
    "shared_keys",  # [d, shared]: entries that all rows read
    "shared_values",
    "keys",  # [d, capacity]: a row's own entries, the fresh one among them
    "values",
    "slot",  # an int64: where the fresh entry goes
    "mask",  # [shared + capacity], added to the logits
    "attention",  # [shared + capacity], summed over the group; 0 if none is wanted
)
_STEPS = ("projected_step", "out_step", "own_step", "attention_step")  # bytes from one row to the next
_SIZES = ("rows", "group", "dim", "shared", "capacity", "in_order")  # in order, nothing lies beyond the fresh entry
TASK = np.dtype([*((name, np.int64) for name in _ADDRESSES + _STEPS + _SIZES), ("scale", np.float32)], align=True)

Tasks = NDArray[np.void]  # [layer, kv_head] of TASK


def addresses(tensor: Tensor) -> NDArray[np.int64]:
    """[layer, kv_head]: where each head's part of a tensor [layer, kv_head, …] starts. Those two axes may be 1."""
    layers, heads = np.indices(tensor.shape[:2], np.int64)
    return tensor.data_ptr() + tensor.itemsize * (layers * tensor.stride(0) + heads * tensor.stride(1))


def row_step(tensor: Tensor, axis: int) -> int:
    return tensor.itemsize * tensor.stride(axis)
