"""One new token's attention in one KV head of a cache: store its key and value, score, softmax and blend.

Keys and values lie as [d, capacity]. They are read once, eight channels at a time, while the next eight are fetched.
"""

from typing import Any

import numba
import numpy as np

from kvdemo.kernels import simd
from kvdemo.kernels.maths import F32, compiled, inlined, softmax
from kvdemo.kernels.simd import FLOAT, LANES, add_product, floats, load
from kvdemo.kernels.tasks import CHANNELS, TASK

Entries = tuple[int, int, int, int]  # where keys and values [d, capacity] lie, the capacity, and the columns used


@inlined
def _block(address: int, step: int, count: int) -> Any:
    """The same columns of eight rows, which lie `step` bytes apart."""
    return (
        load(address, count),
        load(address + step, count),
        load(address + 2 * step, count),
        load(address + 3 * step, count),
        load(address + 4 * step, count),
        load(address + 5 * step, count),
        load(address + 6 * step, count),
        load(address + 7 * step, count),
    )


@inlined
def _score_columns(queries: int, count: int, dim: int, keys: Any, scores: int, span: int, columns: int) -> None:
    for query in range(count):
        q, out = floats(queries + FLOAT * query * dim), scores + FLOAT * query * span
        sums = load(out, columns)
        for row in range(CHANNELS):
            sums = add_product(sums, simd.spread(q[row]), keys[row])
        simd.store(out, columns, sums)


@compiled
def _score(queries: int, count: int, dim: int, entries: Entries, scores: int, span: int) -> None:
    """scores [count, span] += queries [count, dim] × keys."""
    keys, values, capacity, used = entries
    step, whole = FLOAT * capacity, used - used % LANES
    for channel in range(0, dim, CHANNELS):
        rows, part = keys + channel * step, queries + FLOAT * channel
        ahead = rows + CHANNELS * step if channel + CHANNELS < dim else values
        for at in range(0, FLOAT * whole, FLOAT * LANES):
            for row in range(CHANNELS):
                simd.prefetch(ahead + row * step + at)
            _score_columns(part, count, dim, _block(rows + at, step, LANES), scores + at, span, LANES)
        at = FLOAT * whole
        _score_columns(part, count, dim, _block(rows + at, step, used - whole), scores + at, span, used - whole)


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
def _blend(results: int, count: int, dim: int, entries: Entries, weights: int, span: int) -> None:
    """results [count, dim] += weights [count, span] × values."""
    _, values, capacity, used = entries
    step, whole = FLOAT * capacity, used - used % LANES
    for channel in range(0, dim, CHANNELS):
        rows = values + channel * step
        ahead = rows + CHANNELS * step if channel + CHANNELS < dim else rows
        for query in range(count):
            own, sums = weights + FLOAT * query * span, _block(rows, step, 0)
            for at in range(0, FLOAT * whole, FLOAT * LANES):
                for row in range(query, CHANNELS, count):
                    simd.prefetch(ahead + row * step + at)
                sums = _weigh(sums, load(own + at, LANES), _block(rows + at, step, LANES))
            at = FLOAT * whole
            sums = _weigh(sums, load(own + at, used - whole), _block(rows + at, step, used - whole))
            for row in range(CHANNELS):
                floats(results)[query * dim + channel + row] += simd.total(sums[row])


@compiled
def _attend(task: Any) -> None:
    rows, group, dim, n, capacity = task.rows, task.group, task.dim, task.shared, task.capacity
    slot = simd.integer_at(task.slot)
    used = slot + 1 if task.in_order else capacity
    size, span = group * dim, n + used  # a row's queries, and a query's scores
    scratch = np.zeros(rows * (2 * size + group * span), F32)
    queries = np.int64(scratch.ctypes.data)
    results, scores = queries + FLOAT * rows * size, queries + 2 * FLOAT * rows * size
    for row in range(rows):
        given, own = row * task.projected_step, row * task.own_step
        for at in range(size):
            scratch[row * size + at] = floats(task.queries + given)[at] * task.scale
        for channel in range(dim):
            floats(task.keys + own)[channel * capacity + slot] = floats(task.fresh_key + given)[channel]
            floats(task.values + own)[channel * capacity + slot] = floats(task.fresh_value + given)[channel]

    shared = task.shared_keys, task.shared_values, n, n
    _score(queries, rows * group, dim, shared, scores, span)
    for row in range(rows):
        entries = task.keys + row * task.own_step, task.values + row * task.own_step, capacity, used
        first = scores + FLOAT * row * group * span
        _score(queries + FLOAT * row * size, group, dim, entries, first + FLOAT * n, span)
        for query in range(group):
            weights = floats(first + FLOAT * query * span)
            softmax(weights, floats(task.mask), span)
            if task.attention:
                attention = floats(task.attention + row * task.attention_step)
                for at in range(span):
                    attention[at] = weights[at] + (attention[at] if query else F32(0))
        _blend(results + FLOAT * row * size, group, dim, entries, first + FLOAT * n, span)
    _blend(results, rows * group, dim, shared, scores, span)

    for row in range(rows):
        for at in range(size):  # reading `scratch` by name also keeps it alive until here
            floats(task.out + row * task.out_step)[at] = scratch[(rows + row) * size + at]


def _work(first: int, stop: int, tasks: Any) -> None:
    for task in numba.carray(tasks, stop)[first:]:
        _attend(task)


def build() -> Any:
    return simd.c_function(_work, numba.from_dtype(TASK))
