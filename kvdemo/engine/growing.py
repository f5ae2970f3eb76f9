"""A checkpoint that reads more text: its limits, and holding it to a number of bytes."""

from kvdemo.cache.formats.base import NUMBER_BYTES
from kvdemo.cache.memory import Memory
from kvdemo.engine import compaction
from kvdemo.engine.checkpoint import Checkpoint
from kvdemo.engine.sequences import GROWTH, Sequences
from kvdemo.errors import TooLong
from kvdemo.limits import MAX_ENDLESS_TOKENS, MAX_TOKENS
from kvdemo.models.decoder import Decoder
from kvdemo.models.model import Model
from kvdemo.parts import Recipe
from kvdemo.schema.events import Progress
from kvdemo.schema.spec import ModelSpec
from kvdemo.steps import Steps

SHORTEST_PIECE = 64
MOST_OF_SPAN = 0.75  # of its model's positions that an endless chat in a fixed memory fills, to leave room for a turn
FEWEST = 4  # tokens that a memory must have room for, besides the sinks and the system prompt


def read_on(decoder: Decoder, start: Checkpoint, ids: list[int], more: int = 0) -> Steps[Checkpoint]:
    """A fork that has read `ids` as it reads a question. If that has `more` tokens, nothing is evicted yet."""
    end = len(start.ids) + len(ids) + more
    sequences = Sequences(decoder, len(start.ids), end, end, Memory(decoder.device))
    sequences.positioning, sequences.checkpoints = start.positioning, [start.fork(sequences.room)]
    sequences.commit((yield from sequences.read([ids])))
    return sequences.checkpoints[0]


def read_turns(model: Model, checkpoint: Checkpoint, ids: list[int], limit: int | None) -> Steps[Checkpoint]:
    """Read earlier turns of a conversation a piece at a time, so that the cache stays as small as it did in them."""
    decoder, piece = model.decoder, turn_tokens(model, limit)
    if limit is None:
        require_room(model, checkpoint, len(ids), 1, piece)
    for start in range(0, len(ids), piece):
        checkpoint = yield from read_on(decoder, checkpoint, ids[start : start + piece])
        if start + piece < len(ids) and compaction.is_due(checkpoint):
            yield from compaction.catch_up(decoder, checkpoint)
        if limit is not None:
            yield from hold_to(decoder, checkpoint, limit)
    return checkpoint


def turn_tokens(model: Model, limit: int | None) -> int:
    """How many tokens of earlier turns a chat with `limit` bytes reads at once."""
    fitting = GROWTH if limit is None else max(SHORTEST_PIECE, limit // model.spec.token_bytes(NUMBER_BYTES))
    return min(GROWTH, fitting, int((1 - MOST_OF_SPAN) * model.max_positions) - 1)


def extended(decoder: Decoder, checkpoint: Checkpoint, ids: list[int], protected: int) -> Steps[Checkpoint]:
    """With `ids` as more of its context, at the size that it has. It uses the checkpoint up."""
    if growth := checkpoint.growth:
        before, after = (
            decoder.spec.cache_bytes(len(checkpoint.ids) - protected + more, NUMBER_BYTES) for more in (0, len(ids))
        )
        limit = growth.size * after + max(0, checkpoint.cache.held_bytes - growth.size * before)
        yield from compaction.read_in_chunks(decoder, checkpoint, ids, growth.size, limit)
        return checkpoint
    piece = GROWTH if checkpoint.eviction else len(ids)
    for start in range(0, len(ids), piece):
        yield Progress("Reading on", start / len(ids))
        checkpoint = yield from read_on(decoder, checkpoint, ids[start : start + piece])
    if checkpoint.eviction:
        checkpoint.eviction.apply(checkpoint.cache, most=len(checkpoint.ids))
        for group in checkpoint.cache.groups:
            group.queries = None
    return checkpoint


def least_bytes(spec: ModelSpec, recipe: Recipe, protected: int, document: int) -> int:
    """The smallest memory for a chat with so many `protected` tokens, beside which it needs `document` bytes."""
    assert recipe.scorer
    tokens = max(protected, recipe.scorer.sinks) + FEWEST
    queries = recipe.policy.queries * sum(layer.projection_widths[0] for layer in spec.layers) if recipe.policy else 0
    return compaction.whole_bytes(spec, recipe, tokens) + queries * NUMBER_BYTES + document


def hold_to(decoder: Decoder, checkpoint: Checkpoint, limit: int) -> Steps[None]:
    """Bring its held bytes within `limit`, which is at least `least_bytes`."""
    if checkpoint.growth:
        yield from compaction.shrink(decoder, checkpoint, limit)
    elif eviction := checkpoint.eviction:
        most = _most_held(checkpoint)
        if eviction.max_positions and len(checkpoint.ids) > (room := int(MOST_OF_SPAN * eviction.max_positions)):
            eviction.apply(checkpoint.cache, most := min(most, room))
        while (held := checkpoint.cache.held_bytes) > limit and most > 0:
            most = min(most - 1, most * limit // held)
            eviction.apply(checkpoint.cache, most)
            yield


def _most_held(checkpoint: Checkpoint) -> int:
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
    held, budget = _most_held(checkpoint), max(int(eviction.limits(group, total).max()) for group in model.spec.groups)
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
