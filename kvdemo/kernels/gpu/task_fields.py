"""Reading a STEP record of kernels/tasks.py on the device.

A task, or one side of it, is a pointer to its 64-bit words.
"""

from typing import Any

import triton
import triton.language as tl

from kvdemo.kernels import tasks

# As constants, these are part of the key under which Triton keeps compiled code, so a new layout is compiled anew.
_STEP, _SIDE = (
    tl.constexpr(tuple((name, at[1]) for name, at in (kind.fields or {}).items())) for kind in (tasks.STEP, tasks.SIDE)
)
WORDS = tl.constexpr(tasks.STEP.itemsize // 8)


@triton.constexpr_function
def _offset(layout: Any, name: str, size: int) -> int:
    return dict(layout)[name] // size


@triton.jit
def field(task: tl.tensor, name: tl.constexpr) -> tl.tensor:
    return tl.load(task + _offset(_STEP, name, 8))


@triton.jit
def float_field(task: tl.tensor, name: tl.constexpr) -> tl.tensor:
    return tl.load(task.to(tl.pointer_type(tl.float32)) + _offset(_STEP, name, 4))


@triton.jit
def side_of(task: tl.tensor, name: tl.constexpr) -> tl.tensor:
    return task + _offset(_STEP, name, 8)


@triton.jit
def side_field(side: tl.tensor, name: tl.constexpr) -> tl.tensor:
    return tl.load(side + _offset(_SIDE, name, 8))


@triton.jit
def pointer(address: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return address.to(tl.pointer_type(dtype))


@triton.jit
def if_given(address: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The mask for an optional tensor, whose address is 0 where there is none."""
    return mask & (tl.full(mask.shape, address, tl.int64) != 0)
