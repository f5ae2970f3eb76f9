"""One side's vectors in the formats of cache/formats: reading a tile of them, and writing the fresh one.

A vector has `DIM` numbers, in `WIDTH` places, which is the next power of two. Quantised vectors are handled in blocks
of 32 numbers, and stay rotated.
"""

import triton
import triton.language as tl

from kvdemo.kernels import tasks
from kvdemo.kernels.gpu.task_fields import if_given, pointer, side_field

PLAIN, Q8, Q4, FP8 = (tl.constexpr(kind) for kind in (tasks.PLAIN, tasks.Q8, tasks.Q4, tasks.FP8))
BLOCK, HALF, BITS_FIELD = (tl.constexpr(number) for number in (tasks.BLOCK, tasks.HALF, tasks.BITS_FIELD))
MOST_BITS = tl.constexpr(8)  # of mixed bits


@triton.jit
def product(left: tl.tensor, right: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """[m, k] × [k, n] in float32. A single row is too little for the tensor cores."""
    if left.shape[0] == 1:
        result = tl.sum(tl.trans(left) * right, 0)[None, :]
    else:
        result = tl.dot(left, right, input_precision=PRECISION)
    return result


@triton.jit
def rotation_rows(address: tl.tensor, first: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """[BLOCK, WIDTH]: rows of the matrix at `address`, or of the identity if that is 0."""
    rows, columns = first + tl.arange(0, BLOCK)[:, None], tl.arange(0, WIDTH)[None, :]
    stored = if_given(address, (rows < DIM) & (columns < DIM))
    return tl.where(
        stored, tl.load(pointer(address, tl.float32) + rows * DIM + columns, stored), (rows == columns) * 1.0
    )


@triton.jit
def rotated(
    vectors: tl.tensor,
    count: tl.tensor,
    rotation: tl.tensor,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """[ROWS, WIDTH]: `count` vectors from memory, times a matrix."""
    rows, result = tl.arange(0, ROWS)[:, None], tl.zeros((ROWS, WIDTH), tl.float32)
    for first in range(0, DIM, BLOCK):
        channels = first + tl.arange(0, BLOCK)[None, :]
        part = tl.load(vectors + rows * DIM + channels, (rows < count) & (channels < DIM), 0.0).to(tl.float32)
        result += product(part, rotation_rows(rotation, first, DIM, WIDTH), "ieee")
    return result


@triton.jit
def _centre(side: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    address, channels = side_field(side, "centre"), tl.arange(0, WIDTH)
    return tl.load(pointer(address, tl.float16) + channels, if_given(address, channels < DIM), 0.0).to(tl.float32)


@triton.jit
def _as_float16(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def read_plain(
    data: tl.tensor, capacity: tl.tensor, slots: tl.tensor, wanted: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """[slot, WIDTH], from numbers that lie as [DIM, capacity]."""
    channels = tl.arange(0, WIDTH)[:, None]
    tile = tl.load(data + channels * capacity + slots[None, :], (channels < DIM) & wanted[None, :], 0.0)
    return tl.trans(tile.to(tl.float32))


@triton.jit
def read_quantised(
    side: tl.tensor, slots: tl.tensor, wanted: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """[slot, WIDTH]. The numbers are gathered as [slot, block, place in the block]."""
    kind, blocks, places = side_field(side, "kind"), tl.arange(0, WIDTH // BLOCK)[None, :, None], tl.arange(0, BLOCK)
    rows = (
        pointer(side_field(side, "data"), tl.uint8)
        + (slots * side_field(side, "row_bytes").to(tl.int32))[:, None, None]
    )
    places, inside = places[None, None, :], wanted[:, None, None] & (blocks * BLOCK < DIM)
    if kind == Q8:
        starts = rows + blocks * (2 + BLOCK)
        scales = tl.load(pointer(starts, tl.float16), inside, 0.0).to(tl.float32)
        numbers = tl.load(pointer(starts + 2 + places, tl.int8), inside, 0).to(tl.float32) * scales
    elif kind == Q4:
        starts = rows + blocks * (2 + HALF)
        scales = tl.load(pointer(starts, tl.float16), inside, 0.0).to(tl.float32)
        pairs = tl.load(starts + 2 + places % HALF, inside, 0).to(tl.int32)
        numbers = ((pairs >> places // HALF * 4 & 15) - 8).to(tl.float32) * scales
    elif kind == FP8:  # its bits are those of a float16 that is 256 times smaller
        octets = tl.load(rows + blocks * BLOCK + places, inside, 0).to(tl.int32)
        numbers = _as_float16((octets & 128) << 8 | (octets & 127) << 7) * 256.0
    else:
        headers = tl.load(pointer(rows, tl.int16), wanted[:, None, None], 0).to(tl.int32)
        bits = (headers & BITS_FIELD) + ((headers & BITS_FIELD) > 0)
        firsts = tl.load(pointer(side_field(side, "index"), tl.int32) + slots, wanted, 0)[:, None, None]
        words = pointer(side_field(side, "table"), tl.int32) + firsts.to(tl.int64) * (DIM // BLOCK) + blocks
        codes = tl.zeros((slots.shape[0], WIDTH // BLOCK, BLOCK), tl.int32)
        for plane in range(tl.max(bits)):
            codes |= (tl.load(words + plane * (DIM // BLOCK), inside & (plane < bits), 0) >> places & 1) << plane
        numbers = (codes.to(tl.float32) - ((1 << bits) - 1) * 0.5) * _as_float16(headers & ~BITS_FIELD)
        numbers += tl.reshape(_centre(side, DIM, WIDTH), (1, WIDTH // BLOCK, BLOCK))
    return tl.reshape(numbers, (slots.shape[0], WIDTH))


@triton.jit
def _inverse(scales: tl.tensor) -> tl.tensor:
    return tl.where(scales == 0, 0.0, tl.div_rn(1.0, tl.where(scales == 0, 1.0, scales)))


@triton.jit
def _write_quantised(
    side: tl.tensor, slot: tl.tensor, vector: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """The codes are those that torch gives."""
    kind, numbers = side_field(side, "kind"), tl.reshape(vector, (WIDTH // BLOCK, BLOCK))
    blocks, places = tl.arange(0, WIDTH // BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    row, inside = (
        pointer(side_field(side, "data"), tl.uint8) + slot * side_field(side, "row_bytes"),
        blocks * BLOCK < DIM,
    )
    if kind == Q8:
        starts, scales = row + blocks * (2 + BLOCK), tl.div_rn(tl.max(tl.abs(numbers), 1), 127.0)[:, None]
        scaled = numbers * _inverse(scales)
        whole = scaled.to(tl.int32)
        tl.store(pointer(starts, tl.float16), scales.to(tl.float16), inside)
        tl.store(starts + 2 + places, (whole + (2 * (scaled - whole)).to(tl.int32)).to(tl.uint8), inside)
    elif kind == Q4:
        extreme = tl.sum(tl.where(places == tl.argmax(tl.abs(numbers), 1)[:, None], numbers, 0.0), 1)
        starts, scales = row + blocks * (2 + HALF), extreme[:, None] * -0.125
        nibbles = tl.clamp(numbers * _inverse(scales) + 8.5, 0.0, 15.0).to(tl.int32) << places // HALF * 4
        pairs = tl.sum(tl.reshape(nibbles, (WIDTH // BLOCK, 2, HALF)), 1)
        tl.store(pointer(starts, tl.float16), scales.to(tl.float16), inside)
        tl.store(starts + 2 + tl.arange(0, HALF)[None, :], pairs.to(tl.uint8), inside)
    elif kind == FP8:
        sizes = tl.minimum(tl.abs(numbers), 448.0)
        exponents = tl.maximum(sizes.to(tl.int32, bitcast=True) >> 23, 127 - 6)
        # Added to a float whose last bit is worth one step, a size is rounded to whole steps.
        steps = (sizes + (exponents + 20 << 23).to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) & 31
        octets = (exponents - (127 - 6)) * 8 + steps + 128 * (numbers.to(tl.int32, bitcast=True) < 0)
        tl.store(row + blocks * BLOCK + places, octets.to(tl.uint8), inside)
    else:
        offsets = numbers - tl.reshape(_centre(side, DIM, WIDTH), (WIDTH // BLOCK, BLOCK))
        step = tl.clamp(tl.div_rn(tl.max(tl.abs(offsets)), 127.0), 2.0**-14, 2.0**15)
        header = step.to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32) & ~BITS_FIELD
        codes = tl.clamp(tl.floor(tl.div_rn(offsets, _as_float16(header))), -128.0, 127.0).to(tl.int32) + 128
        first = tl.load(pointer(side_field(side, "index"), tl.int32) + slot).to(tl.int64)
        words = pointer(side_field(side, "table"), tl.int32) + first * (DIM // BLOCK) + blocks
        tl.store(pointer(row, tl.int16), (header | MOST_BITS - 1).to(tl.int16))
        for plane in range(MOST_BITS):
            tl.store(words + plane * (DIM // BLOCK), tl.sum((codes >> plane & 1) << places, 1)[:, None], inside)


@triton.jit
def write(
    side: tl.tensor, slot: tl.tensor, capacity: tl.tensor, NUMBER: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """Store the side's fresh vector."""
    fresh, channels = pointer(side_field(side, "fresh"), NUMBER), tl.arange(0, WIDTH)
    if side_field(side, "kind") == PLAIN:
        target = pointer(side_field(side, "data"), NUMBER) + channels * capacity + slot
        tl.store(target, tl.load(fresh + channels, channels < DIM), channels < DIM)
    else:
        _write_quantised(side, slot, rotated(fresh, 1, side_field(side, "rotation"), 1, DIM, WIDTH), DIM, WIDTH)
