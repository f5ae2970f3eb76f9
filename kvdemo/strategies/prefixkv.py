"""PrefixKV (arXiv:2412.03409): every layer keeps the same share of its own attention mass."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvdemo.errors import RequestError
from kvdemo.fields import option
from kvdemo.files.budgets import check_budgets
from kvdemo.geometry import Geometry
from kvdemo.strategies.base import Rolling, sinks_option
from kvdemo.strategies.budget import Budget, Ranking
from kvdemo.strategies.layer import Layer
from kvdemo.strategies.registry import register

TOLERANCE = 5  # the authors' search stops this close to its target, in entries over all layers
RECENT = 25  # decoding evicts from this many entries before the end of the pruned context
CURVE_POINTS = 128


class Importance(Ranking):
    """A ranking with the budget search on top."""

    @cached_property
    def cumulative(self) -> NDArray[np.float32]:
        """[layer, k]: the share of a layer's importance in its best k + 1 tokens."""
        ordered = self.scores[:, 0].sort(descending=True).values
        return (ordered / ordered.sum(-1, keepdim=True)).cumsum(-1).numpy()

    @cached_property
    def _searched(self) -> dict[tuple[float, bool], tuple[float, NDArray[np.int64]]]:
        return {}

    def search(self, ratio: float, exact: bool) -> tuple[float, NDArray[np.int64]]:
        """The common threshold, and the entries that each layer removes."""
        if (ratio, exact) not in self._searched:
            self._searched[ratio, exact] = self._search(ratio, exact)
        return self._searched[ratio, exact]

    def _search(self, ratio: float, exact: bool) -> tuple[float, NDArray[np.int64]]:
        target = ratio * self.n * self.layers
        low, high = 0.0, 1.0
        for _ in range(40):  # past float32's resolution: the count can jump right over the target
            threshold = (low + high) / 2
            needed = (self.cumulative < np.float32(threshold)).sum(1) + 1
            spare = np.maximum(0, self.n - needed - self.sinks - 1)
            if close := abs(spare.sum() - target) < TOLERANCE:
                break
            low, high = (low, threshold) if spare.sum() < target else (threshold, high)
        room = self.n - self.protected
        shares = spare * target / spare.sum() if spare.any() else np.full(self.layers, target / self.layers)
        removed = np.minimum(np.floor(shares).astype(np.int64), room)
        if exact or not close or not spare.any() or shares.max() > room:
            for _ in range(min(int(target), room * self.layers) - removed.sum()):
                removed[np.argmax(np.where(removed < room, shares - removed, -np.inf))] += 1
        return threshold, removed


@register
class PrefixKV(Rolling):
    name = "prefixkv"
    title = "PrefixKV"
    paper = "https://arxiv.org/abs/2412.03409"
    summary = "Searches a budget per layer, so that every layer keeps the same share of its attention."

    sinks: int = sinks_option()
    profile: tuple[float, ...] | None = option(None, "A budget file, in place of the search and the ratio")
    exact_budget: bool = option(False, "Remove the whole share; the authors round each layer's count down")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.profile is not None:
            check_budgets(self.profile, "profile")

    @property
    def follows_ratio(self) -> bool:
        return self.profile is None

    def check(self, geometry: Geometry, n: int, limit: int, rotary: bool) -> None:
        if self.profile and len(self.profile) != geometry.layers:
            raise RequestError(f"The budget file is for {len(self.profile)} layers; this model has {geometry.layers}.")

    def score(self, layer: Layer) -> Tensor:
        return layer.received.mean(0)

    def rank(self, scores: Tensor) -> Ranking:
        return Importance(scores, self.sinks, newest=1)

    def counts(self, ranking: Ranking, budget: Budget) -> Tensor:
        assert isinstance(ranking, Importance)
        if self.profile:
            removed = [min(round(ratio * ranking.n), ranking.n - ranking.protected) for ratio in self.profile]
        else:
            removed = ranking.search(budget.share_removed(ranking.n), self.exact_budget)[1].tolist()
        return (ranking.n - torch.tensor(removed))[:, None].expand(-1, ranking.heads)

    def limits(self, counts: list[int], ranking: Ranking, budget: Budget, seen: int) -> list[int]:
        n = ranking.n
        if self.profile:
            limits = [math.ceil(seen * (1 - ratio)) for ratio in self.profile]
        elif budget.entries is not None:
            limits = counts if budget.entries < n else [budget.entries] * len(counts)
        elif sum(counts) == n * len(counts) or max(counts) == ranking.protected:
            # The context was too short to tell the layers apart: its ratios would not be the one asked for.
            limits = [budget.per_head(seen)] * len(counts)
        else:
            limits = [math.ceil(seen * (1 - (n - count) / n)) for count in counts]
        return [min(seen, max(limit, self.sinks + 1)) for limit in limits]

    def anchors(self, keep: Tensor) -> list[int]:
        anchors = []
        for layer in keep[:, 0]:
            kept = layer.nonzero()[:, 0].tolist()
            index = max(self.sinks, len(kept) - RECENT if len(kept) > RECENT else len(kept) // 2)
            anchors.append(kept[index] if index < len(kept) else self.sinks)
        return anchors

    def plot(self, ranking: Ranking) -> dict[str, Any] | None:
        assert isinstance(ranking, Importance)
        tokens = np.unique(np.linspace(1, ranking.n, CURVE_POINTS).round().astype(int))
        return {
            "tokens": tokens.tolist(),
            "cumulative": ranking.cumulative[:, tokens - 1].astype(float).round(4).tolist(),
            "thresholds": None if self.profile else [ranking.search(p / 100, False)[0] for p in range(100)],
        }
