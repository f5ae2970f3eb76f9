"""Attention matching (after arXiv:2602.16284): refit the survivors to answer as the whole context did."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvdemo.parts import KV, LOWEST_LOGIT, ModelSpec, Reader, Replay, Rewrite, Rewriter, Steps
from kvdemo.strategies.latent import refuse_latent
from kvdemo.strategies.reference_queries import TILE, ReferenceQueries

RIDGE = 0.01
MASS_RANGE = (0.05, 20.0)
# A head's survivors are solved for this many at a time, so the cost is queries × survivors, like the attention's.
BLOCK = 256
SWEEPS = 2
ROWS = 1024  # queries in one product, so that it stays in the processor's cache however long the context is
ROUNDING = 1e-5  # on the diagonal, so that float32's rounding cannot make the system indefinite


@dataclass(frozen=True)
class AttentionMatching(Rewrite):
    needs = ("replay",)
    fits = True

    def check(self, spec: ModelSpec, n: int, limit: int) -> None:
        refuse_latent(spec)

    def analyse(self, reader: Reader, observed: list[Any]) -> Steps[Rewriter]:
        return _Fitter(reader, (yield from reader.replays()))

    def working_bytes(self, spec: ModelSpec, n: int) -> int:
        """A block's shares, the queries' targets and residuals, and a tile of logits."""
        per_query = 4 * min(BLOCK, n) + 24 * max(layer.value_width for layer in spec.layers)
        queries = max(layer.group * layer.visible(n) for layer in spec.layers)
        return queries * per_query + 8 * min(TILE["cpu"], queries * n)


class _Fitter(Rewriter):
    def __init__(self, reader: Reader, replays: list[Replay]) -> None:
        self._spec, self._layers = reader.spec, reader.layers
        self._queries = [list(layer) for layer in zip(*(replay.queries for replay in replays), strict=True)]
        self.nbytes = sum(queries.nbytes for layer in self._queries for queries in layer)

    def entries(self, layer: int, keep: Tensor, bits: Tensor | None = None) -> Steps[KV]:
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

    tiles = [slice(start, start + ROWS) for start in range(0, count, ROWS)]
    blocks = [slice(start, start + BLOCK) for start in range(0, len(kept), BLOCK)]
    scratch = values.new_empty((count, min(BLOCK, len(kept))))  # holds one block

    def shares(rows: slice, block: slice) -> Tensor:
        """[query, survivor]: their weights in the unpruned attention."""
        logits = queries.logits(rows, kept[block], scratch[rows].flatten())
        return logits.sub_(normalisers[rows]).clamp_(min=LOWEST_LOGIT).exp_()

    # Each survivor's mass makes up for the attention that the dropped entries had.
    mass = (1 + (yield from _ridge(shares, tiles, blocks, 1 - kept_share))).clamp(*MASS_RANGE)

    # With those masses, the values are moved so that the attention gives its old result.
    start = values[kept]
    weighted = torch.cat([start * mass, mass], 1)
    sums = weighted.new_zeros((count, weighted.shape[1]))
    for block in blocks:
        for rows in tiles:
            sums[rows].addmm_(shares(rows, block), weighted[block])
        yield
    totals = sums[:, -1:]

    def mixture(rows: slice, block: slice) -> Tensor:
        return shares(rows, block).mul_(mass[block].T).div_(totals[rows])

    return mass[:, 0].log(), start + (yield from _ridge(mixture, tiles, blocks, target - sums[:, :-1] / totals))


def _ridge(
    matrix: Callable[[slice, slice], Tensor], tiles: list[slice], blocks: list[slice], residual: Tensor
) -> Steps[Tensor]:
    """Ridge regression of `residual` [query, d] on a `matrix` that is given by tiles of rows and blocks of columns.

    One block is solved exactly. Several are solved in turn, each on what the others leave: block Gauss–Seidel.
    A tile's products are float32; their sums and the solution are float64.
    """
    factors: dict[int, Tensor] = {}
    solution: dict[int, Tensor] = {}
    for _ in range(SWEEPS if len(blocks) > 1 else 1):
        for number, block in enumerate(blocks):
            inputs = []
            gram = gradient = residual.new_zeros((1, 1), dtype=torch.float64)
            for rows in tiles:
                inputs.append(tile := matrix(rows, block))
                gradient = gradient + tile.T @ residual[rows]
                if number not in factors:
                    gram = gram + tile.T @ tile
            if number not in factors:
                gram.diagonal().mul_(1 + ROUNDING).add_(RIDGE)
                factors[number] = torch.linalg.cholesky(gram)
                solution[number] = gram.new_zeros((len(gram), residual.shape[1]))
            change = torch.cholesky_solve(gradient - RIDGE * solution[number], factors[number])
            solution[number] += change
            for rows, tile in zip(tiles, inputs, strict=True):
                residual[rows].addmm_(tile, change.float(), alpha=-1)
            yield
    return torch.cat(list(solution.values())).float()
