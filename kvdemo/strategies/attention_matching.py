"""Attention matching (after arXiv:2602.16284): refit the survivors to answer as the whole context did."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvdemo.parts import (
    KV,
    LOWEST_LOGIT,
    Attended,
    Evicting,
    LayerSpec,
    ModelSpec,
    Reader,
    Recipe,
    Replay,
    Rewrite,
    Rewriter,
    Scorer,
    Steps,
    attention_logits,
    register,
    upload,
)
from kvdemo.strategies.common.allocators import AcrossLayers
from kvdemo.strategies.common.head_batches import distance_bias, in_batches, padded_places
from kvdemo.strategies.common.latent import refuse_latent
from kvdemo.strategies.common.least_squares import factor_of, gram_of, ridged, solved

RIDGE = 0.01
MASS_RANGE = (0.05, 20.0)
# A head's survivors are solved for this many at a time, so the cost is queries × survivors, like the attention's.
BLOCK = 256
SWEEPS = 2
# The shares that are kept for the later passes, and not computed again; and those of one block of a batch of heads.
HELD, GPU_HELD = 1 << 24, 1 << 28
AT_ONCE, GPU_AT_ONCE = 1 << 20, 1 << 26


@register
class AttentionMatching(Evicting):
    name = "attention_matching"
    title = "Attention matching"
    idea = "Refit what stays"
    paper = "https://arxiv.org/abs/2602.16284"
    summary = "Keeps what a replay of the context reads, then refits the survivors to stand in for what was dropped."

    def recipe(self) -> Recipe:
        return Recipe(PeakAttention(sinks=4), AcrossLayers(), rewrite=RidgeRefit())


@dataclass(frozen=True)
class RidgeRefit(Rewrite):
    needs = ("replay", "over_context")
    fits = True

    def check(self, spec: ModelSpec, n: int, limit: int) -> None:
        refuse_latent(spec)

    def analyse(self, reader: Reader, observed: list[Any]) -> Steps[Rewriter]:
        return _Fitter(reader, (yield from reader.replays()))

    def working_bytes(self, spec: ModelSpec, n: int) -> int:
        """The shares that are held, one block more, and one head's queries with their targets and residuals."""
        queries = max(layer.group * layer.visible(n) for layer in spec.layers)
        head_dim = max(layer.value_width for layer in spec.layers)
        return 4 * (min(queries * n, HELD) + queries * (min(BLOCK, n) + 6 * head_dim))


