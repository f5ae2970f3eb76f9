"""The second stage: from a context to one lane's checkpoint, at the start and again whenever the ratio changes."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from kvdemo.cache.compressed import CompressedCache
from kvdemo.cache.formats.base import NUMBER_BYTES
from kvdemo.cache.memory import Memory
from kvdemo.cache.state import State
from kvdemo.cache.tables import join, part_of
from kvdemo.engine import compaction
from kvdemo.engine.allocation import Allocation
from kvdemo.engine.checkpoint import Checkpoint, Compression, Growth, Room
from kvdemo.engine.context import Context
from kvdemo.engine.eviction import Eviction, room
from kvdemo.engine.grown_cache import GrownCache
from kvdemo.engine.lane_plan import LanePlan
from kvdemo.engine.protected import Protected
from kvdemo.engine.sizes import growth_size
from kvdemo.models.model import Model
from kvdemo.parts import KV
from kvdemo.parts.ranking import Target
from kvdemo.schema.events import Progress
from kvdemo.steps import Steps

History = list[tuple[Tensor, Tensor]]  # for each group of layers, total and latest attention [layer, kv_head, position]


class Compressor:
    def __init__(self, model: Model, context: Context, lane: LanePlan) -> None:
        self._model, self._context, self._lane, self._recipe = model, context, lane, lane.recipe
        self._device = model.decoder.device
        # For each group of layers, the keys and values of every pass since the context, if they are being noted.
        self._later: list[list[tuple[Tensor, Tensor]]] = [[] for _ in model.spec.groups]
        self._rewriter = context.rewriters.get(lane.recipe.rewrite) if lane.recipe.rewrite else None
        self._seen, self._state = context.n, (self._rewriter and self._rewriter.state) or context.state

    @property
    def spare_bytes(self) -> int:
        return sum(keys.nbytes + values.nbytes for passes in self._later for keys, values in passes)

    def note(self, entries: list[tuple[Tensor, Tensor]], state: State) -> None:
        """Keep a pass's keys and values [layer, kv_head, length, head_dim] aside, for a lower ratio to bring back."""
        for passes, (keys, values) in zip(self._later, entries, strict=True):
            passes.append((keys.clone(), values.clone()))
        self._seen, self._state = self._seen + entries[0][0].shape[2], state

    def describe(self, allocation: Allocation | None = None) -> Compression:
        allocation = allocation or self._allocate(self._lane.target)
        details = ((self._rewriter and self._rewriter.details) or {}) | allocation.details()
        return Compression(allocation.keep(), allocation.size(), details, allocation.protected)

    @property
    def in_chunks(self) -> bool:
        return self._recipe.reads_in_chunks(self._context.n, self._context.picture)

    def compress(self, space: Room) -> Steps[Checkpoint]:
        context, target = self._context, self._lane.target
        if self.in_chunks:
            checkpoint = yield from self._read_in_chunks(target)
            checkpoint.memory = space.memory if space.memory.static else None
            checkpoint.grow(space)
            return checkpoint
        allocation = self._allocate(target)
        cache, eviction = yield from self._build(allocation, self._history(None), space)
        checkpoint = Checkpoint(list(context.ids), cache, eviction, context.positioning, self.describe(allocation))
        checkpoint.growth, checkpoint.memory = (
            self._growth(target, context.n),
            space.memory if space.memory.static else None,
        )
        return checkpoint

    def recompress(self, checkpoint: Checkpoint, target: Target, space: Room) -> Steps[None]:
        """Build its cache again, with the passes that were noted. The old one goes first, as its memory is reused."""
        history, queries = self._history(checkpoint.cache), [group.queries for group in checkpoint.cache.groups]
        del checkpoint.cache
        checkpoint.growth = self._growth(target, self._context.n)
        if self.in_chunks:
            start = (yield from self._read_in_chunks(target)).cache
            grown = GrownCache.of(start)
            if self._seen > start.seen:
                grown = GrownCache(
                    start, self._seen, self._state, list(map(self._later_entries, sorted(start.spec.places)))
                )
            checkpoint.cache = yield from grown.rebuilt(*grown.tables())
            checkpoint.grow(space)
            return
        space = space._replace(memory=checkpoint.memory or space.memory)
        checkpoint.cache, checkpoint.eviction = yield from self._build(self._allocate(target), history, space)
        for group, own in zip(checkpoint.cache.groups, queries, strict=True):
            group.queries = own

    def _growth(self, target: Target, compacted: int) -> Growth | None:
        context = self._context
        if not (self._recipe.compaction and context.probes):
            return None
        size = growth_size(self._model.spec, self._recipe, context.n - context.protected, target)
        return Growth.of(self._recipe, size, context.probes, Protected(context.protected), compacted)

    def _read_in_chunks(self, target: Target) -> Steps[Checkpoint]:
        spec, context, recipe, decoder = self._model.spec, self._context, self._recipe, self._model.decoder
        nothing = torch.zeros((len(spec.layers), spec.kv_heads), dtype=torch.long)
        empty = CompressedCache.empty(
            spec, recipe.encoding, nothing, 0, room(None, 0, 0), decoder.dtype, Memory(self._device)
        )
        checkpoint = Checkpoint(
            [], empty, None, context.positioning, Compression(nothing, 1.0, {}), self._growth(target, 0)
        )
        growth = checkpoint.growth
        assert growth
        limit = growth.size * spec.cache_bytes(context.n - context.protected, NUMBER_BYTES)
        limit += compaction.protected_bytes(spec, recipe, Protected(context.protected), context.n)
        size = compaction.share_within(spec, recipe, growth.protected, context.n, limit)
        yield from compaction.read_in_chunks(decoder, checkpoint, context.ids, size, limit)
        checkpoint.compression = compaction.described(checkpoint.cache, recipe, context.protected)
        return checkpoint

    def _allocate(self, target: Target) -> Allocation:
        return Allocation(self._model.spec, self._context, self._recipe, target)

    def _history(self, cache: CompressedCache | None) -> History | None:
        """What a policy that reads attention carries over from `cache`. An evicted entry has its prefill score."""
        recipe, seen = self._recipe, self._seen
        if not (recipe.policy and recipe.policy.reads_attention and recipe.scorer):
            return None
        scores = F.pad(self._context.analyses[recipe.scorer].scores, (0, seen - self._context.n))
        history = []
        for number, layers in enumerate(self._model.spec.groups):
            total = (part_of(scores, layers) * layers.spec.group).to(self._device)
            latest = torch.zeros_like(total)
            if cache and (group := cache.groups[number]).total is not None:
                total = torch.where(group.held(seen), group.by_position(group.total, seen), total)
                latest = group.by_position(group.latest, seen)
            history.append((total, latest))
        return history

    def _build(
        self, allocation: Allocation, history: History | None, space: Room
    ) -> Steps[tuple[CompressedCache, Eviction | None]]:
        spec, seen, keep = self._model.spec, self._seen, allocation.keep()
        eviction = self._eviction(allocation, keep)
        held = self._thinned(keep, eviction, history) if seen > self._context.n else keep
        space.memory.reset()
        slots = room(eviction, space.prompt_end, space.horizon)
        encoding, dtype, n = allocation.encoding, self._model.decoder.dtype, self._context.n
        bits = allocation.bits()
        loaded_bits = None if bits is None else bits * held[..., :n]
        cache = CompressedCache.empty(spec, encoding, held.sum(2), seen, slots, dtype, space.memory, n, loaded_bits)
        cache.states = [self._state]
        for index, layer in enumerate(spec.layers):
            at = index, slice(layer.kv_heads), slice(layer.first_visible(n), None)
            entries = yield from self._entries(index, keep[at], None if bits is None else bits[at])
            cache.load(index, held[at], entries)
            stage = f"{self._lane.title}: refitting"
            yield Progress(stage, (index + 1) / len(spec.layers)) if self._recipe.refits else None
        for group, (total, latest) in zip(cache.groups, history or [], strict=False):
            group.total = group.by_slot(total)
            group.latest.copy_(group.by_slot(latest))
        return cache, eviction

    def _eviction(self, allocation: Allocation, keep: Tensor) -> Eviction | None:
        if not (policy := self._recipe.policy):
            return None
        groups, device = self._model.spec.groups, self._device
        anchors = {
            g.layers: torch.tensor(policy.anchors(part_of(keep, g)), device=device).view(-1, 1, 1) for g in groups
        }
        return Eviction(
            policy,
            {group.layers: allocation.quota(group) for group in groups},
            anchors,
            Protected(self._context.protected),
        )

    def _thinned(self, keep: Tensor, eviction: Eviction | None, history: History | None) -> Tensor:
        """The context's mask and all later entries, less what windows and the policy would have dropped by now."""
        spec, seen = self._model.spec, self._seen
        held = F.pad(keep, (0, seen - self._context.n), value=True) & torch.from_numpy(spec.full_mask(seen))
        if not eviction:
            return held
        parts = []
        for number, group in enumerate(spec.groups):
            mask = part_of(held, group)
            unread = torch.zeros(mask.shape, dtype=torch.float32, device=self._device)
            parts.append(eviction.thin(group, mask, *(history[number] if history else (unread, unread))))
        return join(spec, parts)

    def _entries(self, layer: int, keep: Tensor, bits: Tensor | None) -> Steps[KV]:
        """The layer's entries from the first that the context holds to the newest."""
        entries = self._context.layers[layer]
        if self._rewriter:
            entries = yield from self._rewriter.entries(layer, keep, bits)
        if self._seen == self._context.n:
            return entries
        later = self._later_entries(layer)
        return replace(
            entries,
            keys=torch.cat([entries.keys, later.keys], 1),
            values=torch.cat([entries.values, later.values], 1),
            bias=None if entries.bias is None else F.pad(entries.bias, (0, self._seen - self._context.n)),
        )

    def _later_entries(self, layer: int) -> KV:
        group, index = self._model.spec.places[layer]
        keys, values = ([own[index] for own in side] for side in zip(*self._later[group], strict=True))
        return KV(torch.cat(keys, 1), torch.cat(values, 1))
