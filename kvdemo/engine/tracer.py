"""The extra data that the page draws: masks at every ratio, and attention by position."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from kvdemo.cache.shared_prefix import SharedPrefixCache
from kvdemo.cache.tables import join
from kvdemo.engine.allocation import Allocation
from kvdemo.engine.context import Context
from kvdemo.engine.lane_state import LaneState
from kvdemo.engine.plan import Plan
from kvdemo.schema.attention_codes import ATTENTION_DECADES
from kvdemo.schema.events import LaneFrame, LaneStart, Preview
from kvdemo.schema.spec import ModelSpec
from kvdemo.steps import Steps

DETAIL_BYTES = 96_000_000  # per run: beyond it attention is kept per layer, and then only as the mean
HELD = 1e-30  # the least attention shown for an entry in the cache: none at all means pruned


def _code_table() -> NDArray[np.uint8]:
    """The code of every bfloat16, by its bits."""
    weights = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
    clipped = np.nan_to_num(weights).clip(10.0**-ATTENTION_DECADES, 1)
    codes = np.log10(clipped) * (254 / ATTENTION_DECADES) + 255.5
    codes[0] = 0
    return codes.astype(np.uint8)


_CODES = _code_table()


def encode_attention(weights: Tensor) -> NDArray[np.uint8]:
    return _CODES.take(weights.to(torch.bfloat16).view(torch.uint16).cpu().numpy())


class Tracer:
    def __init__(self, spec: ModelSpec, plan: Plan, previews: bool = True, detail_bytes: int = DETAIL_BYTES) -> None:
        """With `previews`, each lane starts with its mask at every ratio. Attention is kept within `detail_bytes`."""
        self._spec, self._end, self._previews = spec, plan.end, previews
        per_layer = plan.decoding.steps * len(plan.lanes) * len(spec.layers) * plan.end
        self._per_head = per_layer * spec.kv_heads <= detail_bytes
        self._per_layer = per_layer <= detail_bytes
        self._shown: dict[LaneState, Tensor] = {}
        self._versions: dict[LaneState, object] = {}  # of each mask as it was last shown
        self._weights: dict[LaneState, Tensor] = {}

    def start(self, lanes: list[LaneState], context: Context) -> Steps[list[LaneStart]]:
        starts = []
        for lane in lanes:
            self._shown[lane] = F.pad(lane.compression.kept, (0, self._end - context.n), value=True)
            recipe, preview, plot = lane.plan.recipe, None, None
            if self._previews and recipe.scorer and context.n:
                rankings = context.analyses[recipe.scorer].rankings
                plot = recipe.allocator.plot(rankings[0]) if len(rankings) == 1 else None
                preview = (
                    (yield from self._preview(lane, context))
                    if lane.plan.movable and not recipe.ranks_by_ratio
                    else None
                )
            starts.append(LaneStart(lane.compression.kept.numpy(), lane.compression.size, preview, plot))
        return starts

    def _preview(self, lane: LaneState, context: Context) -> Steps[Preview]:
        counts, sizes = [], []
        for percent in range(100):
            allocation = Allocation(self._spec, context, lane.plan.recipe, lane.plan.target_at(percent / 100))
            counts.append(allocation.counts)
            sizes.append(allocation.size())
            yield
        assert allocation.analysis
        rank = allocation.analysis.rank
        return Preview(rank.numpy().astype(np.uint16), torch.stack(counts).numpy().astype(np.uint16), sizes)

    def look(self, lanes: list[LaneState], reference: SharedPrefixCache | None, position: int) -> None:
        """Note the attention of the token at `position`, before the pass's evictions take entries away."""
        for lane in lanes:
            parts = []
            for number, layers in enumerate(self._spec.groups):
                if lane.checkpoint:
                    group = lane.checkpoint.cache.groups[number]
                    weights = group.by_position(group.latest.clamp(min=HELD), self._end)
                else:
                    assert reference
                    full = reference.groups[number]
                    weights = full.latest[:, lane.reference_row].clamp(min=HELD)
                    weights = F.pad(weights, (full.prefix.first, self._end - reference.horizon))
                weights[..., : layers.spec.first_visible(position)] = 0
                parts.append(weights.div_(layers.spec.group))
            self._weights[lane] = join(self._spec, parts)

    def frame(self, lane: LaneState, seen: int) -> LaneFrame:
        """What `look` noted, with the mask as the evictions left it."""
        weights = self._weights.pop(lane)
        detail = weights if self._per_head else weights.mean(1, keepdim=True) if self._per_layer else None
        mean = encode_attention(weights.mean((0, 1)))
        return LaneFrame(self._flips(lane, seen), mean, None if detail is None else encode_attention(detail))

    def _flips(self, lane: LaneState, seen: int) -> NDArray[np.int32]:
        """Where the lane's mask differs from the one last shown. Positions still to come count as held."""
        cache = lane.checkpoint and lane.checkpoint.cache
        if cache:
            version = lane.ratio, [group.removals for group in cache.groups]
        else:
            version = None, [group.spec.first_visible(seen) for group in self._spec.groups]
        if self._versions.get(lane) == version:
            return np.zeros(0, np.int32)
        self._versions[lane] = version
        held = cache.held(seen).cpu() if cache else torch.from_numpy(self._spec.full_mask(seen))
        held = F.pad(held, (0, self._end - seen), value=True)
        changed = np.flatnonzero(held.numpy() != self._shown[lane].numpy())
        self._shown[lane] = held
        return changed.astype(np.int32)
