"""H2O (arXiv:2306.14048): half of the budget for the newest tokens, half for the heavy hitters."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvdemo.attention.prefill import Layer
from kvdemo.strategies.parts import Policy, Scorer, Slots


@dataclass(frozen=True)
class HeavyHitters(Scorer):
    reads_received = True

    def score(self, layer: Layer) -> Tensor:
        return layer.received

    def order(self, scores: Tensor, sinks: int) -> Tensor:
        return torch.tensor(list(map(_interleave, super().order(scores, sinks).tolist())), dtype=torch.int32)


@dataclass(frozen=True)
class HeavyHittersPolicy(Policy):
    reads_attention = True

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
