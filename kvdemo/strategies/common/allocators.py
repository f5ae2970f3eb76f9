"""The allocator that several strategies share."""

from dataclasses import dataclass

from torch import Tensor

from kvdemo.parts import Allocator, Budget, Ranking, round_down


@dataclass(frozen=True)
class AcrossLayers(Allocator):
    """All heads of all layers compete for one budget, as in KVzip."""

    steps_per_entry = 16

    def counts(self, ranking: Ranking, budget: Budget) -> Tensor:
        heads = len(ranking.layers) * ranking.heads
        if budget.entries is not None:
            return ranking.across_layers(heads * budget.per_head(ranking.n))
        return ranking.across_layers(heads * ranking.n - round_down(heads * ranking.n * budget.ratio))
