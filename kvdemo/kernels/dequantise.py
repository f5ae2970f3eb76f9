"""The formats of cache/formats, a few vectors at a time. Their widths are multiples of 32."""

from typing import Any

from kvdemo.kernels import simd
from kvdemo.kernels.maths import F32, compiled, inlined
from kvdemo.kernels.simd import FLOAT, LANES, add_product, floats, load, load_codes, spread, spread_float16, store
from kvdemo.kernels.slots import place
from kvdemo.kernels.tasks import BITS_FIELD, BLOCK, CODEBOOK, FP8, HALF, KIVI_KEYS, KIVI_VALUES, Q4, Q8


@inlined
def _q8(rows: int, row_bytes: int, count: int, dim: int, tile: int) -> None:
    for channel in range(0, dim, BLOCK):
        for slot in range(count):
            codes = rows + slot * row_bytes + channel // BLOCK * (2 + BLOCK)
            scale = spread_float16(codes)
            for at in range(0, BLOCK, LANES):
                store(place(tile, slot, channel + at), simd.load_int8(codes + 2 + at) * scale)


@inlined
def _q4(rows: int, row_bytes: int, count: int, dim: int, tile: int) -> None:
    for channel in range(0, dim, BLOCK):
        for slot in range(count):
            codes = rows + slot * row_bytes + channel // BLOCK * (2 + HALF)
            scale = spread_float16(codes)
            lowest = scale * spread(F32(-8))
            for at in range(0, HALF, LANES):
                low, high = load_codes(codes + 2 + at, 0, 15), load_codes(codes + 2 + at, 4, 15)
                store(place(tile, slot, channel + at), add_product(lowest, low, scale))
                store(place(tile, slot, channel + HALF + at), add_product(lowest, high, scale))


@inlined
def _fp8(rows: int, count: int, dim: int, tile: int) -> None:
    for channel in range(0, dim, BLOCK):
        for slot in range(count):
            for at in range(channel, channel + BLOCK, LANES):
                store(place(tile, slot, at), simd.load_float8(rows + slot * dim + at) * spread(F32(256)))


@inlined
def _codebook(side: Any, rows: int, count: int, dim: int, tile: int) -> None:
    """Three bits are the low one and then the high two."""
    levels, row_bytes, bits = side.table, side.row_bytes, side.bits
    low = 1 if bits == 3 else bits
    size = dim * low // 8
    for channel in range(0, dim, LANES):
        offset, shift = 2 + channel % size, channel // size * low
        high_offset, high_shift = 2 + size + channel % (2 * size), channel // (2 * size) * 2
        for slot in range(count):
            row = rows + slot * row_bytes
            if bits == 4:
                numbers = simd.look_up(levels, 4, load_codes(row + offset, shift, 15))
            else:
                codes = load_codes(row + offset, shift, (1 << low) - 1)
                if bits == 3:
                    codes = add_product(codes, load_codes(row + high_offset, high_shift, 3), spread(F32(2)))
                numbers = simd.look_up(levels, bits, codes)
            store(place(tile, slot, channel), numbers * spread_float16(row))


@inlined
def _kivi_keys(side: Any, first: int, count: int, dim: int, tile: int) -> None:
    """By runs of slots that share their scales. Until entries are evicted, that is the whole tile."""
    length, bits, groups = side.row_bytes, side.bits, simd.ints(side.index + 4 * first)
    rows, start = side.data + first * length, 0
    while start < count:
        group, stop, others = groups[start], count, 0
        for slot in range(start, count):
            others |= groups[slot] ^ group
        if others:
            stop = start + 1
            while groups[stop] == group:
                stop += 1
        scales, offset, shift = side.table + 4 * group * dim, 0, 0
        for at in range(0, 4 * dim, 64):
            simd.prefetch(scales + 8 * dim + at)
        for channel in range(0, dim, LANES):
            step, low = simd.load_float16(scales + 2 * channel), simd.load_float16(scales + 2 * (dim + channel))
            step = step * spread(F32(1) / F32(1 << shift))  # so that the codes need no shift
            for slot in range(start, stop):
                numbers = load_codes(rows + slot * length + offset, 0, (1 << bits) - 1 << shift)
                store(place(tile, slot, channel), add_product(low, numbers, step))
            offset, shift = (0, shift + bits) if offset + LANES == length else (offset + LANES, shift)
        start = stop


