"""What one budget or size means for one lane: its mask and its size. No keys or values are touched."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvdemo.cache.formats.base import Counts
from kvdemo.engine.context import Context
from kvdemo.engine.scores import Analysis, combine, rank
from kvdemo.engine.sizes import budget_within
from kvdemo.parts import Quota, Scorer
from kvdemo.parts.ranking import Size, Target
from kvdemo.parts.recipes import Recipe
from kvdemo.schema.spec import LayerGroup, ModelSpec
from kvdemo.steps import finish


class Analysed(NamedTuple):
    """What an allocation needs of a context."""

    n: int
    analyses: dict[Scorer, Analysis]
    protected: int = 0


class Allocation:
    def __init__(self, spec: ModelSpec, context: Context | Analysed, recipe: Recipe, target: Target) -> None:
        """A size that is out of reach gives the smallest cache."""
        if isinstance(target, Size):
            target = budget_within(target, recipe, context.n, lambda own: Allocation(spec, context, recipe, own).size())
        self._spec, self._n, self._recipe, self._budget = spec, context.n, recipe, target
        self.encoding = recipe.encoding_at(target)
        self.analysis = context.analyses[recipe.scorer] if recipe.scorer else None
        if recipe.scorer and recipe.ranks_by_ratio:
            scores = finish(combine(spec, recipe.scorer, context.analyses, target.share_removed(context.n)))
            self.analysis = finish(rank(spec, recipe.scorer, scores, context.protected))

    @cached_property
    def counts(self) -> Tensor:
        """[layer, kv_head]."""
        return self.analysis.counts(self._recipe.allocator, self._budget) if self.analysis else self.keep().sum(2)

    def keep(self, first: int = 0) -> Tensor:
        """The mask [layer, kv_head, position], from position `first` on."""
        if self.analysis:
            return self.analysis.rank[..., first:] < self.counts[..., None]
        return torch.from_numpy(self._spec.full_mask(self._n))[..., first:]

    def size(self) -> float:
        """The report's `size`."""

        def held_from(first: int) -> Counts:
            return (self.keep(first).sum(2) if first else self.counts).numpy()

        planes = torch.stack(self._planes).sum(0).numpy() if self._planes else None
        return self.encoding.size(self._spec, held_from, self._n, planes)

    @cached_property
    def _planes(self) -> list[Tensor]:
        """For each bit that an entry can have, how many entries of each head [layer, kv_head] have it."""
        allocator, analysis = self._recipe.allocator, self.analysis
        budgets = allocator.planes(self._budget, self._n)
        return [analysis.counts(allocator, budget).minimum(self.counts) for budget in budgets] if analysis else []

    def bits(self) -> Tensor | None:
        """uint8 [layer, kv_head, position], if entries have bits of their own. One that is removed has 0."""
        if not (self.analysis and self._planes):
            return None
        return torch.stack([self.analysis.rank < counts[..., None] for counts in self._planes]).sum(
            0, dtype=torch.uint8
        )

    def details(self) -> dict[str, Any]:
        planes = [int(counts.sum()) for counts in self._planes]
        return self._recipe.allocator.details(self._spec, self._n, self._budget, int(self.counts.sum()), planes)

    def quota(self, group: LayerGroup) -> Quota:
        assert self.analysis
        ranking, counts = self.analysis.ranking_of(group.layers[0]), self.counts[list(group.layers)]
        return Quota(self._budget, group.layers, ranking.n, counts.amax(1).tolist(), ranking.protected)
