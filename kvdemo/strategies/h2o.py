"""H2O (arXiv:2306.14048): half of the budget for the newest tokens, half for the heavy hitters."""

import torch
from torch import Tensor

from kvdemo.strategies.base import Rolling, Slots
from kvdemo.strategies.budget import Ranking
from kvdemo.strategies.layer import Layer
from kvdemo.strategies.registry import register


@register
class H2O(Rolling):
    name = "h2o"
    title = "H2O"
    paper = "https://arxiv.org/abs/2306.14048"
    summary = "Splits its budget between the newest tokens and those that have drawn the most attention so far."
    reads_attention = True

    def score(self, layer: Layer) -> Tensor:
        return layer.received

    def rank(self, scores: Tensor) -> Ranking:
        ranking = Ranking(scores)
        heads = [torch.tensor(_interleave(head.tolist()), dtype=torch.int32) for head in ranking.order.flatten(0, 1)]
        ranking.order = torch.stack(heads).view(scores.shape)
        return ranking

    def priority(self, slots: Slots) -> Tensor:
        return slots.total.masked_fill(slots.positions >= slots.seen - slots.limit // 2, torch.inf)


def _interleave(heaviest: list[int]) -> list[int]:
    """Order positions so that the first m are the m // 2 newest and the heaviest of the rest, for every m."""
    n = len(heaviest)
    taken = [False] * n
    untaken = (position for position in heaviest if not taken[position])
    order = []
    for m in range(1, n + 1):
        position = n - m // 2
        if m % 2 or taken[position]:
            position = next(untaken)
        taken[position] = True
        order.append(position)
    return order
