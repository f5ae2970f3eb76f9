"""The extra data that the page draws: masks at every ratio, and attention by position."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from kvdemo.cache.formats.base import NUMBER_BYTES
from kvdemo.cache.group import CacheGroup
from kvdemo.cache.shared_prefix import SharedPrefixCache
from kvdemo.cache.tables import join
from kvdemo.engine.allocation import Allocation
from kvdemo.engine.context import Context
from kvdemo.engine.entry_errors import entry_errors
from kvdemo.engine.lane_state import LaneState
from kvdemo.engine.plan import Plan
from kvdemo.schema.attention_codes import encode_mean
from kvdemo.schema.events import LaneFrame, LaneStart, Preview
from kvdemo.schema.spec import ModelSpec
from kvdemo.steps import Steps

DETAIL_BYTES = 96_000_000  # per run: beyond it attention is kept per layer, and then only over all layers
MISSED = 14  # the least code of a peak that counts as missed: a twentieth of a head's attention


def _codes(peaks: Tensor | None, row: int | None = None) -> Tensor:
    assert peaks is not None
    return ((peaks if row is None else peaks[:, row]) * 254).add_(1.5).to(torch.uint8)


class Tracer:
    def __init__(self, spec: ModelSpec, plan: Plan, previews: bool = True, detail_bytes: int = DETAIL_BYTES) -> None:
        """With `previews`, each lane starts with its mask at every ratio. Attention is kept within `detail_bytes`."""
        self._spec, self._end, self._previews = spec, plan.end, previews
        self._query_heads = sum(layer.query_heads for layer in spec.layers)
        per_layer = plan.decoding.steps * len(plan.lanes) * len(spec.layers) * plan.end
        self._per_head = per_layer * spec.kv_heads <= detail_bytes
        self._per_layer = per_layer <= detail_bytes
        self._shown: dict[LaneState, Tensor] = {}
        self._versions: dict[LaneState, object] = {}  # of each mask as it was last shown
        self._looks: dict[LaneState, tuple[Tensor, Tensor, Tensor | None]] = {}

    def start(self, lanes: list[LaneState], context: Context) -> Steps[list[LaneStart]]:
        starts, self._device = [], context.layers[0].keys.device
        for lane in lanes:
            self._shown[lane] = F.pad(lane.compression.kept, (0, self._end - context.n), value=True)
            recipe, preview, plot = lane.plan.recipe, None, None
            if (
                self._previews
                and recipe.scorer
                and context.n
                and not recipe.reads_in_chunks(context.n, context.picture)
            ):
                rankings = context.analyses[recipe.scorer].rankings
                plot = recipe.allocator.plot(rankings[0]) if len(rankings) == 1 else None
                preview = (
                    (yield from self._preview(lane, context))
                    if lane.plan.movable and not recipe.ranks_by_ratio
                    else None
                )
            error = (yield from entry_errors(lane, context)) if self._previews or lane.plan.movable else None
            starts.append(LaneStart(lane.compression.kept.numpy(), lane.compression.size, preview, plot, error))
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
        full: dict[int, Tensor] = {}  # the peaks of each row of the reference
        for lane in lanes:
            if reference and (row := lane.reference_row) is not None and row not in full:
                full[row] = self._spread_reference(
                    reference, position, [_codes(tail.peak, row) for tail in reference.groups]
                )
            theirs = None if lane.reference_row is None else full[lane.reference_row]
            total = torch.zeros(self._end + 1, dtype=torch.float32, device=self._device)
            if lane.checkpoint:
                groups = lane.checkpoint.cache.groups
                peaks = self._spread(groups, position, [_codes(group.peak) for group in groups])
                for group in groups:
                    total.scatter_add_(0, group.positions.clamp(max=self._end).long().flatten(), group.latest.flatten())
            else:
                assert reference and theirs is not None
                peaks, theirs = theirs, None
                for tail in reference.groups:
                    total[tail.prefix.first : reference.horizon] += tail.latest[:, lane.reference_row].sum((0, 1))
            self._looks[lane] = peaks, total[:-1], theirs

    def _spread(self, groups: list[CacheGroup], position: int, tables: list[Tensor]) -> Tensor:
        """A table of each group's slots, as one [layer, kv_head, position]."""
        return self._joined(
            [g.by_position(table, self._end) for g, table in zip(groups, tables, strict=True)], position
        )

    def _spread_reference(self, reference: SharedPrefixCache, position: int, tables: list[Tensor]) -> Tensor:
        margins = [(group.prefix.first, self._end - reference.horizon) for group in reference.groups]
        return self._joined(list(map(F.pad, tables, margins)), position)

    def _joined(self, parts: list[Tensor], position: int) -> Tensor:
        for part, layers in zip(parts, self._spec.groups, strict=True):
            part[..., : layers.spec.first_visible(position)] = 0
        return join(self._spec, parts)

    def frame(self, lane: LaneState, seen: int) -> LaneFrame:
        """What `look` noted, with the mask as the evictions left it."""
        peaks, total, theirs = (table if table is None else table.cpu().numpy() for table in self._looks.pop(lane))
        assert peaks is not None and total is not None
        by_layer = peaks.max(1, keepdims=True)
        peak = by_layer.max((0, 1))
        mean = encode_mean(total / self._query_heads) * (peak > 0)
        lacking = peak[:0] if theirs is None else (theirs * (peaks == 0)).max((0, 1))
        missed = np.flatnonzero(lacking >= MISSED)
        full_bytes = self._spec.cache_bytes(seen, NUMBER_BYTES)
        held = lane.checkpoint.cache.held_bytes if lane.checkpoint else full_bytes
        return LaneFrame(
            flips=self._flips(lane, seen),
            mean=mean,
            peak=peak,
            missed=np.stack([missed, lacking[missed]], 1).astype(np.int32),
            detail=peaks if self._per_head else by_layer if self._per_layer else None,
            held_bytes=held,
            held_share=held / full_bytes,
        )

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
