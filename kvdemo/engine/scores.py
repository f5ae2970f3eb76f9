"""From a scorer's table of scores to rankings."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from kvdemo.cache.transfer import upload
from kvdemo.errors import KVDemoError
from kvdemo.parts import Allocator, Budget, Ranking, Scorer
from kvdemo.parts.recipes import with_inputs
from kvdemo.schema.spec import ModelSpec
from kvdemo.steps import Steps


@dataclass
class Analysis:
    """What one scorer made of the context. Layers whose windows reach equally far are ranked together."""

    scores: Tensor  # [layer, kv_head, n]
    rankings: list[Ranking]  # of the document: a system prompt is in none of them
    beside: Tensor  # [layer, kv_head]: the system prompt's entries, which stay whatever the budget

    @cached_property
    def rank(self) -> Tensor:
        """[layer, kv_head, n]: each position's place in its head. One that its layer cannot see has n."""
        n = self.scores.shape[2]
        if self.rankings[0].scores.shape == self.scores.shape:
            return self.rankings[0].rank
        rank = torch.full(self.scores.shape, n, dtype=torch.int32)
        for ranking in self.rankings:
            first, beside = n - ranking.n, int(self.beside[ranking.layers[0], 0])
            rank[list(ranking.layers), : ranking.heads, first - beside : first] = torch.arange(
                beside, dtype=torch.int32
            )
            rank[list(ranking.layers), : ranking.heads, first:] = ranking.rank + beside
        return rank

    def ranking_of(self, layer: int) -> Ranking:
        return next(ranking for ranking in self.rankings if layer in ranking.layers)

    def counts(self, allocator: Allocator, budget: Budget) -> Tensor:
        """[layer, kv_head]: how many of the document's entries each head keeps."""
        if (only := self.rankings[0]).n and only.scores.shape[:2] == self.scores.shape[:2]:
            return allocator.counts(only, budget).clamp(0, only.n)
        counts = torch.zeros(self.scores.shape[:2], dtype=torch.long)
        for ranking in self.rankings:
            if ranking.n:
                counts[list(ranking.layers), : ranking.heads] = allocator.counts(ranking, budget).clamp(0, ranking.n)
        return counts

    @property
    def nbytes(self) -> int:
        owners = [self, *self.rankings]
        tensors = [value for owner in owners for value in vars(owner).values() if isinstance(value, Tensor)]
        return sum({storage.data_ptr(): storage.nbytes() for storage in map(Tensor.untyped_storage, tensors)}.values())


def combine(
    spec: ModelSpec, scorer: Scorer, analyses: dict[Scorer, Analysis], ratio: float, protected: int
) -> Steps[Tensor]:
    """The scores [layer, kv_head, n] of a scorer with inputs. Those were analysed at ratio 0."""
    tables = []
    for source in scorer.inputs:
        stale = any(inner.follows_ratio for inner in with_inputs(source))
        tables.append(
            (yield from combine(spec, source, analyses, ratio, protected)) if stale else analyses[source].scores
        )
    scores = torch.zeros_like(tables[0])
    n = scores.shape[2]
    for index, layer in enumerate(spec.layers):
        if (first := max(layer.first_visible(n), protected)) < n:
            place = index, slice(layer.kv_heads), slice(first, None)
            inputs = [_lifted(table[place], source, first) for table, source in zip(tables, scorer.inputs, strict=True)]
            scores[place] = scorer.combine(inputs, ratio)
            yield
    return scores


def _lifted(scores: Tensor, scorer: Scorer, first: int) -> Tensor:
    """A copy of one layer's scores from position `first` on, with what the scorer protects above all the rest."""
    places = torch.arange(scores.shape[1])
    protected = (places < scorer.sinks - first) | (places >= len(places) - scorer.newest)
    highest = scores[:, ~protected].max() if not protected.all() else 0
    return scores.masked_fill(protected, highest + 1)


def _refuse_nan(scores: Tensor, scorer: Scorer) -> None:
    """It would sort above every real score."""
    if scores.isnan().any():
        layer, _, position = scores.isnan().nonzero()[0].tolist()
        raise KVDemoError(f"The score of {scorer.name} is not a number (NaN) in layer {layer}, at position {position}.")


def rank(spec: ModelSpec, scorer: Scorer, scores: Tensor, protected: int, start: int = 0) -> Steps[Analysis]:
    """Sort scores [layer, kv_head, n] where they lie. They are those of the tokens from position `start` on.

    The first `protected` tokens are left out, so that a budget applies to the document alone.
    """
    n, rankings, beside = scores.shape[2], [], torch.zeros(scores.shape[:2], dtype=torch.long)
    _refuse_nan(on_host := scores.cpu(), scorer)
    for layers in spec.alike(lambda layer: (layer.first_visible(n), layer.kv_heads)):
        oldest, heads = spec.layers[layers[0]].first_visible(n), spec.layers[layers[0]].kv_heads
        first = max(oldest, protected)
        beside[list(layers), :heads] = first - oldest
        visible = on_host if (len(layers), first) == (len(scores), 0) else on_host[list(layers), :heads, first:]
        sinks, order = max(0, scorer.sinks - start - first), scores.new_empty(visible.shape, dtype=torch.int32)
        for index, layer in enumerate(layers if first < n else ()):
            order[index] = upload(scorer.order(scores[layer, :heads, first:], sinks), order.device)
            yield
        rankings.append(Ranking(layers, visible, order.cpu(), sinks, scorer.newest, scores.device))
    return Analysis(on_host, rankings, beside)
