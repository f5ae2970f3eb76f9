"""TOVA (arXiv:2401.06104). All heads of a layer keep the same positions."""

from dataclasses import dataclass

from torch import Tensor

from kvdemo.parts import Layer, Policy, Scorer, Slots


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
