"""The second operation: compress one stretch of a checkpoint. All of its other entries stay as they are."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from kvdemo.cache.compressed import CompressedCache
from kvdemo.cache.encoding import Encoding
from kvdemo.cache.entries import KV, joined, span_of
from kvdemo.cache.memory import Memory
from kvdemo.cache.tables import join, part_of
from kvdemo.cache.transfer import upload
from kvdemo.engine.allocation import Allocation
from kvdemo.engine.checkpoint import Checkpoint, Compression, Room
from kvdemo.engine.context import Context
from kvdemo.engine.eviction import Eviction, room
from kvdemo.models.decoder import Decoder
from kvdemo.parts import Recipe
from kvdemo.parts.ranking import Target
from kvdemo.schema.events import Progress
from kvdemo.steps import Steps

History = list[tuple[Tensor, Tensor]]  # for each group of layers, total and latest attention [layer, kv_head, position]


def compress(
    decoder: Decoder,
    context: Context,
    recipe: Recipe,
    target: Target,
    space: Room | None = None,
    later: Checkpoint | None = None,
    history: History | None = None,
    stage: str | None = None,
) -> Steps[Checkpoint]:
    """A new checkpoint in which the context's stretch has its `target`. Without `space`, it has no room to spare.

    `later` is the context's checkpoint after it has read on. `history` is then the attention that was paid meanwhile.
    """
    stretch, source, spec = context.layers, later or context.full, context.full.spec
    allocation, inside = Allocation(stretch.spec, context, recipe, target), slice(stretch.start, stretch.stop)
    held, bits = source.tables()
    keep, new_bits = allocation.keep(), allocation.bits()
    if source.stored:
        keep &= held[..., inside]
    held[..., inside] &= keep
    if new_bits is not None:
        bits = torch.zeros_like(held, dtype=torch.uint8) if bits is None else bits
        bits[..., inside] = new_bits * held[..., inside]
    eviction, history = _eviction(source, recipe, allocation, keep), history or history_of(context, recipe, decoder)
    if eviction and len(source.ids) > stretch.stop:
        held = _thinned(source, eviction, held, history, decoder.device)
    rewriter = context.rewriters.get(recipe.rewrite) if recipe.rewrite else None
    yield Progress(stage, 0.0) if stage else None
    fitted = (yield from rewriter.for_mask(keep, new_bits)) if rewriter else None

    def entries(layer: int) -> Steps[KV]:
        old, first = (
            stretch.all_entries(layer) if later is None else later.entries(layer),
            stretch.first(layer),
        )
        if not fitted:
            return old
        at = layer, slice(spec.layers[layer].kv_heads), slice(first - stretch.start, None)
        new = yield from fitted.entries(layer, keep[at], None if new_bits is None else new_bits[at])
        yield Progress(stage, (layer + 1) / len(spec.layers)) if stage else None
        return joined([old.without(first, stretch.stop), replace(new, positions=span_of(first, stretch.stop))])

    if rewriter and rewriter.state and len(source.ids) == stretch.stop:
        source = replace(source, fresh_state=rewriter.state)
    encoding, changed = (
        source.cache.encoding if source.stored else allocation.encoding,
        range(inside.start, inside.stop),
    )
    built = replace(
        source,
        eviction=eviction,
        compression=source.compression if stretch.start else describe(context, recipe, allocation),
    )
    built = yield from rebuild(decoder, built, encoding, held, bits, entries, changed, space)
    for group, (total, latest) in zip(built.cache.groups, history or [], strict=False):
        group.total = group.by_slot(total)
        group.latest.copy_(group.by_slot(latest))
    return built


def describe(context: Context, recipe: Recipe, allocation: Allocation) -> Compression:
    rewriter = context.rewriters.get(recipe.rewrite) if recipe.rewrite else None
    details = ((rewriter and rewriter.details) or {}) | allocation.details()
    return Compression(allocation.keep(), allocation.size(), details, allocation.protected)


def rebuild(
    decoder: Decoder,
    source: Checkpoint,
    encoding: Encoding,
    held: Tensor,
    bits: Tensor | None,
    entries: Callable[[int], Steps[KV]] | None = None,
    changed: Sequence[int] = (),
    space: Room | None = None,
) -> Steps[Checkpoint]:
    """Store the entries in the mask `held`, a layer at a time. `entries` may give others at the `changed` positions."""
    spec, n = source.spec, len(source.ids)
    space = space or Room(n, n, Memory(decoder.device))
    space.memory.reset()
    slots, context = room(source.eviction, space.prompt_end, space.horizon), changed[-1] + 1 if changed else n
    cache = CompressedCache.empty(spec, encoding, held.sum(2), n, slots, decoder.dtype, space.memory, context, bits)
    cache.states, on_device = [source.state], upload(F.pad(held, (0, 1)), decoder.device)
    for index, layer in enumerate(spec.layers):
        found = (yield from entries(index)) if entries else source.entries(index)
        if found.keys.shape[1]:
            cache.load(
                index, on_device[index, : layer.kv_heads].gather(1, found.positions_by_head.clamp(max=n).long()), found
            )
        yield
    for group, earlier in zip(cache.groups, source.cache.groups if source.stored else (), strict=False):
        group.removals = earlier.removals + 1
        group.take_codes(earlier, changed)
    memory = space.memory if space.memory.static else None
    return replace(source, ids=list(source.ids), stored=cache, fresh=[], fresh_state={}, memory=memory)


def history_of(
    context: Context, recipe: Recipe, decoder: Decoder, cache: CompressedCache | None = None
) -> History | None:
    """What a policy that reads attention carries over from `cache`. An evicted entry has its prefill score."""
    if not (recipe.policy and recipe.policy.reads_attention and recipe.scorer):
        return None
    seen, history = cache.seen if cache else context.n, []
    scores = F.pad(context.analyses[recipe.scorer].scores, (0, seen - context.n))
    for number, layers in enumerate(decoder.spec.groups):
        total = upload(part_of(scores, layers) * layers.spec.group, decoder.device)
        latest = torch.zeros_like(total)
        if cache and (group := cache.groups[number]).total is not None:
            total = torch.where(group.held(seen), group.by_position(group.total, seen), total)
            latest = group.by_position(group.latest, seen)
        history.append((total, latest))
    return history


def _eviction(source: Checkpoint, recipe: Recipe, allocation: Allocation, keep: Tensor) -> Eviction | None:
    if not (policy := recipe.policy):
        return None
    quotas = {group.layers: allocation.quota(group) for group in source.spec.groups}
    anchors = {group.layers: list(policy.anchors(part_of(keep, group))) for group in source.spec.groups}
    return Eviction(policy, quotas, anchors, source.protected)


def _thinned(
    source: Checkpoint, eviction: Eviction, held: Tensor, history: History | None, device: torch.device
) -> Tensor:
    """The mask, less what the policy would have dropped since the context."""
    parts = []
    for number, group in enumerate(source.spec.groups):
        mask = part_of(held, group)
        unread = torch.zeros(mask.shape, dtype=torch.float32, device=device)
        parts.append(eviction.thin(group, mask, *(history[number] if history else (unread, unread))))
    return join(source.spec, parts)
