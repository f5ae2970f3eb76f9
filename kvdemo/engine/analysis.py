"""Read the context once, and keep all that any ratio, allocator or format will need."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from kvdemo.attention.prefill import Layer
from kvdemo.cache.allocator import Memory
from kvdemo.cache.compressed import CompressedCache
from kvdemo.cache.shared_prefix import Prefix
from kvdemo.cache.state import State, state_bytes
from kvdemo.engine.controls import Controls
from kvdemo.engine.plan import Plan
from kvdemo.engine.prefill import ContextReader
from kvdemo.errors import KVDemoError
from kvdemo.models.decoder import Positioning
from kvdemo.models.model import Model
from kvdemo.schema.events import Progress
from kvdemo.schema.spec import ModelSpec
from kvdemo.steps import Steps
from kvdemo.strategies.parts import KV, Allocator, Rewrite, Rewriter, Scorer
from kvdemo.strategies.ranking import Budget, Ranking, Target
from kvdemo.strategies.recipe import Recipe


@dataclass
class Analysis:
    """What one scorer made of the context. Layers whose windows reach equally far are ranked together."""

    scores: Tensor  # [layer, kv_head, n]
    rankings: list[Ranking]
    protected: int = 0  # the first tokens, which stay whatever the budget

    @cached_property
    def rank(self) -> Tensor:
        """[layer, kv_head, n]: each position's place in its head. One that its layer cannot see has n."""
        n = self.scores.shape[2]
        if self.rankings[0].scores.shape == self.scores.shape:
            return self.rankings[0].rank
        rank = torch.full(self.scores.shape, n, dtype=torch.int32)
        for ranking in self.rankings:
            rank[list(ranking.layers), : ranking.heads, n - ranking.n :] = ranking.rank
        return rank

    def ranking_of(self, layer: int) -> Ranking:
        return next(ranking for ranking in self.rankings if layer in ranking.layers)

    def counts(self, allocator: Allocator, budget: Budget) -> Tensor:
        """[layer, kv_head]: how many entries each head keeps."""
        counts = torch.zeros(self.scores.shape[:2], dtype=torch.long)
        for ranking in self.rankings:
            if ranking.n:
                least = max(0, self.protected - (self.scores.shape[2] - ranking.n))
                counts[list(ranking.layers), : ranking.heads] = allocator.counts(ranking, budget).clamp(
                    least, ranking.n
                )
        return counts

    @property
    def nbytes(self) -> int:
        owners = [self, *self.rankings]
        tensors = [value for owner in owners for value in vars(owner).values() if isinstance(value, Tensor)]
        return sum({storage.data_ptr(): storage.nbytes() for storage in map(Tensor.untyped_storage, tensors)}.values())


@dataclass
class Context:
    """The full keys and values, so that lowering the ratio brings tokens back. No run changes them."""

    identity: Hashable
    n: int
    prefixes: list[Prefix]  # one for each group of layers
    layers: list[KV]  # the same tensors, by layer
    positioning: Positioning
    protected: int  # the first tokens, which no strategy may remove
    state: State = field(default_factory=dict)
    analyses: dict[Scorer, Analysis] = field(default_factory=dict)
    rewriters: dict[Rewrite, Rewriter] = field(default_factory=dict)
    # The refitted caches of the page's latest run, so that a follow-up question need not fit them again.
    refitted: dict[tuple[Recipe, Target], CompressedCache] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        """Every tensor that it holds, statistics included."""
        kept = sum(part.nbytes for part in self.analyses.values()) + sum(r.nbytes for r in self.rewriters.values())
        kept += sum(cache.nbytes + cache.index_bytes for cache in self.refitted.values())
        return kept + sum(prefix.nbytes for prefix in self.prefixes) + state_bytes(self.state)

    def serves(self, model: Model, plan: Plan) -> bool:
        """Whether the plan needs no prefill of its own."""
        scorers, rewrites = _analysing_parts(plan.recipes)
        return (
            self.identity == _identity(model, plan)
            and all(scorer in self.analyses for scorer in scorers)
            and all(rewrite in self.rewriters for rewrite in rewrites)
        )


