"""From scores to masks. Rounding, ties and protected tokens are settled here and nowhere else."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from kvdemo.cache.transfer import upload


def round_down(entries: float) -> int:
    """As the decimal ratio means it: in floats, 200 × (1 − 0.8) falls just short of 40."""
    return int(round(entries, 6))


@dataclass(frozen=True)
class Budget:
    """Either the share removed or a constant number of entries per head."""

    ratio: float = 0.0
    entries: int | None = None

    def per_head(self, n: int) -> int:
        """Entries that a head keeps of n."""
        return min(n, self.entries or max(1, round_down(n * (1 - self.ratio))))

    def share_removed(self, n: int) -> float:
        return self.ratio if self.entries is None else 1 - self.per_head(n) / max(n, 1)


@dataclass(frozen=True)
class Size:
    """As much as fits this share of the full 16-bit cache."""

    share: float


Target = Budget | Size


def order_by_score(scores: Tensor, sinks: int = 0, newest: int = 0) -> Tensor:
    """The indices of `scores` […, n], from best to worst.

    Sinks come first, then the protected newest from the newest back, then the rest by score. Of equal scores the
    earlier wins.
    """
    n = scores.shape[-1]
    sinks = min(sinks, n)
    end = max(sinks, n - newest)
    first = upload(torch.cat([torch.arange(sinks), torch.arange(n - 1, end - 1, -1)]), scores.device)
    rest = scores[..., sinks:end].argsort(dim=-1, descending=True, stable=True) + sinks
    return torch.cat([first.expand(*scores.shape[:-1], -1), rest], -1).int()


class Ranking:
    """Each head's entries, best first, for layers that have the same n entries to choose from.

    No ratio enters it, so one ranking serves the whole slider. Whatever has to be sorted is sorted once, on the model's
    `device`. The tables then lie on the host, where a budget's counts are a binary search that waits for nothing.
    """

    def __init__(
        self,
        layers: tuple[int, ...],
        scores: Tensor,
        order: Tensor,
        sinks: int = 0,
        newest: int = 0,
        device: torch.device | None = None,
    ) -> None:
        """`scores` and `order` are [layer, kv_head, n]."""
        self.layers, self.scores, self.order = layers, scores, order
        (_, self.heads, self.n), self._device = scores.shape, device or scores.device
        self.sinks = min(sinks, self.n)
        self.protected = min(self.sinks + newest, self.n)

    @cached_property
    def rank(self) -> Tensor:
        """[layer, kv_head, n]: each entry's place in `order`."""
        return _invert(upload(self.order, self._device).long()).cpu()

    @cached_property
    def cumulative(self) -> Tensor:
        """[layer, k]: the share of the first head's scores that lies in its best k + 1 entries."""
        ordered = self.scores[:, 0].sort(descending=True).values
        return (ordered / ordered.sum(-1, keepdim=True)).cumsum(-1)

    def evenly(self, count: int) -> Tensor:
        """Counts that give every head `count` entries, or its sinks if they are more."""
        return torch.full((len(self.layers), self.heads), max(count, self.sinks))

    def within_layers(self, total: int, at_least: int = 0) -> Tensor:
        """Counts when the heads of each layer compete for `total` entries."""
        return _compete(self._layer_places, total, max(at_least, self.sinks))

    def across_layers(self, total: int) -> Tensor:
        """Counts when all heads of all layers compete for `total` entries."""
        places = self._model_places[0]  # every head's sinks come first in it, so no head falls short of those
        cut = torch.full((len(places), 1), max(total, self.sinks * len(places)), dtype=torch.int32)
        return torch.searchsorted(places, cut).view(-1, self.heads)

    @cached_property
    def _layer_places(self) -> Tensor:
        return self._places(len(self.layers))

    @cached_property
    def _model_places(self) -> Tensor:
        return self._places(1)

    def _places(self, pools: int) -> Tensor:
        """[pool, head, n]: the place in its pool of each head's best, second best and so on."""
        ordered = upload(self.scores, self._device).gather(-1, upload(self.order, self._device).long())
        ordered[..., : self.protected] = torch.inf
        # A scorer's own order may put an entry before better ones. It then competes with the best score behind it.
        ordered = ordered.flip(-1).cummax(-1).values.flip(-1)
        by_rank = ordered.view(pools, -1, self.n).mT.flatten(1)  # so that ties spread evenly over heads
        places = _invert(by_rank.argsort(dim=-1, descending=True, stable=True))
        return places.view(pools, self.n, -1).mT.contiguous().cpu()


def _invert(order: Tensor) -> Tensor:
    places = torch.arange(order.shape[-1], dtype=torch.int32, device=order.device).expand_as(order)
    return places.new_empty(order.shape).scatter_(-1, order, places)


def _compete(places: Tensor, total: int, at_least: int) -> Tensor:
    """Lower each pool's cut until its heads, each given `at_least`, hold `total` between them."""
    pools, heads, _ = places.shape
    total = max(total, at_least * heads)
    cut = torch.full((pools, 1, 1), total, dtype=torch.int32)
    while True:
        counts = torch.searchsorted(places, cut.expand(-1, heads, 1).contiguous())[..., 0].clamp(min=at_least)
        excess = (counts.sum(1) - total).clamp(min=0)
        if not excess.any():
            return counts
        cut -= excess.view(-1, 1, 1).int()
