"""One layer of the unpruned context, as a strategy sees it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from kvdemo.geometry import Geometry, Visibility
from kvdemo.logits import attention_logits

# Attention weights held at once per head, so that no n × n matrix ever exists. On a CPU they stay in cache.
TILE = {"cpu": 3 << 18, "cuda": 1 << 24}
FEWEST_ROWS = 192  # a product with fewer is bound by reading the keys
LONE_HEAD = 1 << 17  # a CPU takes heads one at a time once a tile has this many weights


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
        for heads, _, weights in self._weights(length - count):
            total[heads, :, : weights.shape[-1]] += weights.sum(1)
        return total / count

    def output(self) -> Tensor:
        """[kv_head, group, q, head_dim]: the attention's result. The fused kernel runs unless weights were needed."""
        heads, group, length, dim = self.queries.shape
        if "_explicit" in self.__dict__ or not self.geometry.is_plain(self.index, self.n) or length != self.n:
            return self._explicit[0]
        queries = self.queries.reshape(1, heads * group, length, dim)
        result = F.scaled_dot_product_attention(
            queries, self.keys[None], self.values[None], is_causal=True, scale=self.scale, enable_gqa=group > 1
        )
        return result[0].unflatten(0, (heads, group))

    @cached_property
    def _explicit(self) -> tuple[Tensor, Tensor]:
        kv_heads, group, length, dim = self.queries.shape
        output = self.queries.new_empty((kv_heads, length, group, dim))
        received = torch.zeros((kv_heads, self.n), device=self.keys.device)
        for heads, rows, weights in self._weights(0):
            flat = _batched(weights)
            batch, count, end = flat.shape
            totals = torch.bmm(flat.new_ones((batch, 1, count)), flat)
            received[heads, :end].add_(totals.view(len(weights), -1, end).sum(1))
            values = self.values[heads, :end].expand(batch, -1, -1)
            torch.bmm(flat.to(output.dtype), values, out=_batched(output[heads, rows]))
        return output.transpose(1, 2), received / group

    def _weights(self, first: int) -> Iterator[tuple[slice, slice, Tensor]]:
        """Yield heads and query rows from `first` on, with their weights [head, row, group, keys seen by the last].

        Each tile overwrites the one before.
        """
        kv_heads, group, length, _ = self.queries.shape
        past, device = self.n - length, self.keys.device.type
        size = min(TILE.get(device, TILE["cuda"]) // (group * self.n), self.n // 4)
        size = max(FEWEST_ROWS // group, size // 16 * 16, 1)
        count = 1 if device == "cpu" and group * size * self.n >= LONE_HEAD else kv_heads
        queries, plain = (
            self.queries[:, :, first:].transpose(1, 2).contiguous(),
            self.geometry.is_plain(self.index, self.n),
        )
        scratch = self.keys.new_empty(count * group * min(size, length - first) * self.n, dtype=torch.float32)
        for start, tile in zip(range(first, length, size), queries.split(size, 1), strict=True):
            rows = slice(start, start + tile.shape[1])
            end = past + rows.stop
            hidden = slice(past + start if plain else 0, end)  # no earlier key needs the mask
            mask = self.visibility.mask(self.positions[past + start : end], self.positions[None, hidden], self.index)
            mask = mask.expand(kv_heads, -1, -1)[:, :, None]
            logits = scratch[: count * tile.shape[1] * group * end].view(count, -1, group, end)
            flat, masked = _batched(logits), logits[..., hidden]
            for head in range(0, kv_heads, count):
                heads = slice(head, head + count)
                keys = self.keys[heads, :end].mT.expand(len(flat), -1, -1)
                attention_logits(_batched(tile[heads]), keys, self.scale, out=flat)
                masked.add_(mask[heads])
                yield heads, rows, torch.softmax(logits, -1, out=logits)


def _batched(tile: Tensor) -> Tensor:
    """[head, row, group, x] as a batch of matrices: one per head, or for a lone head one per thread.

    A thread then finds its own rows in its own cache, from the first product through the softmax to the second.
    """
    heads, rows, group, width = tile.shape
    return tile.view(heads if heads > 1 else math.gcd(rows * group, torch.get_num_threads()), -1, width)
