"""How a cache stays small as it grows: it reads on behind what it has compressed, and compresses one stretch more.

Each function changes its checkpoint only once a new cache is whole. That cache has no room to spare.
"""

import itertools
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from kvdemo.cache.compressed import CompressedCache
from kvdemo.cache.entries import KV
from kvdemo.cache.formats.base import NUMBER_BYTES
from kvdemo.cache.formats.mixed_bits import MOST_BITS, MixedBits
from kvdemo.engine.allocation import Allocation, Analysed
from kvdemo.engine.checkpoint import Checkpoint, Compression, Growth
from kvdemo.engine.grown_cache import GrownCache
from kvdemo.engine.probe_runner import read_probes
from kvdemo.engine.protected import Protected
from kvdemo.engine.scores import rank
from kvdemo.engine.sizes import estimated_bytes, share_of_document
from kvdemo.engine.stretch import Stretch
from kvdemo.models.decoder import Decoder
from kvdemo.parts import Budget, Reader, Recipe
from kvdemo.parts.probes import ONGOING, Delays, before_questions, make_probes
from kvdemo.parts.ranking import Size
from kvdemo.schema.events import Progress
from kvdemo.schema.spec import ModelSpec
from kvdemo.steps import Steps, quietly

FEWEST_PROBES = 6
# Shares of the memory above the least, when a cache has to shrink. The gaps spare the next turns another compaction.
AIM, FOR_THE_OLD, FOR_THE_NEWEST = 0.85, 0.65, 0.15