class _Fitter(Rewriter):
    def __init__(self, reader: Reader, replays: list[Replay]) -> None:
        self._spec, self._layers = reader.spec, reader.layers
        self._replayed = [
            [(replay.queries[layer], replay.over_context[layer]) for replay in replays]
            for layer in range(len(reader.layers))
        ]
        self.nbytes = sum(queries.nbytes + found.nbytes for layer in self._replayed for queries, found in layer)

    def entries(self, layer: int, keep: Tensor, bits: Tensor | None = None) -> Steps[KV]:
        full = self._layers[layer]
        values, bias = full.values.clone(), torch.zeros(keep.shape, dtype=torch.float32, device=full.values.device)
        device, counts = values.device, keep.sum(1) * ~keep.all(1)
        queries = sum(replayed.shape[1] * replayed.shape[2] for replayed, _ in self._replayed[layer])
        at_once = (AT_ONCE if device.type == "cpu" else GPU_AT_ONCE) // queries
        for batch in in_batches(counts.tolist(), lambda width: at_once // min(width, BLOCK), device):
            kept, real = padded_places(keep[batch], device)
            at = upload(batch, device)[:, None], kept
            reference = ReferenceQueries.gather(self._spec.layers[layer], batch, self._replayed[layer], keep.shape[1])
            bias[at], fitted = yield from fit(Shares(reference, full.keys[at], kept, real), values[at])
            values[at] = fitted.to(values.dtype)
        return KV(full.keys, values, bias)


class Shares:
    """The survivors' weights [head, query, survivor] in the unpruned attention, in blocks of survivors.

    The first blocks are computed once and held. The others take turns in the last place. Padding has no weight.
    """

    def __init__(self, queries: "ReferenceQueries", keys: Tensor, kept: Tensor, real: Tensor) -> None:
        """The survivors have `keys` [head, survivor, head_dim], and are the entries `kept` that are `real`."""
        self.queries, self._keys, self._kept, self._real = queries, keys, kept, real
        self.blocks = [slice(start, start + BLOCK) for start in range(0, kept.shape[1], BLOCK)]
        size, held = queries.positions.numel() * min(BLOCK, kept.shape[1]), HELD if keys.is_cpu else GPU_HELD
        self._places = [queries.outputs.new_empty(size) for _ in self.blocks[: max(1, held // size)]]
        self._held: dict[int, int] = {}  # the block in each place

    def block(self, number: int) -> Tensor:
        queries, block, place = self.queries, self.blocks[number], min(number, len(self._places) - 1)
        keys, shape = self._keys[:, block], queries.positions.shape
        shares = self._places[place][: shape.numel() * keys.shape[1]].view(*shape, -1)
        if self._held.get(place) != number:
            queries.logits(keys, self._kept[:, block], shares).sub_(queries.normalisers).clamp_(min=LOWEST_LOGIT).exp_()
            if len(keys) > 1:
                shares.mul_(self._real[:, None, block])
            self._held[place] = number
        return shares

    def times(self, matrix: Tensor) -> Steps[Tensor]:
        """By a matrix [head, survivor, x]."""
        sums = matrix.new_zeros((*self.queries.positions.shape, matrix.shape[2]))
        for number, block in enumerate(self.blocks):
            sums.baddbmm_(self.block(number), matrix[:, block])
            yield
        return sums


def fit(shares: Shares, values: Tensor) -> Steps[tuple[Tensor, Tensor]]:
    """The log masses [head, survivor] and the values [head, survivor, head_dim]."""
    start, target = values.float(), shares.queries.outputs
    ones = torch.ones_like(start[..., :1])

    # Each survivor's mass makes up for the attention that the dropped entries had.
    dropped = 1 - (yield from shares.times(ones))
    mass = (1 + (yield from _ridge(shares, None, ones, dropped))).clamp(*MASS_RANGE)

    # With those masses, the values are moved so that the attention gives its old result.
    sums = yield from shares.times(torch.cat([start * mass, mass], 2))
    scales = 1 / sums[..., -1:]
    outputs = sums[..., :-1] * scales
    return mass[..., 0].log(), start + (yield from _ridge(shares, scales, mass, target - outputs))


def _ridge(shares: Shares, by_query: Tensor | None, by_survivor: Tensor, residual: Tensor) -> Steps[Tensor]:
    """Ridge regression of `residual` [head, query, d] on the shares, times factors [head, query or survivor, 1].

    One block is solved exactly. Several are solved in turn, each on what the others leave: block Gauss–Seidel.
    """
    factors, count = list[Tensor](), len(shares.blocks)
    solution, visits = (
        residual.new_zeros((*by_survivor.shape[:2], residual.shape[2])),
        count * SWEEPS if count > 1 else 1,
    )
    for visit in range(visits):
        block, matrix = shares.blocks[visit % count], shares.block(visit % count)
        fitted = by_survivor[:, block]
        if visit < count:
            gram = gram_of(matrix if by_query is None else matrix * by_query) * fitted * fitted.mT
            factors.append(factor_of(ridged(gram, RIDGE)))
        weighted = residual if by_query is None else residual * by_query
        change = solved(factors[visit % count], fitted * (weighted.mT @ matrix).mT - RIDGE * solution[:, block])
        solution[:, block] += change
        if visit + 1 < visits:
            explained = matrix @ (fitted * change)
            residual -= explained if by_query is None else explained.mul_(by_query)
        yield
    return solution


@dataclass(frozen=True)
class PeakAttention(Scorer):
    needs = ("replay", "over_context")

    def rescore(self, scores: Tensor, reader: Reader) -> Steps[None]:
        replays = yield from reader.replays()
        for index, spec in enumerate(reader.spec.layers):
            peaks = torch.cat([replay.over_context[index].gathered for replay in replays], 1).amax(1)
            scores[index, : spec.kv_heads, spec.first_visible(reader.n) :] = peaks


@dataclass(frozen=True)
class ReferenceQueries:
    """Of some KV heads of one layer, with what they get from the whole context."""

    spec: LayerSpec
    heads: list[int]
    positions: Tensor  # [head, query], counted from the context's first entry
    vectors: Tensor  # [head, query, head_dim]
    outputs: Tensor  # likewise
    normalisers: Tensor  # [head, query, 1]

    @classmethod
    def gather(
        cls, spec: LayerSpec, heads: list[int], replayed: list[tuple[Tensor, Attended]], entries: int
    ) -> "ReferenceQueries":
        """Of each replay's queries, those whose window still reaches the context's `entries`."""
        tables, index = [], upload(heads, replayed[0][0].device)
        for queries, found in replayed:
            positions = entries + torch.arange(queries.shape[2], device=queries.device).expand(queries.shape[:3])
            parts = positions, queries, found.outputs, found.normalisers[..., None]
            tables.append([part[index, :, : spec.window and spec.window - 1].flatten(1, 2) for part in parts])
        return cls(
            spec, heads, *(torch.cat(parts, 1) if len(parts) > 1 else parts[0] for parts in zip(*tables, strict=True))
        )

    def logits(self, keys: Tensor, positions: Tensor, out: Tensor) -> Tensor:
        """float32 [head, query, entry], written to `out`. Fresh memory would cost page faults."""
        spec = self.spec
        logits = attention_logits(self.vectors, keys.mT, spec.scale, spec.softcap, out=out)
        if spec.window or spec.slopes:
            logits += distance_bias(spec, self.heads, self.positions, positions)
        return logits
