"""A tile of a few slots' vectors, decoded to floats [vector of channels, slot, lane], and the products with it.

In that order the steps from slot to slot are the same for every width of head, and so cost no instructions.
"""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from kvdemo.kernels import simd
from kvdemo.kernels.maths import inlined
from kvdemo.kernels.simd import FLOAT, FLOATS, LANES
from kvdemo.kernels.tiles import for_lines, stepped

SLOTS = 32
VECTOR = FLOAT * LANES
QUERIES = 3  # that blend at a time
WIDE = 4  # vectors of channels that they blend at a time, if as many are left


@inlined
def place(tile: int, slot: int, channel: int) -> int:
    """The address of a slot's vector of channels."""
    return tile + FLOAT * SLOTS * channel + VECTOR * slot


@intrinsic
def dot_products(context: Any, query: Any, slots: Any, head_dim: Any, ahead: Any) -> Any:
    """Of a query's floats with LANES slots. For each vector of channels, it fetches two lines from `ahead` on."""

    def emit(builder: Any, query: Any, slots: Any, head_dim: Any, ahead: Any) -> Any:
        cells = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(LANES)]
        with cgutils.for_range(builder, builder.udiv(head_dim, head_dim.type(LANES))) as loop:
            query_part = simd.emit_load(builder, stepped(builder, query, loop.index, VECTOR))
            first, lines = stepped(builder, slots, loop.index, SLOTS * VECTOR), stepped(builder, ahead, loop.index, 128)
            for line in range(2):
                simd.emit_prefetch(builder, stepped(builder, lines, line, 64))
            for slot, cell in enumerate(cells):
                key = simd.emit_load(builder, stepped(builder, first, slot, VECTOR))
                builder.store(simd.emit_add_product(builder, builder.load(cell), query_part, key), cell)
        return _totals(builder, list(map(builder.load, cells)))

    return simd.emits(simd.VECTOR(*[numba.int64] * 4), emit)


def _totals(builder: Any, sums: list[Any]) -> Any:
    """A vector of each one's total. Every round packs two vectors into one, by adding the halves of their parts."""
    mask, size = ir.VectorType(ir.IntType(32), LANES), LANES // 2
    while size:
        # Where a lane's index has this bit, it is the second vector's.
        low = [lane - size + LANES if lane & size else lane for lane in range(LANES)]
        halves, pairs = (low, [lane + size for lane in low]), zip(sums[:size], sums[size:], strict=True)
        sums = [builder.fadd(*(builder.shuffle_vector(*pair, mask(half)) for half in halves)) for pair in pairs]
        size //= 2
    return sums[0]


def _emit_blend(builder: Any, queries: int, vectors: int, arguments: list[Any]) -> None:
    weights, span, slots, count, out, out_step, ahead, ahead_step = arguments
    rows = [stepped(builder, weights, query, span) for query in range(queries)]
    lines = [stepped(builder, out, query, out_step) for query in range(queries)]
    targets = [[stepped(builder, line, vector, VECTOR) for vector in range(vectors)] for line in lines]
    sums = [[cgutils.alloca_once_value(builder, simd.emit_load(builder, at)) for at in target] for target in targets]
    with for_lines(builder, count.type(0), count, unrolled=False) as index:
        simd.emit_prefetch(builder, stepped(builder, ahead, index, ahead_step))
        slot = stepped(builder, slots, index, VECTOR)
        numbers = [simd.emit_read(builder, ir.FloatType(), stepped(builder, row, index, FLOAT)) for row in rows]
        spread = [simd.emit_spread(builder, number) for number in numbers]
        for vector in range(vectors):  # one at a time, so that with the sums and weights it fits 16 registers
            value = simd.emit_load(builder, stepped(builder, slot, vector, SLOTS * VECTOR))
            for weight, row_sums in zip(spread, sums, strict=True):
                cell = row_sums[vector]
                builder.store(simd.emit_add_product(builder, builder.load(cell), weight, value), cell)
    for row_targets, cells in zip(targets, sums, strict=True):
        for target, cell in zip(row_targets, cells, strict=True):
            simd.emit_write(builder, target, builder.load(cell))


@intrinsic
def add_blend(context: Any, queries: Any, vectors: Any, arguments: Any) -> Any:
    """out += weights × slots, for up to QUERIES queries and for 2 or WIDE vectors of channels.

    The arguments are the weights and their step from query to query, the first slot and how many there are, `out` and
    its step, and the memory to fetch meanwhile with its step for each slot.
    """

    def emit(builder: Any, queries: Any, vectors: Any, arguments: Any) -> None:
        for count in range(1, QUERIES + 1):
            for head_dim in {2, WIDE}:
                case = (builder.icmp_signed("==", a, a.type(b)) for a, b in ((queries, count), (vectors, head_dim)))
                with builder.if_then(builder.and_(*case)):
                    _emit_blend(builder, count, head_dim, cgutils.unpack_tuple(builder, arguments))

    return simd.emits(numba.void(numba.int64, numba.int64, arguments), emit)
