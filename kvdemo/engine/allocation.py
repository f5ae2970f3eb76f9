"""What one budget or size means for one lane: its mask and its size. No keys or values are touched."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from kvdemo.cache.formats.base import Counts
from kvdemo.engine.context import Context
from kvdemo.engine.scores import combine, rank
from kvdemo.engine.sizes import budget_within, share_of_document
from kvdemo.parts import Quota
from kvdemo.parts.ranking import Size, Target
from kvdemo.parts.recipes import Recipe
from kvdemo.schema.spec import LayerGroup, ModelSpec
from kvdemo.steps import finish


class Allocation:
    def __init__(self, spec: ModelSpec, context: Context, recipe: Recipe, target: Target) -> None:
        """A size that is out of reach gives the smallest cache."""
        self._length = context.n - context.protected  # the document's
        if isinstance(target, Size):
            target = budget_within(
                target, recipe, self._length, lambda budget: Allocation(spec, context, recipe, budget).size()
            )
        self._spec, self._n, self.protected = spec, context.n, context.protected
        self._recipe, self._budget, self.encoding = recipe, target, recipe.encoding_at(target)
        self._counted = self.encoding.for_more_entries if context.layers.start else self.encoding
        self.analysis = context.analyses[recipe.scorer] if recipe.scorer else None
        if recipe.scorer and recipe.ranks_by_ratio:
            ratio = target.share_removed(self._length)
            scores = finish(combine(spec, recipe.scorer, context.analyses, ratio, context.protected))
            self.analysis = finish(rank(spec, recipe.scorer, scores, context.protected))

    @cached_property
    def document_counts(self) -> Tensor:
        """[layer, kv_head]: how many of the document's entries stay."""
        if self.analysis:
            return self.analysis.counts(self._recipe.allocator, self._budget)
        return self.keep(self.protected).sum(2)

    @property
    def counts(self) -> Tensor:
        """[layer, kv_head]: how many entries stay, with the system prompt's."""
        return self.document_counts + self.analysis.beside if self.analysis else self.keep().sum(2)

    def keep(self, first: int = 0) -> Tensor:
        """The mask [layer, kv_head, position], from position `first` on."""
        if self.analysis:
            return self.analysis.rank[..., first:] < self.counts[..., None]
        return torch.from_numpy(self._spec.full_mask(self._n))[..., first:]

    def size(self) -> float:
        """The report's `size`."""

        def held_from(first: int) -> Counts:
            return (self.keep(first).sum(2) if first > self.protected else self.document_counts).numpy()

        planes = torch.stack(self._planes).sum(0).numpy() if self._planes else None
        return share_of_document(self._spec, self._counted.nbytes(self._spec, held_from, self._n, planes), self._length)

    @cached_property
    def _planes(self) -> list[Tensor]:
        """For each bit that an entry can have, how many of the document's entries [layer, kv_head] have it."""
        allocator, analysis = self._recipe.allocator, self.analysis
        budgets = allocator.planes(self._budget, self._length) if analysis else []
        found = {one: analysis.counts(allocator, one) for one in set(budgets) - {self._budget} if analysis}
        return [found.get(one, self.document_counts).minimum(self.document_counts) for one in budgets]

    def bits(self) -> Tensor | None:
        """uint8 [layer, kv_head, position], if entries have bits of their own.

        An entry that is removed has 0. So has the system prompt, which is not rounded with the document.
        """
        if not ((analysis := self.analysis) and self._planes):
            return None
        planes = [analysis.rank < (counts + analysis.beside)[..., None] for counts in self._planes]
        bits = torch.stack(planes).sum(0, dtype=torch.uint8)
        bits[..., : self.protected] = 0
        return bits

    def details(self) -> dict[str, Any]:
        planes, kept = [int(counts.sum()) for counts in self._planes], int(self.document_counts.sum())
        return self._recipe.allocator.details(self._spec, self._length, self._budget, kept, planes)

    def quota(self, group: LayerGroup) -> Quota:
        assert self.analysis
        ranking, counts = self.analysis.ranking_of(group.layers[0]), self.document_counts[list(group.layers)]
        return Quota(self._budget, group.layers, ranking.n, counts.amax(1).tolist(), ranking.protected, self.protected)
