"""Observed attention: H2O's sums (arXiv:2306.14048) as means, applied once."""

from torch import Tensor

from kvdemo.parts import Evicting, Layer, register


@register
class ObservedAttention(Evicting):
    name = "observed_attention"
    title = "Observed attention"
    idea = "Keep what the whole text reads"
    paper = "https://arxiv.org/abs/2306.14048"
    summary = "Keeps the tokens with the highest mean attention from the tokens that could see them."

    needs = ("received",)

    def score(self, layer: Layer) -> Tensor:
        return layer.received / (layer.n - layer.positions)
