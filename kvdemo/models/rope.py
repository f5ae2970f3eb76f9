"""Rotary positions, with the frequencies that transformers' module computes and none of its state."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the first channels of `x` in place. `sin` carries the sign of each half."""
    rotary_dim = cos.shape[-1]
    part = x if rotary_dim == x.shape[-1] else x[..., :rotary_dim]
    swapped = part.roll(rotary_dim // 2, -1)
    part.mul_(cos).addcmul_(swapped, sin)
    return x


@dataclass(frozen=True)
class Rope:
    frequencies: Tensor  # [kind, width / 2]: Gemma 3 has two kinds of layer
    gains: Tensor  # [kind]: some long-context schemes scale the vectors too
    kinds: tuple[int, ...]  # per layer
    interleaved: bool = False  # neighbouring channels rotate together, and not the two halves; `rotate` alone heeds it

    def tables(self, positions: Tensor, dtype: torch.dtype) -> Tensor:
        """[kind, 2, T, 1, rotary_dim]: cosines and signed sines for `positions` [T]."""
        angles = positions.float()[:, None] * self.frequencies[:, None]
        cos, sin = angles.cos(), angles.sin()
        tables = torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)], 1)
        return (tables * self.gains.view(-1, 1, 1, 1)).unsqueeze(3).to(dtype)

    def rotate(self, layer: int, x: Tensor, positions: Tensor, gain_power: int = 1) -> Tensor:
        """Rotate a copy of `x` [..., T, d] by `positions` [T], scaled by the layer's gain to that power."""
        kind = self.kinds[layer]
        cos, sin = self.tables(positions, torch.float32)[kind, :, :, 0] * self.gains[kind] ** (gain_power - 1)
        rotated = x.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        if not self.interleaved:
            return apply_rope(rotated, cos, sin).to(x.dtype)
        halves = torch.arange(cos.shape[-1], device=x.device).view(-1, 2).T.flatten()
        rotated[..., halves] = apply_rope(rotated[..., halves], cos, sin)
        return rotated.to(x.dtype)


class Rotary:
    """Makes a model's Rope. Dynamic and LongRoPE frequencies follow the prompt's length, and then hold."""

    def __init__(self, module: Any, layers: int) -> None:
        self._module = copy.deepcopy(module).cpu()
        by_kind = isinstance(module.rope_type, dict)
        self._names = sorted(module.rope_type) if by_kind else [""]
        self._kinds = tuple(map(self._names.index, module.config.layer_types)) if by_kind else (0,) * layers
        schemes = module.rope_type.values() if by_kind else [module.rope_type]
        self._ropes: dict[torch.device, Rope] = {}  # if they do not follow the length
        self.follows_length = any("dynamic" in scheme or scheme == "longrope" for scheme in schemes)

    def held(self, length: int) -> Any:
        """The module with the frequencies for a prompt of `length` tokens, which later positions do not move."""
        if not self.follows_length:
            return self._module
        module = copy.deepcopy(self._module)
        for name in self._names:
            module(torch.zeros(1, dtype=torch.float32), torch.tensor([[length - 1]]), *filter(None, [name]))
        module.rope_type = dict.fromkeys(self._names, "default") if any(self._names) else "default"
        return module

    def for_prompt(self, length: int, device: torch.device) -> Rope:
        if self.follows_length:
            return self._rope(length, device)
        return self._ropes.get(device) or self._ropes.setdefault(device, self._rope(length, device))

    @torch.inference_mode(False)  # it outlives the run, and a later one may take gradients
    def _rope(self, length: int, device: torch.device) -> Rope:
        module = self.held(length)
        prefixes = [f"{name}_" if name else "" for name in self._names]
        frequencies = torch.stack([getattr(module, f"{prefix}inv_freq").float() for prefix in prefixes])
        gains = torch.tensor(
            [float(getattr(module, f"{prefix}attention_scaling")) for prefix in prefixes], dtype=torch.float32
        )
        return Rope(frequencies.to(device), gains.to(device), self._kinds)
