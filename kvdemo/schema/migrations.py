"""Brings what earlier releases saved up to today's formats. The rules here are those of the release that saved it."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from typing import Any

GROUP = 32
Positions = list[list[list[int]]]


def lane_from_format_1(lane: Any) -> Any:
    """There, `bits` on a strategy that is no format also made KIVI the format of each side that named none."""
    options = lane.get("options") if isinstance(lane, Mapping) else None
    if not (isinstance(options, Mapping) and options.get("bits")):
        return lane
    if "".join(filter(str.isalpha, str(lane.get("strategy")))).lower() in ("kivi", "turboquant"):
        return lane
    return {**lane, "options": {**options, **{side: options.get(side) or "kivi" for side in ("keys", "values")}}}


def view_from_format_1(view: Any) -> Any:
    """A report that the page saved has more runs in its view, each with its lanes as `specs`."""
    if isinstance(view, list):
        return [view_from_format_1(item) for item in view] if view and isinstance(view[0], Mapping) else view
    if not isinstance(view, Mapping):
        return view
    specs = {"specs": list(map(lane_from_format_1, view["specs"]))} if isinstance(view.get("specs"), list) else {}
    return {key: view_from_format_1(value) for key, value in view.items()} | specs


def first_release_sizes(
    kept: Positions, final_kept: Positions, context: int, seen: int, width: int, bits: int | None, biased: bool
) -> tuple[float, int]:
    """A lane's `size` and `held_bytes`, from its masks after `context` and after `seen` tokens.

    That release quantised keys and values alike up to the last multiple of 32, and held sliding layers whole.
    """
    built, held = ([head for layer in table for head in layer] for table in (kept, final_kept))
    first, last = (tokens // GROUP * GROUP if bits else 0 for tokens in (context, seen))
    whole_entry = 2 * width * 2
    value_groups = 1 if width < GROUP else width // math.gcd(width, GROUP)
    packed_entry = 2 * math.ceil(width * (bits or 0) / 8) + 4 * value_groups

    def nbytes(heads: list[list[int]], boundary: int, key_groups: int) -> int:
        entries, packed = sum(map(len, heads)), sum(bisect_left(head, boundary) for head in heads)
        return (entries - packed) * whole_entry + packed * packed_entry + key_groups * 4 * width + 2 * biased * entries

    groups = sum(math.ceil(bisect_left(head, first) / GROUP) for head in built)
    size = nbytes(built, first, groups) / (len(built) * context * whole_entry) if context else 1.0
    return size, nbytes(held, last, groups + len(held) * (last - first) // GROUP)
