"""AdaKV (arXiv:2407.11550): the heads of a layer compete for one budget."""

from dataclasses import dataclass

from torch import Tensor

from kvdemo.parts import (
    Allocator,
    Budget,
    Ranking,
    Recipe,
    register,
)
from kvdemo.strategies.common.wrapper import Wrapper

SAFEGUARD = 0.2  # the share of an even budget that every head is sure of


@register
class AdaKV(Wrapper):
    name = "adakv"
    title = "AdaKV"
    idea = "Keep what the last tokens read"
    paper = "https://arxiv.org/abs/2407.11550"
    summary = "Scores like SnapKV, but the heads of a layer compete for one budget, so busy heads keep more."
    lends_scores = True

    def recipe(self) -> Recipe:
        return Recipe(self.inner()[0], WithinLayers())


@dataclass(frozen=True)
class WithinLayers(Allocator):
    def counts(self, ranking: Ranking, budget: Budget) -> Tensor:
        even = budget.per_head(ranking.n)
        return ranking.within_layers(even * ranking.heads, at_least=max(1, int(SAFEGUARD * even)))
