"""Vectors of floats for Numba, which has none. They are as wide as the CPU's registers, and always read whole.

Memory is named by its address, a plain integer. An `emit_` function writes instructions, and an intrinsic
offers them to compiled code. No instruction is particular to one kind of processor.
"""

import operator
import platform
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from llvmlite import ir
from numba import cfunc, config, types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from kvdemo.kernels.tasks import BFLOAT16, FLOAT16, FLOAT32, INT8


class Registers(NamedTuple):
    """The sums of a product's tile, `rows` by `vectors`, must fit them."""

    lanes: int
    rows: int
    vectors: int


AVX512, AVX2, NEON = Registers(16, 9, 3), Registers(8, 6, 2), Registers(4, 5, 4)
FEATURES = set((codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(","))
REGISTERS = AVX512 if "+avx512f" in FEATURES else AVX2 if "+avx2" in FEATURES else NEON
LANES = REGISTERS.lanes
FLOAT = 4  # bytes
SMALLEST_EXPONENT = -60.0  # `exp` gives 0 below this, so that no product with it is a denormal number, which is slow

_FLOAT, _WORD = ir.FloatType(), ir.IntType(32)
FLOATS, _WORDS = ir.VectorType(_FLOAT, LANES), ir.VectorType(_WORD, LANES)
_STORED = {FLOAT32: _FLOAT, FLOAT16: ir.HalfType(), BFLOAT16: ir.IntType(16), INT8: ir.IntType(8)}
SIZES = {FLOAT32: 4, FLOAT16: 2, BFLOAT16: 2, INT8: 1}


class _Vector(types.Type):
    pass


VECTOR = _Vector("vector")
register_model(_Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def c_function(work: Callable[..., None], argument: Any) -> Any:
    """Compile `work(first, stop, pointer to arguments)` for torch's threads, or load it from Numba's cache."""
    if platform.machine().lower() not in ("arm64", "aarch64") and not {"+fma", "+f16c"} <= FEATURES:
        raise NotImplementedError("They need 64-bit ARM, or an x86 processor with FMA and F16C.")
    signature = types.void(types.int64, types.int64, types.CPointer(argument))
    # Numba notices changes only in a kernel's own file. Its cache goes by name, so let that depend on the others.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    work.__qualname__ = f"{work.__name__}_{zlib.crc32(sources):x}"
    try:
        return cfunc(signature, cache=True, error_model="numpy")(work)
    except (RuntimeError, OSError):  # there is no folder to cache it in
        return cfunc(signature, error_model="numpy")(work)


def emits(signature: Any, emit: Callable[..., Any]) -> Any:
    """An intrinsic's answer: `emit(builder, *arguments)` writes its instructions."""
    return signature, lambda context, builder, _, arguments: emit(builder, *arguments)


def _call(builder: Any, name: str, result: Any, *arguments: Any, fastmath: tuple[str, ...] = ()) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments, fastmath=fastmath)


def emit_read(builder: Any, kind: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def emit_write(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def emit_load(builder: Any, address: Any, stored: int = FLOAT32) -> Any:
    """A vector of floats, from numbers that are `stored` in any type."""
    numbers = emit_read(builder, ir.VectorType(_STORED[stored], LANES), address)
    if stored == BFLOAT16:
        return builder.bitcast(builder.shl(builder.zext(numbers, _WORDS), _WORDS([16] * LANES)), FLOATS)
    return builder.sitofp(numbers, FLOATS) if stored == INT8 else builder.fpext(numbers, FLOATS)


def emit_spread(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, _WORD(0))
    return builder.shuffle_vector(first, first, _WORDS(None))


def emit_prefetch(builder: Any, address: Any) -> None:
    pointer = builder.inttoptr(address, _FLOAT.as_pointer())
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _WORD(0), _WORD(2), _WORD(1))


def emit_add_product(builder: Any, total: Any, first: Any, second: Any) -> Any:
    suffix = f"v{LANES}f32" if total.type == FLOATS else "f32"
    return _call(builder, f"llvm.fmuladd.{suffix}", total.type, first, second, total)


def _emit_larger(builder: Any, first: Any, second: Any) -> Any:
    flags = "nnan", "nsz"
    return builder.select(builder.fcmp_ordered(">", first, second, flags=flags), first, second, flags=flags)


def _operator(function: Any, instruction: str) -> None:
    type_callable(function)(lambda context: lambda first, second: VECTOR if first == second == VECTOR else None)
    lower_builtin(function, VECTOR, VECTOR)(lambda context, builder, _, given: getattr(builder, instruction)(*given))


_operator(operator.add, "fadd")
_operator(operator.sub, "fsub")
_operator(operator.mul, "fmul")


def _pointer(number: Any) -> Any:
    """An intrinsic that turns an address into a pointer to such numbers."""
    kind = types.CPointer(number)

    def pointer(context: Any, address: Any) -> Any:
        return kind(types.int64), lambda target, b, _, given: b.inttoptr(given[0], target.get_value_type(kind))

    return intrinsic(pointer)


floats, longs, ints, shorts, octets = map(
    _pointer, (types.float32, types.int64, types.int32, types.uint16, types.uint8)
)


def _loader(stored: int) -> Any:
    def load(context: Any, address: Any) -> Any:
        return emits(VECTOR(types.int64), lambda builder, at: emit_load(builder, at, stored))

    return intrinsic(load)


load, load_float16, load_bfloat16, load_int8 = map(_loader, (FLOAT32, FLOAT16, BFLOAT16, INT8))


@intrinsic
def load_codes(context: Any, address: Any, shift: Any, mask: Any) -> Any:
    """Of each byte, the number `byte >> shift & mask`."""

    def emit(builder: Any, at: Any, shift: Any, mask: Any) -> Any:
        words = builder.zext(emit_read(builder, ir.VectorType(_STORED[INT8], LANES), at), _WORDS)
        shift, mask = (emit_spread(builder, builder.trunc(number, _WORD)) for number in (shift, mask))
        return builder.sitofp(builder.and_(builder.lshr(words, shift), mask), FLOATS)

    return emits(VECTOR(types.int64, types.int64, types.int64), emit)


@intrinsic
def load_float8(context: Any, address: Any) -> Any:
    """A 256th of each e4m3 number, whose bits are those of a float16 with a shorter exponent."""

    def emit(builder: Any, at: Any) -> Any:
        shorts = ir.VectorType(ir.IntType(16), LANES)
        bits = builder.sext(emit_read(builder, ir.VectorType(_STORED[INT8], LANES), at), shorts)
        bits = builder.and_(builder.shl(bits, shorts([7] * LANES)), shorts([~0x4000] * LANES))
        return builder.fpext(builder.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)), FLOATS)

    return emits(VECTOR(types.int64), emit)


