"""Key norm (arXiv:2406.11430), in every layer; the paper spares the first two."""

from torch import Tensor

from kvdemo.parts import Evicting, Layer, register


@register
class KeyNorm(Evicting):
    name = "knorm"
    title = "Key norm"
    idea = "Keep unusual keys and values"
    paper = "https://arxiv.org/abs/2406.11430"
    summary = "Keeps the shortest keys, which tend to draw the most attention."

    def score(self, layer: Layer) -> Tensor:
        return -layer.keys.float().norm(dim=-1)
