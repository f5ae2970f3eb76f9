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
    upload,
)
from kvdemo.strategies.common.head_batches import in_batches, padded_places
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
        device, counts = values.device, keep.sum(1) * ~keep.all(1)
        for batch in in_batches(counts.tolist(), lambda width: 1 if values.is_cpu else len(keep), device):
            heads, kept = upload(batch, device)[:, None], padded_places(keep[batch], device)[0]
            merged = yield from self._merged(full.keys[heads[:, 0]].float(), values[heads[:, 0]].float(), keep[batch])
            values[heads, kept] = merged.to(values.dtype)
        return KV(full.keys, values)

    def _merged(self, keys: Tensor, values: Tensor, keep: Tensor) -> Steps[Tensor]:
        """Some heads' surviving values: each is a weighted mean, in which it has the weight 1 itself."""
        (kept, real), (removed, gone) = padded_places(keep, keys.device), padded_places(~keep, keys.device)
        directions, lengths = F.normalize(keys, dim=2, eps=TINY), values.norm(dim=2)
        survivors, padding = directions.take_along_dim(kept[..., None], 1).mT, (real.float() - 1)[:, None] * 4
        weighted = F.pad(values, (0, 1), value=1.0)  # the last channel sums the weights
        sums = weighted.take_along_dim(kept[..., None], 1)
        for rows, counted in zip(removed.split(ROWS, 1), gone.split(ROWS, 1), strict=True):
            cosines, nearest = torch.baddbmm(padding, directions.take_along_dim(rows[..., None], 1), survivors).max(2)
            shares = lengths.gather(1, rows) / (
                lengths.gather(1, rows) + lengths.gather(1, kept.gather(1, nearest)) + TINY
            )
            weights = cosines * (cosines >= self._threshold) * shares * counted
            added = weights[..., None] * weighted.take_along_dim(rows[..., None], 1)
            sums.scatter_add_(1, nearest[..., None].expand_as(added), added)
            yield
        return sums[..., :-1] / sums[..., -1:]
