"""The lanes of an evaluation: strategies, each with any settings, at several ratios or sizes."""

import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kvdemo.errors import RequestError, brief
from kvdemo.schema.lane import Lane, read_lane
from kvdemo.schema.registry import available
from kvdemo.schema.request import with_profiles_read
from kvdemo.validation import parse_ratio, parse_size

AMOUNTS = ("ratio", "budget", "size")
RATIOS = (0.5, 0.75, 0.9)
MOST_LANES = 1000


def grid(strategy: str, /, **settings: Any) -> list[dict[str, Any]]:
    """A lane for each combination of the settings. Each is a value or a list of them: an option, or the amount."""
    choices = [value if isinstance(value, list | range) else [value] for value in settings.values()]
    lanes = []
    for values in itertools.islice(itertools.product(*choices), MOST_LANES + 1):
        chosen = dict(zip(settings, values, strict=True))
        amount = {name: chosen.pop(name) for name in AMOUNTS if name in chosen}
        lanes.append({"strategy": strategy, **amount, "options": chosen})
    return lanes


def parse_lanes(text: str, several: bool = False) -> list[dict[str, Any]]:
    """`snapkv:window=16,ratio=0.8`, or plain names separated by commas. With `several`, also `window=16|32`."""
    name, _, settings = text.partition(":")
    if not settings:
        return [{"strategy": part} for part in name.split(",")]
    given: dict[str, list[Any]] = {}
    for setting in settings.split(","):
        key, equals, words = setting.partition("=")
        if not equals:
            raise RequestError(f"Write each option as name=value, not {brief(setting)}.")
        if key in given:
            raise RequestError(f"The option {brief(key)} is given twice. Give it once.")
        quoted = words.startswith('"') and words.count('"') == 2
        given[key] = list(map(_value, words.split("|") if several and not quoted else [words]))
    return grid(name, **given)


def _value(word: str) -> Any:
    try:
        return json.loads(word)
    except ValueError:
        return word


def expand(strategies: Any, ratios: Sequence[Any] | None, sizes: Sequence[Any] | None) -> list[Lane]:
    """The full cache, and then each strategy at each ratio and size, unless it has an amount or removes nothing."""
    names = list(available())
    amounts: list[dict[str, Any]] = [
        {"ratio": one} for one in sorted(set(map(parse_ratio, _several(ratios) or RATIOS * (not sizes))))
    ]
    amounts += [{"size": size} for size in sorted(set(map(parse_size, _several(sizes))), reverse=True)]
    lanes = [Lane("full")]
    for index, given in enumerate(_flat(names if strategies is None else strategies)):
        [lane] = with_profiles_read([read_lane(given, index)])
        varied = lane.follows_ratio and isinstance(given, Mapping) and all(given.get(name) is None for name in AMOUNTS)
        variants = [Lane(lane.strategy, options=lane.options, **amount) for amount in amounts] if varied else [lane]
        lanes += [lane for lane in variants if not lane.is_full and lane not in lanes]
        if len(lanes) > MOST_LANES:
            raise RequestError(f"An evaluation takes at most {MOST_LANES:,} lanes. Make the grid smaller.")
    return lanes


def _several(value: Any) -> Sequence[Any]:
    return () if value is None else [value] if isinstance(value, str | int | float) else list(value)


def _flat(strategies: Any) -> Iterable[Any]:
    if isinstance(strategies, list | tuple):
        return [lane for part in strategies for lane in _flat(part)]
    if isinstance(strategies, type) and hasattr(strategies, "name"):
        return [{"strategy": strategies.name}]
    return parse_lanes(strategies, several=True) if isinstance(strategies, str) else [strategies]
