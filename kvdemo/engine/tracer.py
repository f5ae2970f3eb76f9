"""The extra data that the page draws: masks at every ratio, and attention by position."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from kvdemo.cache.encoding import Encoding
from kvdemo.cache.formats.base import NUMBER_BYTES
from kvdemo.cache.group import CacheGroup, by_position
from kvdemo.cache.shared_prefix import PrefixGroup, SharedPrefixCache
from kvdemo.cache.tables import join
from kvdemo.cache.transfer import download, upload
from kvdemo.engine.allocation import Allocation
from kvdemo.engine.context import Context
from kvdemo.engine.entry_errors import entry_errors
from kvdemo.engine.footprint import Footprint
from kvdemo.engine.lane_state import LaneState
from kvdemo.engine.plan import Plan
from kvdemo.schema.attention_codes import encode_mean
from kvdemo.schema.events import LaneFrame, LaneStart, Preview
from kvdemo.schema.spec import ModelSpec
from kvdemo.steps import Steps

DETAIL_BYTES = 96_000_000  # per run: beyond it attention is kept per layer, and then only over all layers
MISSED = 14  # the least code of a peak that counts as missed: a twentieth of a head's attention
ROUNDING = torch.tensor(1.5, dtype=torch.float32)

Group = CacheGroup | PrefixGroup


def _codes(group: Group) -> Tensor:
    assert group.peak is not None
    return torch.add(ROUNDING, group.peak, alpha=254).short().byte()  # a CPU is five times slower to do it in one


def _encoding(lane: LaneState) -> Encoding:
    return lane.checkpoint.cache.encoding if lane.checkpoint else Encoding()


def _own_bits(lane: LaneState) -> Tensor | None:
    """[layer, kv_head, position], if each of the lane's entries has bits of its own."""
    return lane.checkpoint.cache.bits() if lane.checkpoint and _encoding(lane).has_mixed_bits else None


