"""The data of a kept cache, and the way back from it to a checkpoint."""

from dataclasses import dataclass, replace

import torch

from kvdemo.api.cache_header import Header
from kvdemo.cache.packed import Packed, unpack
from kvdemo.engine.checkpoint import Checkpoint, Compression
from kvdemo.engine.eviction import Eviction
from kvdemo.engine.lane_plan import LanePlan
from kvdemo.models.decoder import Positioning
from kvdemo.models.model import Model
from kvdemo.schema.spec import ModelSpec

CONTEXT_IDS = "context_ids"


@dataclass(frozen=True)
class CacheState:
    """It holds only the compressed entries, with no room for more."""

    model: Model
    lane: LanePlan
    header: Header
    tensors: Packed

    @property
    def ids(self) -> list[int]:
        return self.tensors[CONTEXT_IDS].tolist()

    @torch.inference_mode()
    def checkpoint(self, spec: ModelSpec | None = None) -> Checkpoint:
        """`spec` is that of another backend for the same model, which may scale its queries at another point."""
        model, header, recipe, ids = self.model, self.header, self.lane.recipe, self.ids
        device, eviction = model.decoder.device, None
        encoding = replace(recipe.encoding, key_ratio=header.key_ratio)
        cache = unpack(self.tensors, spec or model.spec, encoding, len(ids), model.decoder.dtype, device)
        if recipe.policy:
            groups = list(zip(model.spec.groups, header.eviction, strict=True))
            quotas = {group.layers: saved.quota for group, saved in groups}
            anchors = {
                g.layers: torch.tensor(saved.anchors, device=device).view(len(g.layers), 1, 1) for g, saved in groups
            }
            eviction = Eviction(recipe.policy, quotas, anchors, header.protected)
        positioning = Positioning(len(ids) + 1, model.decoder.rope(len(ids) + 1), header.position_shift)
        compression = Compression(cache.held(len(ids)).cpu(), header.size, header.details)
        return Checkpoint(ids, cache, eviction, positioning, compression)