@intrinsic
def look_up(context: Any, levels: Any, bits: Any, codes: Any) -> Any:
    """Each code's level. There are 2^bits, at most 16, and the upper half mirrors the lower, so one shuffle does it."""

    def emit(builder: Any, levels: Any, bits: Any, codes: Any) -> Any:
        table = emit_read(builder, ir.VectorType(_FLOAT, max(8, LANES)), levels)
        codes, bits = builder.fptosi(codes, _WORDS), emit_spread(builder, builder.trunc(bits, _WORD))
        leading = builder.shl(codes, builder.sub(_WORDS([32] * LANES), bits))
        last = builder.sub(builder.shl(_WORDS([1] * LANES), bits), _WORDS([1] * LANES))
        mirrored = builder.xor(codes, builder.and_(builder.ashr(leading, _WORDS([31] * LANES)), last))
        found = FLOATS(None)
        for lane in map(_WORD, range(LANES)):
            level = builder.extract_element(table, builder.extract_element(mirrored, lane))
            found = builder.insert_element(found, level, lane)
        signs = builder.and_(leading, _WORDS([-(2**31)] * LANES))
        return builder.bitcast(builder.xor(builder.bitcast(found, _WORDS), signs), FLOATS)

    return emits(VECTOR(types.int64, types.int64, VECTOR), emit)


@intrinsic
def where_bits(context: Any, word: Any, chosen: Any, other: Any) -> Any:
    """`chosen` in the lanes whose bit is set in `word`, lowest first, and `other` in the rest."""

    def emit(builder: Any, word: Any, chosen: Any, other: Any) -> Any:
        bits = builder.and_(emit_spread(builder, builder.trunc(word, _WORD)), _WORDS([1 << i for i in range(LANES)]))
        return builder.select(builder.icmp_signed("!=", bits, _WORDS(None)), chosen, other)

    return emits(VECTOR(types.int64, VECTOR, VECTOR), emit)


@intrinsic
def where_less(context: Any, first: Any, second: Any, chosen: Any, other: Any) -> Any:
    signature = VECTOR(VECTOR, VECTOR, VECTOR, VECTOR)
    return emits(signature, lambda b, x, y, chosen, other: b.select(b.fcmp_ordered("<", x, y), chosen, other))


