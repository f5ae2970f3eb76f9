"""LagKV (arXiv:2504.04704): judge each partition of the context by the range of the one that follows it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvdemo.parts import (
    Evicting,
    Layer,
    Recipe,
    Scorer,
    option,
    register,
)
from kvdemo.strategies.common.bases import sinks_option


@register
class LagKV(Evicting):
    name = "lagkv"
    title = "LagKV"
    idea = "Keep unusual keys and values"
    paper = "https://arxiv.org/abs/2504.04704"
    summary = "Keeps the tokens whose keys and values stand out against the stretch of text that follows them."

    sinks: int = sinks_option()
    lag: int = option(128, "Tokens in each stretch", low=2, high=4096)

    def recipe(self) -> Recipe:
        return Recipe(LagSpread(self.lag, sinks=self.sinks))


@dataclass(frozen=True)
class LagSpread(Scorer):
    lag: int  # the tokens in a partition

    def score(self, layer: Layer) -> Tensor:
        """A token's place in its partition, from 0 to below 1. Those with no whole partition after them rank above."""
        scores = (1 + layer.positions.float() / layer.n).repeat(len(layer.keys), 1)
        if (count := (layer.n - self.sinks) // self.lag) < 2:
            return scores
        whole = slice(self.sinks, self.sinks + count * self.lag)
        keys, values = (
            _spread(part[:, whole].float().unflatten(1, (count, -1))) for part in (layer.keys, layer.values)
        )
        places = (keys + values).argsort(2).argsort(2).flatten(1)
        scores[:, self.sinks : whole.stop - self.lag] = places.float() / self.lag
        return scores


def _spread(partitions: Tensor) -> Tensor:
    """[kv_head, partition − 1, lag]: how much a vector's channels differ, in units of the next partition's ranges."""
    low, high = torch.aminmax(partitions[:, 1:], dim=2, keepdim=True)
    return ((partitions[:, :-1] - low) / (high - low).clamp(min=1e-12)).std(3).softmax(2)
