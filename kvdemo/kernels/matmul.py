"""Rows of float32 or bfloat16 times a packed matrix, which is widened to float32 as it is read.

The matrix lies in panels of a few columns, so a thread reads it front to back and fetches ahead while it multiplies.
That overlap is what torch's kernels lack for a handful of rows. A norm or a gate may come first,
and a residual may be added last.

Where torch is the faster for many rows, the matrix stays as torch has it, and a few rows take dot products with it.
"""

from typing import Any

import numba
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvdemo.kernels import simd
from kvdemo.kernels.dot_tiles import DOT_COLUMNS, DOT_ROWS, dot_products
from kvdemo.kernels.maths import F32, aligned, compiled, exact, gate, inlined, narrow, normalise, padded, release, widen
from kvdemo.kernels.simd import FLOAT, LANES, floats
from kvdemo.kernels.tasks import BFLOAT16, BLOCK, FLOAT16, FLOAT32, INT8, MATMUL
from kvdemo.kernels.tiles import PANEL, TILE_ROWS, tile_product

BLOCK_BYTES = 1 << 18  # of the rows, which stay in the second-level cache while the panels pass
AHEAD = 4096  # bytes by which a lone tile fetches ahead
# The threads share out the panels, and each does the norm or gate of every row.
# From this many rows for each thread on, they share out the rows instead.
MANY_ROWS = 48

_tile = tile_product(FLOAT32, FLOAT16, BFLOAT16, INT8)


