"""CurDKV (arXiv:2509.15038), with squared norms in place of leverage scores, as kvpress has it."""

from dataclasses import dataclass

import torch.nn.functional as F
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
class CUR(Evicting):
    name = "cur"
    title = "CUR"
    idea = "Keep unusual keys and values"
    paper = "https://arxiv.org/abs/2509.15038"
    summary = "Keeps the tokens whose keys and values are both long, compared with those of their neighbours."

    sinks: int = sinks_option()
    block: int = option(16, "Neighbours that are compared", low=2, high=4096)

    def recipe(self) -> Recipe:
        return Recipe(RelativeNorms(self.block, sinks=self.sinks))


@dataclass(frozen=True)
class RelativeNorms(Scorer):
    block: int  # neighbouring tokens that are compared with each other

    def score(self, layer: Layer) -> Tensor:
        return F.normalize(self._shares(layer.keys) * self._shares(layer.values), p=1, dim=1)

    def _shares(self, vectors: Tensor) -> Tensor:
        """[kv_head, n]: each vector's share of its block's squared norms."""
        n = vectors.shape[1]
        blocks = F.pad(vectors.float().square().sum(2), (0, -n % self.block)).unflatten(1, (-1, self.block))
        return F.normalize(blocks, p=1, dim=2).flatten(1)[:, :n]
