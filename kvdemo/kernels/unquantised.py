"""A decoding step's products with unquantised keys and values, which lie as [d, capacity].

They are read once, eight channels at a time, while the next eight are fetched. The columns that fill no whole vector
are copied aside first.
"""

from typing import Any

from kvdemo.kernels import simd
from kvdemo.kernels.maths import F32, compiled, inlined, widen
from kvdemo.kernels.simd import FLOAT, LANES, add_product, floats, load, load_bfloat16
from kvdemo.kernels.tasks import CHANNELS

Columns = tuple[int, int, int, int]  # where they lie, the size of a number, the capacity, and the columns used
Matrix = tuple[int, int, int]  # floats: where they lie, the rows, and the floats from one row to the next


@inlined
def _block(at: int, step: int, size: int) -> Any:
    """The same columns of eight rows, which lie `step` bytes apart."""
    a, b, c, d = at, at + step, at + 2 * step, at + 3 * step
    e, f, g, h = at + 4 * step, at + 5 * step, at + 6 * step, at + 7 * step
    if size == FLOAT:
        return load(a), load(b), load(c), load(d), load(e), load(f), load(g), load(h)
    first = load_bfloat16(a), load_bfloat16(b), load_bfloat16(c), load_bfloat16(d)
    return (*first, load_bfloat16(e), load_bfloat16(f), load_bfloat16(g), load_bfloat16(h))


@compiled
def _copy_aside(rows: int, step: int, size: int, count: int, spare: int) -> None:
    for row in range(CHANNELS):
        simd.store(spare + FLOAT * LANES * row, simd.spread(F32(0)))
        widen(rows + row * step, size, spare + FLOAT * LANES * row, count)


@inlined
def _score_columns(queries: Matrix, channel: int, keys: Any, scores: int, span: int) -> None:
    address, count, dim = queries
    for query in range(count):
        q, out = floats(address + FLOAT * (query * dim + channel)), scores + FLOAT * query * span
        sums = load(out)
        for row in range(CHANNELS):
            sums = add_product(sums, simd.spread(q[row]), keys[row])
        simd.store(out, sums)


@compiled
def score(queries: Matrix, keys: Columns, scores: int, span: int, following: int, spare: int) -> None:
    """scores [query, span] += queries × keys. The memory at `following` is read next."""
    (address, size, capacity, used), dim = keys, queries[2]
    step, whole = size * capacity, used - used % LANES
    for channel in range(0, dim, CHANNELS):
        rows = address + channel * step
        ahead = rows + CHANNELS * step if channel + CHANNELS < dim else following
        for at in range(0, whole, LANES):
            for row in range(CHANNELS if size * at % 64 == 0 else 0):
                simd.prefetch(ahead + row * step + size * at)
            _score_columns(queries, channel, _block(rows + size * at, step, size), scores + FLOAT * at, span)
        if whole < used:
            _copy_aside(rows + size * whole, step, size, used - whole, spare)
            _score_columns(queries, channel, _block(spare, FLOAT * LANES, FLOAT), scores + FLOAT * whole, span)


@inlined
def _weigh(sums: Any, w: Any, v: Any) -> Any:
    return (
        add_product(sums[0], w, v[0]),
        add_product(sums[1], w, v[1]),
        add_product(sums[2], w, v[2]),
        add_product(sums[3], w, v[3]),
        add_product(sums[4], w, v[4]),
        add_product(sums[5], w, v[5]),
        add_product(sums[6], w, v[6]),
        add_product(sums[7], w, v[7]),
    )


@compiled
def blend(results: Matrix, values: Columns, weights: int, span: int, spare: int) -> None:
    """results += weights [query, span] × values."""
    (address, size, capacity, used), (out, count, dim) = values, results
    step, whole, zero = size * capacity, used - used % LANES, simd.spread(F32(0))
    for channel in range(0, dim if used else 0, CHANNELS):
        rows = address + channel * step
        ahead = rows + CHANNELS * step if channel + CHANNELS < dim else rows
        _copy_aside(rows + size * whole, step, size, used - whole, spare)
        for query in range(count):
            query_weights, sums = weights + FLOAT * query * span, (zero, zero, zero, zero, zero, zero, zero, zero)
            for at in range(0, whole, LANES):
                for row in range(query, CHANNELS, count):
                    simd.prefetch(ahead + row * step + size * at)
                sums = _weigh(sums, load(query_weights + FLOAT * at), _block(rows + size * at, step, size))
            if whole < used:
                sums = _weigh(sums, load(query_weights + FLOAT * whole), _block(spare, FLOAT * LANES, FLOAT))
            for row in range(CHANNELS):
                floats(out)[query * dim + channel + row] += simd.total(sums[row])
