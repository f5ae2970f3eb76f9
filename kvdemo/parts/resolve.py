"""From a strategy and its options to its recipe."""

import dataclasses
from dataclasses import replace
from typing import Any, TypeVar

from kvdemo.cache.encoding import Encoding
from kvdemo.errors import RequestError, brief
from kvdemo.parts.guard import Scoring, guard
from kvdemo.parts.recipes import Recipe
from kvdemo.schema.registry import Evicting, Strategy, create

ROLES = ("scorer", "allocator", "policy", "rewrite")

S = TypeVar("S", bound=Strategy)


def recipe(strategy: str, **options: Any) -> Recipe:
    """The recipe of any named strategy, so that another can build on its parts."""
    return recipe_of(create(strategy, options))


def recipe_of(strategy: Strategy) -> Recipe:
    """The formats that its options name replace its own."""
    found = _own_recipe(strategy)
    owner = _without_formats(strategy)
    found = replace(found, **{role: guard(getattr(found, role), owner, role) for role in ROLES})
    if strategy.storage.quantised:
        return replace(found, encoding=Encoding.of(strategy.storage, found.refits))
    return replace(found, encoding=replace(found.encoding, biased=found.refits or found.encoding.biased))


def _without_formats(strategy: S) -> S:
    """Parts are told apart by their strategy's other options, so that a change of format repeats no prefill."""
    fields = (field for field in dataclasses.fields(strategy) if field.name in strategy.storage_options)
    defaults: dict[str, Any] = {field.name: field.default for field in fields}
    return replace(strategy, **defaults)


def _own_recipe(strategy: Strategy) -> Recipe:
    if not callable(getattr(strategy, "recipe", None)):
        if not isinstance(strategy, Evicting):
            raise RequestError(f"The strategy {strategy.name} needs a method `recipe`, or kvdemo.Evicting as its base.")
        return Recipe(Scoring(_without_formats(strategy)))
    found = guard(strategy, strategy, "strategy").recipe()  # type: ignore[attr-defined]
    if not isinstance(found, Recipe):
        raise RequestError(f"The recipe of {strategy.name} must be a kvdemo.parts.Recipe, not {brief(found)}.")
    if bool(found.scorer) != isinstance(strategy, Evicting) or (found.policy and not found.scorer):
        raise RequestError(
            f"The recipe of {strategy.name} does not suit its base. One of kvdemo.Evicting needs a scorer, "
            "and one of kvdemo.Strategy can have neither a scorer nor a policy."
        )
    if found.compaction and (found.policy or not (found.scorer and found.refits)):
        raise RequestError(f"The compaction of {strategy.name} needs a scorer, a rewrite that fits, and no policy.")
    return found