@inlined
def _kivi_values(rows: int, row_bytes: int, bits: int, count: int, dim: int, tile: int) -> None:
    mask, scale_bytes = (1 << bits) - 1, 4 * dim // BLOCK
    length = row_bytes - scale_bytes
    for channel in range(0, dim, BLOCK):
        # A block's two halves may lie in different bits of the bytes.
        starts = channel % length + scale_bytes, (channel + HALF) % length + scale_bytes
        shifts = channel // length * bits, (channel + HALF) // length * bits
        for slot in range(count):
            row = rows + slot * row_bytes
            step, low = spread_float16(row + 4 * (channel // BLOCK)), spread_float16(row + 4 * (channel // BLOCK) + 2)
            for at in range(0, HALF, LANES):
                first, second = (
                    load_codes(row + starts[0] + at, shifts[0], mask),
                    load_codes(row + starts[1] + at, shifts[1], mask),
                )
                store(place(tile, slot, channel + at), add_product(low, first, step))
                store(place(tile, slot, channel + HALF + at), add_product(low, second, step))


@inlined
def _mixed_bits(side: Any, first: int, count: int, dim: int, tile: int) -> None:
    table, centre, plane_bytes = side.table, side.centre, dim // 8
    for slot in range(count):
        header = simd.shorts(side.data)[first + slot]
        bits = (header & BITS_FIELD) + (header & BITS_FIELD > 0)
        simd.shorts(place(tile, slot, 0))[0] = header - (header & BITS_FIELD)
        step, middle = spread_float16(place(tile, slot, 0)), spread(F32(0.5) * F32((1 << bits) - 1))
        planes = table + simd.ints(side.index)[first + slot] * plane_bytes
        for channel in range(0, dim, LANES):
            numbers = spread(F32(0))
            for plane in range(bits - 1, -1, -1):
                word = simd.shorts(planes + plane * plane_bytes)[channel // 16] >> channel % 16
                numbers = numbers + numbers
                numbers = simd.where_bits(word, numbers + spread(F32(1)), numbers)
            levels = (numbers - middle) * step
            store(place(tile, slot, channel), levels + simd.load_float16(centre + 2 * channel) if centre else levels)


@compiled
def decode(side: Any, first: int, count: int, dim: int, tile: int) -> None:
    """`count` slots from `first` on, into a tile. They stay rotated."""
    rows = side.data + first * side.row_bytes
    if side.kind == Q8:
        _q8(rows, side.row_bytes, count, dim, tile)
    elif side.kind == Q4:
        _q4(rows, side.row_bytes, count, dim, tile)
    elif side.kind == FP8:
        _fp8(rows, count, dim, tile)
    elif side.kind == CODEBOOK:
        _codebook(side, rows, count, dim, tile)
    elif side.kind == KIVI_KEYS:
        _kivi_keys(side, first, count, dim, tile)
    elif side.kind == KIVI_VALUES:
        _kivi_values(rows, side.row_bytes, side.bits, count, dim, tile)
    else:
        _mixed_bits(side, first, count, dim, tile)


@compiled
def rotate(vectors: int, count: int, dim: int, matrix: int, out: int) -> None:
    """out [count, dim] += vectors × matrix, or the vectors themselves if there is none."""
    for row in range(count):
        numbers = floats(vectors + FLOAT * row * dim)
        for column in range(0, dim, 2 * LANES):
            at = FLOAT * (row * dim + column)
            left, right = load(out + at), load(out + at + FLOAT * LANES)
            for inner in range(dim if matrix else 0):
                line = matrix + FLOAT * (inner * dim + column)
                left = add_product(left, spread(numbers[inner]), load(line))
                right = add_product(right, spread(numbers[inner]), load(line + FLOAT * LANES))
            if not matrix:
                left, right = left + load(vectors + at), right + load(vectors + at + FLOAT * LANES)
            store(out + at, left)
            store(out + at + FLOAT * LANES, right)
