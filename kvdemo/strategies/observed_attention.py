"""Observed attention: H2O's sums (arXiv:2306.14048) as means, applied once."""

from torch import Tensor

from kvdemo.strategies.base import Evicting
from kvdemo.strategies.layer import Layer
from kvdemo.strategies.registry import register


@register
class ObservedAttention(Evicting):
    name = "observed_attention"
    title = "Observed attention"
    paper = "https://arxiv.org/abs/2306.14048"
    summary = "Keeps the tokens with the highest mean attention from the tokens that could see them."

    def score(self, layer: Layer) -> Tensor:
        return layer.received / (layer.n - layer.positions)
