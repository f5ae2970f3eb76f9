"""SnapKV (arXiv:2404.14469), with average pooling and one mask per KV head."""

import torch.nn.functional as F
from torch import Tensor

from kvdemo.errors import RequestError
from kvdemo.fields import option
from kvdemo.strategies.base import Evicting
from kvdemo.strategies.budget import Ranking
from kvdemo.strategies.layer import Layer
from kvdemo.strategies.registry import register


@register
class SnapKV(Evicting):
    name = "snapkv"
    title = "SnapKV"
    paper = "https://arxiv.org/abs/2404.14469"
    summary = "Lets the last tokens of the context vote, with their attention, on which earlier ones stay."

    window: int = option(64, "Last tokens that vote, and stay", low=1, high=4096)
    kernel: int = option(5, "Neighbours that share votes (odd)", low=1, high=255)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kernel % 2 == 0:
            raise RequestError(f"kernel must be odd, not {self.kernel}.")

    def score(self, layer: Layer) -> Tensor:
        votes = layer.recent_attention(self.window).mean(1)
        votes[:, -self.window :] = 0  # the voters' own columns must not spill onto their neighbours
        return F.avg_pool1d(votes, self.kernel, stride=1, padding=self.kernel // 2)

    def rank(self, scores: Tensor) -> Ranking:
        return Ranking(scores, newest=self.window)
