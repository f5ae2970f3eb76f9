"""Expected attention (arXiv:2510.00636): future queries as a Gaussian fitted to the context's."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvdemo.parts import (
    Evicting,
    Layer,
    Recipe,
    Scorer,
    register,
)
from kvdemo.strategies.common.bases import sinks_option

HORIZON = 512  # future positions whose rotations are averaged


@register
class ExpectedAttention(Evicting):
    name = "expected_attention"
    title = "Expected attention"
    idea = "Keep what the whole text reads"
    paper = "https://arxiv.org/abs/2510.00636"
    summary = "Predicts the attention of future tokens from the spread of past queries, weighted by each value's size."

    sinks: int = sinks_option()

    def recipe(self) -> Recipe:
        return Recipe(FutureAttention(sinks=self.sinks))


@dataclass(frozen=True)
class FutureAttention(Scorer):
    needs = ("rotation",)

    def score(self, layer: Layer) -> Tensor:
        if layer.n <= self.sinks:
            return layer.positions
        rest = slice(self.sinks, None)
        queries = layer.unrotate(layer.queries[:, :, rest].float(), layer.positions[rest])
        mean = queries.mean(2, keepdim=True)
        covariance = (queries - mean).mT @ (queries - mean) / queries.shape[2]

        basis = torch.eye(queries.shape[-1], dtype=torch.float32, device=queries.device)[:, None].expand(
            -1, HORIZON, -1
        )
        future = layer.n + torch.arange(HORIZON, device=queries.device)
        rotation = layer.rotate(basis, future).mean(1).T
        keys = (
            layer.keys[:, None, rest].float() @ rotation
        ) * layer.scale  # rotating keys back equals rotating queries

        logits = (keys * mean).sum(-1) + ((keys @ covariance) * keys).sum(-1) / 2
        scores = logits.softmax(-1).mean(1) * layer.values[:, rest].float().norm(dim=-1)
        return torch.nn.functional.pad(scores, (self.sinks, 0))
