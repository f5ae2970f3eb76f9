"""The extra data that the page draws: masks at every ratio, and attention by position."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvdemo.cache.reference import ReferenceCache
from kvdemo.engine.context import Context
from kvdemo.engine.lane import LaneState
from kvdemo.engine.prompt import Job
from kvdemo.events import ATTENTION_DECADES, LaneFrame, LaneStart, Preview
from kvdemo.geometry import Geometry
from kvdemo.strategies import Budget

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


def decode_attention(codes: NDArray[np.uint8]) -> NDArray[np.float32]:
    weights = 10 ** ((np.arange(256, dtype=np.float32) - 255) * (ATTENTION_DECADES / 254))
    weights[0] = 0
    return weights[codes]


class Watcher:
    def __init__(self, geometry: Geometry, job: Job, previews: bool = True, detail_bytes: int = DETAIL_BYTES) -> None:
        """With `previews`, each lane starts with its mask at every ratio. Attention is kept within `detail_bytes`."""
        self._geometry, self._end, self._previews = geometry, job.end, previews
        per_layer = job.request.steps * len(job.request.lanes) * geometry.layers * job.end
        self._per_head = per_layer * geometry.kv_heads <= detail_bytes
        self._per_layer = per_layer <= detail_bytes
        self._shown: dict[LaneState, Tensor] = {}
        self._removals: dict[LaneState, int] = {}
        self._weights: dict[LaneState, Tensor] = {}

    def start(self, lane: LaneState, context: Context) -> LaneStart:
        self._shown[lane] = torch.nn.functional.pad(lane.kept, (0, self._end - lane.kept.shape[2]), value=True)
        ranking, preview = context.analyses[lane.strategy].ranking, None
        plot = lane.strategy.plot(ranking) if ranking.n and self._previews else None
        if self._previews and lane.pruned and lane.movable and ranking.n:
            plans = [lane.pruned.plan(Budget(percent / 100)) for percent in range(100)]
            counts = torch.stack([plan.counts for plan in plans]).numpy().astype(np.uint16)
            preview = Preview(ranking.rank.numpy().astype(np.uint16), counts, [plan.size() for plan in plans])
        return LaneStart(lane.kept.numpy(), lane.size, preview, plot)

    def look(self, lane: LaneState, reference: ReferenceCache | None) -> None:
        """Note the newest token's attention by position, before the pass's evictions take those positions away."""
        if lane.pruned:
            weights = lane.pruned.cache.by_position(lane.pruned.cache.latest.clamp(min=HELD), self._end)
        else:
            assert reference
            weights = reference.latest[:, lane.reference_row].clamp(min=HELD)
        self._weights[lane] = weights.div_(self._geometry.group)

    def frame(self, lane: LaneState, seen: int) -> LaneFrame:
        """What `look` noted, with the mask as the evictions left it."""
        weights = self._weights.pop(lane)
        detail = weights if self._per_head else weights.mean(1, keepdim=True) if self._per_layer else None
        mean = encode_attention(weights.mean((0, 1)))
        return LaneFrame(self._flips(lane, seen), mean, None if detail is None else encode_attention(detail))

    def _flips(self, lane: LaneState, seen: int) -> NDArray[np.int32]:
        """Where the lane's mask differs from the one last shown. Positions still to come count as held."""
        if not lane.pruned or self._removals.get(lane) == lane.pruned.removals:
            return np.zeros(0, np.int32)
        self._removals[lane] = lane.pruned.removals
        held = lane.pruned.cache.held(self._end).cpu()
        held[..., seen:] = True
        changed = np.flatnonzero(held.numpy() != self._shown[lane].numpy())
        self._shown[lane] = held
        return changed.astype(np.int32)
