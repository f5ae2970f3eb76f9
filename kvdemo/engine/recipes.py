"""From a strategy and its options to its recipe."""

import dataclasses
from dataclasses import replace
from typing import Any

from kvdemo.engine.guard import Scoring, guard
from kvdemo.errors import RequestError, brief
from kvdemo.parts import Encoding, Recipe
from kvdemo.schema import catalogue
from kvdemo.schema.plugins import available
from kvdemo.schema.strategy import Evicting, Strategy, create, is_plugin
from kvdemo.strategies.presets import preset


def recipe(strategy: str, **options: Any) -> Recipe:
    """The recipe of any named strategy, so that a plug-in can build on its parts."""
    available()
    return recipe_of(create(strategy, options))


def recipe_of(strategy: Strategy) -> Recipe:
    """`while_decoding` and the options of storage mean the same for every strategy that has them."""
    found = _plugin_recipe(strategy) if is_plugin(type(strategy)) else preset(strategy, _wrapped(strategy))
    if isinstance(strategy, catalogue.Rolling) and not strategy.while_decoding:
        found = replace(found, policy=None)
    if strategy.storage.quantised:
        return replace(found, encoding=Encoding.of(strategy.storage, found.refits))
    return replace(found, encoding=replace(found.encoding, biased=found.refits or found.encoding.biased))


def _wrapped(strategy: Strategy) -> Recipe | None:
    """The recipe of the strategy whose scores a wrapper takes."""
    if not isinstance(strategy, catalogue.Wrapper):
        return None
    available()
    inner = create(strategy.scorer, {})
    if inner.name not in catalogue.scorers():
        raise RequestError(f"scorer must name a strategy with scores of its own: {', '.join(catalogue.scorers())}.")
    if isinstance(inner, catalogue.SnapKV):
        inner = replace(inner, window=strategy.window, kernel=strategy.kernel)
    return recipe_of(inner)


def _plugin_recipe(strategy: Strategy) -> Recipe:
    """Its parts are told apart by all options but those of storage, so a change of format repeats no prefill."""
    storage = [*strategy.storage_options, *(["bits"] if isinstance(strategy, Evicting) else [])]
    defaults: dict[str, Any] = {
        field.name: field.default for field in dataclasses.fields(strategy) if field.name in storage
    }
    owner = replace(strategy, **defaults)
    if not callable(getattr(owner, "recipe", None)):
        if not isinstance(owner, Evicting):
            raise RequestError(f"The strategy {owner.name} needs a method `recipe`, or kvdemo.Evicting as its base.")
        return Recipe(guard(Scoring(owner), owner, "scorer"))
    found = guard(owner, owner, "strategy").recipe()  # type: ignore[attr-defined]
    if not isinstance(found, Recipe):
        raise RequestError(f"The recipe of {owner.name} must be a kvdemo.parts.Recipe, not {brief(found)}.")
    if bool(found.scorer) != owner.follows_ratio or (found.policy and not found.scorer):
        raise RequestError(
            f"The recipe of {owner.name} does not suit its base. One of kvdemo.Evicting needs a scorer, "
            "and one of kvdemo.Strategy can have neither a scorer nor a policy."
        )
    roles = ("scorer", "allocator", "policy", "rewrite")
    return replace(found, **{role: guard(getattr(found, role), owner, role) for role in roles})