def to_panels(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """[out, in] → [panel, in, column], padded with zeros."""
    count, depth = matrix.shape
    panels, whole = torch.zeros((-(-count // PANEL), depth, PANEL), dtype=dtype), count // PANEL
    panels[:whole] = matrix[: whole * PANEL].unflatten(0, (whole, PANEL)).mT
    panels[whole:, :, : count % PANEL] = matrix[whole * PANEL :].T
    return panels


def from_panels(panels: Tensor, count: int) -> Tensor:
    return panels.transpose(0, 1).flatten(1)[:, :count].T


def can_stay_unpacked(matrix: Tensor) -> bool:
    return matrix.dtype == torch.bfloat16 and matrix.shape[1] % LANES == 0


def with_whole_tiles(matrix: Tensor) -> Tensor:
    """A copy of [out, in] that has zeros after it, up to a whole number of the dot products' tiles."""
    memory = matrix.new_zeros((len(matrix) + -len(matrix) % DOT_COLUMNS, matrix.shape[1]))
    return memory[: len(matrix)].copy_(matrix)


def padded_bias(bias: Tensor) -> Tensor:
    return F.pad(bias.float(), (0, -len(bias) % PANEL))


@compiled
def _prepare(given: Any, source: int, out: int, spare: int) -> None:
    """One row of the input as floats, after its norm or gate."""
    if given.size != FLOAT:
        wide = spare if given.gated or given.gain else out
        widen(source, given.size, wide, given.depth << given.gated)
        source = wide
    if given.gated:
        gate(floats(source), floats(out), given.depth)
    elif given.gain:
        normalise(floats(source), floats(out), given.depth, given.gain, given.floor)


@compiled
def _dequantise(panel: int, scales: int, depth: int, out: int) -> None:
    for line in range(depth):
        for column in range(0, PANEL, LANES):
            at, factors = line * PANEL + column, simd.load_float16(scales + 2 * (line // BLOCK * PANEL + column))
            simd.store(out + FLOAT * at, simd.load_int8(panel + at) * factors)


@inlined
def _finish(given: Any, sums: int, out: int, count: int) -> None:
    """Add the residual to one row of a tile, and store it."""
    size, residual, whole = given.size, given.residual and given.residual + out - given.out, count - count % LANES
    for at in range(0, whole, LANES):
        vector = simd.load(sums + FLOAT * at)
        if size == FLOAT:
            simd.store(out + size * at, vector + simd.load(residual + size * at) if residual else vector)
        else:
            simd.store_bfloat16(
                out + size * at, vector + simd.load_bfloat16(residual + size * at) if residual else vector
            )
    if whole < count:
        rest, extra = sums + FLOAT * whole, sums + FLOAT * (whole - LANES if whole else LANES)
        if residual:
            widen(residual + size * whole, size, extra, count - whole)
            simd.store(rest, simd.load(rest) + simd.load(extra))
        narrow(rest, out + size * whole, size, count - whole, 1)


@compiled
def _multiply(given: Any, x: int, rows: int, index: int, out: int, spare: int) -> None:
    """Rows of floats times one panel."""
    depth, count, size, column = given.depth, given.count, given.size, index * PANEL
    line, tiles = given.weight_size * PANEL, -(-rows // TILE_ROWS)
    panel = given.panels + index * depth * line
    matrix = panel, line, given.scales + 2 * PANEL * index * -(-depth // BLOCK)
    stored = given.stored
    if stored == INT8 and tiles > 2:  # once, and not for each tile
        wide = spare + FLOAT * TILE_ROWS * PANEL
        _dequantise(panel, matrix[2], depth, wide)
        stored, matrix = FLOAT32, (wide, FLOAT * PANEL, wide)
    direct = size == FLOAT and column + PANEL <= count and not given.residual
    for tile in range(tiles):
        first, stop = tile * rows // tiles, (tile + 1) * rows // tiles
        # Several tiles share the fetching of the next panel.
        ahead = panel + AHEAD if tiles == 1 else panel + depth * line + tile * depth * line // tiles
        source, bias = (x + FLOAT * first * depth, FLOAT * depth, FLOAT, depth), (given.bias + FLOAT * column, 0)
        target = out + size * (first * count + column)
        sums = (target, FLOAT * count) if direct else (spare, FLOAT * PANEL)
        _tile(stop - first, stored, source, matrix, bias, sums, (ahead, -(-line // tiles)))
        for row in range(0 if direct else stop - first):
            _finish(given, spare + FLOAT * PANEL * row, target + size * count * row, min(PANEL, count - column))


@exact  # or the compiler would add a row's lanes in an order that depends on the other rows
def _multiply_unpacked(given: Any, x: int, rows: int, index: int, out: int, spare: int) -> None:
    """As `_multiply`, for a panel's worth of the rows of a plain matrix."""
    depth, count, size, line = given.depth, given.count, given.size, given.weight_size * given.depth
    column, tiles = index * PANEL, -(-rows // DOT_ROWS)
    columns = min(PANEL, count - column)
    # A lone tile fetches some whole tiles ahead. Several share the fetching of the next panel.
    ahead = -(-AHEAD // (DOT_COLUMNS * line)) * DOT_COLUMNS * line if tiles == 1 else PANEL * line
    # Long rows are best fetched side by side, and short ones front to back.
    vector = given.weight_size * LANES
    share, step, gap = (line, vector, line) if line >= AHEAD else (DOT_COLUMNS * line, DOT_COLUMNS * vector, vector)
    for tile in range(tiles):
        first, stop = tile * rows // tiles, (tile + 1) * rows // tiles
        for at in range(0, columns, DOT_COLUMNS):
            matrix = given.panels + (column + at) * line
            source, bias = (x + FLOAT * first * depth, depth), given.bias + FLOAT * (column + at)
            fetching = matrix + ahead + tile * share // tiles, -(-step // tiles), gap
            dot_products(stop - first, source, matrix, bias, (spare + FLOAT * at, FLOAT * PANEL), fetching)
        for row in range(stop - first):
            _finish(given, spare + FLOAT * PANEL * row, out + size * ((first + row) * count + column), columns)


def _work(first: int, stop: int, arguments: Any) -> None:
    given = numba.carray(arguments, 1)[0]
    parts, depth, size = -(-given.count // PANEL), given.depth, given.size
    top, bottom = 0, given.rows
    if given.rows >= MANY_ROWS * min(given.threads, parts):  # every thread must decide alike
        top, bottom, first, stop = given.rows * first // parts, given.rows * stop // parts, 0, parts
    blocks = -(-(bottom - top) // max(TILE_ROWS, BLOCK_BYTES // (FLOAT * depth)))
    copied = given.gated or given.gain or size != FLOAT
    room = -(-(bottom - top) // max(1, blocks)) * depth if copied else 0
    room, wide = padded(room), PANEL if given.stored == INT8 and bottom - top > 2 * TILE_ROWS else 2
    scratch = np.empty(16 + room + max(TILE_ROWS, DOT_ROWS) * PANEL + wide * depth, F32)
    spare = aligned(scratch) + FLOAT * room
    for block in range(blocks):
        start, end = top + (bottom - top) * block // blocks, top + (bottom - top) * (block + 1) // blocks
        ready = aligned(scratch) if copied else given.x + FLOAT * start * depth
        for row in range(end - start if copied else 0):
            _prepare(given, given.x + size * (start + row) * (depth << given.gated), ready + FLOAT * row * depth, spare)
        out = given.out + size * start * given.count
        for index in range(first, stop):
            if given.unpacked:
                _multiply_unpacked(given, ready, end - start, index, out, spare)
            else:
                _multiply(given, ready, end - start, index, out, spare)
    release(scratch)


def build() -> Any:
    return simd.c_function(_work, numba.from_dtype(MATMUL))
