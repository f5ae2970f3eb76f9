"""Attention of many queries over the same keys, with a statistic of the weights that each key gets.

It goes through the keys once with a running softmax, as FlashAttention does. A tile's queries lie across the lanes of
the vectors, so the softmax never adds across them, and both products are the tile of kernels/tiles.py.
"""

from typing import Any

import numba
import numpy as np

from kvdemo.kernels import simd
from kvdemo.kernels.maths import F32, aligned, compiled, fill, inlined, release
from kvdemo.kernels.simd import FLOAT, LANES, floats, load, spread, store
from kvdemo.kernels.tasks import FLOAT32, LOWEST, PEAKS, PREFILL, SQUARES
from kvdemo.kernels.tiles import PANEL, TILE_ROWS, tile_product

KEYS = 72 // TILE_ROWS * TILE_ROWS  # at a time
LINE = FLOAT * PANEL  # bytes of one number for each of a tile's queries
VECTOR = FLOAT * LANES
# A tile's lines of scratch space.
ZEROS, FIRSTS, STOPS, PEAK, MASS, FACTORS, QUERIES = range(0, 7 * LINE, LINE)

_tile = tile_product(FLOAT32)


@inlined
def _product(rows: int, x: Any, matrix: int, start: Any, out: int, ahead: int) -> None:
    """out [rows, query] = start + x × matrix [depth, query]. It fetches as much memory as x has from `ahead` on."""
    tiles, (address, row_step, depth_step, depth) = -(-rows // TILE_ROWS), x
    for tile in range(tiles):
        first, stop = tile * rows // tiles, (tile + 1) * rows // tiles
        source, begun = (
            (address + first * row_step, row_step, depth_step, depth),
            (start[0] + first * start[1], start[1]),
        )
        fetched = ahead + FLOAT * first * depth, FLOAT * (stop - first)
        _tile(stop - first, FLOAT32, source, (matrix, LINE, 0), begun, (out + first * LINE, LINE), fetched)


@compiled
def _hide(tile: int, logits: int, first: int, count: int) -> None:
    for at in range(0, LINE, VECTOR):
        firsts, stops, hidden = load(tile + FIRSTS + at), load(tile + STOPS + at), spread(F32(-np.inf))
        for key in range(count):
            cell, index = logits + key * LINE + at, spread(F32(first + key))
            store(cell, simd.where_less(index, firsts, hidden, simd.where_less(index, stops, load(cell), hidden)))


@compiled
def _exponentiate(tile: int, logits: int, count: int, peaks: int, sums: int, head_dim: int) -> None:
    """Turn logits into weights relative to the new peak, which is noted in `peaks`. The mass and `sums` follow it."""
    for at in range(0, LINE, VECTOR):
        old = even = odd = load(tile + PEAK + at)
        for key in range(count):
            even, odd = odd, simd.larger(load(logits + key * LINE + at), even)
        peak = simd.larger(even, odd)
        shrinking, mass = simd.exp(old - peak), spread(F32(0))
        for key in range(count):
            weights = simd.exp(load(logits + key * LINE + at) - peak)
            store(logits + key * LINE + at, weights)
            mass = mass + weights
        store(tile + MASS + at, simd.add_product(mass, load(tile + MASS + at), shrinking))
        store(tile + PEAK + at, peak)
        store(peaks + at, peak)
        for channel in range(head_dim):
            store(sums + channel * LINE + at, load(sums + channel * LINE + at) * shrinking)


@compiled
def _gather(statistic: int, tile: int, weights: int, count: int, peaks: int, out: Any) -> None:
    for at in range(0, LINE, VECTOR):
        store(peaks + at, simd.exp(load(peaks + at) - load(tile + PEAK + at)) * load(tile + FACTORS + at))
    for key in range(count):
        found = spread(F32(0))
        for at in range(0, LINE, VECTOR):
            weight = load(weights + key * LINE + at) * load(peaks + at)
            if statistic == PEAKS:
                found = simd.larger(weight, found)
            else:
                # The square of a smaller one would be denormal.
                weight = simd.where_less(weight, spread(F32(1e-18)), spread(F32(0)), weight)
                found = simd.add_product(found, weight, weight if statistic == SQUARES else spread(F32(1)))
        out[key] = simd.larger(simd.largest(found), out[key]) if statistic == PEAKS else out[key] + simd.total(found)


@compiled
def _attend(given: Any, part: int, head: int, top: int, tile: int) -> None:
    """One query head's queries from `top` on."""
    head_dim, value_width, heads = given.key_width, given.value_width, given.kv_heads * given.group
    count, kv_head = min(PANEL, given.length - top), head // given.group
    sums = tile + QUERIES + head_dim * LINE
    blocks = sums + value_width * LINE  # each has a line of peaks, and one of weights for each key
    fill(tile, (blocks - tile) // FLOAT, F32(0))
    start, end, common_start, common_end = given.n, 0, 0, given.n  # the keys that any query sees, and that all see
    for query in range(count):
        first, stop = simd.longs(given.firsts)[top + query], simd.longs(given.stops)[top + query]
        start, end, common_start, common_end = (
            min(start, first),
            max(end, stop),
            max(common_start, first),
            min(common_end, stop),
        )
        beyond = floats(given.normalisers)[(top + query) * heads + head]
        floats(tile + FIRSTS)[query], floats(tile + STOPS)[query] = first, stop
        floats(tile + PEAK)[query], floats(tile + MASS)[query] = max(beyond, F32(LOWEST)), beyond > LOWEST
        head_queries = given.queries + kv_head * given.head_step + head % given.group * given.group_step
        for channel in range(head_dim):
            number = floats(head_queries + (top + query) * given.query_step)[channel]
            floats(tile + QUERIES)[channel * PANEL + query] = number * given.scale

    block_step = (KEYS + 1) * LINE if given.statistic else 0
    for first in range(start, end, KEYS):
        length, peaks = min(KEYS, end - first), blocks + (first - start) // KEYS * block_step
        keys = given.keys + FLOAT * (kv_head * given.n + first) * head_dim
        values, following = (
            given.values + FLOAT * (kv_head * given.n + first) * value_width,
            keys + FLOAT * KEYS * head_dim,
        )
        source, ahead = (keys, FLOAT * head_dim, FLOAT, head_dim), values if value_width else following
        _product(length, source, tile + QUERIES, (tile + ZEROS, np.int64(0)), peaks + LINE, ahead)
        if first < common_start or first + length > common_end:
            _hide(tile, peaks + LINE, first, length)
        _exponentiate(tile, peaks + LINE, length, peaks, sums, value_width)
        _product(value_width, (values, FLOAT, FLOAT * value_width, length), peaks + LINE, (sums, LINE), sums, following)

    for query in range(count):
        mass, at = floats(tile + MASS)[query], (top + query) * heads + head
        share = F32(1) / mass if mass else F32(0)
        floats(given.normalisers)[at] = floats(tile + PEAK)[query] + np.log(mass)
        floats(tile + FACTORS)[query] = share * floats(given.factors)[top + query]
        for channel in range(value_width):
            floats(given.out)[at * value_width + channel] = floats(sums)[channel * PANEL + query] * share
    for first in range(start, end if given.statistic else start, KEYS):
        peaks = blocks + (first - start) // KEYS * block_step
        out = floats(given.gathered + FLOAT * ((part * heads + head) * given.n + first))
        _gather(given.statistic, tile, peaks + LINE, min(KEYS, end - first), peaks, out)


def _work(first: int, stop: int, arguments: Any) -> None:
    given = numba.carray(arguments, 1)[0]
    blocks = -(-given.n // KEYS) if given.statistic else 1
    scratch = np.empty(16 + (QUERIES // LINE + given.key_width + given.value_width + blocks * (KEYS + 1)) * PANEL, F32)
    tiles = -(-given.length // PANEL)
    for part in range(first, stop):
        # A KV head's tiles come together, so that its keys stay near. Those of one length are dealt out in turn.
        for number in range(part, given.kv_heads * tiles * given.group, given.parts):
            head = number // (tiles * given.group) * given.group + number % given.group
            _attend(given, part, head, number // given.group % tiles * PANEL, aligned(scratch))
    release(scratch)


def build() -> Any:
    return simd.c_function(_work, numba.from_dtype(PREFILL))