def _pieces(start: int, stop: int, longest: int) -> list[tuple[int, int]]:
    """Of about equal length."""
    count = -(-(stop - start) // longest)
    return (
        list(itertools.pairwise(start + (stop - start) * at // count for at in range(count + 1))) if count > 0 else []
    )


def _growth(checkpoint: Checkpoint) -> Growth:
    assert checkpoint.growth
    return checkpoint.growth


def whole_bytes(spec: ModelSpec, recipe: Recipe, tokens: int) -> int:
    """Of a cache that holds so many tokens uncompacted."""
    return estimated_bytes(spec, recipe, tokens, Budget())


def protected_bytes(spec: ModelSpec, recipe: Recipe, protected: Protected, n: int) -> int:
    """What the protected tokens add to a cache that has seen n tokens. A sliding layer may have lost them."""
    layers = ((ModelSpec((layer,)), protected.visible(layer, n)) for layer in spec.layers)
    return sum(count * (whole_bytes(one, recipe, 2) - whole_bytes(one, recipe, 1)) for one, count in layers if count)


def fixed_bytes(spec: ModelSpec, recipe: Recipe, protected: Protected, n: int) -> int:
    """Of a cache that has seen n tokens, and holds only the protected ones that its windows still reach."""
    layers = (whole_bytes(ModelSpec((layer,)), recipe, max(1, protected.visible(layer, n))) for layer in spec.layers)
    return sum(layers) + spec.state_numbers * NUMBER_BYTES


def share_within(spec: ModelSpec, recipe: Recipe, protected: Protected, n: int, limit: float) -> float:
    """The size for the tokens that are not protected, if the whole cache of n tokens is to take `limit` bytes."""
    entries = spec.cache_bytes(n, NUMBER_BYTES) - spec.state_numbers * NUMBER_BYTES
    spare = max(0.0, limit - fixed_bytes(spec, recipe, protected, n))
    return spare / max(1, entries) * n / max(1, n - len(protected))


def compact(
    decoder: Decoder,
    checkpoint: Checkpoint,
    grown: GrownCache,
    stretch: tuple[int, int],
    size: float,
    delays: Delays = ONGOING,
) -> Steps[None]:
    """Bring the entries of one stretch to `size`."""
    growth, (start, stop) = _growth(checkpoint), stretch
    recipe = growth.recipe
    assert recipe.rewrite
    probes = make_probes(start, stop, growth.probes.seed + start, delays, growth.probes.opening, FEWEST_PROBES)
    embeddings = decoder.tokens(torch.tensor(checkpoint.ids[start:stop], device=decoder.device))
    behind = grown.n, grown, grown.state, checkpoint.positioning
    probed = yield from quietly(read_probes(decoder, growth.probes, probes, embeddings, start, *behind))
    part = Stretch(grown, start, stop, probed)
    held, bits = grown.tables()
    allocation = yield from _allocate(part, recipe, held[..., start:stop], size)
    keep, own_bits = allocation.keep() & held[..., start:stop], allocation.bits()
    held[..., start:stop] = keep
    if bits is not None and own_bits is not None:
        bits[..., start:stop] = own_bits * keep
    rewriter = yield from recipe.rewrite.analyse(cast(Reader, part), [])

    def refit(layer: int, entries: KV) -> Steps[KV]:
        spec = part.spec.layers[layer]
        at = layer, slice(spec.kv_heads), slice(spec.first_visible(part.n), None)
        if not entries.keys.shape[1]:
            return entries
        rewrite = rewriter.entries(layer, keep[at], None if own_bits is None else own_bits[at])
        return (yield from part.rewritten(layer, entries, rewrite))

    checkpoint.cache = yield from grown.rebuilt(held, bits, refit, range(start, stop))
    checkpoint.growth = replace(growth, compacted=max(stop, growth.compacted))


def _allocate(part: Stretch, recipe: Recipe, held: Tensor, size: float) -> Steps[Allocation]:
    assert recipe.scorer
    scores = torch.zeros(held.shape, dtype=torch.float32)
    yield from recipe.scorer.rescore(scores, cast(Reader, part))
    analysis = yield from rank(part.spec, recipe.scorer, scores.masked_fill_(~held, -torch.inf), 0, spare_sinks=False)
    if isinstance(keys := recipe.encoding.keys, MixedBits):  # the centres are already paid for
        recipe = replace(recipe, encoding=replace(recipe.encoding, keys=replace(keys, centred=False)))
    return Allocation(part.spec, Analysed(part.n, {recipe.scorer: analysis}), recipe, Size(size))  # type: ignore[dict-item]


def read_in_chunks(decoder: Decoder, checkpoint: Checkpoint, ids: list[int], size: float, limit: float) -> Steps[None]:
    """Read `ids` and bring them to `size`, a chunk at a time. The cache then holds at most `limit` bytes."""
    compaction = _growth(checkpoint).compaction
    seen, end = len(checkpoint.ids), len(checkpoint.ids) + len(ids)
    chunks, checkpoint.ids = _pieces(seen, end, compaction.chunk), checkpoint.ids + ids
    for number, (first, n) in enumerate(chunks):
        yield Progress(f"Compressing part {number + 1} of {len(chunks)}", number / len(chunks))
        grown = yield from GrownCache.read(decoder, checkpoint.cache, checkpoint.positioning, checkpoint.ids[first:n])
        # The next chunk leans on the newest tokens, so a quarter of this one waits for it.
        start, stop = _growth(checkpoint).compacted, n if n == end else n - (n - first) // 4
        if start < stop:
            yield from compact(decoder, checkpoint, grown, (start, stop), size, before_questions(end - n))
        else:
            checkpoint.cache = yield from grown.rebuilt(*grown.tables())
        del grown
    yield from shrink(decoder, checkpoint, limit)


def is_due(checkpoint: Checkpoint) -> bool:
    if not (growth := checkpoint.growth):
        return False
    return len(checkpoint.ids) - growth.compacted >= growth.compaction.block + growth.compaction.newest


def catch_up(decoder: Decoder, checkpoint: Checkpoint) -> Steps[None]:
    """Compact all but the newest tokens."""
    growth = _growth(checkpoint)
    compaction = growth.compaction
    for stretch in _pieces(growth.compacted, len(checkpoint.ids) - compaction.newest, compaction.chunk):
        yield from compact(decoder, checkpoint, GrownCache.of(checkpoint.cache), stretch, growth.size)


def shrink(decoder: Decoder, checkpoint: Checkpoint, limit: float) -> Steps[None]:
    """If it holds more than `limit` bytes, compact the new tokens, and then the old stretches that hold most.

    Each goes to its even share of the limit, so the work in a turn does not grow with the history.
    """
    growth = _growth(checkpoint)
    compaction = growth.compaction
    spec, recipe, n = decoder.spec, growth.recipe, len(checkpoint.ids)
    if checkpoint.cache.held_bytes <= limit:
        return
    least = fixed_bytes(spec, recipe, growth.protected, n)
    spare, token = max(0, limit - least), whole_bytes(spec, recipe, 2) - whole_bytes(spec, recipe, 1)
    even = share_within(spec, recipe, growth.protected, n, least + FOR_THE_OLD * spare)
    newest = min(compaction.newest, int(FOR_THE_NEWEST * spare / token))
    for size, stop in ((even, n - newest), (even / 2, n - newest), (0.0, n)):
        compacted, (held, bits) = _growth(checkpoint).compacted, GrownCache.of(checkpoint.cache).tables()
        weights = (held if bits is None else bits).sum((0, 1)).float()
        old = [piece for gap in growth.protected.gaps(0, compacted) for piece in _pieces(*gap, compaction.chunk)]
        old.sort(key=lambda piece: -weights[slice(*piece)].mean())
        for stretch in _pieces(compacted, stop, compaction.chunk) + old:
            grown = GrownCache.of(checkpoint.cache)
            yield from compact(decoder, checkpoint, grown, stretch, min(size, growth.size))
            if checkpoint.cache.held_bytes <= least + AIM * spare:
                return


def described(cache: CompressedCache, recipe: Recipe, protected: int) -> Compression:
    """A cache that has grown, as if it had been compressed at once."""
    spec, length, (held, bits) = cache.spec, cache.seen - protected, GrownCache.of(cache).tables()
    planes = [] if bits is None else [int((bits[..., protected:] > plane).sum()) for plane in range(MOST_BITS)]
    kept = int(held[..., protected:].sum())
    details = recipe.allocator.details(spec, length, Budget(1 - kept / int(spec.full_mask(length).sum())), kept, planes)
    return Compression(held, share_of_document(spec, cache.held_bytes_from(protected), length), details, protected)
