"""A few random projections of every weight, which show a change that no fixed tokens would reach.

Such changes are another embedding for one word, another vision tower, or a small adapter that was merged in. Two
sketches may differ by as much as rounding each model to the other's precision would change it, and by no more.
"""

import base64
import functools
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvdemo.models.stored_weights import StoredLinear

PROJECTIONS = 16  # enough that those of a small adapter of rank 1 are hardly ever all near zero
MARGIN = 2.5  # a projection of the rounding errors has their length as its standard deviation
SUMMING, COARSE_SUMMING = 3e-6, 1e-3  # of a weight's length: the error of float32's sums, and of TF32's
BLOCK = 1 << 18  # numbers at a time, which stay in the processor's cache
PRECISIONS = (torch.float32, torch.float16, torch.bfloat16)
# One tensor's record. For each precision, `errors` has the length of the error that computing with the tensor in that
# precision would make, as 4 × its logarithm to the base 2, plus 200.
RECORD = np.dtype([("name", "<u4"), ("precision", "u1"), ("errors", "u1", 3), ("projections", "<f4", PROJECTIONS)])


def same_weights(ours: str, theirs: str) -> bool:
    """A weight that only one model has, such as an adapter's, shows in the fingerprint if it does anything."""
    first, second = (np.frombuffer(base64.b64decode(text), RECORD) for text in (ours, theirs))
    _, in_first, in_second = np.intersect1d(first["name"], second["name"], return_indices=True)
    first, second, rows = first[in_first], second[in_second], np.arange(len(in_first))
    errors = first["errors"][rows, second["precision"]], second["errors"][rows, first["precision"]]
    explained = sum(2 ** ((codes - 200.0) / 4) for codes in errors)
    distances = np.linalg.norm(first["projections"].astype(float) - second["projections"], axis=1)
    return bool((distances <= MARGIN * explained * PROJECTIONS**0.5).all())


def plain_weights(hf_model: Any) -> dict[str, Tensor]:
    """Quantised weights are left out: some kernels repack them at their first use."""
    weights = ((name.replace(".base_layer", ""), weight.data) for name, weight in hf_model.named_parameters())
    return {name: weight for name, weight in weights if weight.is_floating_point() and type(weight) is Tensor}


@torch.inference_mode()
def sketch(hf_model: Any) -> str:
    """A record for each weight, in base64."""
    with torch.autocast(hf_model.device.type, enabled=False):
        stored = {f"{name}.weight" for name, module in hf_model.named_modules() if isinstance(module, StoredLinear)}
        weights = ((name, weight) for name, weight in plain_weights(hf_model).items() if weight.numel())
        records = [_record(name, weight, torch.float32 if name in stored else weight.dtype) for name, weight in weights]
    return base64.b64encode(np.array(records, RECORD).tobytes()).decode()


def _record(name: str, weight: Tensor, used_as: torch.dtype) -> tuple[Any, ...]:
    matrix, projections, squares = torch.atleast_2d(weight).flatten(0, -2), [], []
    left, right = (_signs(count, side).to(weight.device) for side, count in enumerate(matrix.shape))
    rows = max(1, BLOCK // matrix.shape[1]) if weight.is_cpu else 4096
    for block, signs in zip(matrix.split(rows), left.split(rows), strict=True):
        block = block.float()
        projections.append((block @ right * signs).sum(0))
        errors = (
            block[:0] if dtype == weight.dtype else block.to(dtype).float().sub_(block) for dtype in PRECISIONS[1:]
        )
        squares.append(torch.stack([part.flatten().dot(part.flatten()) for part in (block, *errors)]))
    length, *lengths = torch.stack(squares).sum(0).sqrt().nan_to_num().tolist()
    noise = length * (SUMMING if torch.get_float32_matmul_precision() == "highest" else COARSE_SUMMING)
    codes = np.ceil(4 * np.log2(noise + np.array([0, *lengths]) + 1e-30) + 200).clip(0, 255)
    precision = PRECISIONS.index(used_as) if used_as in PRECISIONS else 0
    return (
        zlib.crc32(name.encode()),
        precision,
        codes,
        torch.stack(projections).cpu().double().sum(0).nan_to_num().numpy(),
    )


@functools.lru_cache(64)
def _signs(count: int, seed: int) -> Tensor:
    """[count, PROJECTIONS]. Saved caches depend on them, and NumPy never changes this generator."""
    return torch.from_numpy(np.random.RandomState(seed).randint(2, size=(count, PROJECTIONS)) * 2 - 1).float()
