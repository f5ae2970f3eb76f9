"""The loops over `read` and `compress`: a context at once or in chunks, more text, and a long answer's new tokens."""

import itertools
from dataclasses import replace

from kvdemo.cache.formats.base import NUMBER_BYTES
from kvdemo.engine.analyse import analyse_stretch
from kvdemo.engine.checkpoint import Checkpoint, Compression, Growth, Room
from kvdemo.engine.compress import compress
from kvdemo.engine.context import Context
from kvdemo.engine.lane_plan import LanePlan
from kvdemo.engine.protected import Protected
from kvdemo.engine.read import read
from kvdemo.engine.sizes import fixed_bytes, growth_size, protected_bytes, share_of_document, share_within, whole_bytes
from kvdemo.engine.stretch import Stretch
from kvdemo.models.decoder import Decoder
from kvdemo.parts import Budget, Recipe
from kvdemo.parts.probes import ONGOING, Delays, before_questions
from kvdemo.parts.ranking import Size, Target
from kvdemo.schema.events import Progress
from kvdemo.steps import Steps, quietly

# Shares of the memory above the least, when a cache has to shrink. The gaps spare the next turns another compaction.
AIM, FOR_THE_OLD, FOR_THE_NEWEST = 0.85, 0.65, 0.15


def compress_context(
    decoder: Decoder, context: Context, lane: LanePlan, space: Room | None = None
) -> Steps[Checkpoint]:
    """One lane's checkpoint of a whole context."""
    if lane.recipe.reads_in_chunks(context.n, context.picture):
        checkpoint = yield from context_in_chunks(decoder, context, lane.recipe, lane.target)
        if space:
            checkpoint.memory = space.memory if space.memory.static else None
            checkpoint.grow(space)
        return checkpoint
    checkpoint = yield from compress(decoder, context, lane.recipe, lane.target, space, stage=lane.stage)
    return replace(checkpoint, growth=growth_of(context, lane.recipe, lane.target, context.n))


def growth_of(context: Context, recipe: Recipe, target: Target, compacted: int) -> Growth | None:
    if not recipe.compaction:
        return None
    size = growth_size(context.full.spec, recipe, context.n - context.protected, target)
    return Growth.of(recipe, size, context.phrases, context.full.protected, compacted)


def context_in_chunks(decoder: Decoder, context: Context, recipe: Recipe, target: Target) -> Steps[Checkpoint]:
    """It uses only the context's ids, so the full cache need not exist."""
    full, growth = context.full, growth_of(context, recipe, target, 0)
    assert growth
    limit = growth.size * full.spec.cache_bytes(context.n - context.protected, NUMBER_BYTES)
    limit += protected_bytes(full.spec, recipe, Protected(context.protected), context.n)
    size = share_within(full.spec, recipe, growth.protected, context.n, limit)
    empty = Checkpoint(full.spec, full.positioning, full.protected, growth=growth)
    checkpoint = yield from read_in_chunks(decoder, empty, full.ids, size, limit)
    return replace(checkpoint, compression=described(checkpoint, recipe))


def read_in_chunks(
    decoder: Decoder, checkpoint: Checkpoint, ids: list[int], size: float, limit: float
) -> Steps[Checkpoint]:
    """Read `ids` and bring them to `size`, a chunk at a time. The cache then holds at most `limit` bytes."""
    seen, end = len(checkpoint.ids), len(checkpoint.ids) + len(ids)
    chunks = _pieces(seen, end, _growth(checkpoint).compaction.chunk)
    for number, (first, n) in enumerate(chunks):
        yield Progress(f"Compressing part {number + 1} of {len(chunks)}", number / len(chunks))
        checkpoint = yield from read(decoder, checkpoint, ids[first - seen : n - seen])
        # The next chunk leans on the newest tokens, so a quarter of this one waits for it.
        start, stop = _growth(checkpoint).compacted, n if n == end else n - (n - first) // 4
        if start < stop or n == end:
            checkpoint = yield from compact(
                decoder, checkpoint, (min(start, stop - 1), stop), size, before_questions(end - n)
            )
    return (yield from shrink(decoder, checkpoint, limit))


