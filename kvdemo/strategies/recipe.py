"""A recipe: all that decides what becomes of a lane's cache."""

from dataclasses import dataclass

from kvdemo.cache.encoding import Encoding
from kvdemo.errors import RequestError
from kvdemo.schema.spec import ModelSpec
from kvdemo.strategies.parts import UNKNOWN_ROTATION, Allocator, Part, Policy, Rewrite, Scorer

REPLAY_ROOM = 96  # positions that an instruction and a useful chunk need


@dataclass(frozen=True)
class Recipe:
    """With no part set, it is the full cache."""

    scorer: Scorer | None = None  # without one, every entry stays
    allocator: Allocator = Allocator()
    policy: Policy | None = None  # without one, the context is pruned once
    rewrite: Rewrite | None = None
    encoding: Encoding = Encoding()
    explains: bool = False  # whether its report says what the size led it to choose

    @property
    def parts(self) -> list[Part]:
        return [part for part in (self.scorer, self.allocator, self.policy, self.rewrite) if part]

    @property
    def replays(self) -> bool:
        return any(part.replays for part in self.parts)

    @property
    def refits(self) -> bool:
        return self.rewrite is not None and self.rewrite.fits

    def check(self, spec: ModelSpec, n: int, limit: int) -> None:
        """Refuse, before any work, a context of n tokens on a model with `limit` positions."""
        if (
            any(part.replays or part.probes for part in self.parts)
            and spec.learned_positions
            and n + REPLAY_ROOM > limit
        ):
            raise RequestError(
                f"It replays the context, which leaves this model room for {limit - REPLAY_ROOM:,} "
                f"tokens of its {limit:,}; the context has {n:,}."
            )
        for part in self.parts:
            part.check(spec, n, limit)
            if part.rotates and not spec.rotation_known:
                raise RequestError(UNKNOWN_ROTATION)


def extra_passes(recipes: list[Recipe]) -> int:
    """What analysing a context costs beyond its prefill, in prefills. A replay attends to twice as much."""
    rewrites = {recipe.rewrite for recipe in recipes}
    return 2 * any(recipe.replays for recipe in recipes) + sum(rewrite.passes for rewrite in rewrites if rewrite)
