"""Fits the survivors of one chunk of one head. All else that a query attends to stays as it was, as one fixed term."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from kvdemo.parts import LOWEST_LOGIT, MIXED_BITS, LayerSpec, MixedBits, Probed, Steps, attention_logits, head_mask

STEPS, BATCH = 40, 256
# Adam's rates: for keys and biases in logits, and for values as a share of their spread.
KEY_RATE, BIAS_RATE, VALUE_RATE = 0.04, 0.1, 0.03
MOMENTUM, VARIANCE = 0.8, 0.95
# If the dropped entries had less than this share of the attention, the descent is shorter and slower in proportion.
MUCH_DROPPED = 0.08
RIDGE = 0.05
SOLVED = 256  # the values that are solved for exactly: those with the most attention
ROUNDS = 4  # they are rounded in this many parts, and each later part makes up for the errors before it
ROWS = 1024  # queries at a time, so that their weights stay in the processor's cache
KEYS, VALUES = cast(MixedBits, MIXED_BITS.keys), cast(MixedBits, MIXED_BITS.values)


@dataclass(frozen=True)
class Queries:
    """Some of one head's. Vectors and outputs are [query, width], and normalisers [query, 1]."""

    spec: LayerSpec
    head: int
    vectors: Tensor
    outputs: Tensor
    normalisers: Tensor
    positions: Tensor

    @classmethod
    def of(cls, probed: Probed, spec: LayerSpec, head: int, rows: Tensor) -> "Queries":
        vectors, outputs = (part[head].index_select(0, rows).float() for part in (probed.queries, probed.outputs))
        return cls(spec, head, vectors, outputs, probed.normalisers[head, rows, None], probed.positions[rows])

    def shares(self, rows: Tensor | slice, keys: Tensor, positions: Tensor, bias: Tensor | None = None) -> Tensor:
        """[query, entry]: their weights, in units of each query's whole attention before the compression."""
        spec = self.spec
        logits = attention_logits(self.vectors[None, rows], keys[None].mT, spec.scale, spec.softcap)[0]
        if spec.window or spec.slopes:
            logits += head_mask(spec, self.head, self.positions[rows], positions)
        if bias is not None:
            logits += bias
        return logits.sub_(self.normalisers[rows]).clamp_(LOWEST_LOGIT, -LOWEST_LOGIT).exp_()

    @property
    def tiles(self) -> list[slice]:
        return [slice(start, start + ROWS) for start in range(0, len(self.vectors), ROWS)]