@intrinsic
def spread_float16(context: Any, address: Any) -> Any:
    return emits(VECTOR(types.int64), lambda b, at: b.fpext(emit_spread(b, emit_read(b, ir.HalfType(), at)), FLOATS))


@intrinsic
def set_float16(context: Any, address: Any, value: Any) -> Any:
    return emits(
        types.void(types.int64, types.float32), lambda b, at, x: emit_write(b, at, b.fptrunc(x, ir.HalfType()))
    )


@intrinsic
def prefetch(context: Any, address: Any) -> Any:
    """Ask for a cache line. Any address will do."""
    return emits(types.void(types.int64), emit_prefetch)


@intrinsic
def count_up(context: Any, address: Any) -> Any:
    """Add 1 to an int32 and return what it was. A thread that counts later sees all that this one has written."""

    def emit(builder: Any, at: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(at, _WORD.as_pointer()), _WORD(1), "acq_rel")

    return emits(types.int32(types.int64), emit)


@intrinsic
def store(context: Any, address: Any, vector: Any) -> Any:
    return emits(types.void(types.int64, VECTOR), emit_write)


@intrinsic
def store_bfloat16(context: Any, address: Any, vector: Any) -> Any:
    """Halves round to even."""

    def emit(builder: Any, address: Any, vector: Any) -> None:
        bits, sixteen = builder.bitcast(vector, _WORDS), _WORDS([16] * LANES)
        rounding = builder.add(builder.and_(builder.lshr(bits, sixteen), _WORDS([1] * LANES)), _WORDS([0x7FFF] * LANES))
        halves = builder.lshr(builder.add(bits, rounding), sixteen)
        emit_write(builder, address, builder.trunc(halves, ir.VectorType(_STORED[BFLOAT16], LANES)))

    return emits(types.void(types.int64, VECTOR), emit)


@intrinsic
def spread(context: Any, value: Any) -> Any:
    return emits(VECTOR(types.float32), emit_spread)


@intrinsic
def add_product(context: Any, vector: Any, first: Any, second: Any) -> Any:
    return emits(VECTOR(VECTOR, VECTOR, VECTOR), emit_add_product)


@intrinsic
def total(context: Any, vector: Any) -> Any:
    name = f"llvm.vector.reduce.fadd.v{LANES}f32"
    return emits(types.float32(VECTOR), lambda b, x: _call(b, name, _FLOAT, _FLOAT(0), x, fastmath=("reassoc", "nsz")))


@intrinsic
def largest(context: Any, vector: Any) -> Any:
    name = f"llvm.vector.reduce.fmax.v{LANES}f32"
    return emits(types.float32(VECTOR), lambda b, x: _call(b, name, _FLOAT, x, fastmath=("nnan", "nsz")))


@intrinsic
def larger(context: Any, first: Any, second: Any) -> Any:
    """`max` of two floats or two vectors."""
    return emits(first(first, first), _emit_larger)


@intrinsic
def exp(context: Any, exponent: Any) -> Any:
    """Of a float or a vector that is at most 0, to float32's precision. The library's would not vectorise."""

    def emit(builder: Any, x: Any) -> Any:
        words = _WORDS if x.type == FLOATS else _WORD

        def constant(value: float, kind: Any = x.type) -> Any:
            return kind([value] * LANES if x.type == FLOATS else value)

        # Adding this rounds to a whole number, and leaves that in the low bits with the bias of a float's exponent.
        rounding = constant(1.5 * 2**23 + 127)
        rounded = emit_add_product(builder, rounding, x, constant(1.442695041))
        rest, whole, series = x, builder.fsub(rounded, rounding), constant(1 / 5040)
        for part in (-0.693359375, 2.12194440e-4):  # of ln 2
            rest = emit_add_product(builder, rest, whole, constant(part))
        for factorial in (720, 120, 24, 6, 2, 1, 1):
            series = emit_add_product(builder, constant(1 / factorial), series, rest)
        power = builder.bitcast(builder.shl(builder.bitcast(rounded, words), constant(23, words)), x.type)
        vanishes = builder.fcmp_ordered("<", x, constant(SMALLEST_EXPONENT))
        return builder.fmul(*(builder.select(vanishes, constant(0.0), factor) for factor in (series, power)))

    return emits(exponent(exponent), emit)
