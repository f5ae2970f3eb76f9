"""Allocators under which heads or layers keep different numbers of entries. PrefixKV's are in prefixkv.py."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvdemo.parts import Allocator, Budget, MixedBits, Ranking, round_down

SAFEGUARD = 0.2  # the share of an even budget that AdaKV makes every head sure of
STEEPNESS = 20  # PyramidKV's mean budget over its top layer's
# The odds that an entry has one more bit, against those that it has the one before. Spending a bit wherever the score
# doubles, which evens out the errors, gives this factor on real text. In this form, a size follows from counts alone.
ODDS_PER_BIT = 0.53


@dataclass(frozen=True)
class WithinLayers(Allocator):
    """AdaKV (arXiv:2407.11550): the heads of a layer compete for one budget."""

    def counts(self, ranking: Ranking, budget: Budget) -> Tensor:
        even = budget.per_head(ranking.n)
        return ranking.within_layers(even * ranking.heads, at_least=max(1, int(SAFEGUARD * even)))


@dataclass(frozen=True)
class AcrossLayers(Allocator):
    """All heads of all layers compete for one budget, as in KVzip."""

    steps_per_entry = 16

    def counts(self, ranking: Ranking, budget: Budget) -> Tensor:
        heads = len(ranking.layers) * ranking.heads
        if budget.entries is not None:
            return ranking.across_layers(heads * budget.per_head(ranking.n))
        return ranking.across_layers(heads * ranking.n - round_down(heads * ranking.n * budget.ratio))


@dataclass(frozen=True)
class WithBits(AcrossLayers):
    """The better an entry's place, the more bits it gets. The more entries stay, the more bits they all get."""

    def planes(self, budget: Budget, n: int) -> list[Budget]:
        removed = budget.share_removed(n) if budget.entries else budget.ratio
        odds = [(1 - removed) * ODDS_PER_BIT**extra for extra in range(1, len(MixedBits.bits))]
        return [budget] * MixedBits.bits[0] + [Budget(removed / (removed + kept)) for kept in odds]


@dataclass(frozen=True)
class Pyramid(Allocator):
    """PyramidKV (arXiv:2406.02069): a budget that falls with depth, and never below the scorer's `window`."""

    window: int

    def counts(self, ranking: Ranking, budget: Budget) -> Tensor:
        n, layers = ranking.n, len(ranking.layers)
        mean = n * (1 - budget.ratio) if budget.entries is None else budget.per_head(n)
        top = mean / STEEPNESS
        bottom = 2 * mean - top
        if bottom >= n - self.window:
            bottom = n - self.window
            top = 2 * mean - bottom
        if layers == 1 or not bottom >= top >= self.window:
            return ranking.evenly(max(1, round(mean)))
        slope = (bottom - top) / (layers - 1)
        return torch.tensor([[round(bottom - layer * slope)] * ranking.heads for layer in range(layers)])
