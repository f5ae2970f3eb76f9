"""Rotary positions, as `apply_rope` in models/rope.py. In torch a step's few rows take five operations."""

from typing import Any

import numba
import numpy as np

from kvdemo.kernels import simd
from kvdemo.kernels.maths import F32, aligned, narrow, release, widen
from kvdemo.kernels.simd import FLOAT, floats
from kvdemo.kernels.tasks import ROPE


def _work(first: int, stop: int, arguments: Any) -> None:
    given = numba.carray(arguments, 1)[0]
    size, rotary_dim, half = given.size, given.rotary_dim, given.rotary_dim // 2
    scratch = np.empty(16 + 4 * rotary_dim, F32)
    cos = aligned(scratch)
    sin, before, after = cos + FLOAT * rotary_dim, cos + 2 * FLOAT * rotary_dim, cos + 3 * FLOAT * rotary_dim
    for row in range(given.rows):
        widen(given.cos + size * rotary_dim * row, size, cos, rotary_dim)
        widen(given.sin + size * rotary_dim * row, size, sin, rotary_dim)
        for head in range(given.heads):
            vector = given.x + row * given.row_step + size * head * given.head_dim
            widen(vector, size, before, rotary_dim)
            x, c, s, out = floats(before), floats(cos), floats(sin), floats(after)
            for at in range(half):
                out[at] = x[at] * c[at] + x[half + at] * s[at]
            for at in range(half, rotary_dim):
                out[at] = x[at] * c[at] + x[at - half] * s[at]
            narrow(after, vector, size, rotary_dim, 1)
    release(scratch)


def build() -> Any:
    return simd.c_function(_work, numba.from_dtype(ROPE))
