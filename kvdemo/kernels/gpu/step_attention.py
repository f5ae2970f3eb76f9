"""One new token's attention in all heads of all lanes of a layer, from a table of STEP records with one row each.

A head's entries are cut into pieces, so that a few long heads still keep the whole GPU busy. `attend` stores the fresh
entry, and leaves each piece's logits and unnormalised result. `merge` then makes the output and the weights of them.
Every length and address is data, so neither is compiled or captured again for another cache.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from kvdemo.kernels import tasks
from kvdemo.kernels.gpu.task_fields import WORDS, field, float_field, if_given, pointer, side_field, side_of
from kvdemo.kernels.gpu.vectors import BLOCK, PLAIN, product, read_plain, read_quantised, rotated, rotation_rows, write

LOWEST, PEAK, MASS, RESULT = (tl.constexpr(value) for value in (tasks.LOWEST, tasks.PEAK, tasks.MASS, tasks.RESULT))
FEWEST_TILES = tl.constexpr(4)  # in a piece
TILE_NUMBERS = 2048  # of the keys, and of the values, that a program holds at once
_NUMBERS = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
_OPTIONS = {"num_warps": 4, "num_stages": 1, "enable_fp_fusion": True}


@triton.jit
def _piece(task: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The shared and the row's own entries, the tiles of the shared ones and of all, and the tiles in a piece."""
    shared, slot = field(task, "shared").to(tl.int32), tl.load(pointer(field(task, "slot"), tl.int64)).to(tl.int32)
    used = tl.where(field(task, "in_order") != 0, slot + 1, field(task, "capacity").to(tl.int32))
    shared_tiles = tl.cdiv(shared, TILE)
    tiles = shared_tiles + tl.cdiv(used, TILE)
    return shared, used, slot, shared_tiles, tiles, tl.maximum(tl.cdiv(tiles, tl.num_programs(1)), FEWEST_TILES)


