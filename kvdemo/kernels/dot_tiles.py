"""The innermost loop of a product with a bfloat16 matrix that lies as torch has it, [out, in]."""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from kvdemo.kernels import simd
from kvdemo.kernels.simd import FLOAT, LANES
from kvdemo.kernels.tasks import BFLOAT16
from kvdemo.kernels.tiles import stepped

DOT_COLUMNS = 2  # of the result: rows of the matrix, which are read side by side. Four were slower
DOT_ROWS = simd.REGISTERS.rows * simd.REGISTERS.vectors // DOT_COLUMNS  # as many sums as a panel's tile has


def _emit_totals(builder: Any, first: Any, second: Any) -> Any:
    """The sum of each of two vectors, as a vector of two. Neighbouring numbers are added until one of each is left."""
    count = 2 * LANES
    while count > DOT_COLUMNS:
        evens_and_odds = (ir.VectorType(ir.IntType(32), count // 2)(list(range(odd, count, 2))) for odd in (0, 1))
        first = second = builder.fadd(*(builder.shuffle_vector(first, second, chosen) for chosen in evens_and_odds))
        count //= 2
    return first


def _emit_tile(builder: Any, rows: int, x: list[Any], matrix: Any, bias: Any, out: list[Any], ahead: list[Any]) -> None:
    (first_row, depth), size = x, simd.SIZES[BFLOAT16]
    inputs = [stepped(builder, first_row, depth, FLOAT * row) for row in range(rows)]
    lines = [stepped(builder, matrix, depth, size * column) for column in range(DOT_COLUMNS)]
    fetched = [stepped(builder, ahead[0], column, ahead[2]) for column in range(DOT_COLUMNS)]
    sums = [[cgutils.alloca_once_value(builder, simd.FLOATS(None)) for _ in lines] for _ in inputs]
    with cgutils.for_range_slice(builder, depth.type(0), depth, depth.type(LANES)) as (at, step):
        for start in fetched:
            simd.emit_prefetch(builder, stepped(builder, start, step, ahead[1]))
        weights = [simd.emit_load(builder, stepped(builder, line, at, size), BFLOAT16) for line in lines]
        for row, cells in zip(inputs, sums, strict=True):
            numbers = simd.emit_load(builder, stepped(builder, row, at, FLOAT))
            for weight, cell in zip(weights, cells, strict=True):
                builder.store(simd.emit_add_product(builder, builder.load(cell), numbers, weight), cell)
    for row, cells in enumerate(sums):
        totals = _emit_totals(builder, *map(builder.load, cells))
        biased = builder.fadd(totals, simd.emit_read(builder, totals.type, bias))
        simd.emit_write(builder, stepped(builder, out[0], row, out[1]), biased)


@intrinsic
def dot_products(context: Any, rows: Any, x: Any, matrix: Any, bias: Any, out: Any, ahead: Any) -> Any:
    """`out = bias + x × matrixᵀ`, on up to DOT_ROWS rows of floats and DOT_COLUMNS rows of the matrix.

    `x` is an address and a depth, which is a whole number of vectors. `out` is an address and a step from row to row.
    `ahead` is memory to fetch meanwhile, at one place for each column: an address, a step for each vector of the depth,
    and the gap between the places.
    Each sum runs in one order, whatever the rows.
    """

    def emit(builder: Any, rows: Any, x: Any, matrix: Any, bias: Any, out: Any, ahead: Any) -> None:
        x, out, ahead = (cgutils.unpack_tuple(builder, pair) for pair in (x, out, ahead))
        for count in range(1, DOT_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", rows, rows.type(count))):
                _emit_tile(builder, count, x, matrix, bias, out, ahead)

    return simd.emits(numba.void(numba.int64, x, numba.int64, numba.int64, out, ahead), emit)
