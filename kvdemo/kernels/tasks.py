"""What each kernel is told of its work. Tensors are given by address, and steps and sizes are in bytes."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

FLOAT32, FLOAT16, BFLOAT16, INT8 = range(4)  # how a matrix is stored
PLAIN, Q8, Q4, KIVI_KEYS, KIVI_VALUES, MIXED_BITS, FP8, CODEBOOK = range(8)  # how a cache's keys or values are
NOTHING, SUMS, SQUARES, PEAKS = range(4)  # what is gathered of the weights on each key
BLOCK = 32  # numbers that share a scale, in an int8 matrix and in the formats
HALF = BLOCK // 2
BITS_FIELD = 7  # the part of a header of mixed bits that says how many
CHANNELS = 8  # the kernel takes this many of a plain cache's at once, so a head's width must be a multiple
WIDEST = 16  # lanes in any processor's vector
LOWEST = -1e30  # a peak before any key; with infinity, a masked logit less the peak would not be a number
PEAK, MASS, RESULT = range(3)  # where each starts in the floats that a head's piece hands in for one query

Tasks = NDArray[np.void]


def _record(*integers: str, **others: object) -> np.dtype[np.void]:
    return np.dtype([*((name, np.int64) for name in integers), *others.items()], align=True)


MATMUL = _record(
    *("rows", "x", "out", "residual"),  # the last may be 0
    "threads",
    "size",  # of a number in x, out and the residual
    *("panels", "stored", "weight_size", "scales", "bias"),
    "unpacked",  # the matrix is a plain [out, in] of bfloat16, and not in panels
    *("depth", "count"),  # the inputs and outputs
    *("gated", "gain", "floor"),  # what comes first
)

# Rotary positions, in place.
ROPE = _record(
    *("rows", "x", "row_step", "size"),  # each row starts with the heads that RoPE rotates
    *("heads", "head_dim"),
    *("cos", "sin", "rotary_dim"),  # [rows, rotary_dim], of the same type as x
)

# The keys, or the values, of one KV head.
SIDE = _record(
    "kind",
    "fresh",  # [d]: the new token's
    "shared",  # [d, shared]: entries that all rows read
    "data",  # a row's own entries: [d, capacity] if they are plain, and else [capacity, row_bytes]
    *("row_bytes", "bits"),
    "table",  # KIVI's scales, mixed bits' planes, or a codebook's levels with room for WIDEST
    *("index", "index_step"),  # for each slot, an int32 that points into them
    "centre",  # [d] of float16, or 0
    *("rotation", "inverse"),  # [d, d], or 0
    *("ring", "ring_size"),  # the residual, as in cache/stores/encoded.py
    "ring_start",  # an int64: the first position in the ring
)

# A decoding step in one KV head of one cache.
STEP = _record(
    *("queries", "out"),  # [group, d]
    "size",  # of a number in those two, in the fresh entry and in unquantised entries
    *("position", "slot"),  # an int64 each: the new token's, and where its entry goes
    "positions",  # [shared + capacity] of int32
    "bias",  # likewise of float32, or 0
    "attention",  # likewise, summed over the group; 0 if none is wanted
    "peak",  # likewise, the most of any query in the group; 0 if none is wanted
    *("projected_step", "out_step", "own_step", "attention_step"),  # from one row to the next
    *("rows", "group", "dim", "shared", "capacity", "window"),
    "in_order",  # nothing lies beyond the fresh entry
    *("piece", "pieces", "first_slot"),  # if the task has only some of the head's slots, as in kernels/pieces.py
    "partial",  # the memory that those pieces share
    keys=SIDE,
    values=SIDE,
    scale=np.float32,
    slope=np.float32,
)

# Many queries over the same keys. All tensors are float32.
PREFILL = _record(
    *("queries", "head_step", "group_step", "query_step"),  # [kv_head, group, length, head_dim]
    *("keys", "values"),  # [kv_head, n, head_dim]; 0 if no output is wanted
    *("firsts", "stops"),  # [length] of int64: the keys that each query sees
    "normalisers",  # [length, kv_head, group]: on entry, the logarithm of what else is in each softmax's denominator
    "out",  # [length, kv_head, group, value width]
    *("statistic", "gathered"),  # [part, kv_head, group, n]
    "factors",  # [length]: on each query's weights, for the statistic
    *("kv_heads", "group", "length", "n", "key_width", "value_width", "parts"),
    scale=np.float32,
)


def addresses(tensor: Tensor) -> NDArray[np.int64]:
    """[layer, kv_head]: where each head's part of a tensor [layer, kv_head, …] starts. Those two axes may be 1."""
    layers, heads = np.indices(tensor.shape[:2], np.int64)
    return tensor.data_ptr() + tensor.itemsize * (layers * tensor.stride(0) + heads * tensor.stride(1))


def row_step(tensor: Tensor, axis: int) -> int:
    return tensor.itemsize * tensor.stride(axis)