@triton.jit
def _tile(
    tile: tl.tensor, shared: tl.tensor, used: tl.tensor, shared_tiles: tl.tensor, TILE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Whether it is shared, its slots, those slots among all of the task's entries, and which of them exist."""
    is_shared = tile < shared_tiles
    slots = tl.where(is_shared, tile, tile - shared_tiles) * TILE + tl.arange(0, TILE)
    return is_shared, slots, slots + tl.where(is_shared, 0, shared), slots < tl.where(is_shared, shared, used)


@triton.jit
def _read(
    side: tl.tensor,
    is_shared: tl.tensor,
    length: tl.tensor,
    slots: tl.tensor,
    wanted: tl.tensor,
    NUMBER: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    if side_field(side, "kind") == PLAIN:
        data = tl.where(is_shared, side_field(side, "shared"), side_field(side, "data"))
        vectors = read_plain(pointer(data, NUMBER), length, slots, wanted, DIM, WIDTH)
    else:
        vectors = read_quantised(side, slots, wanted, DIM, WIDTH)
    return vectors


@triton.jit(do_not_specialize_on_alignment=["table", "partials"])
def attend(
    table: tl.tensor,
    partials: tl.tensor,
    NUMBER: tl.constexpr,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`partials` are [task, piece, query, RESULT + DIM]. The queries of a head's group take ROWS rows."""
    task, piece = table + tl.program_id(0) * WORDS, tl.program_id(1)
    if field(task, "rows") == 0:  # padding
        return
    shared, used, slot, shared_tiles, tiles, size = _piece(task, TILE)
    if piece * size >= tiles:
        return
    keys, values = side_of(task, "keys"), side_of(task, "values")
    group, capacity = field(task, "group").to(tl.int32), field(task, "capacity").to(tl.int32)
    if (shared_tiles + slot // TILE) // size == piece:
        write(keys, slot, capacity, NUMBER, DIM, WIDTH)
        write(values, slot, capacity, NUMBER, DIM, WIDTH)
    tl.debug_barrier()  # so that all threads read what one has just written

    PRECISION: tl.constexpr = "ieee" if NUMBER.is_fp32() else "tf32"
    queries = rotated(pointer(field(task, "queries"), NUMBER), group, side_field(keys, "rotation"), ROWS, DIM, WIDTH)
    rows, newest = tl.arange(0, ROWS)[:, None], tl.load(pointer(field(task, "position"), tl.int64)).to(tl.int32)
    positions, bias = pointer(field(task, "positions"), tl.int32), field(task, "bias")
    scale, slope, window = float_field(task, "scale"), float_field(task, "slope"), field(task, "window").to(tl.int32)
    kept_logits = field(task, "partial")
    peak, mass = tl.full((ROWS, 1), LOWEST, tl.float32), tl.zeros((ROWS, 1), tl.float32)
    result = tl.zeros((ROWS, WIDTH), tl.float32)
    for tile in range(piece * size, tl.minimum(tiles, (piece + 1) * size)):
        is_shared, slots, entries, exist = _tile(tile, shared, used, shared_tiles, TILE)
        distances = newest - tl.load(positions + entries, exist, 0)
        seen, length = exist & (distances >= 0) & (distances < window), tl.where(is_shared, shared, capacity)
        added = tl.load(pointer(bias, tl.float32) + entries, if_given(bias, seen), 0.0) - slope * distances
        logits = product(queries, tl.trans(_read(keys, is_shared, length, slots, seen, NUMBER, DIM, WIDTH)), PRECISION)
        logits = tl.where(seen[None, :], logits * scale + added[None, :], -float("inf"))
        keeping = if_given(kept_logits, exist[None, :] & (rows < group))
        tl.store(pointer(kept_logits, tl.float32) + rows * (shared + used) + entries[None, :], logits, keeping)
        higher = tl.maximum(peak, tl.max(logits, 1)[:, None])
        weights, fading = tl.exp(logits - higher), tl.exp(peak - higher)
        blend = product(weights, _read(values, is_shared, length, slots, seen, NUMBER, DIM, WIDTH), PRECISION)
        peak, mass, result = higher, mass * fading + tl.sum(weights, 1)[:, None], result * fading + blend

    channels = tl.arange(0, WIDTH)[None, :]
    targets = partials + ((tl.program_id(0) * tl.num_programs(1) + piece) * group + rows) * (RESULT + DIM)
    tl.store(targets + PEAK, peak, rows < group)
    tl.store(targets + MASS, mass, rows < group)
    tl.store(targets + RESULT + channels, result, (rows < group) & (channels < DIM))


@triton.jit(do_not_specialize_on_alignment=["table", "partials"])
def merge(
    table: tl.tensor,
    partials: tl.tensor,
    NUMBER: tl.constexpr,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A task's first piece writes its output, and each piece the weights of its own entries, if they are wanted."""
    task, piece = table + tl.program_id(0) * WORDS, tl.program_id(1)
    if field(task, "rows") == 0:
        return
    shared, used, _, shared_tiles, tiles, size = _piece(task, TILE)
    kept_logits, group = field(task, "partial"), field(task, "group").to(tl.int32)
    if piece * size >= tl.where(kept_logits != 0, tiles, 1):
        return
    rows, pieces, piece_step = tl.arange(0, ROWS)[:, None], tl.cdiv(tiles, size), group * (RESULT + DIM)
    firsts = partials + tl.program_id(0) * tl.num_programs(1) * piece_step + rows * (RESULT + DIM)
    peak, mass = tl.full((ROWS, 1), LOWEST, tl.float32), tl.zeros((ROWS, 1), tl.float32)
    for other in range(pieces):
        its_peak = tl.load(firsts + other * piece_step + PEAK, rows < group, 0.0)
        its_mass = tl.load(firsts + other * piece_step + MASS, rows < group, 1.0)
        higher = tl.maximum(peak, its_peak)
        peak, mass = higher, mass * tl.exp(peak - higher) + its_mass * tl.exp(its_peak - higher)

    if piece == 0:
        inverse, output = side_field(side_of(task, "values"), "inverse"), tl.zeros((ROWS, WIDTH), tl.float32)
        for first in range(0, DIM, BLOCK):
            channels, part = first + tl.arange(0, BLOCK)[None, :], tl.zeros((ROWS, BLOCK), tl.float32)
            for other in range(pieces):
                found = firsts + other * piece_step
                share = tl.exp(tl.load(found + PEAK, rows < group, 0.0) - peak) / mass
                part += share * tl.load(found + RESULT + channels, (rows < group) & (channels < DIM), 0.0)
            output += product(part, rotation_rows(inverse, first, DIM, WIDTH), "ieee")
        columns = tl.arange(0, WIDTH)[None, :]
        target = pointer(field(task, "out"), NUMBER) + rows * DIM + columns
        tl.store(target, output.to(NUMBER), (rows < group) & (columns < DIM))

    if kept_logits != 0:
        sums, peaks = field(task, "attention"), field(task, "peak")
        for tile in range(piece * size, tl.minimum(tiles, (piece + 1) * size)):
            _is_shared, _slots, entries, exist = _tile(tile, shared, used, shared_tiles, TILE)
            sources = pointer(kept_logits, tl.float32) + rows * (shared + used) + entries[None, :]
            weights = tl.exp(tl.load(sources, exist[None, :] & (rows < group), -float("inf")) - peak) / mass
            tl.store(pointer(sums, tl.float32) + entries, tl.sum(weights, 0), if_given(sums, exist))
            tl.store(pointer(peaks, tl.float32) + entries, tl.max(weights, 0), if_given(peaks, exist))


def _constants(dtype: torch.dtype, group: int, dim: int) -> dict[str, Any]:
    """All that makes a variant of the kernel, so a model needs one."""
    width, rows = max(tasks.BLOCK, triton.next_power_of_2(dim)), max(16, triton.next_power_of_2(group))
    tile = max(16, TILE_NUMBERS // width)
    return {"NUMBER": _NUMBERS[dtype], "ROWS": rows if group > 1 else 1, "DIM": dim, "WIDTH": width, "TILE": tile}


def launch(table: Tensor, partials: Tensor, dtype: torch.dtype) -> None:
    """`table` is [task, word] of int64, and `partials` [task, piece, query, RESULT + head_dim], both on the device."""
    constants = _constants(dtype, partials.shape[2], partials.shape[3] - tasks.RESULT)
    for kernel in (attend, merge):
        kernel[partials.shape[:2]](table, partials, **constants, **_OPTIONS)


def compile_for(capability: int, dtype: torch.dtype, group: int, dim: int) -> list[Any]:
    """Machine code for a GPU that need not be present, such as 120 for 12.0. It stays in Triton's cache on the disk."""
    constants = _constants(dtype, group, dim)
    signature = {"table": "*i64", "partials": "*fp32"} | dict.fromkeys(constants, "constexpr")
    hints: dict[tuple[int], list[object]] = {(at,): [] for at in range(len(signature))}  # as a launch has them
    return [
        triton.compile(ASTSource(kernel, signature, constants, hints), GPUTarget("cuda", capability, 32), _OPTIONS)
        for kernel in (attend, merge)
    ]
