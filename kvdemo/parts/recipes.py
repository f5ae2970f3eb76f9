"""A recipe: all that decides what becomes of a lane's cache."""

from dataclasses import dataclass, replace

from kvdemo.cache.encoding import Encoding
from kvdemo.errors import RequestError, TooLong, unknown
from kvdemo.parts.allocator import Allocator
from kvdemo.parts.base import NEEDS, Part
from kvdemo.parts.compaction import Compaction
from kvdemo.parts.policy import Policy
from kvdemo.parts.ranking import Budget
from kvdemo.parts.rewrite import Rewrite
from kvdemo.parts.scorer import Scorer
from kvdemo.schema.spec import ModelSpec

REPLAY_ROOM = 96  # positions that an instruction and a useful chunk need
UNKNOWN_ROTATION = (
    "It rotates keys or queries to other positions, and this model encodes the positions of this context "
    "in a way that kvdemo cannot undo. Choose another strategy."
)


@dataclass(frozen=True)
class Recipe:
    """With no part set, it is the full cache."""

    scorer: Scorer | None = None  # without one, every entry stays
    allocator: Allocator = Allocator()
    policy: Policy | None = None  # without one, the context is pruned once
    rewrite: Rewrite | None = None
    encoding: Encoding = Encoding()
    compaction: Compaction | None = None  # it needs a scorer, and a rewrite that fits

    @property
    def scorers(self) -> list[Scorer]:
        """Its scorer, after all that this one combines."""
        return with_inputs(self.scorer) if self.scorer else []

    @property
    def parts(self) -> list[Part]:
        return [part for part in (*self.scorers, self.allocator, self.policy, self.rewrite) if part]

    @property
    def needs(self) -> set[str]:
        return {need for part in self.parts for need in part.needs}

    @property
    def refits(self) -> bool:
        return self.rewrite is not None and self.rewrite.fits

    @property
    def ranks_by_ratio(self) -> bool:
        """Whether each ratio has a ranking of its own."""
        return any(scorer.follows_ratio for scorer in self.scorers)

    @property
    def grows(self) -> bool:
        """Whether a cache can read more text and stay at its size."""
        only_stores = not self.scorer and (not self.rewrite or self.rewrite.replaces_prefill)
        return bool(self.compaction or self.policy) or only_stores

    def reads_in_chunks(self, n: int, picture: bool) -> bool:
        return bool(self.compaction and n > self.compaction.whole and not picture)

    def encoding_at(self, budget: Budget) -> Encoding:
        return replace(self.encoding, key_ratio=self.allocator.key_ratio(budget))

    def check(self, spec: ModelSpec, n: int, limit: int) -> None:
        """Refuse, before any work, a context of n tokens on a model with `limit` positions."""
        needs = self.needs
        for need in needs.difference(NEEDS):
            raise unknown("need", need, NEEDS)
        if needs & {"replay", "gradients", "probes"} and spec.learned_positions and n + REPLAY_ROOM > limit:
            raise TooLong(
                f"It replays the context, which leaves this model room for {limit - REPLAY_ROOM:,} "
                f"tokens of its {limit:,}; the context has {n:,}."
            )
        for part in self.parts:
            part.check(spec, n, limit)
        if needs & {"rotation", "unrotated_keys"} and not spec.rotation_known:
            raise RequestError(UNKNOWN_ROTATION)


def with_inputs(scorer: Scorer) -> list[Scorer]:
    return [*(inner for source in scorer.inputs for inner in with_inputs(source)), scorer]


def needs_of(recipes: list[Recipe]) -> set[str]:
    return {need for recipe in recipes for need in recipe.needs}


def extra_passes(recipes: list[Recipe]) -> int:
    """What analysing a context costs beyond its prefill, in prefills. A replay attends to twice as much."""
    needs, rewrites = needs_of(recipes), {recipe.rewrite for recipe in recipes}
    replays = 2 * ("replay" in needs) + 6 * ("gradients" in needs)
    return replays + ("logprobs" in needs) + sum(rewrite.passes for rewrite in rewrites if rewrite)
