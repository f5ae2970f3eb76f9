"""Observed attention: H2O's sums (arXiv:2306.14048) as means, applied once."""

from dataclasses import dataclass

from torch import Tensor

from kvdemo.parts import Layer, Scorer


@dataclass(frozen=True)
class ObservedAttention(Scorer):
    needs = ("received",)

    def score(self, layer: Layer) -> Tensor:
        return layer.received / (layer.n - layer.positions)
