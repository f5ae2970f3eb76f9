"""The part that turns a budget into each head's number of entries."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from kvdemo.parts.base import Part
from kvdemo.parts.ranking import Budget, Ranking
from kvdemo.schema.spec import ModelSpec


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

    def mean(self, n: int, budget: Budget) -> int:
        """What `counts` gives a head of n entries on average. Sizes are estimated by it before any score is known."""
        return budget.per_head(n)

    def key_ratio(self, budget: Budget) -> float:
        """The share of the keys' channels to remove from the context's entries. A rewrite ranks the channels."""
        return 0.0

    def planes(self, budget: Budget, n: int) -> list[Budget]:
        """If entries have bits of their own: an entry gets one for each of these budgets that would keep it."""
        return []

    def details(self, spec: ModelSpec, n: int, budget: Budget, kept: int, planes: list[int]) -> dict[str, Any]:
        """For the report: what the mask does not show. Of all entries, `kept` stay, and `planes` have each bit."""
        return {}

    def plot(self, ranking: Ranking) -> dict[str, Any] | None:
        """PrefixKV's curves, for the page's view of that method. The page draws no other allocator's plot."""
        return None
