"""Fits the survivors of one chunk, in a batch of heads from any layers.

All else that a query attends to stays as it was, as one fixed term. Weights are in units of each query's whole
attention before the compression. Keys move in coordinates in which their head's queries are centred and white.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from kvdemo.parts import LOWEST_LOGIT, MIXED_BITS, LayerSpec, MixedBits, Probed, Steps, upload
from kvdemo.strategies.common.head_batches import distance_bias
from kvdemo.strategies.common.least_squares import factor_of, gram_of, ridged, solved

# A head gets STEPS of descent if its dropped entries had MUCH_DROPPED of the attention. With less, its steps are fewer
# and shorter. With more it has few survivors, so steps are cheap, and it gets up to EPOCHS passes over its queries.
STEPS, MUCH_DROPPED, EPOCHS, BATCH = 20, 0.08, 10, 128
SAMPLE = 1536  # the queries that give their covariance, and those that the rounding sees
# RMSProp's rates: for keys and biases in logits, and for values as a share of their spread.
KEY_RATE, BIAS_RATE, VALUE_RATE = 0.035, 0.3, 0.14
VARIANCE = 0.95
RIDGE = 0.02
WHITE_DAMPING, DAMPING = 0.01, 0.02  # of the queries' covariance: when it is inverted, and more when keys are rounded
SOLVED = 256  # the values that are solved for exactly: those with the most attention
ROUNDS = 6  # they are rounded in this many parts, and each later part makes up for the errors before it
# The most weights that exist at once, and the most numbers in a batch's queries. A CPU's are to fit its caches.
WEIGHTS, QUERY_NUMBERS = {"cpu": 1 << 19}, {"cpu": 1 << 23}
GPU_WEIGHTS, GPU_QUERY_NUMBERS = 1 << 27, 1 << 28
PADDING = -1e4  # the bias of a place that holds no survivor

KEYS, VALUES = cast(MixedBits, MIXED_BITS.keys), cast(MixedBits, MIXED_BITS.values)


def heads_at_once(spec: LayerSpec, queries: int, survivors: int, device: torch.device) -> int:
    numbers = QUERY_NUMBERS.get(device.type, GPU_QUERY_NUMBERS) // (queries * (spec.key_width + 2 * spec.value_width))
    return max(1, min(numbers, WEIGHTS.get(device.type, GPU_WEIGHTS) // (BATCH * survivors)))


@dataclass(frozen=True)
class Whitening:
    """Of each head's scaled queries: their mean [head, 1, head_dim], and their covariance's factor with its inverse."""

    mean: Tensor
    factor: Tensor
    inverse: Tensor

    @classmethod
    def of(cls, spec: LayerSpec, queries: Tensor) -> "Whitening":
        """Under a soft cap, a key's logit for the mean query cannot be moved into its bias, so nothing is centred."""
        by_token = queries.unflatten(1, (-1, spec.group))[:, :: max(1, queries.shape[1] // SAMPLE)]
        sample = by_token.flatten(1, 2).float() * spec.scale
        mean = sample.mean(1, keepdim=True) * (not spec.softcap)
        covariance = sample.sub_(mean).mT @ sample / sample.shape[1]
        factor = factor_of(ridged(covariance, WHITE_DAMPING * covariance.diagonal(0, 1, 2).mean(1, True) + 1e-12))
        identity = torch.eye(spec.key_width, dtype=torch.float32, device=queries.device)
        return cls(mean, factor, torch.linalg.solve_triangular(factor, identity.expand_as(factor), upper=False))


@dataclass(frozen=True)
class Head:
    """One KV head of one layer, in one chunk."""

    spec: LayerSpec
    index: int
    probed: Probed
    rows: slice  # the chunk's queries
    whitening: Whitening  # of its layer


@dataclass(frozen=True)
class Survivors:
    """A batch's, padded to one width. Each is [head, entry, …]."""

    keys: Tensor
    values: Tensor
    bias: Tensor
    positions: Tensor
    real: Tensor  # false for the padding


class ChunkFit:
    """A query is the row (its white vector, 1, −normaliser | rest, rest's share | output | position), and an entry is
    (its key in the same coordinates, bias, 1 | value, 1). One product then gives a whole logit, and another the sum of
    both the weighted values and the weights.
    """

    def __init__(self, heads: list[Head], survivors: Survivors) -> None:
        """The heads are of layers that differ at most in their scale, and have the same chunk."""
        self._spec, self._heads, self._real = heads[0].spec, [head.index for head in heads], survivors.real
        self._positions, device = survivors.positions, survivors.keys.device
        self._mean, self._factor, self._inverse = (
            torch.stack([getattr(head.whitening, name)[head.index] for head in heads])
            for name in ("mean", "factor", "inverse")
        )
        key_width, value_width = self._spec.key_width, self._spec.value_width
        self._columns = [key_width + 2, value_width + 1, value_width, 1]

        def stacked(name: str) -> Tensor:
            return torch.stack([getattr(head.probed, name)[head.index, head.rows] for head in heads])

        self._queries = survivors.keys.new_empty((*stacked("normalisers").shape, sum(self._columns)))
        vectors, rest, outputs, positions = self._queries.split(self._columns, 2)
        scales = upload([head.spec.scale for head in heads], device, torch.float32)[:, None, None]
        vectors[..., :-2] = stacked("queries").float().mul_(scales).sub_(self._mean) @ self._inverse.mT
        vectors[..., -2], vectors[..., -1] = 1, -stacked("normalisers")
        rest[..., :-1], rest[..., -1] = stacked("rest"), stacked("rest_shares").clamp(min=1e-6)
        outputs[:], positions[..., 0] = stacked("outputs"), heads[0].probed.positions[heads[0].rows]

        bias, ones = (
            (survivors.bias + self._at_mean(survivors.keys))[..., None],
            torch.ones_like(survivors.keys[..., :1]),
        )
        bias = bias.masked_fill(~self._real[..., None], PADDING)
        self._entries = torch.cat([survivors.keys @ self._factor, bias, ones, survivors.values, ones], 2)
        self._keys, self._bias = self._entries[..., :key_width], self._entries[..., key_width]
        self.values, self.keys = self._entries[..., key_width + 2 : -1], survivors.keys

    def _at_mean(self, keys: Tensor) -> Tensor:
        """[head, entry]: the logits of the mean query."""
        return (keys * self._mean).sum(2)

    @property
    def bias(self) -> Tensor:
        return self._bias - self._at_mean(self.keys)

    def _weights(self, queries: Tensor, entries: Tensor, heads: list[int], positions: Tensor) -> Tensor:
        """[head, query, entry], not yet divided by their total."""
        spec, width = self._spec, self._columns[0]
        if spec.softcap:
            capped = (queries[..., : width - 2] @ entries[..., : width - 2].mT).div_(spec.softcap).tanh_()
            logits = capped.baddbmm_(
                queries[..., width - 2 : width], entries[..., width - 2 : width].mT, beta=spec.softcap
            )
        else:
            logits = torch.bmm(queries[..., :width], entries[..., :width].mT)
        if spec.window or spec.slopes:
            logits += distance_bias(spec, heads, queries[..., -1], positions)
        return logits.clamp_(LOWEST_LOGIT, -LOWEST_LOGIT).exp_()

    def _tiles(self, queries: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The queries a few at a time, with their weights."""
        size = max(BATCH, WEIGHTS.get(queries.device.type, GPU_WEIGHTS) // self._real.numel())
        for tile in queries.tensor_split(-(-queries.shape[1] // size), 1):
            yield tile, self._weights(tile, self._entries, self._heads, self._positions)

    def _errors(self, queries: Tensor, weights: Tensor, entries: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The attention's outputs [head, query, head_dim], their distance from the targets, and the total weights."""
        _, rest, targets, _ = queries.split(self._columns, 2)
        sums = torch.baddbmm(rest, weights, entries[..., self._columns[0] :])
        outputs = sums[..., :-1] / sums[..., -1:]
        return outputs, outputs - targets, sums[..., -1:]

    def _rest_shares(self, queries: Tensor) -> Tensor:
        return queries[..., sum(self._columns[:2]) - 1]

    def descend(self) -> Steps[None]:
        """RMSProp on the squared error of the output. Queries are drawn more often the more they have lost."""
        kept = torch.cat([weights.sum(2) for _, weights in self._tiles(self._queries)], 1)
        dropped = (1 - self._rest_shares(self._queries) - kept).clamp_(min=0)
        self._chances = dropped + dropped.mean(1, keepdim=True) + 1e-9
        need = dropped.mean(1).cpu() / MUCH_DROPPED
        effort = need.clamp(max=1).sqrt()
        steps = (STEPS * effort.maximum(need**3)).clamp(max=EPOCHS * dropped.shape[1] / BATCH).round()
        yield
        if steps.any():
            yield from self._take_steps(*steps.sort(descending=True, stable=True), effort)
            self.keys = self._keys @ self._inverse

    def _take_steps(self, steps: Tensor, order: Tensor, effort: Tensor) -> Steps[None]:
        """The heads are put in the `order` of their `steps`, so that those which still go on are always the first."""
        device, (key_width, value_width) = self._entries.device, (self._spec.key_width, self._spec.value_width)
        heads, numbers = (
            [self._heads[at] for at in order.tolist()],
            torch.arange(1, int(steps[0]) + 1, dtype=torch.float32)[:, None],
        )
        paces = (1 - (numbers - 1) / steps.clamp(min=1)) * (1 - VARIANCE**numbers).sqrt() * effort[order]
        order, counts = upload(order, device), (steps >= numbers).sum(1).tolist()
        entries, positions, real = self._entries[order], self._positions[order], self._real[order]
        spread = (self.values[order].std(2) * real).sum(1) / real.sum(1)
        rates = torch.stack(
            [
                torch.full_like(spread, KEY_RATE / key_width**0.5),
                torch.full_like(spread, BIAS_RATE),
                VALUE_RATE * spread,
            ],
            1,
        )
        rates = (upload(paces, device)[..., None] * rates)[:, :, None]  # [step, head, 1, 3]

        # One variance serves each key, each bias and each value. The constant columns belong to none.
        parts = F.one_hot(torch.tensor([0] * key_width + [1, 3] + [2] * value_width + [3]))[:, :3].float()
        averaging, spreading = upload(parts / parts.sum(0), device), upload(parts.T, device)
        variances, draws = entries.new_zeros((*entries.shape[:2], 3)), self._draws(len(counts), order)
        for step, count in enumerate(counts):
            now, variance = entries[:count], variances[:count]
            queries = (
                self._queries.flatten(0, 1).index_select(0, draws[step, :count].flatten()).unflatten(0, (count, -1))
            )
            weights = self._weights(queries, now, heads[:count], positions[:count])
            outputs, errors, totals = self._errors(queries, weights, now)
            errors = torch.cat([errors, -outputs.mul_(errors).sum(2, keepdim=True)], 2).div_(totals)
            by_logit = torch.bmm(errors, now[..., key_width + 2 :].mT).mul_(weights)
            gradient = torch.cat([by_logit.mT @ queries[..., : key_width + 2], weights.mT @ errors], 2)
            variance.lerp_(gradient.square() @ averaging, 1 - VARIANCE)
            now.addcmul_((rates[step, :count] / variance.sqrt().add_(1e-20)) @ spreading, gradient, value=-1)
            if step % 5 == 4:
                yield
        self._entries[order] = entries

    def _draws(self, steps: int, order: Tensor) -> Tensor:
        """[step, head, BATCH]: rows of the flattened queries. All heads share their random numbers, so that a head's
        fit does not depend on its batch. Each step's are spread evenly.
        """
        shares = (torch.arange(BATCH) + torch.rand((steps, BATCH), generator=_seeded(), dtype=torch.float32)) / BATCH
        sums, count = self._chances[order].cumsum(1), self._chances.shape[1]
        rows = torch.searchsorted(sums, upload(shares.flatten(), sums.device) * sums[:, -1:]).clamp_(max=count - 1)
        return (rows + count * order[:, None]).unflatten(1, (steps, BATCH)).transpose(0, 1).contiguous()

    def sample(self) -> None:
        """After `descend`: keep only as many queries as the rounding needs."""
        if (count := self._queries.shape[1]) > SAMPLE:
            waits = torch.empty(count, dtype=torch.float32).exponential_(generator=_seeded())
            rows = (self._chances / upload(waits, self._chances.device)).topk(SAMPLE, sorted=False).indices
            self._queries = self._queries[torch.arange(len(rows), device=rows.device)[:, None], rows]

    def round_keys(self, bits: Tensor, centres: Tensor) -> Tensor:
        """Returns their steps. The errors go where the queries vary least."""
        covariance = self._factor @ self._factor.mT
        metric = ridged(covariance / covariance.diagonal(0, 1, 2).mean(1)[:, None, None], DAMPING)
        rounded, steps = KEYS.rounded(self.keys, bits, centres, metric)
        self.move_keys(rounded)
        return steps

    def move_keys(self, rounded: Tensor) -> None:
        """Each bias takes up the error that its key's own queries see on average."""
        width = self._spec.key_width
        sums = self._entries.new_zeros((*self._real.shape, width + 1))
        for tile, weights in self._tiles(self._queries):
            totals = weights.sum(2).add_(self._rest_shares(tile))[..., None]
            sums.baddbmm_(weights.div_(totals).square_().mT, tile[..., : width + 1])
        moved, self._attention = rounded @ self._factor, sums[..., -1].masked_fill(~self._real, -1)
        if not self._spec.softcap:
            self._bias += ((self._keys - moved) * sums[..., :-1]).sum(2) / self._attention.clamp(min=1e-20)
        self.keys, self._keys[:] = rounded, moved

    def round_values(self, bits: Tensor, centres: Tensor) -> Tensor:
        """After `round_keys`. Returns their steps. Those whose errors would weigh most are rounded first."""
        chosen = self._to_solve(0.25 ** bits.float())
        index = chosen[..., None].expand(-1, -1, self.values.shape[2])
        rounded, steps = VALUES.rounded(self.values, bits, centres)
        self.values[:] = rounded.scatter_(1, index, self.values.gather(1, index))
        exact, factor = self._solve(chosen)
        rounded, chosen_bits, chosen_steps = exact.clone(), bits.gather(1, chosen), steps.gather(1, chosen)
        size = -(-chosen.shape[1] // ROUNDS)
        for start in reversed(range(0, chosen.shape[1], size)):
            part, done = slice(start, start + size), slice(start + size, None)
            pull = factor[:, done, part].mT @ (rounded[:, done] - exact[:, done])
            aim = exact[:, part] - torch.linalg.solve_triangular(factor[:, part, part].mT, pull, upper=True)
            rounded[:, part], chosen_steps[:, part] = VALUES.rounded(aim, chosen_bits[:, part], centres)
        self.values.scatter_(1, index, rounded)
        return steps.scatter_(1, chosen, chosen_steps)

    def solve_values(self) -> None:
        """After `move_keys`, for values that are not rounded here."""
        chosen = self._to_solve(torch.ones_like(self._attention))
        self.values.scatter_(1, chosen[..., None].expand(-1, -1, self.values.shape[2]), self._solve(chosen)[0])

    def _to_solve(self, costs: Tensor) -> Tensor:
        """[head, entry]: those with the most attention, in rising order of that times their `costs`.

        A head's padding is spread evenly among them, so that its survivors too are rounded in several parts.
        """
        chosen = self._attention.topk(min(SOLVED, costs.shape[1])).indices
        chosen = chosen.gather(1, (self._attention * costs).gather(1, chosen).argsort(1))
        real = self._real.gather(1, chosen)
        among_real, among_padding = (side.cumsum(1).float() / side.sum(1, True) for side in (real, ~real))
        places = among_real.where(real, among_padding)
        return chosen.gather(1, places.argsort(dim=1, stable=True))

    def _solve(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """The `chosen` entries' values after ridge regression on what error is left, and the factor of its matrix."""
        values = self.values.take_along_dim(chosen[..., None], 1)
        gram, gradient = values.new_zeros((*chosen.shape, chosen.shape[1])), torch.zeros_like(values)
        for tile, weights in self._tiles(self._queries):
            _, errors, totals = self._errors(tile, weights, self._entries)
            weights = weights.gather(2, chosen[:, None].expand(-1, weights.shape[1], -1)).div_(totals)
            gram += gram_of(weights)
            gradient.baddbmm_(weights.mT, errors)
        factor = factor_of(ridged(gram, RIDGE))
        return values - solved(factor, gradient), factor


def _seeded() -> torch.Generator:
    return torch.Generator().manual_seed(0)
