"""PyramidKV (arXiv:2406.02069): a budget that falls with depth, and never below the scorer's window."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvdemo.parts import (
    Allocator,
    Budget,
    Ranking,
    Recipe,
    register,
)
from kvdemo.strategies.snapkv import SnapKV

STEEPNESS = 20  # the mean budget over the top layer's


@register
class PyramidKV(SnapKV):
    name = "pyramidkv"
    title = "PyramidKV"
    idea = "Keep what the last tokens read"
    paper = "https://arxiv.org/abs/2406.02069"
    summary = "Scores like SnapKV, but gives early layers more room than late ones when the context is long enough."

    def recipe(self) -> Recipe:
        return Recipe(self.votes(), Pyramid(self.window))


@dataclass(frozen=True)
class Pyramid(Allocator):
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
