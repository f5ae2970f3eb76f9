"""A float32 model that never holds its matrices in float32, from which an int8 model is made.

Each matrix stays as the checkpoint has it, which for safetensors is mapped from the file. It is widened only while it
is used: by the checks at load, and then once more to be rounded to 8 bits.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


class StoredLinear(nn.Module):
    """Stands in for a linear layer, with the same parameters."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.weight, self.bias, self._transposed = layer.weight, layer.bias, isinstance(layer, Conv1D)

    @property
    def matrix(self) -> Tensor:
        """[out, in], as it is stored."""
        return self.weight.T if self._transposed else self.weight

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.matrix.float(), self.bias)


def _is_plain_linear(module: Any) -> bool:
    """A stand-in would drop a subclass's code, and any hook."""
    return type(module) in (nn.Linear, Conv1D) and not (module._forward_pre_hooks or module._forward_hooks)


def widened_on_use(hf_model: Any) -> Any:
    """In place. All but the matrices of its text layers and its head become float32, in memory of their own."""
    stacks = [module for module in hf_model.get_decoder().children() if isinstance(module, nn.ModuleList)]
    candidates = [hf_model.get_output_embeddings(), *(module for stack in stacks for module in stack.modules())]
    linears = set(filter(_is_plain_linear, candidates))
    for parent in list(hf_model.modules()):
        for name, child in parent.named_children():
            if child in linears:
                setattr(parent, name, StoredLinear(child))
    widened = {
        weight
        for module in hf_model.modules()
        for name, weight in module.named_parameters(recurse=False)
        if weight.is_floating_point() and not (isinstance(module, StoredLinear) and name == "weight")
    }
    for weight in widened:
        weight.data = weight.data.to(torch.float32, copy=True)
    for module in hf_model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_floating_point():
                setattr(module, name, buffer.to(torch.float32, copy=True))
        if hasattr(module, "scalar_embed_scale"):  # Gemma's buffer for it was rounded to the checkpoint's type
            module.embed_scale.fill_(module.scalar_embed_scale)
    return hf_model
