"""H2O (arXiv:2306.14048): half of the budget for the newest tokens, half for the heavy hitters."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvdemo.parts import (
    Layer,
    Policy,
    Recipe,
    Scorer,
    Slots,
    register,
)
from kvdemo.strategies.common.bases import Rolling
from kvdemo.strategies.common.interleaving import interleave


@register
class H2O(Rolling):
    name = "h2o"
    title = "H2O"
    idea = "Keep what the whole text reads"
    paper = "https://arxiv.org/abs/2306.14048"
    summary = "Splits its budget between the newest tokens and those that have drawn the most attention so far."

    def recipe(self) -> Recipe:
        return Recipe(HeavyHitters(), policy=self.rolling(HeavyHittersPolicy()))


@dataclass(frozen=True)
class HeavyHitters(Scorer):
    needs = ("received",)

    def score(self, layer: Layer) -> Tensor:
        return layer.received

    def order(self, scores: Tensor, sinks: int) -> Tensor:
        newest, heaviest = range(scores.shape[1])[::-1], super().order(scores, sinks).tolist()
        return torch.tensor([interleave(newest, head) for head in heaviest], dtype=torch.int32)


@dataclass(frozen=True)
class HeavyHittersPolicy(Policy):
    reads_attention = True

    def priority(self, slots: Slots) -> Tensor:
        return slots.total.masked_fill(slots.positions >= slots.seen - slots.limit // 2, torch.inf)
