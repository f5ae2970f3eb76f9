"""The innermost loops of the products, with all their sums in registers."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from kvdemo.kernels import simd
from kvdemo.kernels.simd import FLOAT, LANES
from kvdemo.kernels.tasks import BLOCK, FLOAT16, INT8

PANEL = simd.REGISTERS.vectors * LANES  # columns of a tile
TILE_ROWS = simd.REGISTERS.rows


def stepped(builder: Any, address: Any, steps: Any, step: Any) -> Any:
    steps, step = (address.type(factor) if isinstance(factor, int) else factor for factor in (steps, step))
    return builder.add(address, builder.mul(steps, step))


class _LoopOptions(ir.MDValue):
    """LLVM wants a loop's options in a node that lists itself first, so it cannot be hashed by its contents."""

    __hash__ = object.__hash__

    def __init__(self, module: Any, option: str) -> None:
        options = module.add_metadata([option])
        super().__init__(module, [], str(len(module.metadata)))
        self.operands = self, options


@contextlib.contextmanager
def for_lines(builder: Any, start: Any, stop: Any, unrolled: bool) -> Iterator[Any]:
    with cgutils.for_range(builder, stop, start=start) as loop:
        yield loop.index
        last = builder.block
    if not unrolled:
        last.terminator.set_metadata("llvm.loop", _LoopOptions(builder.module, "llvm.loop.unroll.disable"))


def _emit_tile(builder: Any, rows: int, stored: int, arguments: list[list[Any]]) -> None:
    (x, row_step, depth_step, depth), (matrix, line, scales), start, out, ahead = arguments
    vectors = simd.REGISTERS.vectors

    def cells(address: Any, step: Any) -> list[list[Any]]:
        lines = (stepped(builder, address, row, step) for row in range(rows))
        return [
            [stepped(builder, start_of_row, vector, FLOAT * LANES) for vector in range(vectors)]
            for start_of_row in lines
        ]

    def load_line(address: Any, kind: int) -> list[Any]:
        step = simd.SIZES[kind] * LANES
        return [simd.emit_load(builder, stepped(builder, address, vector, step), kind) for vector in range(vectors)]

    starts = [stepped(builder, x, row, row_step) for row in range(rows)]
    sums = [
        [cgutils.alloca_once_value(builder, simd.emit_load(builder, at)) for at in row_cells]
        for row_cells in cells(*start)
    ]

    def add_line(index: Any, factors: list[Any]) -> None:
        for offset in range(0, simd.SIZES[stored] * vectors * LANES, 64):
            simd.emit_prefetch(builder, stepped(builder, builder.add(ahead[0], x.type(offset)), index, ahead[1]))
        weights = load_line(stepped(builder, matrix, index, line), stored)
        weights = list(map(builder.fmul, weights, factors)) if factors else weights
        for first, row_sums in zip(starts, sums, strict=True):
            number = simd.emit_read(builder, ir.FloatType(), stepped(builder, first, index, depth_step))
            value = simd.emit_spread(builder, number)
            for weight, cell in zip(weights, row_sums, strict=True):
                builder.store(simd.emit_add_product(builder, builder.load(cell), value, weight), cell)

    if stored == INT8:
        with cgutils.for_range_slice(builder, x.type(0), depth, x.type(BLOCK)) as (first, block):
            factors = load_line(stepped(builder, scales, block, simd.SIZES[FLOAT16] * vectors * LANES), FLOAT16)
            stop = builder.add(first, x.type(BLOCK))
            stop = builder.select(builder.icmp_signed("<", stop, depth), stop, depth)
            # Unrolled, several rows' sums and the scales no longer fit AVX2's registers, which can double the time.
            with for_lines(builder, first, stop, unrolled=rows < 3) as index:
                add_line(index, factors)
    else:
        with cgutils.for_range(builder, depth) as loop:
            add_line(loop.index, [])
    for targets, row_sums in zip(cells(*out), sums, strict=True):
        for target, cell in zip(targets, row_sums, strict=True):
            simd.emit_write(builder, target, builder.load(cell))


def tile_product(*types: int) -> Any:
    """An intrinsic for `out = start + x × matrix`, on up to TILE_ROWS rows and PANEL columns.

    Its arguments are the rows, the type that the matrix is stored in, and then, with all steps in bytes:
    - x: its address, its step from row to row, its step along a row, and its depth;
    - the matrix: its address, its step from line to line, and for int8 the address of each block's float16 scales;
    - start, then out: an address and a step from row to row;
    - memory to fetch meanwhile: an address and a step for each line.

    Each case of rows and type gets a loop of its own. Each sum runs in one order, whatever the rows.
    """

    def tile(context: Any, rows: Any, stored: Any, x: Any, matrix: Any, start: Any, out: Any, ahead: Any) -> Any:
        def emit(builder: Any, rows: Any, stored: Any, *tuples: Any) -> None:
            arguments = [cgutils.unpack_tuple(builder, packed) for packed in tuples]
            for count in range(1, TILE_ROWS + 1):
                for kind in types:
                    case = (builder.icmp_signed("==", a, a.type(b)) for a, b in ((rows, count), (stored, kind)))
                    with builder.if_then(builder.and_(*case)):
                        _emit_tile(builder, count, kind, arguments)

        return simd.emits(numba.void(numba.int64, numba.int64, x, matrix, start, out, ahead), emit)

    return intrinsic(tile)
