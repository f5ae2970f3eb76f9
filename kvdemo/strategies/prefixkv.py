"""PrefixKV (arXiv:2412.03409): every layer keeps the same share of its own attention mass."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvdemo.parts import (
    Allocator,
    Budget,
    Layer,
    ModelSpec,
    Policy,
    Quota,
    Ranking,
    Recipe,
    RequestError,
    Scorer,
    option,
    register,
)
from kvdemo.strategies.common.bases import Rolling, sinks_option

TOLERANCE = 5  # the authors' search stops this close to its target, in entries over all layers
RECENT = 25  # decoding evicts from this many entries before the end of the pruned context
CURVE_POINTS = 128

Search = tuple[float, NDArray[np.int64]]
_searches = WeakKeyDictionary[Ranking, dict[tuple[float, bool], Search]]()  # the plot and the previews ask for the same


@register
class PrefixKV(Rolling):
    name = "prefixkv"
    title = "PrefixKV"
    idea = "Keep what the whole text reads"
    paper = "https://arxiv.org/abs/2412.03409"
    summary = "Searches a budget per layer, so that every layer keeps the same share of its attention."
    amount_options = ("profile",)

    sinks: int = sinks_option()
    profile: tuple[float, ...] | str | None = option(None, "A budget file, in place of the search and the ratio")
    exact_budget: bool = option(False, "Remove the whole share; the authors round each layer's count down")

    def __post_init__(self) -> None:
        if self.profile == ():
            raise RequestError("profile is empty; it needs one ratio per layer.")
        for layer, ratio in enumerate(self.profile if isinstance(self.profile, tuple) else ()):
            if not 0 <= ratio <= 1:
                raise RequestError(f"profile gives layer {layer} the ratio {ratio:g}; ratios run from 0 to 1.")

    def recipe(self) -> Recipe:
        if isinstance(self.profile, str):
            raise RequestError("profile cannot name a file here. Upload the budget file, or give its numbers.")
        search = Profile(self.profile) if self.profile else ThresholdSearch(self.exact_budget)
        policy = self.rolling(PrefixKVPolicy(self.profile, sinks=self.sinks))
        return Recipe(LayerImportance(sinks=self.sinks, newest=1), search, policy)


@dataclass(frozen=True)
class LayerImportance(Scorer):
    needs = ("received",)

    def score(self, layer: Layer) -> Tensor:
        return layer.received.mean(0)


@dataclass(frozen=True)
class ThresholdSearch(Allocator):
    exact: bool = False  # remove the whole share; the authors round each layer's count down

    def fewest(self, sinks: int, newest: int) -> int:
        return sinks + newest

    def counts(self, ranking: Ranking, budget: Budget) -> Tensor:
        return _keeping(ranking, _search(ranking, budget.share_removed(ranking.n), self.exact)[1].tolist())

    def plot(self, ranking: Ranking) -> dict[str, Any] | None:
        return _curves(ranking) | {"thresholds": [_search(ranking, percent / 100, False)[0] for percent in range(100)]}


@dataclass(frozen=True)
class Profile(Allocator):
    """Budgets that were searched beforehand."""

    ratios: tuple[float, ...]  # the share that each layer removes

    def fewest(self, sinks: int, newest: int) -> int:
        return sinks + newest

    def mean(self, n: int, budget: Budget) -> int:
        """It also serves a model with another number of layers."""
        return Budget(fmean(self.ratios)).per_head(n)

    def check(self, spec: ModelSpec, n: int, limit: int) -> None:
        if len(self.ratios) != len(spec.layers):
            has = f"{len(spec.layers)}" + " with attention" * bool(spec.without_attention)
            raise RequestError(f"The budget file is for {len(self.ratios)} layers; this model has {has}.")

    def counts(self, ranking: Ranking, budget: Budget) -> Tensor:
        most = ranking.n - ranking.protected
        return _keeping(ranking, [min(round(self.ratios[layer] * ranking.n), most) for layer in ranking.layers])

    def plot(self, ranking: Ranking) -> dict[str, Any] | None:
        return _curves(ranking) | {"thresholds": None}


@dataclass(frozen=True)
class PrefixKVPolicy(Policy):
    """Each layer goes on at the ratio that it had in the context, or at the `profile`'s."""

    profile: tuple[float, ...] | None = None

    def limits(self, quota: Quota, visible: int) -> list[int]:
        n, counts, budget = quota.n, quota.counts, quota.budget
        if self.profile:
            limits = [math.ceil(visible * (1 - self.profile[layer])) for layer in quota.layers]
        elif budget.entries is not None:
            limits = counts if budget.entries < n else [budget.entries] * len(counts)
        elif sum(counts) == n * len(counts) or max(counts) == quota.protected:
            # The context was too short to tell the layers apart: its ratios would not be the one asked for.
            limits = [budget.per_head(visible)] * len(counts)
        else:
            limits = [math.ceil(visible * (1 - (n - count) / n)) for count in counts]
        return [min(visible, max(limit, self.sinks + 1)) for limit in limits]

    def anchors(self, keep: Tensor) -> list[int]:
        anchors = []
        for layer in keep[:, 0]:
            kept = layer.nonzero()[:, 0].tolist()
            index = max(self.sinks, len(kept) - RECENT if len(kept) > RECENT else len(kept) // 2)
            anchors.append(kept[index] if index < len(kept) else self.sinks)
        return anchors


def _keeping(ranking: Ranking, removed: list[int]) -> Tensor:
    return (ranking.n - torch.tensor(removed))[:, None].expand(-1, ranking.heads)


def _search(ranking: Ranking, ratio: float, exact: bool) -> Search:
    """The common threshold of cumulative importance, and the entries that each layer removes."""
    known = _searches.setdefault(ranking, {})
    if (ratio, exact) not in known:
        known[ratio, exact] = _bisect(ranking, ratio, exact)
    return known[ratio, exact]


def _bisect(ranking: Ranking, ratio: float, exact: bool) -> Search:
    n, layers = ranking.n, len(ranking.layers)
    target = ratio * n * layers
    low, high = 0.0, 1.0
    thresholds = ranking.cumulative.new_empty((layers, 1))
    for _ in range(40):  # past float32's resolution: the count can jump right over the target
        threshold = (low + high) / 2
        needed = torch.searchsorted(ranking.cumulative, thresholds.fill_(threshold)).numpy()[:, 0] + 1
        spare = np.maximum(0, n - ranking.sinks - 1 - needed)
        if close := abs((total := int(spare.sum())) - target) < TOLERANCE:
            break
        low, high = (low, threshold) if total < target else (threshold, high)
    room = n - ranking.protected
    shares = spare * target / spare.sum() if spare.any() else np.full(layers, target / layers)
    removed = np.minimum(np.floor(shares).astype(np.int64), room)
    if exact or not close or not spare.any() or shares.max() > room:
        for _ in range(min(int(target), room * layers) - removed.sum()):
            removed[np.argmax(np.where(removed < room, shares - removed, -np.inf))] += 1
    return threshold, removed


def _curves(ranking: Ranking) -> dict[str, Any]:
    tokens = np.unique(np.linspace(1, ranking.n, CURVE_POINTS).round().astype(int))
    cumulative = ranking.cumulative.numpy()[:, tokens - 1]
    return {"tokens": tokens.tolist(), "cumulative": cumulative.astype(float).round(4).tolist()}
