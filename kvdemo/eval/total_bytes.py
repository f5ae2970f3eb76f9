"""Sizes that count all the bytes that a lane holds at the end of a reply, and not only the context's."""

from dataclasses import replace

from kvdemo.cache.formats.base import NUMBER_BYTES
from kvdemo.engine.lane_plan import resolve_lane
from kvdemo.engine.sizes import whole_bytes
from kvdemo.errors import RequestError
from kvdemo.schema.lane import Lane
from kvdemo.schema.spec import ModelSpec


def with_total_size(lane: Lane, spec: ModelSpec, n: int, end: int) -> Lane:
    """With the size for a context of n tokens that leaves it at its own size after `end` tokens."""
    if lane.size is None or not lane.follows_ratio:
        return lane
    recipe, whole = resolve_lane(lane).recipe, end - n  # the newest tokens, which it does not compress
    if recipe.policy:
        whole = min(whole, recipe.policy.interval - 1)
    if recipe.compaction:
        whole = min(whole, recipe.compaction.block + recipe.compaction.newest)
    taken = whole_bytes(spec, recipe, end) - whole_bytes(spec, recipe, end - whole)
    queries = min(end - n, recipe.policy.queries) if recipe.policy else 0
    taken += queries * NUMBER_BYTES * sum(layer.query_heads * layer.key_width for layer in spec.layers)
    full = spec.cache_bytes(end, NUMBER_BYTES)
    if taken >= lane.size * full:
        raise RequestError(f"{lane.label} cannot be reached: the question and the reply alone take {taken / full:.1%}.")
    return replace(lane, size=min(1.0, (lane.size * full - taken) / spec.cache_bytes(end - whole, NUMBER_BYTES)))
