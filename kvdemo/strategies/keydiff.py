"""KeyDiff (arXiv:2504.15364), over the whole context at once."""

import torch.nn.functional as F
from torch import Tensor

from kvdemo.parts import Evicting, Layer, register


@register
class KeyDiff(Evicting):
    name = "keydiff"
    title = "KeyDiff"
    idea = "Keep unusual keys and values"
    paper = "https://arxiv.org/abs/2504.15364"
    summary = "Keeps the keys that point furthest from the average key, with no look at attention."

    def score(self, layer: Layer) -> Tensor:
        directions = F.normalize(layer.keys.float(), dim=-1)
        return -(directions * F.normalize(directions.mean(1, keepdim=True), dim=-1)).sum(-1)
