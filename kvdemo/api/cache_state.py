"""A checkpoint at rest, and the ways to it and back."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from kvdemo.api.cache_header import EvictionHeader, Header
from kvdemo.cache.packed import Packed, pack, unpack
from kvdemo.engine.checkpoint import Checkpoint, Compression, Growth
from kvdemo.engine.eviction import Eviction
from kvdemo.engine.lane_plan import LanePlan
from kvdemo.engine.plan import is_endless
from kvdemo.engine.probe_runner import ProbeFrame
from kvdemo.engine.protected import Protected
from kvdemo.engine.sizes import growth_size
from kvdemo.models.conversation import Document
from kvdemo.models.decoder import Positioning
from kvdemo.models.model import Model
from kvdemo.models.prompt import frame, framed
from kvdemo.schema.spec import ModelSpec

CONTEXT_IDS = "context_ids"


@dataclass(frozen=True, eq=False)
class CacheState:
    """It holds only the compressed entries, with no room for more."""

    model: Model
    lane: LanePlan
    header: Header
    tensors: Packed

    @classmethod
    def of(cls, model: Model, lane: LanePlan, header: Header, checkpoint: Checkpoint) -> "CacheState":
        """The header gets what the checkpoint knows."""
        eviction, growth, positioning = checkpoint.eviction, checkpoint.growth, checkpoint.positioning
        quotas = eviction.quotas.items() if eviction else ()
        header = replace(
            header,
            position_shift=positioning.shift,
            rope_length=positioning.prompt_length,
            eviction=[EvictionHeader(own, eviction.anchors[at].flatten().tolist()) for at, own in quotas if eviction],
            sink_shift=eviction.shift if eviction else 0,
            key_ratio=checkpoint.cache.encoding.key_ratio,
            growth=(growth.size, growth.compacted) if growth else None,
        )
        ids = torch.tensor(checkpoint.ids, dtype=torch.int32)
        return cls(model, lane, header, pack(checkpoint.cache) | {CONTEXT_IDS: ids})

    def after(self, checkpoint: Checkpoint, **changes: Any) -> "CacheState":
        """The state of a checkpoint that came from this one, with `changes` to the header."""
        return CacheState.of(self.model, self.lane, replace(self.header, **changes), checkpoint)

    @property
    def ids(self) -> list[int]:
        return self.tensors[CONTEXT_IDS].tolist()

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @cached_property
    def held_bytes(self) -> int:
        return self.checkpoint().cache.held_bytes

    @cached_property
    def document_bytes(self) -> int:
        """The held bytes without the system prompt that opens the context."""
        return self.checkpoint().cache.held_bytes_from(self.header.protected)

    @property
    def protected(self) -> Protected:
        return Protected(self.header.protected, *self.header.instructions)

    @property
    def document(self) -> Document:
        header = self.header
        return Document(self.ids, header.system, header.picture, header.tail, header.protected, header.empty)

    @torch.inference_mode()
    def checkpoint(self, spec: ModelSpec | None = None) -> Checkpoint:
        """`spec` is that of another backend for the same model, which may scale its queries at another point."""
        model, header, recipe, ids = self.model, self.header, self.lane.recipe, self.ids
        encoding = replace(recipe.encoding, key_ratio=header.key_ratio)
        cache = unpack(self.tensors, spec or model.spec, encoding, len(ids), model.decoder.dtype, model.decoder.device)
        length = header.rope_length or len(ids) + 1
        positioning = Positioning(length, model.decoder.rope(length), header.position_shift)
        compression = Compression(cache.held(len(ids)).cpu(), header.size, header.details, header.protected)
        return Checkpoint(ids, cache, self._eviction(), positioning, compression, self._growth(len(ids)))

    def _eviction(self) -> Eviction | None:
        model, header, device = self.model, self.header, self.model.decoder.device
        if not (policy := self.lane.recipe.policy):
            return None
        groups = list(zip(model.spec.groups, header.eviction, strict=True))
        quotas = {group.layers: saved.quota for group, saved in groups}
        anchors = {g.layers: torch.tensor(own.anchors, device=device).view(len(g.layers), 1, 1) for g, own in groups}
        limit = model.max_positions * is_endless(model, self.lane.recipe, header.picture)
        return Eviction(policy, quotas, anchors, self.protected, limit, header.sink_shift)

    def _growth(self, n: int) -> Growth | None:
        model, header, recipe = self.model, self.header, self.lane.recipe
        if not recipe.compaction:
            return None
        size, compacted = header.growth or (growth_size(model.spec, recipe, n, self.lane.target), n)
        prompt = framed(model, frame(model, header.system, header.picture), None, self.ids, [], header.system, "")
        probes = ProbeFrame.of(model, prompt, header.seed)
        return Growth.of(recipe, size, probes, self.protected, compacted)
