"""Linear layers: fused, and on a CPU packed, which makes extra rows nearly free.

A decoding step is bound by reading the weights. Most checkpoints are published in 16 bits, so where
float16 holds a matrix to within float32's own rounding, it is stored so and widened as it is read.
The arithmetic stays float32. Both kernels are private to torch, so each is tried before it is trusted.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.pytorch_utils import Conv1D

Product = Callable[[Tensor], Tensor]

ROWS_HINT = 4  # oneDNN's layout for a few rows is also the fastest for one, and no slower for hundreds


def _fbgemm(weight: Tensor, bias: Tensor | None) -> Product:
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    # A call through torch.ops spends longer inspecting `packed` than a small product takes.
    call, handle = torch._C._dispatch_call_boxed, torch.ops.quantized.linear_dynamic_fp16.default._handle
    return lambda x: call(handle, x, packed)


def _onednn(weight: Tensor, bias: Tensor | None) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, ROWS_HINT)
    call = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: call(x, packed, bias, "none", [], "")


KERNELS = {"fbgemm": _fbgemm, "onednn": _onednn}


@functools.cache
def works(kernel: str) -> bool:
    """Whether the kernel exists here and computes in float32."""
    weight, x = torch.arange(64 * 48.0).view(64, 48).sin().half().float(), torch.arange(3 * 48.0).view(3, 48).cos()
    try:
        result = KERNELS[kernel](weight, weight[:, 0].clone())(x)
    except (AttributeError, RuntimeError, TypeError):
        return False
    return torch.allclose(result, F.linear(x, weight, weight[:, 0]), atol=1e-4)


def _fits_half(weight: Tensor) -> bool:
    rounding = max(-float(weight.min()), float(weight.max())) * 2**-23
    return all(float((rows.half() - rows).abs().max()) <= rounding for rows in weight.split(1024))


def _choose(weight: Tensor, device: torch.device) -> str:
    """KVDEMO_KERNELS lists the kernels allowed; `plain` is always the last resort."""
    allowed = os.environ.get("KVDEMO_KERNELS", "fbgemm,onednn").split(",")
    if device.type != "cpu" or weight.dtype != torch.float32:
        return "plain"
    if "fbgemm" in allowed and works("fbgemm") and _fits_half(weight):
        return "fbgemm"
    return "onednn" if "onednn" in allowed and works("onednn") else "plain"


class Linear:
    """One or more stock linear modules with the same input, as a single product."""

    def __init__(self, modules: list[Any], device: torch.device) -> None:
        weights = [(module.weight.T if isinstance(module, Conv1D) else module.weight).detach() for module in modules]
        biases = [module.bias.detach() for module in modules if module.bias is not None]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0].contiguous()
        bias = torch.cat(biases).to(device) if biases else None
        self.kernel = _choose(weight, device)
        self.nbytes = weight.nbytes // (2 if self.kernel == "fbgemm" else 1)
        if self.kernel == "plain":
            self._product: Product = functools.partial(F.linear, weight=weight.to(device), bias=bias)
        else:
            self._product = KERNELS[self.kernel](weight, bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._product(x)
