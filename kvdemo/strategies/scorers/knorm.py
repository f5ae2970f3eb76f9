"""Key norm (arXiv:2406.11430), in every layer; the paper spares the first two."""

from dataclasses import dataclass

from torch import Tensor

from kvdemo.parts import Layer, Scorer


@dataclass(frozen=True)
class KeyNorm(Scorer):
    def score(self, layer: Layer) -> Tensor:
        return -layer.keys.float().norm(dim=-1)
