"""Vectors of 16 floats for Numba, which has none. LLVM maps them onto whatever registers the CPU has.

Memory is named by its address, a plain integer. An `emit_` function writes instructions, and an intrinsic
offers them to compiled code.
"""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llvmlite import binding, ir
from numba import cfunc, config, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 16
FLOAT = 4  # bytes
FEATURES = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES

_FLOAT, _WORD = ir.FloatType(), ir.IntType(32)
FLOATS, _WORDS = ir.VectorType(_FLOAT, LANES), ir.VectorType(_WORD, LANES)
_FAST = ("reassoc", "contract", "nsz")


class _Vector(types.Type):
    pass


VECTOR = _Vector("vector")
register_model(_Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def c_function(work: Callable[..., None], argument: Any) -> Any:
    """Compile `work(first, stop, pointer to arguments)` for torch's threads, or load it from Numba's cache."""
    if not {"+avx2", "+fma", "+f16c"} <= set(FEATURES.split(",")):
        raise NotImplementedError("They need an x86 processor with AVX2.")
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


def emit_spread(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, _WORD(0))
    return builder.shuffle_vector(first, first, _WORDS(None))


def _first(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", _WORDS(list(range(LANES))), emit_spread(builder, builder.trunc(count, _WORD)))


def emit_prefetch(builder: Any, address: Any) -> None:
    pointer = builder.inttoptr(address, _FLOAT.as_pointer())
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _WORD(0), _WORD(2), _WORD(1))


def emit_store(builder: Any, address: Any, count: Any, vector: Any) -> None:
    given = vector, builder.inttoptr(address, FLOATS.as_pointer()), _WORD(4), _first(builder, count)
    _call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), *given)


def emit_add_product(builder: Any, vector: Any, first: Any, second: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, first, second, vector)


@intrinsic
def floats(context: Any, address: Any) -> Any:
    kind = types.CPointer(types.float32)
    return emits(kind(types.int64), lambda builder, at: builder.inttoptr(at, _FLOAT.as_pointer()))


@intrinsic
def integer_at(context: Any, address: Any) -> Any:
    return emits(types.int64(types.int64), lambda b, at: b.load(b.inttoptr(at, ir.IntType(64).as_pointer())))


@intrinsic
def prefetch(context: Any, address: Any) -> Any:
    """Ask for a cache line. Any address will do."""
    return emits(types.void(types.int64), emit_prefetch)


@intrinsic
def load(context: Any, address: Any, count: Any) -> Any:
    """The first `count` floats, and zeros after them. No memory beyond them is touched."""

    def emit(builder: Any, at: Any, count: Any) -> Any:
        given = builder.inttoptr(at, FLOATS.as_pointer()), _WORD(4), _first(builder, count), FLOATS(None)
        return _call(builder, f"llvm.masked.load.v{LANES}f32.p0", FLOATS, *given)

    return emits(VECTOR(types.int64, types.int64), emit)


@intrinsic
def store(context: Any, address: Any, count: Any, vector: Any) -> Any:
    return emits(types.void(types.int64, types.int64, VECTOR), emit_store)


@intrinsic
def spread(context: Any, value: Any) -> Any:
    return emits(VECTOR(types.float32), emit_spread)


@intrinsic
def add_product(context: Any, vector: Any, first: Any, second: Any) -> Any:
    return emits(VECTOR(VECTOR, VECTOR, VECTOR), emit_add_product)


@intrinsic
def total(context: Any, vector: Any) -> Any:
    name = f"llvm.vector.reduce.fadd.v{LANES}f32"
    return emits(types.float32(VECTOR), lambda b, x: _call(b, name, _FLOAT, _FLOAT(0), x, fastmath=_FAST))


@intrinsic
def larger(context: Any, first: Any, second: Any) -> Any:
    """`max` of two floats, in the form that the compiler vectorises."""
    flags, signature = ("nnan", "nsz"), types.float32(types.float32, types.float32)
    return emits(signature, lambda b, x, y: b.select(b.fcmp_ordered(">", x, y, flags=flags), x, y, flags=flags))


@intrinsic
def power_of_two(context: Any, exponent: Any) -> Any:
    """For a float that holds a whole number from −127, which gives 0, to 127."""

    def emit(builder: Any, exponent: Any) -> Any:
        return builder.bitcast(builder.shl(builder.add(builder.fptosi(exponent, _WORD), _WORD(127)), _WORD(23)), _FLOAT)

    return emits(types.float32(types.float32), emit)