class Tracer:
    def __init__(self, spec: ModelSpec, plan: Plan, previews: bool = True, detail_bytes: int = DETAIL_BYTES) -> None:
        """With `previews`, each lane starts with its mask at every ratio. Attention is kept within `detail_bytes`."""
        self._spec, self._end, self._previews = spec, plan.end, previews
        self._query_heads = sum(layer.query_heads for layer in spec.layers)
        per_layer = plan.decoding.steps * len(plan.lanes) * len(spec.layers) * plan.end
        self._per_head = per_layer * spec.kv_heads <= detail_bytes
        self._per_layer = per_layer <= detail_bytes
        self._shown: dict[LaneState, NDArray[np.bool_]] = {}
        self._versions: dict[LaneState, object] = {}  # of each mask as it was last shown
        self._footprints: dict[LaneState, Footprint] = {}
        self._looks: list[Tensor] = []  # each has a row for each lane

    def start(self, lanes: list[LaneState], context: Context, device: torch.device) -> Steps[list[LaneStart]]:
        starts, self._device = [], device
        for lane in lanes:
            self._shown[lane] = F.pad(lane.compression.mask, (0, self._end - context.n), value=True).numpy()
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
            kept, own = lane.compression.mask.numpy(), _own_bits(lane)
            footprint = self._footprints[lane] = Footprint(self._spec, slice(context.protected, context.n), self._end)
            bits = footprint.update(_encoding(lane), context.n, kept, None if own is None else own.cpu().numpy())
            starts.append(LaneStart(kept, lane.compression.size, preview, plot, error, bits, footprint.full_text_bytes))
        return starts

    def _preview(self, lane: LaneState, context: Context) -> Steps[Preview]:
        counts, sizes, bits = [], [], []
        for percent in range(100):
            allocation = Allocation(self._spec, context, lane.plan.recipe, lane.plan.target_at(percent / 100))
            counts.append(allocation.counts)
            sizes.append(allocation.size())
            bits.append(allocation.details().get("mean_bits") if allocation.encoding.has_mixed_bits else None)
            yield
        assert allocation.analysis
        rank = allocation.analysis.rank
        return Preview(rank.numpy().astype(np.uint16), torch.stack(counts).numpy().astype(np.uint16), sizes, bits)

    def look(self, lanes: list[LaneState], reference: SharedPrefixCache | None, position: int) -> None:
        """Note the attention of the token at `position`, before the pass's evictions take entries away."""
        ours, theirs = self._rows(lanes, reference)
        codes = self.by_position(lanes, reference, position, _codes)
        peaks, full = codes.index_select(0, ours), codes.index_select(0, theirs)
        by_layer, lacking = peaks.amax(2, keepdim=True), full.mul_(peaks.clamp(max=1).bitwise_xor_(1)).amax((1, 2))
        detail = [peaks if self._per_head else by_layer] * self._per_layer
        self._looks = [by_layer.amax((1, 2)), self._totals(lanes, reference)[ours], lacking, *detail]

    def _rows(self, lanes: list[LaneState], reference: SharedPrefixCache | None) -> Tensor:
        """[2, lane]: each lane's row in `by_position`, and that of the full cache which reads the lane's tokens."""
        later = itertools.count(reference.rows if reference else 0)
        ours = [next(later) if lane.checkpoint else lane.reference_row for lane in lanes]
        theirs = [
            row if lane.reference_row is None else lane.reference_row for lane, row in zip(lanes, ours, strict=True)
        ]
        return upload([ours, theirs], self._device)

    def by_position(
        self,
        lanes: list[LaneState],
        reference: SharedPrefixCache | None,
        position: int,
        table_of: Callable[[Group], Tensor],
    ) -> Tensor:
        """[row, layer, kv_head, position]: a table of each row of the full cache, and then of each compressed cache."""
        tables = []
        for number, layers in enumerate(self._spec.groups):
            parts = []
            if reference:
                tail = reference.groups[number]
                margins = tail.prefix.first, self._end - reference.horizon
                parts.append(F.pad(table_of(tail)[:, : reference.rows].transpose(0, 1), margins))
            if groups := [lane.checkpoint.cache.groups[number] for lane in lanes if lane.checkpoint]:
                by_slot = list(map(table_of, groups))
                parts.append(by_position(groups, by_slot, by_slot[0].dtype, self._end))
            tables.append(torch.cat(parts))
            if first := layers.spec.first_visible(position):
                tables[-1][..., :first] = 0
        return join(self._spec, tables)

    def _totals(self, lanes: list[LaneState], reference: SharedPrefixCache | None) -> Tensor:
        """[row, position], with the rows of `by_position`: the attention of all heads together."""
        caches, rows = [lane.checkpoint.cache for lane in lanes if lane.checkpoint], reference.rows if reference else 0
        totals = torch.zeros((rows + len(caches), self._end + 1), dtype=torch.float32, device=self._device)
        for tail in reference.groups if reference else ():
            by_head = tail.latest[:, :rows].sum(0)  # on a CPU, two sums are ten times as quick as one over both axes
            totals[:rows, tail.prefix.first : tail.prefix.first + by_head.shape[2]] += by_head.sum(1)
        for total, cache in zip(totals[rows:], caches, strict=True):
            for group in cache.groups:
                total.scatter_add_(0, group.positions.clamp(max=self._end).long().flatten(), group.latest.flatten())
        return totals[:, :-1]

    def frames(self, lanes: list[LaneState], seen: int) -> list[LaneFrame]:
        """What `look` noted, with the masks as the evictions left them. It all comes from the device in one copy."""
        full_bytes, caches = (
            self._spec.cache_bytes(seen, NUMBER_BYTES),
            [lane.checkpoint and lane.checkpoint.cache for lane in lanes],
        )
        held = [cache.held_bytes_from(0) if cache else torch.tensor(full_bytes) for cache in caches]
        masks = {lane: self._mask(lane, seen) for lane in lanes if self._has_changed(lane, seen)}
        own_bits = {lane: table for lane in masks if (table := _own_bits(lane)) is not None}
        arrays = iter(download([*held, *masks.values(), *own_bits.values(), *self._looks]))
        sizes, new_masks, new_bits = ({lane: next(arrays) for lane in some} for some in (lanes, masks, own_bits))
        flips = {lane: self._flips(lane, mask) for lane, mask in new_masks.items()}
        peaks, totals, lacking, *details = arrays
        means, frames = encode_mean(totals / self._query_heads) * (peaks > 0), []
        for at, lane in enumerate(lanes):
            missed, footprint = np.flatnonzero(lacking[at] >= MISSED), self._footprints[lane]
            bits = footprint.update(_encoding(lane), seen, new_masks.get(lane), new_bits.get(lane))
            frame = LaneFrame(
                flips=flips.get(lane, np.zeros(0, np.int32)),
                mean=means[at],
                peak=peaks[at],
                missed=np.stack([missed, lacking[at, missed]], 1).astype(np.int32),
                detail=details[0][at] if details else None,
                held_bytes=int(sizes[lane]),
                held_share=int(sizes[lane]) / full_bytes,
                text_bytes=footprint.text_bytes,
                bits=bits,
            )
            frames.append(frame)
        return frames

    def _has_changed(self, lane: LaneState, seen: int) -> bool:
        """Whether the lane's mask may differ from the one last shown."""
        if lane.checkpoint:
            version = lane.ratio, [group.removals for group in lane.checkpoint.cache.groups]
        else:
            version = None, [group.spec.first_visible(seen) for group in self._spec.groups]
        changed, self._versions[lane] = self._versions.get(lane) != version, version
        return changed

    def _mask(self, lane: LaneState, seen: int) -> Tensor:
        return lane.checkpoint.cache.held(seen) if lane.checkpoint else torch.from_numpy(self._spec.full_mask(seen))

    def _flips(self, lane: LaneState, mask: NDArray[np.bool_]) -> NDArray[np.int32]:
        """Where the mask differs from the one last shown. Positions still to come count as held."""
        held = np.ones_like(self._shown[lane])
        held[..., : mask.shape[2]] = mask
        changed, self._shown[lane] = np.flatnonzero(held != self._shown[lane]), held
        return changed.astype(np.int32)
