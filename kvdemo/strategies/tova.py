"""TOVA (arXiv:2401.06104). All heads of a layer keep the same positions."""

from torch import Tensor

from kvdemo.strategies.base import Rolling, Slots
from kvdemo.strategies.budget import Ranking
from kvdemo.strategies.layer import Layer
from kvdemo.strategies.registry import register


@register
class TOVA(Rolling):
    name = "tova"
    title = "TOVA"
    paper = "https://arxiv.org/abs/2401.06104"
    summary = "Drops whatever the newest token attends to least."
    reads_attention = True

    def score(self, layer: Layer) -> Tensor:
        return layer.recent_attention(1).mean((0, 1))

    def rank(self, scores: Tensor) -> Ranking:
        return Ranking(scores, newest=1)

    def priority(self, slots: Slots) -> Tensor:
        # The heads of a layer evict in step, so a slot holds the same position in each.
        return slots.latest.mean(1, keepdim=True).expand_as(slots.latest)
