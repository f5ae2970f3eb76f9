"""Fits the survivors of one chunk of one head. All else that a query attends to stays as it was, as one fixed term."""

from dataclasses import dataclass, replace
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from kvdemo.parts import (
    KV,
    LOWEST_LOGIT,
    MIXED_BITS,
    LayerSpec,
    MixedBits,
    Probed,
    Steps,
    attend,
    attention_logits,
    head_mask,
)
from kvdemo.strategies.common.least_squares import gram_of, ridged

# A head gets STEPS of descent if its dropped entries had MUCH_DROPPED of the attention. With less, its steps are fewer
# and shorter. With more it has few survivors, so steps are cheap, and it gets up to EPOCHS passes over its queries.
STEPS, MUCH_DROPPED, EPOCHS, BATCH = 22, 0.08, 10, 128
PAIRS, FEWEST_ROWS = 500_000, 1536  # the rounding sees a sample of the queries, for about so many weights
# RMSProp's rates: for keys and biases in logits, and for values as a share of their spread.
KEY_RATE, BIAS_RATE, VALUE_RATE = 0.04, 0.3, 0.09
VARIANCE = 0.95
RIDGE = 0.02
DAMPING = 0.03  # of the queries' covariance, when keys are rounded
SOLVED = 256  # the values that are solved for exactly: those with the most attention
ROUNDS = 6  # they are rounded in this many parts, and each later part makes up for the errors before it
ROWS = 2048  # queries at a time, so that their weights stay in the processor's cache
KEYS, VALUES = cast(MixedBits, MIXED_BITS.keys), cast(MixedBits, MIXED_BITS.values)


@dataclass(frozen=True)
class Queries:
    """Some of one head's, with what each gets from outside the chunk.

    Weights are in units of each query's whole attention before the compression.
    """

    spec: LayerSpec  # of that head alone
    vectors: Tensor  # [query, head_dim]
    outputs: Tensor  # likewise: the targets
    normalisers: Tensor  # [query, 1]
    positions: Tensor  # [query]
    rest: Tensor  # [query, head_dim]: a sum of weighted values
    rest_share: Tensor  # [query, 1]: the sum of those weights

    def split(self, size: int, rows: Tensor | None = None) -> list["Queries"]:
        """All of them or those in `rows`, `size` at a time."""
        tensors = self.vectors, self.outputs, self.normalisers, self.positions, self.rest, self.rest_share
        parts = ((tensor if rows is None else tensor.index_select(0, rows)).split(size) for tensor in tensors)
        return [Queries(self.spec, *fields) for fields in zip(*parts, strict=True)]


def queries_of(
    probed: Probed, spec: LayerSpec, head: int, rows: Tensor, chunk: KV, positions: Tensor, kept: Tensor
) -> Steps[tuple[Queries, Tensor]]:
    """For a `chunk` of one head at `positions`. With them comes each one's share of attention that is not `kept`."""
    spec = replace(spec, kv_heads=1, group=1, slopes=spec.slopes and (spec.slopes[head],), sink_logits=None)
    vectors, outputs = (part[head].index_select(0, rows).float() for part in (probed.queries, probed.outputs))
    normalisers, asking = probed.normalisers[head, rows, None], probed.positions[rows]
    summed = torch.cat([chunk.values, ~kept[None, :, None]], 2)
    found = yield from attend(spec, vectors[None, None], chunk.keys, summed, asking, positions, bias=chunk.bias)
    share = (found.normalisers[0, 0, :, None] - normalisers).clamp(max=-LOWEST_LOGIT).exp()
    sums = found.outputs[0, 0] * share
    rest = outputs - sums[:, :-1], (1 - share).clamp(min=1e-6)
    return Queries(spec, vectors, outputs, normalisers, asking, *rest), sums[:, -1]


