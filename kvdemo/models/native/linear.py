"""Linear layers: fused, and on a CPU packed, which makes extra rows nearly free.

A decoding step is bound by reading the weights. Most checkpoints are published in 16 bits, so where
float16 holds a matrix to within float32's own rounding, it is stored so and widened as it is read.
The arithmetic stays float32.
"""

import copy
import ctypes
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from kvdemo import kernels
from kvdemo.cache.formats.ggml import Q8Blocks
from kvdemo.kernels import tasks
from kvdemo.models.native.pointwise import Function, Gate, RMSNorm
from kvdemo.models.stored_weights import StoredLinear

MANY_ROWS = 32  # from here on, torch is the faster with bfloat16 on a CPU that has instructions for it

_STORED = {
    torch.float32: tasks.FLOAT32,
    torch.float16: tasks.FLOAT16,
    torch.bfloat16: tasks.BFLOAT16,
    torch.int8: tasks.INT8,
}
_Arguments = ctypes.c_int64 * (tasks.MATMUL.itemsize // 8)


class Packed(NamedTuple):
    matmul: Callable[..., Tensor]  # the compiled one can also add a residual
    weight: Callable[[], Tensor]  # gives it as [out, in], and unpacks it if it must


def _to_blocks(weight: Tensor) -> tuple[Tensor, Tensor]:
    """llama.cpp's Q8_0: int8 codes [out, in], and a float16 scale for each block of a row."""
    blocks = torch.cat([Q8Blocks().encode(rows) for rows in weight.split(1024)]).unflatten(1, (-1, 2 + tasks.BLOCK))
    codes, scales = blocks[..., 2:].flatten(1)[:, : weight.shape[1]], blocks[..., :2].flatten(1).contiguous()
    return codes.contiguous().view(torch.int8), scales.view(torch.float16)


def _numba(
    weight: Tensor,
    bias: Tensor | None,
    stored: torch.dtype,
    first: RMSNorm | Gate | None = None,
    unpacked: bool = False,
) -> Packed:
    """A matrix that stays `unpacked` is one that torch can multiply by too."""
    from kvdemo.kernels.matmul import from_panels, padded_bias, to_panels, with_whole_tiles

    (count, depth), dtype = weight.shape, weight.dtype
    numbers, scales = _to_blocks(weight) if stored == torch.int8 else (weight, weight[:, :0])
    panels = with_whole_tiles(numbers) if unpacked else to_panels(numbers, stored)
    scales = to_panels(scales, torch.float16)
    bias = padded_bias(torch.zeros(count, dtype=torch.float32) if bias is None else bias)
    launch, parts, gated = kernels.loaded().matmul, len(scales), isinstance(first, Gate)
    norm = (first.gain.data_ptr(), first.floor.data_ptr()) if isinstance(first, RMSNorm) else (0, 0)
    matrix = panels.data_ptr(), _STORED[stored], stored.itemsize, scales.data_ptr(), bias.data_ptr()
    fixed = dtype.itemsize, *matrix, unpacked, depth, count, gated, *norm

    def matmul(x: Tensor, residual: Tensor | None = None, keep_alive: object = (panels, scales, bias, first)) -> Tensor:
        rows, width = x.shape
        assert width == depth << gated and x.dtype is dtype
        x, out, added = x.contiguous(), x.new_empty((rows, count)), 0
        if residual is not None:
            assert residual.shape == (rows, count) and residual.dtype is dtype
            added = (residual := residual.contiguous()).data_ptr()
        launch(parts, _Arguments(rows, x.data_ptr(), out.data_ptr(), added, torch.get_num_threads(), *fixed))
        return out

    def unpack() -> Tensor:
        weight = from_panels(panels, count).to(dtype)
        if stored == torch.int8:
            weight *= from_panels(scales, count).repeat_interleave(tasks.BLOCK, 1)[:, :depth]
        return weight

    return Packed(matmul, (lambda: panels) if unpacked else unpack)


def _plain(weight: Tensor, bias: Tensor | None) -> Packed:
    return Packed(functools.partial(F.linear, weight=weight, bias=bias), lambda: weight)


def _widening(matrices: list[Tensor], bias: Tensor | None) -> Packed:
    def weight() -> Tensor:
        return _joined(matrices).float()

    return Packed(lambda x: F.linear(x, weight(), bias), weight)


def _apart(matrices: list[Tensor], biases: list[Tensor]) -> Packed:
    products = [_plain(*pair).matmul for pair in itertools.zip_longest(matrices, biases)]
    if len(products) == 1:
        return Packed(products[0], lambda: matrices[0])
    return Packed(lambda x: torch.cat([product(x) for product in products], -1), lambda: _joined(matrices))


def _matrix(module: Any) -> Tensor:
    """[out, in]."""
    if isinstance(module, StoredLinear):
        return module.matrix
    return module.weight.T if isinstance(module, Conv1D) else module.weight


def _joined(matrices: list[Tensor]) -> Tensor:
    return torch.cat(matrices) if len(matrices) > 1 else matrices[0].contiguous()


def _fits_half(weight: Tensor) -> bool:
    rounding = max(-float(weight.min()), float(weight.max())) * 2**-23
    return all(float((rows.half() - rows).abs().max()) <= rounding for rows in weight.split(1024))


def _choose(weight: Tensor, device: torch.device) -> tuple[str, torch.dtype]:
    """The kernel, and how it stores the weights."""
    if device.type != "cpu" or weight.dtype == torch.float16 or not kernels.load():
        return "plain", weight.dtype
    return "numba", torch.float16 if weight.dtype == torch.float32 and _fits_half(weight) else weight.dtype


def _torch_is_faster(weight: Tensor) -> bool:
    """For many rows. The matrix then stays as torch has it."""
    from kvdemo.kernels.matmul import can_stay_unpacked

    return can_stay_unpacked(weight) and kernels.multiplies_bfloat16()


class Linear:
    """Linear modules with the same input, as a single matmul. That input is `first`'s result."""

    def __init__(self, modules: list[Any], device: torch.device, first: Function | None = None) -> None:
        matrices = [_matrix(module).detach() for module in modules]
        biases = [module.bias.detach() for module in modules if module.bias is not None]
        self.first, self._bias = first, torch.cat(biases).to(device) if biases else None
        self.outputs = sum(map(len, matrices))
        self.kernel, self._unfused, self.leaves_many_rows = "plain", first, False
        self.nbytes = sum(matrix.nbytes for matrix in matrices)
        # Whether the product can be added to the residual as it is made, which saves a GPU a launch.
        self._accumulates = device.type != "cpu" and len(matrices) == 1 and not biases
        if all(isinstance(module, StoredLinear) for module in modules):  # it is packed only when it is quantised
            self._matmul, self.weight = _widening(matrices, self._bias)
        elif not matrices[0].is_cpu:  # a loaded model's, which joining would hold a second time
            self._matmul, self.weight = _apart(matrices, biases)
        else:
            weight = _joined(matrices)
            self._pack(weight.to(device), *_choose(weight, device))

    def _pack(self, weight: Tensor, kernel: str, stored: torch.dtype) -> None:
        first, bias = self.first, self._bias
        self.kernel, self._unfused = kernel, first
        self.nbytes = weight.numel() * stored.itemsize + (stored == torch.int8) * 2 * weight.numel() // tasks.BLOCK
        self.leaves_many_rows = kernel == "numba" and _torch_is_faster(weight)
        if kernel == "plain":
            self._matmul, self.weight = _plain(weight, bias)
        elif isinstance(first, RMSNorm) or (isinstance(first, Gate) and first.activation is F.silu):
            (self._matmul, self.weight), self._unfused = (
                _numba(weight, bias, stored, first, self.leaves_many_rows),
                None,
            )
        else:
            self._matmul, self.weight = _numba(weight, bias, stored, None, self.leaves_many_rows)

    def quantise(self) -> None:
        """Round float32 weights to 8 bits. The arithmetic stays float32."""
        self._pack(self.weight(), "numba", torch.int8)

    def unpacked(self) -> "Linear":
        """A copy in plain torch, which autograd can follow."""
        plain = copy.copy(self)
        weight = self.weight()
        plain._pack(weight, "plain", weight.dtype)
        plain._accumulates = False
        return plain

    def __call__(self, x: Tensor) -> Tensor:
        if self.leaves_many_rows and len(x) >= MANY_ROWS:
            return F.linear(self.first(x) if self.first else x, self.weight(), self._bias)
        return self._matmul(self._unfused(x) if self._unfused else x)

    def plus(self, x: Tensor, residual: Tensor) -> Tensor:
        """It may use `residual` up."""
        if self._accumulates:
            return residual.addmm_(self._unfused(x) if self._unfused else x, self.weight().T)
        if self.kernel != "numba" or (self.leaves_many_rows and len(x) >= MANY_ROWS):
            return self(x).add_(residual)
        return self._matmul(self._unfused(x) if self._unfused else x, residual)
