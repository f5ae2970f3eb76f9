"""SnapKV (arXiv:2404.14469), with average pooling and one mask per KV head."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from kvdemo.parts import (
    Evicting,
    Layer,
    Recipe,
    RequestError,
    Scorer,
    option,
    register,
)


@register
class SnapKV(Evicting):
    name = "snapkv"
    title = "SnapKV"
    idea = "Keep what the last tokens read"
    paper = "https://arxiv.org/abs/2404.14469"
    summary = "Lets the last tokens of the context vote, with their attention, on which earlier ones stay."

    window: int = option(64, "Last tokens that vote, and stay", low=1, high=4096)
    kernel: int = option(5, "Neighbours that share votes (odd)", low=1, high=255)

    def __post_init__(self) -> None:
        if self.kernel % 2 == 0:
            raise RequestError(f"kernel must be odd, not {self.kernel}.")

    def recipe(self) -> Recipe:
        return Recipe(self.votes())

    def votes(self) -> Scorer:
        return WindowVotes(self.kernel, newest=self.window)


@dataclass(frozen=True)
class WindowVotes(Scorer):
    """The `newest` tokens vote, and `kernel` neighbours share their votes."""

    kernel: int

    def score(self, layer: Layer) -> Tensor:
        votes = layer.recent_attention(self.newest).mean(1)
        votes[:, -self.newest :] = 0  # the voters' own columns must not spill onto their neighbours
        return F.avg_pool1d(votes, self.kernel, stride=1, padding=self.kernel // 2)
