"""Rows of float32 times a packed matrix of float16 or float32.

The matrix lies in panels of a few columns, so a thread reads it front to back and fetches ahead while it multiplies.
That overlap is what torch's kernels lack for a handful of rows. Each sum runs in one order, whatever the rows.
A norm or a gate may come first. Every thread then does it for itself, which costs less than another call.
"""

from typing import Any

import numba
import numpy as np
import torch
import torch.nn.functional as F
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from kvdemo.kernels import simd
from kvdemo.kernels.maths import gate, normalise
from kvdemo.kernels.simd import FLOAT, LANES, floats

# A tile's sums must fit the registers.
TILE_ROWS, VECTORS = (9, 3) if "+avx512f" in simd.FEATURES else (6, 1)
PANEL = VECTORS * LANES
BLOCK_BYTES = 1 << 18  # of the rows, which stay in the second-level cache while the panels pass
AHEAD = 4096  # bytes by which a lone tile fetches ahead


def pack(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`weight` [out, in] as panels [panel, in, column], and the bias, both padded with zeros."""
    count, depth = weight.shape
    panels = torch.zeros((-(-count // PANEL), depth, PANEL), dtype=dtype)
    whole = count // PANEL
    panels[:whole] = weight[: whole * PANEL].view(whole, PANEL, depth).mT
    panels[whole:, :, : count % PANEL] = weight[whole * PANEL :].T
    return panels, F.pad(torch.zeros(count) if bias is None else bias, (0, -count % PANEL))


def _emit_tile(builder: Any, rows: int, size: int, arguments: list[Any]) -> None:
    x, depth, panel, bias, out, out_step, columns, ahead, ahead_step = arguments
    number, stored = x.type, ir.VectorType(ir.HalfType() if size == 2 else ir.FloatType(), LANES)

    def read(kind: Any, address: Any, offset: int = 0) -> Any:
        return builder.load(builder.inttoptr(builder.add(address, number(offset)), kind.as_pointer()), align=size)

    def stepped(address: Any, steps: Any, step: Any) -> Any:
        return builder.add(address, builder.mul(steps, step))

    starts = [stepped(x, depth, number(FLOAT * row)) for row in range(rows)]
    biases = [read(simd.FLOATS, bias, FLOAT * LANES * vector) for vector in range(VECTORS)]
    sums = [[cgutils.alloca_once_value(builder, first) for first in biases] for _ in range(rows)]
    with cgutils.for_range(builder, depth) as loop:
        for line in range(0, size * PANEL, 64):
            simd.emit_prefetch(builder, builder.add(stepped(ahead, loop.index, ahead_step), number(line)))
        at = stepped(panel, loop.index, number(size * PANEL))
        weights = [read(stored, at, size * LANES * vector) for vector in range(VECTORS)]
        weights = [builder.fpext(vector, simd.FLOATS) for vector in weights]
        for start, own in zip(starts, sums, strict=True):
            value = simd.emit_spread(builder, read(ir.FloatType(), stepped(start, loop.index, number(FLOAT))))
            for weight, cell in zip(weights, own, strict=True):
                builder.store(simd.emit_add_product(builder, builder.load(cell), value, weight), cell)
    for row, own in enumerate(sums):
        for vector, cell in enumerate(own):
            at = builder.add(stepped(out, out_step, number(row)), number(FLOAT * LANES * vector))
            simd.emit_store(builder, at, builder.sub(columns, number(LANES * vector)), builder.load(cell))


@intrinsic
def _tile(context: Any, rows: Any, size: Any, arguments: Any) -> Any:
    """Multiply up to TILE_ROWS rows by one panel of `size`-byte weights. Each case gets a loop of its own."""

    def emit(builder: Any, rows: Any, size: Any, arguments: Any) -> None:
        for count in range(1, TILE_ROWS + 1):
            for width in (2, 4):
                case = (builder.icmp_signed("==", a, a.type(b)) for a, b in ((rows, count), (size, width)))
                with builder.if_then(builder.and_(*case)):
                    _emit_tile(builder, count, width, cgutils.unpack_tuple(builder, arguments))

    return simd.emits(numba.void(rows, size, arguments), emit)


def _work(first: int, stop: int, given: Any) -> None:
    x, out, rows, panels, bias, size, depth, count, gated, gain, floor = numba.carray(given, 11)
    line, step = size * PANEL, FLOAT * depth
    block = max(1, BLOCK_BYTES // (step * TILE_ROWS)) * TILE_ROWS
    scratch = np.empty(min(rows, block) * depth if gated or gain else 0, np.float32)  # the loop keeps it alive
    for start in range(0, rows, block):
        length = min(rows - start, block)
        ready = np.int64(scratch.ctypes.data) if len(scratch) else x + start * step
        for row in range(length):
            if gated:
                gate(floats(x + 2 * (start + row) * step), floats(ready + row * step), depth)
            elif gain:
                normalise(floats(x + (start + row) * step), floats(ready + row * step), depth, gain, floor)
        tiles = -(-length // TILE_ROWS)
        for index in range(first, stop):
            panel, column = panels + index * depth * line, index * PANEL
            for tile in range(tiles):
                row = tile * TILE_ROWS
                # Several tiles share the fetching of the next panel.
                ahead = panel + AHEAD if tiles == 1 else panel + depth * line + tile * depth * line // tiles
                target = out + FLOAT * ((start + row) * count + column), FLOAT * count, count - column
                source = ready + row * step, depth, panel, bias + FLOAT * column
                _tile(min(TILE_ROWS, length - row), size, (*source, *target, ahead, -(-line // tiles)))


def build() -> Any:
    return simd.c_function(_work, numba.int64)
