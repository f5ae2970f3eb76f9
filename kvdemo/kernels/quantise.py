"""One new vector in a format of cache/formats. The codes are those that torch gives."""

from typing import Any

import numpy as np

from kvdemo.kernels import simd
from kvdemo.kernels.maths import F32, compiled, exact
from kvdemo.kernels.simd import FLOAT, LANES, floats, load, spread_float16, store
from kvdemo.kernels.tasks import BITS_FIELD, BLOCK, CODEBOOK, FP8, HALF, MIXED_BITS, Q8

MOST_BITS = 8  # of mixed bits


@exact
def _blocks(kind: int, vector: Any, dim: int, out: int) -> None:
    """As q8_0 or q4_0."""
    for first in range(0, dim, BLOCK):
        extreme = F32(0)
        for at in range(first, first + BLOCK):
            extreme = vector[at] if abs(vector[at]) > abs(extreme) else extreme
        scale = abs(extreme) / F32(127) if kind == Q8 else extreme / F32(-8)
        inverse, codes = F32(1) / scale if scale else F32(0), simd.octets(out + 2)
        simd.set_float16(out, scale)
        for at in range(BLOCK):
            scaled = vector[first + at] * inverse
            if kind == Q8:
                whole = np.int32(scaled)
                codes[at] = whole + np.int32(F32(2) * (scaled - F32(whole)))
            else:
                code = min(15, max(0, int(scaled + F32(8.5))))
                codes[at % HALF] = code if at < HALF else codes[at - HALF] | code << 4
        out += 2 + (BLOCK if kind == Q8 else HALF)


@exact
def _planes(side: Any, slot: int, vector: int, dim: int) -> None:
    """As mixed bits, with the most. It uses the vector up."""
    for channel in range(0, dim if side.centre else 0, LANES):
        at = vector + FLOAT * channel
        store(at, load(at) - simd.load_float16(side.centre + 2 * channel))
    numbers, largest, header = floats(vector), F32(0), simd.shorts(side.data + 2 * slot)
    for channel in range(dim):
        largest = max(largest, abs(numbers[channel]))
    simd.set_float16(side.data + 2 * slot, min(max(largest / F32(127), F32(2**-14)), F32(2**15)))
    header[0] -= header[0] & BITS_FIELD
    step = simd.total(spread_float16(side.data + 2 * slot)) / F32(LANES)
    header[0] += MOST_BITS - 1
    planes = simd.octets(side.table + simd.ints(side.index)[slot] * (dim // 8))
    for at in range(dim):
        planes[at] = 0
    for channel in range(dim):
        code = min(255, max(0, int(np.floor(numbers[channel] / step)) + 128))
        for plane in range(MOST_BITS):
            planes[plane * (dim // 8) + channel // 8] |= (code >> plane & 1) << channel % 8


@exact
def _fp8(vector: int, dim: int, out: int) -> None:
    for at in range(dim):
        size, exponent = min(abs(floats(vector)[at]), F32(448)), 0
        while size >= 2.0 ** (exponent - 5):
            exponent += 1
        steps = int(np.rint(size * 2.0 ** (9 - exponent)))
        simd.octets(out)[at] = 8 * exponent + steps + 128 * (floats(vector)[at] < 0)


@exact
def _codebook(side: Any, vector: Any, dim: int, out: int) -> None:
    levels, squares = floats(side.table), 0.0
    for at in range(dim):
        squares += vector[at] * vector[at]
    length = F32(np.sqrt(squares))
    simd.set_float16(out, min(length, F32(65504)))
    for at in range(2, side.row_bytes):
        simd.octets(out)[at] = 0
    for channel in range(dim):
        unit, code, codes = vector[channel] / max(length, F32(1e-30)), 0, out + 2
        for level in range(1, 1 << side.bits):
            code += (levels[level - 1] + levels[level]) / F32(2) < unit
        for part in (1, 2, 4):
            if side.bits & part:
                size = dim * part // 8
                simd.octets(codes)[channel % size] |= (code & (1 << part) - 1) << channel // size * part
                code, codes = code >> part, codes + size


@compiled
def encode(side: Any, slot: int, vector: int, dim: int) -> None:
    row = side.data + slot * side.row_bytes
    if side.kind == MIXED_BITS:
        _planes(side, slot, vector, dim)
    elif side.kind == FP8:
        _fp8(vector, dim, row)
    elif side.kind == CODEBOOK:
        _codebook(side, floats(vector), dim, row)
    else:
        _blocks(side.kind, floats(vector), dim, row)