def compact(
    decoder: Decoder, checkpoint: Checkpoint, stretch: tuple[int, int], size: float, delays: Delays = ONGOING
) -> Steps[Checkpoint]:
    """Bring the entries of one stretch to `size`."""
    growth = _growth(checkpoint)
    analysing = analyse_stretch(decoder, Stretch(checkpoint, *stretch), growth.recipe, growth.phrases, delays)
    compressed = yield from compress(decoder, (yield from quietly(analysing)), growth.recipe, Size(size))
    return replace(compressed, growth=replace(growth, compacted=max(stretch[1], growth.compacted)))


def is_due(checkpoint: Checkpoint) -> bool:
    """Whether enough new tokens have gathered for `catch_up`."""
    if not (growth := checkpoint.growth):
        return False
    return len(checkpoint.ids) - growth.compacted >= growth.compaction.block + growth.compaction.newest


def catch_up(decoder: Decoder, checkpoint: Checkpoint) -> Steps[Checkpoint]:
    """Compact all but the newest tokens."""
    growth = _growth(checkpoint)
    for stretch in _pieces(growth.compacted, len(checkpoint.ids) - growth.compaction.newest, growth.compaction.chunk):
        checkpoint = yield from compact(decoder, checkpoint, stretch, growth.size)
    return checkpoint


def shrink(decoder: Decoder, checkpoint: Checkpoint, limit: float) -> Steps[Checkpoint]:
    """If it holds more than `limit` bytes, compact the new tokens, and then the old stretches that hold most.

    Each goes to its even share of the limit, so the work in a turn does not grow with the history.
    """
    growth, spec, n = _growth(checkpoint), checkpoint.spec, len(checkpoint.ids)
    if checkpoint.held_bytes <= limit:
        return checkpoint
    recipe, chunk, least = growth.recipe, growth.compaction.chunk, fixed_bytes(spec, growth.recipe, growth.protected, n)
    spare, token = max(0, limit - least), whole_bytes(spec, recipe, 2) - whole_bytes(spec, recipe, 1)
    even = share_within(spec, recipe, growth.protected, n, least + FOR_THE_OLD * spare)
    newest = min(growth.compaction.newest, int(FOR_THE_NEWEST * spare / token))
    for size, stop in ((even, n - newest), (even / 2, n - newest), (0.0, n)):
        compacted, (held, bits) = _growth(checkpoint).compacted, checkpoint.tables()
        weights = (held if bits is None else bits).sum((0, 1)).float()
        old = [piece for gap in growth.protected.gaps(0, min(n, compacted)) for piece in _pieces(*gap, chunk)]
        old.sort(key=lambda piece: -weights[slice(*piece)].mean())
        for stretch in _pieces(compacted, stop, chunk) + old:
            checkpoint = yield from compact(decoder, checkpoint, stretch, min(size, growth.size))
            if checkpoint.held_bytes <= least + AIM * spare:
                return checkpoint
    return checkpoint


def described(checkpoint: Checkpoint, recipe: Recipe) -> Compression:
    """A cache that has grown, as if it had been compressed at once."""
    spec, protected, (held, bits) = checkpoint.spec, checkpoint.protected.opening, checkpoint.tables()
    length, kept = len(checkpoint.ids) - protected, int(held[..., protected:].sum())
    planes = [] if bits is None else [int((bits[..., protected:] > plane).sum()) for plane in range(int(bits.max()))]
    details = recipe.allocator.details(spec, length, Budget(1 - kept / int(spec.full_mask(length).sum())), kept, planes)
    size = share_of_document(spec, int(checkpoint.cache.held_bytes_from(protected)), length)
    return Compression(held, size, details if recipe.compaction else {}, protected)


def _pieces(start: int, stop: int, longest: int) -> list[tuple[int, int]]:
    """Of about equal length."""
    count = -(-(stop - start) // longest)
    return (
        list(itertools.pairwise(start + (stop - start) * at // count for at in range(count + 1))) if count > 0 else []
    )


def _growth(checkpoint: Checkpoint) -> Growth:
    assert checkpoint.growth
    return checkpoint.growth