def _identity(model: Model, plan: Plan) -> Hashable:
    prompt, rotary = plan.prompt, model.decoder.rotary
    length = prompt.length if rotary and rotary.follows_length else None
    picture = prompt.picture and hash(prompt.picture.pixels.tobytes())
    return model.name, tuple(prompt.context), picture, plan.decoding.seed, length, prompt.protected


def _analysing_parts(recipes: list[Recipe]) -> tuple[list[Scorer], list[Rewrite]]:
    scorers = dict.fromkeys(recipe.scorer for recipe in recipes if recipe.scorer)
    return list(scorers), list(dict.fromkeys(recipe.rewrite for recipe in recipes if recipe.rewrite))


def analyse(
    model: Model, plan: Plan, recipes: list[Recipe], memory: Memory, controls: Controls, prefill: bool = True
) -> Steps[tuple[Context, ContextReader]]:
    """Run the context through the model, letting each scorer see each layer as it passes.

    Without `prefill`, the context serves only rewrites that replace it.
    """
    spec, n = model.spec, len(plan.prompt.context)
    scorers, rewrites = _analysing_parts(recipes)
    prefixes = [Prefix.empty(group, n, model.decoder.dtype, memory) for group in spec.groups]
    if plan.prompt.picture:
        yield Progress("Reading the picture", 0.0)
    reader = ContextReader(model, plan, prefixes, controls)
    context = Context(_identity(model, plan), n, prefixes, reader.layers, reader.positioning, plan.prompt.protected)
    tables = {scorer: torch.zeros(len(spec.layers), spec.kv_heads, n) for scorer in scorers}

    def score(layer: Layer) -> Steps[None]:
        if any(scorer.reads_received for scorer in scorers):
            yield from layer.weigh()
        for scorer, table in tables.items():
            table[layer.index, : layer.spec.kv_heads] = scorer.score(layer)
            _refuse_nan(table[layer.index], scorer, layer.index)
            yield

    if n and prefill:
        yield from reader.prefill(score)
        context.state = reader.state
    for scorer, table in tables.items():
        if n:
            yield from scorer.rescore(table, reader)
        context.analyses[scorer] = yield from _rank(spec, scorer, table, context.protected)
    for rewrite in rewrites if n else []:
        context.rewriters[rewrite] = yield from rewrite.analyse(reader)
    return context, reader


def _refuse_nan(scores: Tensor, scorer: Scorer, layer: int) -> None:
    """It would sort above every real score."""
    if scores.isnan().any():
        position = int(scores.isnan().nonzero()[0, -1])
        raise KVDemoError(f"The score of {scorer.name} is not a number (NaN) in layer {layer}, at position {position}.")


def _rank(spec: ModelSpec, scorer: Scorer, scores: Tensor, protected: int) -> Steps[Analysis]:
    n, rankings = scores.shape[2], []
    for layers in spec.alike(lambda layer: (layer.first_visible(n), layer.kv_heads)):
        first, heads = spec.layers[layers[0]].first_visible(n), spec.layers[layers[0]].kv_heads
        own = scores if (len(layers), first) == (len(scores), 0) else scores[list(layers), :heads, first:]
        sinks, order = max(0, scorer.sinks - first), torch.empty(own.shape, dtype=torch.int32)
        for index, layer in enumerate(own):
            order[index] = _protect(scorer.order(layer, sinks), protected - first)
            yield
        rankings.append(Ranking(layers, own, order, max(sinks, protected - first), scorer.newest))
    return Analysis(scores, rankings, protected)


def _protect(order: Tensor, count: int) -> Tensor:
    """Move the first `count` entries to the front of each head's order [kv_head, entry]."""
    return order.gather(1, (order >= count).argsort(dim=1, stable=True)) if count > 0 else order
