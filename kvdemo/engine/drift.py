"""The full cache reading each lane's tokens, and how far each lane is from it."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvdemo.cache.group import by_position
from kvdemo.cache.shared_prefix import SharedPrefixCache
from kvdemo.cache.transfer import upload
from kvdemo.engine.lane_state import LaneState
from kvdemo.engine.sampler import Sampler


class Measurement(NamedTuple):
    token: int
    logprob: float
    departs: bool  # the lane's own choice is not the full cache's
    kl: float | None
    attention_lost: float | None


class DriftMeter:
    """Lanes that have written the same tokens share a row of the `reference`. Without `drift`, only `full` has one."""

    def __init__(self, reference: SharedPrefixCache | None, drift: bool) -> None:
        self.reference, self._drift = reference, drift

    def tokens(self, lanes: list[LaneState]) -> list[int]:
        """What each row reads next."""
        by_row = {lane.reference_row: lane.tokens[-1].id for lane in lanes if lane.reference_row is not None}
        return [by_row[row] for row in range(len(by_row))]

    def regroup(self, lanes: list[LaneState], share: bool) -> None:
        """Give the lanes their rows for the next token. Unless they may `share`, each gets its own."""
        if not self.reference:
            return
        groups: dict[tuple[int, int], list[LaneState]] = {}
        for number, lane in enumerate(lanes):
            if lane.reference_row is not None:
                groups.setdefault((lane.reference_row, lane.tokens[-1].id if share else number), []).append(lane)
        firsts = {row: key for key in reversed(groups) for row in key[:1]}
        order = [firsts[row] for row in sorted(firsts)]  # rows that go on keep their place where they can
        order += [key for key in groups if key not in order]
        self.reference.regroup([row for row, _ in order])
        for row, key in enumerate(order):
            for lane in groups[key]:
                lane.reference_row = row

    def measure(
        self, lanes: list[LaneState], logits: Tensor, sampler: Sampler, forced: int | None
    ) -> list[Measurement]:
        """The rows of `logits` are the reference's, then those of the lanes with caches of their own."""
        own_rows = iter(range(self.reference.rows if self.reference else 0, len(logits)))
        rows = [next(own_rows) if lane.checkpoint else lane.reference_row for lane in lanes]
        # Without drift, a full lane that is still running shows where the others first depart.
        full = next((lane.reference_row for lane in lanes if lane.plan.is_full and not lane.finish), None)
        if self._drift:
            compared = [lane.reference_row for lane in lanes]
        else:
            compared = rows if full is None or forced is not None else [full] * len(lanes)
        chosen, other = upload([rows, compared], logits.device)
        logprobs = logits.log_softmax(-1)
        choices = sampler.choose(logits)
        tokens = choices[chosen] if forced is None else torch.full_like(chosen, forced)
        columns = [tokens, logprobs[chosen, tokens], choices[chosen] != choices[other]]
        if self._drift:
            truth = logprobs.index_select(0, other)
            columns.append((truth - logprobs.index_select(0, chosen)).mul_(truth.exp()).sum(-1).clamp(min=0))
            columns.append(self._attention_lost(lanes))
        # float32 holds every token id below 16 million exactly.
        table = torch.stack([column.float() for column in columns], 1).tolist()  # the step's one wait for the device
        return [
            Measurement(int(token), logprob, bool(departs), *(drift or (None, None)))
            for token, logprob, departs, *drift in table
        ]

    def _attention_lost(self, lanes: list[LaneState]) -> Tensor:
        """[lane]: the share of the full cache's attention that falls on entries which the lane does not hold."""
        reference, compressed = self.reference, [(at, lane) for at, lane in enumerate(lanes) if lane.checkpoint]
        assert reference
        lost = reference.groups[0].latest.new_zeros(len(lanes))
        if not compressed:
            return lost
        places, rows = upload(
            [[at for at, _ in compressed], [lane.reference_row for _, lane in compressed]], lost.device
        )
        for number, full in enumerate(reference.groups):
            groups = [lane.checkpoint.cache.groups[number] for _, lane in compressed if lane.checkpoint]
            held = by_position(groups, [True] * len(groups), torch.bool, reference.horizon)[..., full.prefix.first :]
            weights = full.latest.transpose(0, 1).index_select(0, rows)
            lost.index_add_(0, places, weights.masked_fill_(held, 0).sum((1, 2, 3)))
        return lost / sum(layer.query_heads for layer in reference.spec.layers)