class ChunkFit:
    def __init__(self, queries: Queries, positions: Tensor, keys: Tensor, values: Tensor, kept: Tensor) -> None:
        """Of the chunk's entries, those in the mask `kept` stay."""
        self._queries, self._positions = queries, positions[kept]
        self.keys, self.values, self.bias = keys[kept], values[kept], keys.new_zeros(len(self._positions))
        summed = torch.cat([values, torch.ones_like(values[:, :1]), ~kept[:, None]], 1)
        sums = torch.cat([queries.shares(rows, keys, positions) @ summed for rows in queries.tiles])
        # What each query gets from outside the chunk: a sum of weighted values, and the sum of those weights.
        self._rest, self._rest_share = queries.outputs - sums[:, :-2], (1 - sums[:, -2:-1]).clamp(min=1e-6)
        self._effort = min(1.0, float(sums[:, -1].mean()) / MUCH_DROPPED)
        self._spread = values.std(1).median()

    def _attend(self, rows: Tensor | slice) -> tuple[Tensor, Tensor]:
        """The survivors' weights [query, entry] and the attention's output, as they now are."""
        weights = self._queries.shares(rows, self.keys, self._positions, self.bias)
        total = weights.sum(1, keepdim=True).add_(self._rest_share[rows])
        return weights.div_(total), torch.addmm(self._rest[rows] / total, weights, self.values)

    def descend(self) -> Steps[None]:
        """Adam on the squared error of the output. Keys move in coordinates in which the queries are white."""
        queries, (count, width), effort = self._queries, self.keys.shape, self._effort**0.5
        if not (steps := round(STEPS * effort)):
            return
        scaled = queries.vectors * queries.spec.scale
        mean = scaled.mean(0)
        variances, axes = torch.linalg.eigh((scaled - mean).T @ (scaled - mean) / len(scaled))
        whiten = axes * (variances.clamp(min=0) + 0.01 * variances.mean() + 1e-12).rsqrt()
        features = (scaled - mean) @ whiten
        sizes = [width, 1, self.values.shape[1]]
        rates = self.keys.new_tensor([KEY_RATE / width**0.5, BIAS_RATE, VALUE_RATE * float(self._spread)]) * effort
        # One variance serves each key, each bias and each value.
        parts = torch.block_diag(*(self.keys.new_ones((size, 1)) for size in sizes))
        momentum, variance = self.keys.new_zeros((count, sum(sizes))), self.keys.new_zeros((count, 3))
        draws = torch.randint(len(scaled), (steps, BATCH), generator=torch.Generator().manual_seed(0))
        for step, rows in enumerate(draws.to(scaled.device), 1):
            weights, outputs = self._attend(rows)
            error = outputs - queries.outputs[rows]
            by_logit = (error @ self.values.T).sub_((error * outputs).sum(1, keepdim=True)).mul_(weights).T
            gradient = torch.cat([by_logit @ features[rows], by_logit.sum(1, keepdim=True), weights.T @ error], 1)
            momentum.lerp_(gradient, 1 - MOMENTUM)
            variance.lerp_(gradient.square_() @ parts / parts.sum(0), 1 - VARIANCE)
            pace = (1 - (step - 1) / steps) * (1 - VARIANCE**step) ** 0.5 / (1 - MOMENTUM**step)
            keys, bias, values = (momentum * (pace * rates / (variance.sqrt() + 1e-20) @ parts.T)).split(sizes, 1)
            keys = keys @ whiten.T
            self.keys -= keys
            self.bias += keys @ mean - bias[:, 0]
            self.values -= values
            if step % 10 == 0:
                yield

    def round_keys(self, bits: Tensor, centre: Tensor) -> Tensor:
        """Returns their steps. Each bias takes up the error that its key's own queries see on average."""
        queries, sums, totals = self._queries, torch.zeros_like(self.keys), torch.zeros_like(self.bias)
        for rows in queries.tiles:
            squares = self._attend(rows)[0].square_()
            sums.addmm_(squares.T, queries.vectors[rows])
            totals += squares.sum(0)
        rounded, steps = KEYS.rounded(self.keys, bits, centre)
        if not queries.spec.softcap:
            self.bias += queries.spec.scale * ((self.keys - rounded) * sums).sum(1) / totals.clamp(min=1e-20)
        self.keys, self._attention = rounded, totals
        return steps

    def round_values(self, bits: Tensor, centre: Tensor) -> Tensor:
        """After `round_keys`. Returns their steps. Those whose errors would weigh most are rounded first."""
        solved = self._attention.topk(min(SOLVED, len(bits))).indices
        solved = solved[(self._attention[solved] * 0.25 ** bits[solved]).argsort(descending=True)]
        unrounded = self.values[solved]
        self.values, steps = VALUES.rounded(self.values, bits, centre)
        self.values[solved] = unrounded
        gram, done = self._solve(solved), 0
        for part in solved.tensor_split(min(ROUNDS, len(solved))):
            rounded, steps[part] = VALUES.rounded(self.values[part], bits[part], centre)
            own, later = slice(done, done + len(part)), slice(done + len(part), None)
            errors = gram[later, own] @ (rounded - self.values[part]).double()
            self.values[solved[later]] -= torch.linalg.solve(gram[later, later], errors).float()
            self.values[part], done = rounded, own.stop
        return steps

    def solve_values(self) -> None:
        attention = torch.stack([self._attend(rows)[0].square_().sum(0) for rows in self._queries.tiles]).sum(0)
        self._solve(attention.topk(min(SOLVED, len(attention))).indices)

    def _solve(self, entries: Tensor) -> Tensor:
        """Move these entries' values by ridge regression on what error is left, and return its Gram matrix."""
        gram = gradient = self.values.new_zeros((1, 1), dtype=torch.float64)
        for rows in self._queries.tiles:
            weights, outputs = self._attend(rows)
            weights = weights.index_select(1, entries)
            gram, gradient = gram + weights.T @ weights, gradient + weights.T @ (self._queries.outputs[rows] - outputs)
        gram.diagonal().mul_(1 + 1e-5).add_(RIDGE)
        self.values[entries] += torch.linalg.solve(gram, gradient).float()
        return gram
