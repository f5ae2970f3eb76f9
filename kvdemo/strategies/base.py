"""What a strategy is. It sees statistics, and imports no model, cache or page code."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from kvdemo import fields
from kvdemo.fields import option
from kvdemo.geometry import Geometry
from kvdemo.sizes import Storage
from kvdemo.strategies.budget import Budget, Ranking
from kvdemo.strategies.layer import Layer

BITS = (2, 4, 8)


def sinks_option() -> int:
    return option(4, "Sinks: first tokens that always stay", low=0, high=1024)


@dataclass(frozen=True)
class KV:
    """Keys and values of one layer, each [kv_head, n, head_dim], with an optional logit bias [kv_head, n]."""

    keys: Tensor
    values: Tensor
    bias: Tensor | None = None


@dataclass(frozen=True)
class Replay:
    """The model repeating context positions `start` to `stop`, behind the full cache."""

    start: int
    stop: int
    queries: list[Tensor]  # per layer [kv_head, group, length, head_dim]
    keys: list[Tensor]  # per layer [kv_head, length, head_dim]


class Reader(Protocol):
    """Lets a strategy run the model again after the prefill."""

    geometry: Geometry
    layers: list[KV]

    def replays(self) -> list[Replay]:
        """Ask the model to repeat the context, chunk by chunk."""

    def reread(self, cache: list[KV]) -> list[KV]:
        """Feed the context again behind `cache`, and return the new entries, keys turned back to 0..n − 1."""


@dataclass
class Analysis:
    """All that a strategy learnt from one context. No ratio enters it."""

    ranking: Ranking
    layers: list[KV]  # the entries that the lane chooses from
    queries: list[Tensor] = field(default_factory=list)  # per layer, for a refit
    details: dict[str, Any] = field(default_factory=dict)  # goes into the report


@dataclass(frozen=True, kw_only=True)
class Strategy:
    """A way to treat the cache. Most strategies set the four texts and write `score`."""

    name: ClassVar[str]
    title: ClassVar[str]
    paper: ClassVar[str] = ""
    summary: ClassVar[str] = ""

    def __post_init__(self) -> None:
        fields.check(self)

    @property
    def follows_ratio(self) -> bool:
        """Whether the lane's ratio or budget decides what stays."""
        return False

    @property
    def storage_bits(self) -> int | None:
        return None

    def storage(self, head_dim: int) -> Storage:
        return Storage(head_dim, self.storage_bits, biased=isinstance(self, Refitting))

    def check(self, geometry: Geometry, n: int, limit: int, rotary: bool) -> None:
        """Refuse, before any work, a context of n tokens on a model with `limit` positions."""

    def passes(self) -> int:
        """Extra passes over the context that `analyse` makes."""
        return 0

    def score(self, layer: Layer) -> Tensor:
        """[kv_head, n], or [n] for all heads alike: higher scores stay longer."""
        return layer.positions

    def rank(self, scores: Tensor) -> Ranking:
        """Order the scores [layer, kv_head, n]. Override it to protect tokens."""
        return Ranking(scores)

    def analyse(self, scores: Tensor, reader: Reader) -> Analysis:
        return Analysis(self.rank(scores), reader.layers)

    def counts(self, ranking: Ranking, budget: Budget) -> Tensor:
        """[layer, kv_head]: how many entries each head keeps."""
        return ranking.evenly(ranking.n)

    def plot(self, ranking: Ranking) -> dict[str, Any] | None:
        """Data for a view of the strategy's own."""
        return None


@dataclass(frozen=True, kw_only=True)
class Evicting(Strategy):
    """Removes entries from the context, once. Each head keeps its best `score`s."""

    bits: int | None = option(None, "Also quantise the survivors to this many bits", choices=BITS)

    @property
    def follows_ratio(self) -> bool:
        return True

    @property
    def storage_bits(self) -> int | None:
        return self.bits

    def counts(self, ranking: Ranking, budget: Budget) -> Tensor:
        return ranking.evenly(budget.per_head(ranking.n))


@dataclass(frozen=True, kw_only=True)
class Refitting(Evicting):
    """Also changes the entries that stay, and gives each a bias."""

    def refit(self, analysis: Analysis, layer: int, keep: Tensor, scale: float) -> KV:
        """The layer's entries, fitted to the mask `keep` [kv_head, n]."""
        raise NotImplementedError


@dataclass(frozen=True)
class Slots:
    """A lane's entries while decoding. Tensors are [layer, kv_head, slot]; empty slots are ignored."""

    positions: Tensor
    total: Tensor  # the prefill score, plus all attention received since
    latest: Tensor  # attention from the newest query
    seen: int  # tokens so far
    limit: int  # entries that the fullest layer may keep
    anchors: Tensor  # [layer, 1, 1]: earlier positions are never evicted


@dataclass(frozen=True, kw_only=True)
class Rolling(Evicting):
    """Goes on evicting as new tokens arrive, so that its budget holds."""

    reads_attention: ClassVar[bool] = False

    while_decoding: bool = option(True, "Keep pruning as new tokens arrive")

    def limits(self, counts: list[int], ranking: Ranking, budget: Budget, seen: int) -> list[int]:
        """Per layer, the entries that a head may hold after `seen` tokens. It kept `counts` of the context."""
        return [max(budget.per_head(seen), min(seen, self.least()))] * ranking.layers

    def least(self) -> int:
        """Entries that stay whatever the budget."""
        return 1

    def anchors(self, keep: Tensor) -> list[int]:
        """Per layer, the position before which decoding evicts nothing, given the context's mask."""
        return [0] * len(keep)

    def priority(self, slots: Slots) -> Tensor:
        """[layer, kv_head, slot]: the lowest goes first. By default that is the oldest past the anchor."""
        return torch.where(slots.positions < slots.anchors, torch.inf, slots.positions)
