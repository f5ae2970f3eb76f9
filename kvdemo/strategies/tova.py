"""TOVA (arXiv:2401.06104). All heads of a layer keep the same positions."""

from dataclasses import dataclass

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


@register
class TOVA(Rolling):
    name = "tova"
    title = "TOVA"
    idea = "Keep what the last tokens read"
    paper = "https://arxiv.org/abs/2401.06104"
    summary = "Drops whatever the newest token attends to least."

    def recipe(self) -> Recipe:
        return Recipe(LatestAttention(newest=1), policy=self.rolling(LatestAttentionPolicy()))


@dataclass(frozen=True)
class LatestAttention(Scorer):
    def score(self, layer: Layer) -> Tensor:
        return layer.recent_attention(1).mean((0, 1))


@dataclass(frozen=True)
class LatestAttentionPolicy(Policy):
    reads_attention = True

    def priority(self, slots: Slots) -> Tensor:
        # The heads of a layer evict in step, so a slot holds the same position in each.
        return slots.latest.mean(1, keepdim=True).expand_as(slots.latest)
