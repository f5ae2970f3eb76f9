"""PyramidKV (arXiv:2406.02069): SnapKV's scores under a budget that falls with depth."""

import torch
from torch import Tensor

from kvdemo.strategies.budget import Budget, Ranking
from kvdemo.strategies.registry import register
from kvdemo.strategies.snapkv import SnapKV

STEEPNESS = 20  # the mean budget over the top layer's


@register
class PyramidKV(SnapKV):
    name = "pyramidkv"
    title = "PyramidKV"
    paper = "https://arxiv.org/abs/2406.02069"
    summary = "Scores like SnapKV, but gives early layers more room than late ones when the context is long enough."

    def counts(self, ranking: Ranking, budget: Budget) -> Tensor:
        n, layers = ranking.n, ranking.layers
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
