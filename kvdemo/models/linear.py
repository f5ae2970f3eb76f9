"""Linear layers: fused, and on a CPU packed into oneDNN's layout, which makes extra rows nearly free."""

import functools
import os
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.pytorch_utils import Conv1D

ROWS_HINT = 4  # the layout chosen for a few rows is the fastest for one row, and no slower for hundreds


@functools.cache
def can_pack() -> bool:
    """Try the two private operators once. Where they are missing or wrong, `F.linear` serves."""
    weight, x = torch.arange(64 * 48.0).view(64, 48).sin(), torch.arange(3 * 48.0).view(3, 48).cos()
    try:
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, ROWS_HINT)
        result = torch.ops.mkldnn._linear_pointwise.default(x, packed, None, "none", [], "")
    except (AttributeError, RuntimeError, TypeError):
        return False
    return torch.allclose(result, F.linear(x, weight), atol=1e-4)


class Linear:
    """One or more stock linear modules with the same input, as a single product."""

    def __init__(self, modules: list[Any], device: torch.device) -> None:
        weights = [(module.weight.T if isinstance(module, Conv1D) else module.weight).detach() for module in modules]
        biases = [module.bias.detach() for module in modules if module.bias is not None]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0].contiguous()
        self.bias = torch.cat(biases).to(device) if biases else None
        self.nbytes = weight.nbytes
        wanted = device.type == "cpu" and weight.dtype == torch.float32 and os.environ.get("KVDEMO_PACK") != "0"
        self.packed = wanted and can_pack()
        if self.packed:  # a packed weight cannot be copied, cast or pickled
            self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, ROWS_HINT)
            self._product = torch.ops.mkldnn._linear_pointwise.default
        else:
            self.weight = weight.to(device)

    def __call__(self, x: Tensor) -> Tensor:
        if not self.packed:
            return F.linear(x, self.weight, self.bias)
        result: Tensor = self._product(x, self.weight, self.bias, "none", [], "")
        return result
