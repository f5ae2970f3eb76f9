"""What a cache that is kept between questions can do: read on, take more text, and stay within a memory."""

from dataclasses import replace

from kvdemo.cache.formats.base import NUMBER_BYTES
from kvdemo.cache.memory import Memory
from kvdemo.engine import growth
from kvdemo.engine.checkpoint import Checkpoint
from kvdemo.engine.position_limit import MOST_OF_SPAN, most_held, require_room
from kvdemo.engine.sequences import GROWTH, Sequences
from kvdemo.engine.sizes import whole_bytes
from kvdemo.models.decoder import Decoder
from kvdemo.models.model import Model
from kvdemo.parts import Recipe
from kvdemo.schema.events import Progress
from kvdemo.schema.spec import ModelSpec
from kvdemo.steps import Steps

FEWEST = 4  # tokens that a memory must have room for, besides the sinks and the system prompt
SHORTEST_PIECE = 64  # of earlier turns that are read again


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
        if start + piece < len(ids) and growth.is_due(checkpoint):
            checkpoint = yield from growth.catch_up(decoder, checkpoint)
        if limit is not None:
            checkpoint = yield from held_to(decoder, checkpoint, limit)
    return checkpoint


def turn_tokens(model: Model, limit: int | None) -> int:
    """How many tokens of earlier turns a chat with `limit` bytes reads at once."""
    fitting = GROWTH if limit is None else max(SHORTEST_PIECE, limit // model.spec.token_bytes(NUMBER_BYTES))
    return min(GROWTH, fitting, int((1 - MOST_OF_SPAN) * model.max_positions) - 1)


def extended(model: Model, checkpoint: Checkpoint, ids: list[int], recipe: Recipe) -> Steps[Checkpoint]:
    """With `ids` as more of its document, at the size that it has."""
    require_room(model, checkpoint, len(ids), 1, longest_read=GROWTH)
    if checkpoint.growth:
        size, length = checkpoint.growth.size, len(checkpoint.ids) - checkpoint.protected.opening
        before, after = (size * model.spec.cache_bytes(length + more, NUMBER_BYTES) for more in (0, len(ids)))
        limit = after + max(0, checkpoint.held_bytes - before)
        checkpoint = yield from growth.read_in_chunks(model.decoder, checkpoint, ids, size, limit)
    else:
        piece = GROWTH if checkpoint.eviction else len(ids)
        for start in range(0, len(ids), piece):
            yield Progress("Reading on", start / len(ids))
            checkpoint = yield from read_on(model.decoder, checkpoint, ids[start : start + piece])
    if checkpoint.eviction:
        checkpoint.eviction.apply(checkpoint.cache, most=len(checkpoint.ids))
        for group in checkpoint.cache.groups:
            group.queries = None
    return replace(checkpoint, compression=growth.described(checkpoint, recipe))


def least_bytes(spec: ModelSpec, recipe: Recipe, protected: int, document: int) -> int:
    """The smallest memory for a chat with so many `protected` tokens, beside which it needs `document` bytes."""
    assert recipe.scorer
    tokens = max(protected, recipe.scorer.sinks) + FEWEST
    queries = recipe.policy.queries * sum(layer.projection_widths[0] for layer in spec.layers) if recipe.policy else 0
    return whole_bytes(spec, recipe, tokens) + queries * NUMBER_BYTES + document


def held_to(decoder: Decoder, checkpoint: Checkpoint, limit: int) -> Steps[Checkpoint]:
    """With its held bytes within `limit`, which is at least `least_bytes`. It uses the checkpoint up."""
    if checkpoint.growth:
        return (yield from growth.shrink(decoder, checkpoint, limit))
    if eviction := checkpoint.eviction:
        most = most_held(checkpoint)
        if eviction.max_positions and len(checkpoint.ids) > (room := int(MOST_OF_SPAN * eviction.max_positions)):
            eviction.apply(checkpoint.cache, most := min(most, room))
        while (held := checkpoint.held_bytes) > limit and most > 0:
            most = min(most - 1, most * limit // held)
            eviction.apply(checkpoint.cache, most)
            yield
    return checkpoint
