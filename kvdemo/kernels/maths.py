"""How the kernels' helpers are compiled, and the arithmetic on rows of float32 that they share."""

from typing import Any

import numba
import numpy as np

from kvdemo.kernels import simd

F32 = np.float32
# Sums may be reordered. Infinities stay what they are, because masks hold them.
OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract", "nsz"},
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}
compiled: Any = numba.njit(**OPTIONS)
inlined: Any = numba.njit(forceinline=True, **OPTIONS)


@numba.njit(**OPTIONS | {"fastmath": {"contract"}})
def _exp(x: Any) -> Any:
    """For x ≤ 0, to float32's precision, and exactly 0 below −88. The library's would not vectorise."""
    x = simd.larger(x, F32(-88))
    whole = np.floor(x * F32(1.442695041) + F32(0.5))
    rest = x - whole * F32(0.693359375) + whole * F32(2.12194440e-4)  # ln 2, in two parts
    series = F32(1 / 720) + rest * F32(1 / 5040)
    series = F32(1 / 24) + rest * (F32(1 / 120) + rest * series)
    series = F32(1 / 2) + rest * (F32(1 / 6) + rest * series)
    return (F32(1) + rest * (F32(1) + rest * series)) * simd.power_of_two(whole)


@compiled
def softmax(scores: Any, mask: Any, span: int) -> None:
    top, mass = F32(-np.inf), F32(0)
    for at in range(span):
        scores[at] += mask[at]
        top = simd.larger(scores[at], top)
    for at in range(span):
        scores[at] = _exp(scores[at] - top)
        mass += scores[at]
    share = F32(1) / mass
    for at in range(span):
        scores[at] *= share


@compiled
def normalise(row: Any, out: Any, width: int, gain: int, floor: int) -> None:
    """As `RMSNorm` in models/pointwise.py, given the addresses of its two tensors."""
    squares = simd.floats(floor)[0] * simd.floats(floor)[0]
    for at in range(width):
        squares += row[at] * row[at]
    share = F32(1) / np.sqrt(squares)
    for at in range(width):
        out[at] = row[at] * simd.floats(gain)[at] * share


@compiled
def gate(row: Any, out: Any, width: int) -> None:
    """SiLU of the first `width` floats, times the next `width`."""
    for at in range(width):
        x = row[at]
        small = _exp(-abs(x))
        out[at] = x * row[width + at] * (F32(1) if x > 0 else small) / (F32(1) + small)
