"""Kernels, written in Python and compiled by Numba, and in `gpu` by Triton. Torch can do the work of each, more slowly.

The CPU's run on torch's own threads: a second pool would compete with those while they spin.
"""

import contextlib
import ctypes
import functools
import importlib
import logging
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

Launch = Callable[[int, Any], object]  # (how many parts the threads share, the address of the kernel's arguments)

_compiling = threading.Lock()


class Kernels(NamedTuple):
    """Each is the module of that name."""

    matmul: Launch
    apply_rope: Launch
    prefill_attention: Launch
    decode_attention: Launch


def allowed(name: str = "numba") -> bool:
    return name in os.environ.get("KVDEMO_KERNELS", "numba,triton").split(",")


@functools.cache
def multiplies_bfloat16() -> bool:
    """Whether this CPU has instructions for it, which torch uses and these kernels do not."""
    from llvmlite.binding import get_host_cpu_features  # torch can tell only from 2.11 on

    with contextlib.suppress(RuntimeError):  # LLVM cannot tell on every system
        return any(map(get_host_cpu_features().get, ("avx512bf16", "amx-bf16")))
    return False


def load() -> Kernels | None:
    """None where they are not allowed or cannot run. The first call on a machine compiles them, in 15 to 30 s."""
    with _compiling:
        return _compile() if allowed() else None


def loaded() -> Kernels:
    """For a caller that `load` has already served."""
    compiled = _compile()
    assert compiled
    return compiled


@functools.cache
def _compile() -> Kernels | None:
    try:
        library = next((Path(torch.__file__).parent / "lib").glob("*torch_cpu.[sd][oyl]*"))  # .so, .dylib or .dll
        parallel_for = ctypes.CDLL(str(library)).torch_parallel_for  # since torch 2.10
        parallel_for.argtypes = [*[ctypes.c_int64] * 3, *[ctypes.c_void_p] * 2]
        functions = [importlib.import_module(f"{__name__}.{name}").build() for name in Kernels._fields]
    except Exception as error:
        logging.getLogger(__name__).warning("The compiled kernels are unavailable, so torch does their work: %r", error)
        return None

    def launcher(function: Any) -> Launch:
        return lambda parts, arguments: parallel_for(0, parts, 1, function.address, arguments)

    return Kernels(*map(launcher, functions))
