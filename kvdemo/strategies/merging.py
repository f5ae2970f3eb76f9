"""Merging, after D2O (arXiv:2406.13035): each removed value is mixed into the survivor with the nearest key."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kvdemo.parts import (
    KV,
    ModelSpec,
    Reader,
    Recipe,
    Rewrite,
    Rewriter,
    Steps,
    option,
    register,
)
from kvdemo.strategies.common.latent import refuse_latent
from kvdemo.strategies.common.wrapper import Wrapper

ROWS = 512  # removed entries that look for their survivor at once
TINY = 1e-6


@register
class Merging(Wrapper):
    name = "merging"
    title = "Merging"
    idea = "Refit what stays"
    paper = "https://arxiv.org/abs/2406.13035"
    summary = "Mixes each removed value into the survivor whose key is most like its own."

    threshold: float = option(0.0, "The least cosine between keys whose values are mixed", low=0, high=1)

    def recipe(self) -> Recipe:
        return Recipe(*self.inner(), rewrite=ValueMerge(self.threshold))


@dataclass(frozen=True)
class ValueMerge(Rewrite):
    threshold: float  # the least cosine between two keys at which their values are merged

    def check(self, spec: ModelSpec, n: int, limit: int) -> None:
        refuse_latent(spec)

    def analyse(self, reader: Reader, observed: list[Any]) -> Steps[Rewriter]:
        yield
        return _Merger(list(reader.layers), self.threshold)

    def working_bytes(self, spec: ModelSpec, n: int) -> int:
        return 4 * (min(ROWS, n) * n + 2 * max(layer.numbers(n) for layer in spec.layers))


class _Merger(Rewriter):
    def __init__(self, layers: list[KV], threshold: float) -> None:
        self._layers, self._threshold = layers, threshold

    def entries(self, layer: int, keep: Tensor, bits: Tensor | None = None) -> Steps[KV]:
        full = self._layers[layer]
        values = full.values.clone()
        for keys, head_values, kept in zip(full.keys, values, keep.to(values.device), strict=True):
            if kept.any() and not kept.all():
                head_values[kept] = (yield from self._merged(keys.float(), head_values.float(), kept)).to(
                    head_values.dtype
                )
        return KV(full.keys, values)

    def _merged(self, keys: Tensor, values: Tensor, kept: Tensor) -> Steps[Tensor]:
        """One head's surviving values: each is a weighted mean, in which it has the weight 1 itself."""
        directions, lengths = F.normalize(keys, dim=1, eps=TINY), values.norm(dim=1)
        survivors, sums = directions[kept].T, values[kept]
        totals = torch.ones_like(sums[:, 0])
        for removed in (~kept).nonzero()[:, 0].split(ROWS):
            cosines, nearest = (directions[removed] @ survivors).max(1)
            shares = lengths[removed] / (lengths[removed] + lengths[kept][nearest] + TINY)
            weights = cosines * (cosines >= self._threshold) * shares
            sums.index_add_(0, nearest, weights[:, None] * values[removed])
            totals.index_add_(0, nearest, weights)
            yield
        return sums / totals[:, None]
