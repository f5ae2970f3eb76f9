"""Attention matching (after arXiv:2602.16284): refit the survivors to answer as the whole context did."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvdemo.errors import RequestError
from kvdemo.schema.spec import ModelSpec
from kvdemo.steps import Steps
from kvdemo.strategies.parts import KV, Reader, Replay, Rewrite, Rewriter
from kvdemo.strategies.reference_queries import TILE, ReferenceQueries

RIDGE = 0.01
MASS_RANGE = (0.05, 20.0)
# A head's survivors are solved for this many at a time, so the cost is queries × survivors, like the attention's.
BLOCK = 256
SWEEPS = 2


@dataclass(frozen=True)
class AttentionMatching(Rewrite):
    replays = True
    fits = True

    def check(self, spec: ModelSpec, n: int, limit: int) -> None:
        if any(layer.latent for layer in spec.layers):
            raise RequestError(
                "It refits values apart from their keys, and this model's latent attention stores one vector "
                "for both. Choose another strategy."
            )

    def analyse(self, reader: Reader) -> Steps[Rewriter]:
        return _Fitter(reader, (yield from reader.replays()))

    def working_bytes(self, spec: ModelSpec, n: int) -> int:
        """A block's shares in float32 and float64, the queries' targets and residuals, and a tile of logits."""
        per_query = 16 * min(BLOCK, n) + 40 * max(layer.value_width for layer in spec.layers)
        queries = max(layer.group * layer.visible(n) for layer in spec.layers)
        return queries * per_query + 8 * min(TILE["cpu"], queries * n)


class _Fitter:
    def __init__(self, reader: Reader, replays: list[Replay]) -> None:
        self._spec, self._layers = reader.spec, reader.layers
        self._queries = [list(layer) for layer in zip(*(replay.queries for replay in replays), strict=True)]
        self.nbytes = sum(queries.nbytes for layer in self._queries for queries in layer)
        self.details: dict[str, Any] = {}

    def entries(self, layer: int, keep: Tensor) -> Steps[KV]:
        full = self._layers[layer]
        values = full.values.clone()
        bias = torch.zeros(keep.shape, device=values.device)
        for head, mask in enumerate(keep):
            if mask.any() and not mask.all():
                kept = mask.nonzero()[:, 0].to(values.device)
                queries = ReferenceQueries.gather(self._spec.layers[layer], head, self._queries[layer], full.keys[head])
                bias[head, kept], fitted = yield from fit(queries, full.values[head].float(), kept)
                values[head, kept] = fitted.to(values.dtype)
        return KV(full.keys, values, bias)


def fit(queries: ReferenceQueries, values: Tensor, kept: Tensor) -> Steps[tuple[Tensor, Tensor]]:
    """One head's log masses [kept] and values [kept, width], given all its `values` [entry, width]."""
    count = len(queries.vectors)
    normalisers, kept_share = values.new_empty((2, count, 1))
    target = values.new_empty((count, values.shape[1]))
    for rows, logits in queries.tiles():
        peak = logits.amax(1, keepdim=True)
        weights = logits.sub_(peak).exp_()
        total = weights.sum(1, keepdim=True)
        normalisers[rows], target[rows] = peak + total.log(), weights @ values / total
        kept_share[rows] = weights.index_select(1, kept).sum(1, keepdim=True) / total
        yield

    def shares(block: slice) -> Tensor:
        """[query, survivor]: their weights in the unpruned attention."""
        return queries.logits(slice(None), kept[block]).sub_(normalisers).exp_().double()

    # Each survivor's mass makes up for the attention that the dropped entries had.
    blocks = [slice(start, start + BLOCK) for start in range(0, len(kept), BLOCK)]
    mass = (1 + (yield from _ridge(shares, blocks, 1 - kept_share.double()))).clamp(*MASS_RANGE)

    # With those masses, the values are moved so that the attention gives its old result.
    start = values[kept].double()
    weighted = torch.cat([start * mass, mass], 1)
    sums = weighted.new_zeros((count, weighted.shape[1]))
    for block in blocks:
        sums.addmm_(shares(block), weighted[block])
        yield
    totals = sums[:, -1:].clamp(min=1e-300)

    def mixture(block: slice) -> Tensor:
        return shares(block).mul_(mass[block].T).div_(totals)

    return mass[:, 0].log().float(), start + (yield from _ridge(mixture, blocks, target - sums[:, :-1] / totals))


def _ridge(columns: Callable[[slice], Tensor], blocks: list[slice], residual: Tensor) -> Steps[Tensor]:
    """Ridge regression of `residual` [query, d] on a matrix that `columns` gives block by block.

    One block is solved exactly. Several are solved in turn, each on what the others leave: block Gauss–Seidel.
    """
    factors: dict[int, Tensor] = {}
    solution: dict[int, Tensor] = {}
    for _ in range(SWEEPS if len(blocks) > 1 else 1):
        for number, block in enumerate(blocks):
            inputs = columns(block)
            if number not in factors:
                gram = inputs.T @ inputs
                gram.diagonal().add_(RIDGE)
                factors[number] = torch.linalg.cholesky(gram)
                solution[number] = residual.new_zeros((len(gram), residual.shape[1]))
                yield
            change = torch.cholesky_solve(inputs.T @ residual - RIDGE * solution[number], factors[number])
            solution[number] += change
            residual.addmm_(inputs, change, alpha=-1)
            del inputs  # before the next is made
            yield
    return torch.cat(list(solution.values()))
