"""The four kinds of part in a recipe. Each is a frozen dataclass, so that equal parts can share their work."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from kvdemo.attention.prefill import Layer
from kvdemo.cache.formats.mixed_bits import Grid
from kvdemo.cache.state import State
from kvdemo.schema.spec import ModelSpec
from kvdemo.steps import Steps
from kvdemo.strategies.ranking import Budget, Ranking, order_by_score

UNKNOWN_ROTATION = (
    "It turns keys or queries to other positions, and this model encodes the positions of this context "
    "in a way that kvdemo cannot undo. Choose another strategy."
)


@dataclass(frozen=True)
class KV:
    """One layer's entries: keys and values [kv_head, entry, width], with an optional logit bias [kv_head, entry].

    They are the newest of the context: all of it, or as many as the layer's window reaches.
    """

    keys: Tensor
    values: Tensor
    bias: Tensor | None = None
    grids: tuple[Grid, ...] = ()  # of the keys and the values, if they were rounded to bits of their own


@dataclass(frozen=True)
class Replay:
    """The model repeating context positions `start` to `stop`, behind the full cache."""

    start: int
    stop: int
    queries: list[Tensor]  # per layer [kv_head, group, length, width]; the first is at position n
    keys: list[Tensor]  # per layer [kv_head, length, width]


@dataclass(frozen=True)
class Probed:
    """One layer's attention while it read the probes: made-up questions and answers, each behind the full cache."""

    queries: Tensor  # [kv_head, query, width], in 16 bits
    outputs: Tensor  # [kv_head, query, width], likewise
    normalisers: Tensor  # [kv_head, query]: the log of the softmax's denominator
    positions: Tensor  # [query]
    places: Tensor  # [query]: the position in the context that its probe is about
    squares: Tensor  # [kv_head, entry]: each entry's squared weights, summed over the queries


class Reader(Protocol):
    """Lets a part run the model again after the prefill."""

    spec: ModelSpec
    n: int  # the context's tokens
    layers: list[KV]

    def replays(self) -> Steps[list[Replay]]:
        """Ask the model to repeat the context, chunk by chunk. It does so once, however many parts ask."""

    def probes(self) -> Steps[list[Probed]]:
        """Read probes that cover the whole context. It does so once, however many parts ask."""

    def reread(self, cache: list[KV]) -> Steps[list[KV]]:
        """Feed the context again behind `cache`, and return the new entries, their keys turned back by n positions."""

    def read_through(self, alter: Callable[[Layer], KV], stage: str) -> Steps[tuple[list[KV], State]]:
        """Prefill afresh, with each layer attending to its entries as `alter` gives them. Return them unaltered."""


@dataclass(frozen=True)
class Part:
    replays: ClassVar[bool] = False  # whether it asks the Reader for replays
    probes: ClassVar[bool] = False  # or for probes
    rotates: ClassVar[bool] = False  # whether it turns keys or queries to other positions

    def check(self, spec: ModelSpec, n: int, limit: int) -> None:
        """Refuse, before any work, a context of n tokens on a model with `limit` positions."""


@dataclass(frozen=True, kw_only=True)
class Scorer(Part):
    """Says which entries matter. No ratio enters it, so it runs once for a context. This one prefers the newest."""

    reads_received: ClassVar[bool] = False  # whether it reads Layer.received, which is then gathered in small steps

    sinks: int = 0  # first tokens that rank above all others
    newest: int = 0  # last tokens that rank next

    @property
    def name(self) -> str:
        """For messages."""
        return type(self).__name__

    def score(self, layer: Layer) -> Tensor:
        """[kv_head, n], or [n] for all heads alike: higher scores stay longer."""
        return layer.positions

    def rescore(self, scores: Tensor, reader: Reader) -> Steps[None]:
        """After the prefill, change the scores [layer, kv_head, n] in place."""
        yield from ()

    def order(self, scores: Tensor, sinks: int) -> Tensor:
        """[kv_head, m]: the indices of a layer's m entries, from best to worst. The first `sinks` are sinks."""
        return order_by_score(scores, sinks, self.newest)


@dataclass(frozen=True)
class Allocator(Part):
    """Shares a budget out among layers and heads. This one gives every head the same."""

    steps_per_entry: ClassVar[int] = 1  # how finely the mean number of entries per head can be set

    def fewest(self, sinks: int, newest: int) -> int:
        """The entries that each head keeps however small the budget."""
        return max(1, sinks)

    def counts(self, ranking: Ranking, budget: Budget) -> Tensor:
        """[layer, kv_head]: how many of its best entries each head keeps."""
        return ranking.evenly(budget.per_head(ranking.n))

    def planes(self, budget: Budget, n: int) -> list[Budget]:
        """If entries have bits of their own: an entry gets one for each of these budgets that would keep it."""
        return []

    def plot(self, ranking: Ranking) -> dict[str, Any] | None:
        """Data for a view of its own on the page."""
        return None


@dataclass(frozen=True)
class Quota:
    """What the allocator gave one group of layers."""

    budget: Budget
    layers: tuple[int, ...]
    n: int  # the entries that each head had to choose from
    counts: list[int]  # per layer, the most that a head kept
    protected: int


@dataclass(frozen=True)
class Slots:
    """A group of layers' entries while decoding. Tensors are [layer, kv_head, slot]; empty slots are ignored."""

    positions: Tensor
    total: Tensor  # the prefill score, plus all attention received since, summed over each group of query heads
    latest: Tensor  # attention from the newest query
    seen: int  # tokens so far
    limit: int  # entries that the fullest layer may keep
    anchors: Tensor  # [layer, 1, 1]: earlier positions are never evicted


@dataclass(frozen=True, kw_only=True)
class Policy(Part):
    """Goes on evicting as new tokens arrive, so that the budget holds. This one drops the oldest past the sinks."""

    reads_attention: ClassVar[bool] = False  # whether it reads Slots.total or Slots.latest

    sinks: int = 0

    def limits(self, quota: Quota, visible: int) -> list[int]:
        """Per layer, the entries that a head may hold when an unpruned one holds `visible`."""
        return [max(quota.budget.per_head(visible), min(visible, self.sinks))] * len(quota.layers)

    def anchors(self, keep: Tensor) -> list[int]:
        """Per layer, the position before which nothing is evicted, given the context's mask [layer, kv_head, n]."""
        return [self.sinks] * len(keep)

    def priority(self, slots: Slots) -> Tensor:
        """[layer, kv_head, slot]: the lowest goes first."""
        return torch.where(slots.positions < slots.anchors, torch.inf, slots.positions)


class Rewriter(Protocol):
    """A rewrite that has analysed one context."""

    nbytes: int
    details: dict[str, Any]  # goes into the report
    state: State | None  # in place of the prefill's

    def entries(self, layer: int, keep: Tensor, bits: Tensor | None = None) -> Steps[KV]:
        """The layer's entries as they should be stored, if those in `keep` [kv_head, entry] stay, with those `bits`."""


@dataclass(frozen=True)
class Rewrite(Part):
    """Changes the entries that stay."""

    fits: ClassVar[bool] = False  # whether it fits them to each mask anew, which gives each entry a bias
    replaces_prefill: ClassVar[bool] = False  # whether it reads nothing that the prefill leaves

    @property
    def passes(self) -> int:
        """What its analysis costs besides the replays, in prefills. A second reading attends to twice as much."""
        return 0

    def analyse(self, reader: Reader) -> Steps[Rewriter]:
        raise NotImplementedError

    def working_bytes(self, spec: ModelSpec, n: int) -> int:
        """The most memory that it takes for a context of n tokens, besides the replays."""
        raise NotImplementedError
