"""Which keys a query sees, worked out from original positions: causality, the layer's window and ALiBi."""

import torch
from torch import Tensor

from kvdemo.cache.transfer import upload
from kvdemo.schema.spec import LayerSpec


class Visibility:
    def __init__(self, spec: LayerSpec, device: torch.device) -> None:
        self._window = spec.window
        self._open = torch.zeros((), dtype=torch.float32, device=device)
        self._slopes = upload(spec.slopes, device, torch.float32).view(-1, 1, 1) if spec.slopes else None

    def mask(self, queries: Tensor, keys: Tensor) -> Tensor:
        """The float32 term to add to the logits of query positions [T] on key positions […, kv_head or 1, C].

        It broadcasts to […, kv_head, T, C].
        """
        distance = queries[:, None] - keys.unsqueeze(-2)
        visible = distance >= 0
        if self._window:
            visible &= distance < self._window
        bias = self._open if self._slopes is None else -self._slopes * distance
        return torch.where(visible, bias, -torch.inf)
