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
    head_mask,
    register,
)
from kvdemo.strategies.common.allocators import AcrossLayers
from kvdemo.strategies.common.latent import refuse_latent
from kvdemo.strategies.common.least_squares import gram_of, ridged

RIDGE = 0.01
MASS_RANGE = (0.05, 20.0)
# A head's survivors are solved for this many at a time, so the cost is queries × survivors, like the attention's.
BLOCK = 256
SWEEPS = 2
HELD = 1 << 24  # shares that are kept for the later passes, and not computed again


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
        for head, mask in enumerate(keep):
            if mask.any() and not mask.all():
                kept = mask.nonzero()[:, 0].to(values.device)
                queries = ReferenceQueries.gather(self._spec.layers[layer], head, self._replayed[layer], len(mask))
                bias[head, kept], fitted = yield from fit(Shares(queries, full.keys[head], kept), values[head, kept])
                values[head, kept] = fitted.to(values.dtype)
        return KV(full.keys, values, bias)


class Shares:
    """The survivors' weights [query, survivor] in the unpruned attention, in blocks of survivors.

    The first blocks are computed once and held. The others take turns in the last place.
    """

    def __init__(self, queries: "ReferenceQueries", keys: Tensor, kept: Tensor) -> None:
        self.queries, self._keys, self._kept = queries, keys[kept], kept
        self.blocks = [slice(start, start + BLOCK) for start in range(0, len(kept), BLOCK)]
        size = len(queries.vectors) * min(BLOCK, len(kept))
        self._places = [queries.outputs.new_empty(size) for _ in self.blocks[: max(1, HELD // size)]]
        self._held: dict[int, int] = {}  # the block in each place

    def block(self, number: int) -> Tensor:
        queries, block, place = self.queries, self.blocks[number], min(number, len(self._places) - 1)
        keys, count = self._keys[block], len(queries.vectors)
        shares = self._places[place][: count * len(keys)].view(count, -1)
        if self._held.get(place) != number:
            queries.logits(keys, self._kept[block], shares).sub_(queries.normalisers).clamp_(min=LOWEST_LOGIT).exp_()
            self._held[place] = number
        return shares

    def times(self, matrix: Tensor) -> Steps[Tensor]:
        """By a matrix [survivor, x]."""
        sums = matrix.new_zeros((len(self.queries.vectors), matrix.shape[1]))
        for number, block in enumerate(self.blocks):
            sums.addmm_(self.block(number), matrix[block])
            yield
        return sums


def fit(shares: Shares, values: Tensor) -> Steps[tuple[Tensor, Tensor]]:
    """One head's log masses [survivor] and values [survivor, head_dim]."""
    start, target = values.float(), shares.queries.outputs
    ones = torch.ones_like(start[:, :1])

    # Each survivor's mass makes up for the attention that the dropped entries had.
    dropped = 1 - (yield from shares.times(ones))
    mass = (1 + (yield from _ridge(shares, None, ones, dropped))).clamp(*MASS_RANGE)

    # With those masses, the values are moved so that the attention gives its old result.
    sums = yield from shares.times(torch.cat([start * mass, mass], 1))
    scales = 1 / sums[:, -1:]
    outputs = sums[:, :-1] * scales
    return mass[:, 0].log(), start + (yield from _ridge(shares, scales, mass, target - outputs))


def _ridge(shares: Shares, by_query: Tensor | None, by_survivor: Tensor, residual: Tensor) -> Steps[Tensor]:
    """Ridge regression of `residual` [query, d] on the shares, times factors [query, 1] and [survivor, 1].

    One block is solved exactly. Several are solved in turn, each on what the others leave: block Gauss–Seidel.
    """
    factors, solution, count = (
        list[Tensor](),
        residual.new_zeros((len(by_survivor), residual.shape[1])),
        len(shares.blocks),
    )
    visits = count * SWEEPS if count > 1 else 1
    for visit in range(visits):
        block, matrix = shares.blocks[visit % count], shares.block(visit % count)
        fitted = by_survivor[block]
        if visit < count:
            gram = gram_of(matrix if by_query is None else matrix * by_query) * fitted * fitted.T
            factors.append(torch.linalg.cholesky(ridged(gram, RIDGE)))
        gradient = (
            fitted * ((residual if by_query is None else residual * by_query).T @ matrix).T - RIDGE * solution[block]
        )
        change = torch.cholesky_solve(gradient, factors[visit % count])
        solution[block] += change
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
            scores[index, : spec.kv_heads, spec.first_visible(reader.n) :] = peaks.cpu()


@dataclass(frozen=True)
class ReferenceQueries:
    """Of one KV head, with what they get from the whole context."""

    spec: LayerSpec
    head: int
    positions: Tensor  # [query], counted from the context's first entry
    vectors: Tensor  # [query, head_dim]
    outputs: Tensor  # [query, head_dim]
    normalisers: Tensor  # [query, 1]

    @classmethod
    def gather(
        cls, spec: LayerSpec, head: int, replayed: list[tuple[Tensor, Attended]], entries: int
    ) -> "ReferenceQueries":
        """Of each replay's queries, those whose window still reaches the context's `entries`."""
        tables = []
        for queries, found in replayed:
            positions = entries + torch.arange(queries.shape[2], device=queries.device).expand(queries.shape[:3])
            parts = positions, queries, found.outputs, found.normalisers[..., None]
            tables.append([part[head, :, : spec.window and spec.window - 1].flatten(0, 1) for part in parts])
        return cls(spec, head, *map(torch.cat, zip(*tables, strict=True)))

    def logits(self, keys: Tensor, positions: Tensor, out: Tensor) -> Tensor:
        """float32 [query, entry], written to `out`. Fresh memory would cost page faults."""
        spec = self.spec
        logits = attention_logits(self.vectors[None], keys[None].mT, spec.scale, spec.softcap, out=out[None])[0]
        if spec.window or spec.slopes:
            logits += head_mask(spec, self.head, self.positions, positions)
        return logits
