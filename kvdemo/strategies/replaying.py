"""What KVzip and attention matching share: a replay of the context, and one budget for all heads."""

from dataclasses import dataclass

from torch import Tensor

from kvdemo.errors import RequestError
from kvdemo.geometry import Geometry
from kvdemo.strategies.base import Evicting
from kvdemo.strategies.budget import Budget, Ranking, round_down

REPLAY_ROOM = 96  # positions that an instruction and a useful chunk need


@dataclass(frozen=True, kw_only=True)
class Replaying(Evicting):
    def check(self, geometry: Geometry, n: int, limit: int, rotary: bool) -> None:
        if not rotary and geometry.slopes is None and n + REPLAY_ROOM > limit:
            raise RequestError(
                f"{self.name} replays the context, which leaves this model room for {limit - REPLAY_ROOM:,} "
                f"tokens of its {limit:,}; the context has {n:,}."
            )

    def passes(self) -> int:
        return 2  # a replay attends to twice as much as the prefill

    def counts(self, ranking: Ranking, budget: Budget) -> Tensor:
        heads = ranking.layers * ranking.heads
        if budget.entries is not None:
            return ranking.across_layers(heads * budget.per_head(ranking.n))
        return ranking.across_layers(heads * ranking.n - round_down(heads * ranking.n * budget.ratio))
