"""A decoding step's products with quantised keys and values, straight from their bytes.

A few slots at a time are decoded into the processor's nearest cache. They are never rotated back: the queries are
rotated to meet the keys, and the blend of the values is rotated back once. Entries in the residual are read from there.
"""

from typing import Any

import numpy as np

from kvdemo.kernels import simd
from kvdemo.kernels.dequantise import decode, rotate
from kvdemo.kernels.maths import F32, compiled, fill, inlined, widen
from kvdemo.kernels.quantise import encode
from kvdemo.kernels.simd import FLOAT, LANES, floats
from kvdemo.kernels.slots import QUERIES, SLOTS, WIDE, add_blend, dot_products, place
from kvdemo.kernels.unquantised import Matrix


@inlined
def spare_floats(count: int, dim: int) -> int:
    """The scratch space that these functions need for `count` queries."""
    return (SLOTS + count) * dim


@inlined
def _in_ring(task: Any, side: Any, position: int) -> int:
    """The address of a position's vector."""
    return int(side.ring + task.size * task.dim * (position % side.ring_size))


@compiled
def write(task: Any, side: Any, slot: int, spare: int) -> None:
    """Store the fresh vector."""
    dim = task.dim
    if side.ring_size:
        target = simd.octets(_in_ring(task, side, simd.longs(task.position)[0]))
        for at in range(task.size * dim):
            target[at] = simd.octets(side.fresh)[at]
        return
    rotated = spare + FLOAT * dim
    widen(side.fresh, task.size, spare, dim)
    fill(rotated, dim, F32(0))
    rotate(spare, 1, dim, side.rotation, rotated)
    encode(side, slot, rotated, dim)


@compiled
def _next_in_ring(task: Any, side: Any, slot: int) -> int:
    """The first slot from this one on whose entry is in the residual, or else the capacity."""
    if not side.ring_size:
        return int(task.capacity)
    positions, start, newest = simd.ints(task.positions), simd.longs(side.ring_start)[0], simd.longs(task.position)[0]
    while slot + SLOTS <= task.capacity:  # whole tiles first, which the compiler vectorises
        found = False
        for at in range(SLOTS):
            found |= bool(np.uint32(positions[slot + at] - start) <= np.uint32(newest - start))
        if found:
            break
        slot += SLOTS
    while slot < task.capacity and not start <= positions[slot] <= newest:
        slot += 1
    return slot


@compiled
def score(task: Any, queries: Matrix, scores: int, span: int, spare: int) -> None:
    """scores [query, span] = queries × keys."""
    (address, count, dim), keys = queries, task.keys
    rotated = spare + FLOAT * SLOTS * dim
    fill(rotated, count * dim, F32(0))
    rotate(address, count, dim, keys.rotation, rotated)
    for first in range(0, task.capacity, SLOTS):
        length = min(SLOTS, task.capacity - first)
        decode(keys, first, length, dim, spare)
        ahead = keys.data + (first + 2 * SLOTS) * keys.row_bytes
        for at in range(0, length, LANES):
            for query in range(count):
                products = dot_products(rotated + FLOAT * query * dim, place(spare, at, 0), dim, ahead)
                ahead += 128 * dim // LANES
                simd.store(scores + FLOAT * (query * span + first + at), products)
    slot = _next_in_ring(task, keys, 0)
    while slot < task.capacity:
        widen(_in_ring(task, keys, simd.ints(task.positions)[slot]), task.size, spare, dim)
        for query in range(count):
            sums = simd.spread(F32(0))
            for at in range(0, FLOAT * dim, FLOAT * LANES):
                sums = simd.add_product(sums, simd.load(address + FLOAT * query * dim + at), simd.load(spare + at))
            floats(scores)[query * span + slot] = simd.total(sums)
        slot = _next_in_ring(task, keys, slot + 1)


@compiled
def _blend_tile(results: Matrix, weights: int, span: int, tile: int, length: int, ahead: int, row_bytes: int) -> None:
    out, count, dim = results
    for query in range(0, count, QUERIES):
        channel = 0
        while channel < dim:
            vectors = WIDE if channel + WIDE * LANES <= dim else 2
            source = weights + FLOAT * query * span, FLOAT * span, place(tile, 0, channel), length
            target = out + FLOAT * (query * dim + channel), FLOAT * dim, ahead + channel, row_bytes
            add_blend(min(QUERIES, count - query), vectors, (*source, *target))
            channel += vectors * LANES


@compiled
def blend(task: Any, results: Matrix, weights: int, span: int, spare: int) -> None:
    """results += weights [query, span] × values. It uses the weights up."""
    (out, count, dim), values = results, task.values
    slot = _next_in_ring(task, values, 0)
    while slot < task.capacity:
        widen(_in_ring(task, values, simd.ints(task.positions)[slot]), task.size, spare, dim)
        for query in range(count):
            weight, sums = simd.spread(floats(weights)[query * span + slot]), out + FLOAT * query * dim
            for at in range(0, FLOAT * dim, FLOAT * LANES):
                simd.store(sums + at, simd.add_product(simd.load(sums + at), weight, simd.load(spare + at)))
            floats(weights)[query * span + slot] = 0
        slot = _next_in_ring(task, values, slot + 1)
    rotated = spare + FLOAT * SLOTS * dim
    fill(rotated, count * dim, F32(0))
    for first in range(0, task.capacity, SLOTS):
        length = min(SLOTS, task.capacity - first)
        decode(values, first, length, dim, spare)
        ahead = values.data + (first + 2 * SLOTS) * values.row_bytes
        _blend_tile((rotated, count, dim), weights + FLOAT * first, span, spare, length, ahead, values.row_bytes)
    rotate(rotated, count, dim, values.inverse, out)
