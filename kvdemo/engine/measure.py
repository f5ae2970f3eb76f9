"""From a pass's logits to each lane's token, drift and lost attention, all on the device."""

import torch
from torch import Tensor

from kvdemo.cache.reference import ReferenceCache
from kvdemo.engine.lane import LaneState
from kvdemo.engine.sampling import Sampler


def measure_lanes(
    lanes: list[LaneState],
    reference: ReferenceCache | None,
    logits: Tensor,
    sampler: Sampler,
    forced: int | None,
    drift: bool,
) -> Tensor:
    """[lane, 6]: the token, its log-probability, the lane's own choice, the full cache's, KL and attention lost.

    The rows of `logits` are the reference's, then those of the lanes with storage of their own.
    """
    own_rows = iter(range(reference.rows if reference else 0, len(logits)))
    rows = [next(own_rows) if lane.pruned else lane.reference_row for lane in lanes]
    shadows = [row if lane.reference_row is None else lane.reference_row for lane, row in zip(lanes, rows, strict=True)]
    own, shadow = torch.tensor([rows, shadows]).to(logits.device, non_blocking=True)
    logprobs = logits.log_softmax(-1)
    choices = sampler.choose(logprobs)
    tokens = choices[own] if forced is None else torch.full_like(own, forced)
    kl = lost = torch.zeros(len(lanes), device=logits.device)
    if drift and reference:
        full = logprobs.index_select(0, shadow)
        kl = (full - logprobs.index_select(0, own)).mul_(full.exp()).sum(-1).clamp(min=0)
        lost = torch.stack([_lost(lane, reference) if lane.pruned else lost[0] for lane in lanes])
    return torch.stack(
        [part.double() for part in (tokens, logprobs[own, tokens], choices[own], choices[shadow], kl, lost)], 1
    )


def _lost(lane: LaneState, reference: ReferenceCache) -> Tensor:
    """The share of the full cache's attention that falls on entries which the lane does not hold."""
    assert lane.pruned
    attention, geometry = reference.latest[:, lane.reference_row], reference.geometry
    dropped = attention.masked_fill(lane.pruned.cache.held(attention.shape[2]), 0)
    return dropped.sum() / (geometry.layers * geometry.query_heads)
