"""One layer's attention over many tokens at once, and the statistics that scorers read from it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from kvdemo.attention.logits import attention_logits, sink_table, softmax_
from kvdemo.attention.mask import Visibility
from kvdemo.errors import RequestError
from kvdemo.schema.spec import LayerSpec
from kvdemo.steps import Steps, finish

# Attention weights held at once per head, so that no n × n matrix ever exists. On a CPU they stay in cache.
TILE = {"cpu": 3 << 18, "cuda": 1 << 24}
FEWEST_ROWS = 192  # a product with fewer is bound by reading the keys
LONE_HEAD = 1 << 17  # a CPU takes heads one at a time once a tile has this many weights
# Query heads × queries × keys × width in one call of torch's fused attention: about 0.1 s on two cores.
FUSED_WORK = {"cpu": 1 << 32, "cuda": 1 << 42}
MASK_CELLS = 1 << 22  # in the mask of one such call


def _unturned(vectors: Tensor, positions: Tensor) -> Tensor:
    return vectors


def undeclared(need: str) -> RequestError:
    return RequestError(f"A plug-in uses {need} without declaring it. Add needs = ({need!r},) to its class.")


@dataclass
class Layer:
    """Tensors of one layer. The queries belong to the last of the n keys; in a prefill, to all of them."""

    spec: LayerSpec
    index: int
    queries: Tensor  # [kv_head, group, q, width], after RoPE
    keys: Tensor  # [kv_head, n, width], after RoPE
    values: Tensor  # [kv_head, n, width]
    rotate: Callable[[Tensor, Tensor], Tensor] = _unturned  # (vectors [..., T, width], positions [T]): applies RoPE
    unrotate: Callable[[Tensor, Tensor], Tensor] = _unturned  # its inverse
    seed: int = 0
    check_stop: Callable[[], None] = lambda: None  # a scorer cannot pause, so this is called between its tiles
    declared: dict[str, Tensor] = field(default_factory=dict)  # by need: what is there only if a part has asked for it
    _weighed: tuple[Tensor, Tensor] | None = field(default=None, init=False)

    @classmethod
    def from_projected(
        cls, spec: LayerSpec, index: int, projected: Tensor, behind: tuple[Tensor, Tensor] | None = None
    ) -> "Layer":
        """From each token's queries, keys and values in a row, following the keys and values `behind`."""
        queries, keys, values = projected.split(spec.projection_widths, 1)
        keys, values = (part.unflatten(1, (spec.kv_heads, -1)).transpose(0, 1) for part in (keys, values))
        if behind:
            keys, values = torch.cat([behind[0], keys], 1), torch.cat([behind[1], values], 1)
        queries = queries.unflatten(1, (spec.kv_heads, spec.group, -1)).permute(1, 2, 0, 3)
        return cls(spec, index, queries, keys.contiguous(), values.contiguous())

    def rows(self) -> Steps[Tensor]:
        """`output` as [q, query heads × width]."""
        return (yield from self.output()).permute(2, 0, 1, 3).flatten(1)

    @property
    def n(self) -> int:
        return self.keys.shape[1]

    @property
    def scale(self) -> float:
        return self.spec.scale

    @cached_property
    def positions(self) -> Tensor:
        """0 to n − 1."""
        return torch.arange(self.n, device=self.keys.device)

    @property
    def hidden_states(self) -> Tensor:
        """[n, hidden]: what the attention's projections read, which is after any norm."""
        return self._declared("hidden_states")

    @property
    def output_projection(self) -> Tensor:
        """[kv_head, group, value width, hidden]: from a query head's result to what it adds to the hidden state."""
        return self._declared("output_projection")

    def _declared(self, need: str) -> Tensor:
        if need not in self.declared:
            raise undeclared(need)
        return self.declared[need]

    @cached_property
    def unrotated_keys(self) -> Tensor:
        """[kv_head, n, width]: the keys before RoPE."""
        return self.unrotate(self.keys, self.positions)

    def copy(self, needs: tuple[str, ...]) -> "Layer":
        """With tensors of its own, and of the declared ones only those in `needs`."""
        declared = {need: tensor.clone() for need, tensor in self.declared.items() if need in needs}
        copy = replace(
            self, queries=self.queries.clone(), keys=self.keys.clone(), values=self.values.clone(), declared=declared
        )
        copy._weighed = self._weighed and (self._weighed[0].clone(), self._weighed[1].clone())
        return copy

    @property
    def received(self) -> Tensor:
        """[kv_head, n]: attention paid to each position, summed over all queries, averaged over the group."""
        return finish(self.weigh())[1]

    def recent_attention(self, count: int) -> Tensor:
        """[kv_head, group, n]: the mean attention row of the last `count` queries."""
        total = torch.zeros((*self.queries.shape[:2], self.n), device=self.keys.device)
        length = self.queries.shape[2]
        count = min(count, length)
        for heads, _, columns, weights in self._tiles(length - count):
            total[heads, :, columns] += weights.sum(1)
        return total / count

    def output(self) -> Steps[Tensor]:
        """[kv_head, group, q, width]: the attention's result. Torch's fused kernel runs unless weights were needed."""
        # That kernel would round ALiBi's biases to the model's precision.
        if self._weighed or self.spec.slopes or not self.spec.is_standard:
            return (yield from self.weigh())[0]
        heads, group, length, width = self.queries.shape
        queries, past = self.queries.reshape(1, heads * group, length, width), self.n - length
        rows = FUSED_WORK[self.keys.device.type] // (heads * group * self.n * width)
        if rows >= length and not past and self.spec.is_plain(self.n):
            return self._fused(queries, slice(None), None).unflatten(0, (heads, group))
        rows = max(32, min(rows, MASK_CELLS // self.n) // 32 * 32)
        output = self.values.new_empty((heads * group, length, self.values.shape[2]))
        for start in range(0, length, rows):
            own = slice(start, min(start + rows, length))
            columns, masked, mask = self._reach(own)
            mask = F.pad(mask[0].to(queries.dtype), (masked.start, 0))
            output[:, own] = self._fused(queries[:, :, own], columns, mask)
            yield
        return output.unflatten(0, (heads, group))

    def _fused(self, queries: Tensor, columns: slice, mask: Tensor | None) -> Tensor:
        keys, values = self.keys[None, :, columns], self.values[None, :, columns]
        return F.scaled_dot_product_attention(
            queries, keys, values, mask, is_causal=mask is None, scale=self.scale, enable_gqa=self.spec.group > 1
        )[0]

    def weigh(self) -> Steps[tuple[Tensor, Tensor]]:
        """`output` and `received`, from explicit weights. They are computed once."""
        if self._weighed:
            return self._weighed
        kv_heads, group, length, _ = self.queries.shape
        output = self.values.new_empty((kv_heads, length, group, self.values.shape[2]))
        received = torch.zeros((kv_heads, self.n), device=self.keys.device)
        for heads, rows, columns, weights in self._tiles(0):
            flat = _batched(weights)
            batch, count, width = flat.shape
            totals = torch.bmm(flat.new_ones((batch, 1, count)), flat)
            received[heads, columns].add_(totals.view(len(weights), -1, width).sum(1))
            values = self.values[heads, columns].expand(batch, -1, -1)
            torch.bmm(flat.to(output.dtype), values, out=_batched(output[heads, rows]))
            if heads.stop == kv_heads:
                yield
        self._weighed = output.transpose(1, 2), received / group
        return self._weighed

    @cached_property
    def _visibility(self) -> Visibility:
        return Visibility(self.spec, self.keys.device)

    def _reach(self, rows: slice) -> tuple[slice, slice, Tensor]:
        """The keys that these queries see, those among them that need a mask, and it: [kv_head or 1, row, key]."""
        past = self.n - self.queries.shape[2]
        first, end = past + rows.start, past + rows.stop
        start = self.spec.first_visible(first)
        masked_from = first if self.spec.is_plain(end) else start
        mask = self._visibility.mask(self.positions[first:end], self.positions[None, masked_from:end])
        return slice(start, end), slice(masked_from - start, None), mask

    def _tiles(self, first: int) -> Iterator[tuple[slice, slice, slice, Tensor]]:
        """For the queries from `first` on, yield heads, queries and keys, with their weights [head, query, group, key].

        Each tile overwrites the one before.
        """
        kv_heads, group, length, _ = self.queries.shape
        device = self.keys.device.type
        size = min(TILE[device] // (group * self.n), self.n // 4)
        size = max(FEWEST_ROWS // group, size // 16 * 16, 1)
        count = 1 if device == "cpu" and group * size * self.n >= LONE_HEAD else kv_heads
        queries = self.queries[:, :, first:].transpose(1, 2).contiguous()
        scratch = self.keys.new_empty(count * group * min(size, length - first) * self.n, dtype=torch.float32)
        sinks = sink_table(self.spec, self.keys.device)
        for start, tile in zip(range(first, length, size), queries.split(size, 1), strict=True):
            self.check_stop()
            rows = slice(start, start + tile.shape[1])
            columns, hidden, mask = self._reach(rows)
            mask, width = mask.expand(kv_heads, -1, -1)[:, :, None], columns.stop - columns.start
            logits = scratch[: count * tile.shape[1] * group * width].view(count, -1, group, width)
            flat, masked = _batched(logits), logits[..., hidden]
            for head in range(0, kv_heads, count):
                heads = slice(head, head + count)
                keys = self.keys[heads, columns].mT.expand(len(flat), -1, -1)
                attention_logits(_batched(tile[heads]), keys, self.scale, self.spec.softcap, out=flat)
                masked.add_(mask[heads])
                yield heads, rows, columns, softmax_(logits, None if sinks is None else sinks[heads].transpose(1, 2))


def _batched(tile: Tensor) -> Tensor:
    """[head, row, group, x] as a batch of matrices: one per head, or for a lone head one per thread.

    A thread then finds its own rows in its own cache, from the first product through the softmax to the second.
    """
    heads, rows, group, width = tile.shape
    return tile.view(heads if heads > 1 else math.gcd(rows * group, torch.get_num_threads()), -1, width)
