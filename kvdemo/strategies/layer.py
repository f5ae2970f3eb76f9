"""One layer of the unpruned context, as a strategy sees it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from kvdemo.geometry import Geometry, Visibility

# Attention weights held at once per head, so that no n × n matrix ever exists. On a CPU they stay in cache.
CHUNK = {"cpu": 1 << 19, "cuda": 1 << 24}
FEWEST_ROWS = 96  # a product with fewer is bound by reading the keys


@dataclass
class Layer:
    """Tensors of one layer. The queries belong to the last of the n keys; in a prefill, to all of them."""

    geometry: Geometry
    visibility: Visibility
    index: int
    queries: Tensor  # [kv_head, group, q, head_dim], after RoPE
    keys: Tensor  # [kv_head, n, head_dim], after RoPE
    values: Tensor  # [kv_head, n, head_dim]
    rotate: Callable[[Tensor, Tensor], Tensor]  # (vectors [..., T, head_dim], positions [T]): applies RoPE
    unrotate: Callable[[Tensor, Tensor], Tensor]  # its inverse
    seed: int = 0

    @property
    def n(self) -> int:
        return self.keys.shape[1]

    @property
    def scale(self) -> float:
        return self.geometry.scales[self.index]

    @cached_property
    def positions(self) -> Tensor:
        """0 to n − 1."""
        return torch.arange(self.n, device=self.keys.device)

    @property
    def received(self) -> Tensor:
        """[kv_head, n]: attention paid to each position, summed over all queries, averaged over the group."""
        return self._explicit[1]

    def recent_attention(self, count: int) -> Tensor:
        """[kv_head, group, n]: the mean attention row of the last `count` queries."""
        total = torch.zeros((*self.queries.shape[:2], self.n), device=self.keys.device)
        length = self.queries.shape[2]
        count = min(count, length)
        for _, weights in self._weights(length - count):
            total[..., : weights.shape[-1]] += weights.sum(2)
        return total / count

    def output(self) -> Tensor:
        """[kv_head, group, q, head_dim]: the attention's result. The fused kernel runs unless weights were needed."""
        heads, group, length, dim = self.queries.shape
        if "_explicit" in self.__dict__ or not self.geometry.plain or length != self.n:
            return self._explicit[0]
        queries = self.queries.reshape(1, heads * group, length, dim)
        result = F.scaled_dot_product_attention(
            queries, self.keys[None], self.values[None], is_causal=True, scale=self.scale, enable_gqa=group > 1
        )
        return result[0].unflatten(0, (heads, group))

    @cached_property
    def _explicit(self) -> tuple[Tensor, Tensor]:
        heads, group, _, dim = self.queries.shape
        output = torch.empty_like(self.queries)
        received = torch.zeros((heads, self.n), device=self.keys.device)
        for rows, weights in self._weights(0):
            end = weights.shape[-1]
            flat = weights.view(heads, -1, end)
            received[:, :end] += flat.sum(1)
            output[:, :, rows] = torch.bmm(flat.to(output.dtype), self.values[:, :end]).view(heads, group, -1, dim)
        return output, received / group

    def _weights(self, first: int) -> Iterator[tuple[slice, Tensor]]:
        """Yield query rows from `first` on, with their weights [kv_head, group, rows, keys seen by the last row].

        Each chunk overwrites the one before.
        """
        heads, group, length, dim = self.queries.shape
        past = self.n - length
        size = min(CHUNK.get(self.keys.device.type, CHUNK["cuda"]) // (group * self.n), self.n // 8)
        size = max(FEWEST_ROWS // group, size // 16 * 16, 1)
        scratch = self.keys.new_empty(heads * group * min(size, length - first) * self.n)
        for start in range(first, length, size):
            rows = slice(start, min(start + size, length))
            end = past + rows.stop
            queries = (self.queries[:, :, rows] * self.scale).reshape(heads, -1, dim)
            logits = scratch[: queries.numel() // dim * end].view(heads, group, -1, end)
            torch.bmm(queries, self.keys[:, :end].mT, out=logits.view(heads, -1, end))
            masked = slice(past + start if self.geometry.plain else 0, end)
            mask = self.visibility.mask(self.positions[past + start : end], self.positions[None, masked], self.index)
            logits[..., masked] += mask[:, None]
            weights = logits.float()
            yield rows, torch.softmax(weights, -1, out=weights)