class ChunkFit:
    def __init__(self, queries: Queries, dropped: Tensor, positions: Tensor, chunk: KV, kept: Tensor) -> None:
        """Of the chunk's entries, those in the mask `kept` stay. The others had `dropped` of the attention."""
        self._queries, self._positions = queries, positions[kept]
        keys, values = chunk.keys[0], chunk.values[0]
        # Queries are drawn more often the more they have lost.
        self._chances, self._draw = (dropped + dropped.mean()).cpu() + 1e-9, torch.Generator().manual_seed(0)
        count = min(len(dropped), max(FEWEST_ROWS, PAIRS // len(self._positions)))
        rows = torch.multinomial(self._chances, count, generator=self._draw).to(keys.device)
        self._tiles = queries.split(ROWS if keys.is_cpu else count, rows)
        self.keys, self.values, self.bias = keys[kept], values[kept], keys.new_zeros(len(self._positions))
        if chunk.bias is not None:
            self.bias = chunk.bias[0, kept]
        self._need = float(dropped.mean()) / MUCH_DROPPED
        self._spread = values.std(1).median()

    def _weights(self, queries: Queries) -> tuple[Tensor, Tensor]:
        """The survivors' weights [query, entry] as they now are, and the total that they were divided by."""
        spec = queries.spec
        logits = attention_logits(queries.vectors[None], self.keys[None].mT, spec.scale, spec.softcap)[0]
        if spec.window or spec.slopes:
            logits += head_mask(spec, 0, queries.positions, self._positions)
        weights = logits.add_(self.bias).sub_(queries.normalisers).clamp_(LOWEST_LOGIT, -LOWEST_LOGIT).exp_()
        total = weights.sum(1, keepdim=True).add_(queries.rest_share)
        return weights.div_(total), total

    def _attend(self, queries: Queries) -> tuple[Tensor, Tensor]:
        """Those weights, and the attention's output."""
        weights, total = self._weights(queries)
        return weights, (queries.rest / total).addmm_(weights, self.values)

    def descend(self) -> Steps[None]:
        """RMSProp on the squared error of the output. Keys move in coordinates in which the queries are white."""
        queries, (count, head_dim), effort = self._queries, self.keys.shape, min(1.0, self._need) ** 0.5
        wanted = STEPS * max(effort, self._need**3)
        if not (steps := round(min(wanted, EPOCHS * len(queries.vectors) / BATCH))):
            return
        scaled = queries.vectors * queries.spec.scale
        mean = scaled.mean(0)
        variances, axes = torch.linalg.eigh(((scaled - mean).T @ (scaled - mean) / len(scaled)).cpu())  # MPS has none
        whiten = (axes * (variances.clamp(min=0) + 0.01 * variances.mean() + 1e-12).rsqrt()).to(mean.device)
        features = F.pad((scaled - mean) @ whiten, (0, 1), value=1.0)  # the last is the bias's
        sizes = [head_dim, 1, self.values.shape[1]]
        rates = self.keys.new_tensor([KEY_RATE / head_dim**0.5, BIAS_RATE, VALUE_RATE * float(self._spread)]) * effort
        # One variance serves each key, each bias and each value.
        parts = torch.block_diag(*(self.keys.new_ones((size, 1)) for size in sizes))
        averaging, spreading = parts / parts.sum(0), (parts * rates).T
        move, variance = self.keys.new_empty((count, sum(sizes))), self.keys.new_zeros((count, 3))
        key_move, bias_move, value_move = move[:, :head_dim], move[:, : head_dim + 1], move[:, head_dim + 1 :]
        to_bias = F.pad(-mean @ whiten, (0, 1), value=1.0)  # a key's move leaves the mean query's logit as it was
        draws = torch.multinomial(self._chances, steps * BATCH, replacement=True, generator=self._draw).to(mean.device)
        batches = zip(queries.split(BATCH, draws), features.index_select(0, draws).split(BATCH), strict=True)
        for step, (batch, own_features) in enumerate(batches, 1):
            weights, outputs = self._attend(batch)
            error = outputs - batch.outputs
            by_logit = (error @ self.values.T).sub_(outputs.mul_(error).sum(1, keepdim=True)).mul_(weights)
            gradient = torch.cat([by_logit.T @ own_features, weights.T @ error], 1)
            variance.addmm_(gradient.square(), averaging, beta=VARIANCE, alpha=1 - VARIANCE)
            pace = (1 - (step - 1) / steps) * (1 - VARIANCE**step) ** 0.5
            torch.mm(variance.sqrt().add_(1e-20).reciprocal_(), spreading, out=move).mul_(gradient)
            self.keys.addmm_(key_move, whiten.T, alpha=-pace)
            self.bias.addmv_(bias_move, to_bias, alpha=-pace)
            self.values.sub_(value_move, alpha=pace)
            if step % 10 == 0:
                yield

    def round_keys(self, bits: Tensor, centre: Tensor) -> Tensor:
        """Returns their steps. The errors go where the queries vary least."""
        spread = self._queries.vectors - self._queries.vectors.mean(0)
        covariance = spread.T @ spread
        metric = ridged(covariance / covariance.diagonal().mean().clamp(min=1e-20), DAMPING)
        rounded, steps = KEYS.rounded(self.keys, bits, centre, metric)
        self.move_keys(rounded)
        return steps

    def move_keys(self, rounded: Tensor) -> None:
        """Each bias takes up the error that its key's own queries see on average."""
        queries, sums, totals = self._queries, torch.zeros_like(self.keys), torch.zeros_like(self.bias)
        for tile in self._tiles:
            squares = self._weights(tile)[0].square_()
            sums.addmm_(squares.T, tile.vectors)
            totals += squares.sum(0)
        if not queries.spec.softcap:
            self.bias += queries.spec.scale * ((self.keys - rounded) * sums).sum(1) / totals.clamp(min=1e-20)
        self.keys, self._attention = rounded, totals

    def round_values(self, bits: Tensor, centre: Tensor) -> Tensor:
        """After `round_keys`. Returns their steps. Those whose errors would weigh most are rounded first."""
        solved = self._attention.topk(min(SOLVED, len(bits))).indices
        solved = solved[(self._attention[solved] * 0.25 ** bits[solved].float()).argsort(descending=True)]
        unrounded = self.values[solved]
        self.values, steps = VALUES.rounded(self.values, bits, centre)
        self.values[solved] = unrounded
        gram, done = self._solve(solved), 0
        for part in solved.tensor_split(min(ROUNDS, len(solved))):
            rounded, steps[part] = VALUES.rounded(self.values[part], bits[part], centre)
            current, later = slice(done, done + len(part)), slice(done + len(part), None)
            errors = gram[later, current] @ (rounded - self.values[part])
            self.values[solved[later]] -= torch.linalg.solve(gram[later, later], errors)
            self.values[part], done = rounded, current.stop
        return steps

    def solve_values(self) -> None:
        attention = torch.stack([self._weights(tile)[0].square_().sum(0) for tile in self._tiles]).sum(0)
        self._solve(attention.topk(min(SOLVED, len(attention))).indices)

    def _solve(self, entries: Tensor) -> Tensor:
        """Move these entries' values by ridge regression on what error is left, and return its Gram matrix."""
        gram, gradient = self.values.new_zeros((len(entries), len(entries))), torch.zeros_like(self.values[entries])
        for tile in self._tiles:
            weights, outputs = self._attend(tile)
            weights = weights.gather(1, entries.expand(len(weights), -1))
            gram += gram_of(weights)
            gradient.addmm_(weights.T, tile.outputs - outputs)
        self.values[entries] += torch.linalg.solve(ridged(gram, RIDGE), gradient)
        return gram
