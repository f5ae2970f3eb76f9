"""Compactor (arXiv:2507.08143): attention without the causal mask, plus the leverage of the keys."""

from dataclasses import dataclass

import torch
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

CHUNK = 256  # tokens that attend to each other
SKETCH = 48  # the channels that keys are projected onto
RIDGE = 0.01


@register
class Compactor(Evicting):
    name = "compactor"
    title = "Compactor"
    idea = "Keep what the whole text reads"
    paper = "https://arxiv.org/abs/2507.08143"
    summary = "Keeps unusual keys, and the tokens that draw attention when all can see each other."

    sinks: int = sinks_option(8)
    newest: int = option(4, "Last tokens that always stay", low=0, high=1024)

    def recipe(self) -> Recipe:
        return Recipe(Blend(sinks=self.sinks, newest=self.newest))


@dataclass(frozen=True)
class Blend(Scorer):
    """The more is removed, the more the leverage counts."""

    follows_ratio = True

    @property
    def inputs(self) -> tuple[Scorer, ...]:
        return NonCausalAttention(self.sinks, self.newest), Leverage(self.sinks, self.newest)

    def combine(self, inputs: list[Tensor], ratio: float) -> Tensor:
        return inputs[0] + ratio * inputs[1]


@dataclass(frozen=True)
class _Standardised(Scorer):
    """Scores of the tokens between the `first` and the `last` few, with a mean of 0 and a deviation of 1 in a layer."""

    first: int
    last: int

    def raw(self, layer: Layer, tokens: slice) -> Tensor:
        raise NotImplementedError

    def score(self, layer: Layer) -> Tensor:
        if layer.n < self.first + self.last + 2:
            return torch.zeros(layer.n, dtype=torch.float32)
        scores = self.raw(layer, slice(self.first, layer.n - self.last))
        return F.pad((scores - scores.mean()) / scores.std().clamp(min=1e-6), (self.first, self.last))


@dataclass(frozen=True)
class NonCausalAttention(_Standardised):
    def raw(self, layer: Layer, tokens: slice) -> Tensor:
        """As in kvpress, the logits are not scaled, and the last chunk is filled up with queries and keys of zeros."""
        queries, keys = layer.queries[:, :, tokens], layer.keys[:, None, tokens]
        received = []
        for chunk in zip(queries.split(CHUNK, 2), keys.split(CHUNK, 2), strict=True):
            own_queries, own_keys = (F.pad(part.float(), (0, 0, 0, CHUNK - part.shape[2])) for part in chunk)
            received.append((own_queries @ own_keys.mT).softmax(3).sum(2).mean(1))
        scores = torch.cat(received, 1)[:, : keys.shape[2]] * layer.values[:, tokens].float().norm(dim=2)
        return F.avg_pool1d(scores, 3, stride=1, padding=1)


@dataclass(frozen=True)
class Leverage(_Standardised):
    needs = ("unrotated_keys",)

    def raw(self, layer: Layer, tokens: slice) -> Tensor:
        """The layers draw their sketches in turn from one generator, as kvpress's do after torch.manual_seed."""
        keys, generator = layer.unrotated_keys[:, tokens].float(), torch.Generator().manual_seed(layer.seed)
        for _ in range(layer.index + 1):
            sketch = (
                torch.randn((len(keys), keys.shape[2], SKETCH), generator=generator, dtype=torch.float32) / SKETCH**0.5
            )
        sketched = (keys - keys.mean(1, keepdim=True)) @ sketch.to(keys.device)
        spreads, axes = torch.linalg.eigh((sketched.mT @ sketched).cpu().double())
        whitening = axes * (spreads.clamp(min=0) + RIDGE).rsqrt()[:, None]
        return (sketched @ whitening.to(sketched)).square().sum(2)
