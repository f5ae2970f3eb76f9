"""The shape of a model's attention: all that caches and strategies know of a model."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Geometry:
    layers: int
    kv_heads: int
    group: int  # query heads per KV head
    head_dim: int
    scales: tuple[float, ...]  # per layer, the factor on attention logits
    windows: tuple[int | None, ...]  # per layer, the model's own sliding window
    slopes: tuple[float, ...] | None = None  # ALiBi, per head; such models have no grouped heads

    @property
    def query_heads(self) -> int:
        return self.kv_heads * self.group

    def is_plain(self, layer: int, tokens: int) -> bool:
        """Whether each of `tokens` sees every earlier one in this layer, with no bias."""
        return self.slopes is None and tokens <= (self.windows[layer] or tokens)

    def cache_bytes(self, tokens: int, dtype: torch.dtype) -> int:
        """Size of the unpruned keys and values of `tokens` tokens."""
        return 2 * self.layers * self.kv_heads * self.head_dim * tokens * dtype.itemsize


class Visibility:
    """Builds additive float32 attention masks from original positions: causality, windows and ALiBi."""

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        self._open = torch.zeros((), device=device)
        self._windows = self._slopes = None
        if any(geometry.windows):
            self._windows = torch.tensor([w or 2**30 for w in geometry.windows], device=device).view(-1, 1, 1, 1)
        if geometry.slopes:
            self._slopes = torch.tensor(geometry.slopes, device=device).view(-1, 1, 1)

    def mask(self, queries: Tensor, keys: Tensor, layer: int | None = None) -> Tensor:
        """Mask for query positions [T] over key positions [layer, head, C], broadcastable to [layer, head, T, C].

        With `layer`, keys are [head, C] and the result has no layer axis. Any leading axis of `keys` may be 1.
        """
        distance = queries[:, None] - keys.unsqueeze(-2)
        visible = distance >= 0
        if self._windows is not None:
            visible = visible & (distance < (self._windows if layer is None else self._windows[layer]))
        bias = self._open if self._slopes is None else -self._slopes * distance
        return torch.where(visible, bias, -torch.inf)
