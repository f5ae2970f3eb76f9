"""A model's limit on positions: refusing what would pass it, and moving the sinks of a cache that may."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from kvdemo.cache.entries import KV, joined
from kvdemo.engine.checkpoint import Checkpoint
from kvdemo.engine.compress import rebuild
from kvdemo.engine.read import Tokens, embed, read
from kvdemo.errors import TooLong
from kvdemo.limits import MAX_ENDLESS_TOKENS, MAX_TOKENS
from kvdemo.models.decoder import Decoder
from kvdemo.models.model import Model
from kvdemo.steps import Steps

MOST_OF_SPAN = 0.75  # of its model's positions that an endless chat in a fixed memory fills, to leave room for a turn


def most_held(checkpoint: Checkpoint) -> int:
    """The entries of its fullest head."""
    return max(int(group.most_held.max()) for group in checkpoint.cache.groups)


def require_length(model: Model, tokens: int, steps: int, endless: bool) -> None:
    """Refuse to write `steps` new tokens behind so many."""
    if tokens + steps > (limit := MAX_ENDLESS_TOKENS if endless else min(model.max_positions, MAX_TOKENS)):
        raise TooLong(
            f"Too many tokens: there would be {tokens}, and {steps} new ones would pass the limit of {limit} "
            f"positions{'' if endless else ', which this strategy does not raise'}. "
            "Nothing has changed: ask for fewer new tokens, or shorten the text."
        )


def span(model: Model, checkpoint: Checkpoint, unread: int, steps: int, longest_read: int | None = None) -> int:
    """The most entries that a head holds at once, if the cache is to pass its model's limit. Otherwise 0."""
    eviction, total = checkpoint.eviction, len(checkpoint.ids) + unread + steps
    if not eviction or total <= model.max_positions:
        return 0
    held, budget = most_held(checkpoint), max(int(eviction.limits(group, total).max()) for group in model.spec.groups)
    return min(held + unread + steps, max(held, budget) + min(unread, longest_read or unread) + 1)


def require_room(
    model: Model, checkpoint: Checkpoint, unread: int, steps: int, longest_read: int | None = None
) -> None:
    """Refuse to read `unread` more tokens, at most `longest_read` before each eviction, and then write `steps`."""
    endless = bool(checkpoint.eviction and checkpoint.eviction.max_positions)
    require_length(model, len(checkpoint.ids) + unread, steps, endless)
    require_span(model, span(model, checkpoint, unread, steps, longest_read))


def require_span(model: Model, tokens: int) -> None:
    """For a cache that passes the model's limit, and holds so many tokens at once."""
    if tokens > model.max_positions:
        raise TooLong(
            f"Too many tokens: the cache would hold {tokens} at once, and the limit of {model.name} is "
            f"{model.max_positions}. Shorten the turn, or hold the cache to a smaller budget or memory_mb."
        )


def sinks_lag(checkpoint: Checkpoint, end: int) -> bool:
    """Whether the token before `end` would see the sinks from further than the model was trained for."""
    eviction = checkpoint.eviction
    return bool(eviction and eviction.max_positions and end - eviction.shift > eviction.max_positions)


def with_sinks_moved(decoder: Decoder, checkpoint: Checkpoint) -> Steps[Checkpoint]:
    """The sinks and system prompts stand just before the oldest other entry. RoPE sees only distances, so that stays.

    They are read again at their new positions. Rotating their stored keys would round them once more at every move.
    """
    eviction, (held, bits) = checkpoint.eviction, checkpoint.tables()
    assert eviction
    others = held.any(0).any(0) & ~eviction.anchored.covers(torch.arange(len(checkpoint.ids)))
    oldest = int(F.pad(others, (0, 1), value=True).nonzero()[0])
    moved = [position for position in eviction.anchored.positions if position < oldest]
    checkpoint = replace(checkpoint, eviction=replace(eviction, shift=oldest - len(moved)))
    if not moved:
        return checkpoint
    ids, empty = [checkpoint.ids[position] for position in moved], Checkpoint(checkpoint.spec, checkpoint.positioning)
    again = yield from read(decoder, empty, ids, Tokens.at(embed(decoder, ids), oldest - len(moved)))

    def entries(layer: int) -> Steps[KV]:
        fresh = again.entries(layer)
        positions = torch.tensor(moved, dtype=torch.int32)[len(moved) - fresh.keys.shape[1] :]
        yield
        return joined([replace(fresh, positions=positions), checkpoint.entries(layer).without(0, oldest)])

    return (yield from rebuild(decoder, checkpoint, checkpoint.cache.encoding, held, bits, entries, moved))
