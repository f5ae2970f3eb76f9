"""Norms, activations and rotation, without the cost of calling an nn.Module."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kvdemo import kernels
from kvdemo.kernels.tasks import ROPE

Function = Callable[[Tensor], Tensor]

_RopeArguments = ctypes.c_int64 * (ROPE.itemsize // 8)


class RMSNorm:
    """For a CPU, in four operations. Torch takes ten, and for a few rows their overhead is the cost."""

    def __init__(self, weight: Tensor, eps: float) -> None:
        self.gain = weight.detach().float() * len(weight) ** 0.5
        self.floor = torch.tensor((eps * len(weight)) ** 0.5, dtype=torch.float32)

    def __call__(self, x: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).hypot_(self.floor)
        return (x * self.gain).div_(length).to(x.dtype)


class Gate:
    """A row's second half, times the activation of its first."""

    def __init__(self, activation: Function) -> None:
        self.activation = activation

    def __call__(self, x: Tensor) -> Tensor:
        gate, hidden = x.chunk(2, -1)
        return self.activation(gate).mul_(hidden)


def apply_rope_compiled(projected: Tensor, heads: int, head_dim: int, cos: Tensor, sin: Tensor) -> None:
    """As `apply_rope` in models/rope.py, on the first `heads` of each row."""
    (rows, columns), size, cos, sin = projected.shape, projected.itemsize, cos.contiguous(), sin.contiguous()
    assert projected.is_contiguous() and cos.dtype is projected.dtype and cos.shape[0] == rows
    tables = cos.data_ptr(), sin.data_ptr(), cos.shape[2]
    kernels.loaded().apply_rope(
        1, _RopeArguments(rows, projected.data_ptr(), size * columns, size, heads, head_dim, *tables)
    )


def norm(module: Any, device: torch.device) -> Function:
    module.to(device)
    weight = module.weight
    if type(module) is nn.LayerNorm:
        bias, shape = module.bias, module.normalized_shape
        return lambda x: F.layer_norm(x, shape, weight, bias, module.eps)
    if type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon"):
        size, eps = tuple(weight.shape), module.variance_epsilon
        if weight.device.type == "cpu" and weight.dtype != torch.float16:
            return RMSNorm(weight, eps)
        return lambda x: torch.rms_norm(x, size, weight, eps)
    forward: Function = module.forward
    return forward


def activation(module: Any) -> Function:
    name = type(module).__name__
    if name == "NewGELUActivation":  # the same formula, in one operation
        return lambda x: F.gelu(x, approximate="tanh")
    forward: Function = F.silu if "SiLU" in name else module.forward
    return forward
