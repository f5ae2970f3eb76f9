"""One new token's attention in one KV head of a cache: store its key and value, score, softmax and blend.

A query's scores are those of the shared entries and then those of its row's own, each padded to whole vectors.
"""

from typing import Any

import numba
import numpy as np

from kvdemo.kernels import pieces, quantised, simd, unquantised
from kvdemo.kernels.maths import F32, aligned, compiled, fill, narrow, padded, release, softmax, widen
from kvdemo.kernels.simd import FLOAT, LANES, floats
from kvdemo.kernels.tasks import CHANNELS, PLAIN, STEP


@compiled
def _mask(task: Any, first: int, count: int, out: int) -> None:
    """As attention/mask.py, with the bias, for `count` of the task's positions."""
    positions, mask, newest = simd.ints(task.positions + 4 * first), floats(out), simd.longs(task.position)[0]
    window, slope = np.uint32(task.window), task.slope
    for at in range(count):
        distance = np.int32(newest - positions[at])
        mask[at] = -slope * F32(distance) if np.uint32(distance) < window else F32(-np.inf)
    for at in range(count if task.bias else 0):
        mask[at] += floats(task.bias)[first + at]
    fill(out + FLOAT * count, padded(count) - count, F32(-np.inf))


@compiled
def _record(weights: int, group: int, span: int, count: int, out: int) -> None:
    widen(weights, FLOAT, out, count)
    for query in range(1, group):
        for at in range(count):
            floats(out)[at] += floats(weights)[query * span + at]


@compiled
def _record_peak(weights: int, group: int, span: int, count: int, out: int) -> None:
    widen(weights, FLOAT, out, count)
    for query in range(1, group):
        for at in range(count):
            floats(out)[at] = max(floats(out)[at], floats(weights)[query * span + at])


@compiled
def _write(task: Any, side: Any, slot: int, spare: int) -> None:
    if side.kind != PLAIN:
        quantised.write(task, side, slot, spare)
        return
    for row in range(task.rows):
        widen(side.fresh + row * task.projected_step, task.size, spare, task.dim)
        narrow(spare, side.data + row * task.own_step + task.size * slot, task.size, task.dim, task.capacity)


@compiled
def _attend(task: Any) -> None:
    rows, group, dim, n, size, keys, values = (
        task.rows,
        task.group,
        task.dim,
        task.shared,
        task.size,
        task.keys,
        task.values,
    )
    slot = simd.longs(task.slot)[0] - task.first_slot
    used = slot + 1 if task.in_order else task.capacity
    width, own_start = group * dim, FLOAT * padded(n)  # a row's queries, and where its own scores start
    span, room = padded(n) + padded(used), padded(rows * width)
    scratch = np.zeros(
        16 + 2 * room + (rows * group + 1) * span + CHANNELS * LANES + quantised.spare_floats(group, dim), F32
    )
    queries = aligned(scratch)
    results, mask = queries + FLOAT * room, queries + 2 * FLOAT * room
    scores, spare = mask + FLOAT * span, mask + FLOAT * (rows * group + 1) * span

    if 0 <= slot < task.capacity:
        _write(task, keys, slot, spare)
        _write(task, values, slot, spare)
    _mask(task, np.int64(0), n, mask)
    _mask(task, n, used, mask + own_start)
    for row in range(rows):
        widen(task.queries + row * task.projected_step, size, queries + FLOAT * row * width, width)
    for at in range(rows * width):
        floats(queries)[at] *= task.scale

    unquantised.score((queries, rows * group, dim), (keys.shared, size, n, n), scores, span, values.shared, spare)
    for row in range(rows):
        first, row_offset = scores + FLOAT * row * group * span, row * task.own_step
        asking, answers = (queries + FLOAT * row * width, group, dim), (results + FLOAT * row * width, group, dim)
        if keys.kind == PLAIN:
            columns = keys.data + row_offset, size, task.capacity, used
            unquantised.score(asking, columns, first + own_start, span, values.data + row_offset, spare)
        else:
            quantised.score(task, asking, first + own_start, span, spare)
        for query in range(group):
            peak, mass = softmax(first + FLOAT * query * span, mask, span)
            if task.pieces:
                pieces.note_softmax(task, query, peak, mass)
        if task.attention:
            attention = task.attention + row * task.attention_step
            _record(first, group, span, n, attention)
            _record(first + own_start, group, span, used, attention + FLOAT * n)
        if task.peak:
            peaks = task.peak + row * task.attention_step
            _record_peak(first, group, span, n, peaks)
            _record_peak(first + own_start, group, span, used, peaks + FLOAT * n)
        if values.kind == PLAIN:
            columns = values.data + row_offset, size, task.capacity, used
            unquantised.blend(answers, columns, first + own_start, span, spare)
        else:
            quantised.blend(task, answers, first + own_start, span, spare)
    unquantised.blend((results, rows * group, dim), (values.shared, size, n, n), scores, span, spare)

    if not task.pieces or pieces.merge(task, results):
        for row in range(rows):
            narrow(results + FLOAT * row * width, task.out + row * task.out_step, size, width, 1)
    release(scratch)


def _work(first: int, stop: int, tasks: Any) -> None:
    for task in numba.carray(tasks, stop)[first:]:
        _attend(task)


def build() -> Any:
    return simd.c_function(_work, numba.from_dtype(STEP))
