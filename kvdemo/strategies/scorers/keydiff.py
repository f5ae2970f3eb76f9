"""KeyDiff (arXiv:2504.15364), over the whole context at once."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from kvdemo.parts import Layer, Scorer


@dataclass(frozen=True)
class KeyDiff(Scorer):
    def score(self, layer: Layer) -> Tensor:
        directions = F.normalize(layer.keys.float(), dim=-1)
        return -(directions * F.normalize(directions.mean(1, keepdim=True), dim=-1)).sum(-1)
