"""A lane resolved to its recipe and its target, which takes no model."""

from dataclasses import dataclass
from typing import Any

from kvdemo.parts.ranking import Budget, Size, Target
from kvdemo.parts.recipes import Recipe
from kvdemo.parts.resolve import recipe_of
from kvdemo.schema.lane import Lane, complement
from kvdemo.schema.registry import create
from kvdemo.validation import plain


@dataclass(frozen=True)
class LanePlan:
    lane: Lane  # as it was asked for
    recipe: Recipe
    target: Target
    title: str
    is_full: bool  # it then needs no cache of its own
    movable: bool  # whether a change of ratio applies to it

    @property
    def key(self) -> tuple[Recipe, Target]:
        """Equal for lanes that compress a context alike."""
        return self.recipe, self.target

    @property
    def stage(self) -> str | None:
        """What a run is said to be doing while it compresses this lane, if that takes long."""
        return f"{self.title}: refitting" if self.recipe.refits else None

    def target_at(self, ratio: float) -> Target:
        """With the slider at `ratio`."""
        return Size(complement(ratio)) if isinstance(self.target, Size) else Budget(ratio)

    def __reduce__(self) -> tuple[Any, ...]:
        return resolve_lane, (self.lane,)  # a class from a plug-in's file cannot be pickled


def resolve_lane(lane: Lane) -> LanePlan:
    if not lane.settings:  # a saved report's, whose plug-in may have been loaded since
        lane = Lane(**plain(lane))
    strategy = lane.settings or create(lane.strategy, lane.options)
    target: Target = Budget(lane.ratio or 0.0, lane.budget)
    if lane.size is not None or (strategy.default_size and lane.ratio is not None):
        target = Size(lane.size or complement(lane.ratio or 0.0))
    return LanePlan(lane, recipe_of(strategy), target, lane.title, lane.is_full, lane.movable)
