"""A few random projections of every weight, which show a change that no fixed tokens would reach.

Such changes are another embedding for one word, another vision tower, or a small adapter that was merged in. Two
sketches may differ by as much as rounding each model to the other's precision would change it, and by no more.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

PROJECTIONS = 6
MARGIN = 4  # a projection of the rounding errors has their length as its standard deviation
SUMMING, COARSE_SUMMING = 3e-6, 1e-3  # of a weight's length: the error of float32's sums, and of TF32's
BLOCK = 1 << 18  # numbers at a time, which stay in the processor's cache
NARROW = ("float16", "bfloat16")


@dataclass(frozen=True)
class WeightSketch:
    """Of one tensor."""

    dtype: str
    projections: list[float]
    noise: float  # what another order of summing can change
    rounding: dict[str, float]  # by precision: the length of the error that rounding the tensor to it would make

    def matches(self, other: "WeightSketch") -> bool:
        explained = self.rounding.get(other.dtype, 0) + other.rounding.get(self.dtype, 0) + self.noise + other.noise
        return math.dist(self.projections, other.projections) <= MARGIN * explained * PROJECTIONS**0.5


Sketches = dict[str, WeightSketch]


def same_weights(ours: Sketches, theirs: Sketches) -> bool:
    """A weight that only one model has, such as an adapter's, shows in the fingerprint if it does anything."""
    return all(ours[name].matches(theirs[name]) for name in ours.keys() & theirs.keys())


def plain_weights(hf_model: Any) -> dict[str, Tensor]:
    """Quantised weights are left out: some kernels repack them at their first use."""
    weights = ((name.replace(".base_layer", ""), weight.data) for name, weight in hf_model.named_parameters())
    return {name: weight for name, weight in weights if weight.is_floating_point() and type(weight) is Tensor}


@torch.inference_mode()
def sketch(hf_model: Any) -> Sketches:
    with torch.autocast(hf_model.device.type, enabled=False):
        return {name: _sketch(weight) for name, weight in plain_weights(hf_model).items() if weight.numel()}


def _sketch(weight: Tensor) -> WeightSketch:
    matrix, dtype = torch.atleast_2d(weight).flatten(0, -2), str(weight.dtype).removeprefix("torch.")
    left, right = (_signs(count, side).to(weight.device) for side, count in enumerate(matrix.shape))
    rows, narrower = (
        max(1, BLOCK // matrix.shape[1]) if weight.is_cpu else 4096,
        [one for one in NARROW if one != dtype],
    )
    projections, squares = [], []
    for block, signs in zip(matrix.split(rows), left.split(rows), strict=True):
        block = block.float()
        projections.append((block @ right * signs).sum(0))
        errors = (block.to(getattr(torch, name)).float().sub_(block) for name in narrower)
        squares.append(torch.stack([part.flatten().dot(part.flatten()) for part in (block, *errors)]))
    length, *lengths = torch.stack(squares).sum(0).sqrt().nan_to_num().tolist()
    noise = length * (SUMMING if torch.get_float32_matmul_precision() == "highest" else COARSE_SUMMING)
    sums = torch.stack(projections).cpu().double().sum(0).nan_to_num().tolist()
    rounding = {name: float(f"{error:.3g}") for name, error in zip(narrower, lengths, strict=True)}
    return WeightSketch(dtype, [float(f"{one:.8g}") for one in sums], float(f"{noise:.3g}"), rounding)


@functools.lru_cache(64)
def _signs(count: int, seed: int) -> Tensor:
    """[count, PROJECTIONS]. Saved caches depend on them, and NumPy never changes this generator."""
    return torch.from_numpy(np.random.RandomState(seed).randint(2, size=(count, PROJECTIONS)) * 2 - 1).float()
