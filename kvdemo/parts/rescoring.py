"""The policy that lets a scorer score again while the model writes, as kvpress's DecodingPress does."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvdemo.attention.layer import Layer
from kvdemo.cache.layout import ABSENT
from kvdemo.cache.transfer import upload
from kvdemo.errors import RequestError
from kvdemo.parts.policy import Policy, Slots
from kvdemo.parts.scorer import Scorer
from kvdemo.schema.spec import ModelSpec


@dataclass(frozen=True, kw_only=True)
class Rescoring(Policy):
    """The scorer sees the entries that are held as if they were the whole context, with the newest queries."""

    reads_entries = True

    scorer: Scorer

    def check(self, spec: ModelSpec, n: int, limit: int) -> None:
        if needs := [*self.scorer.needs, *["other scorers"] * bool(self.scorer.inputs)]:
            lacking = needs[0].replace("_", " ")
            raise RequestError(f"Its scorer cannot score again while decoding, because it needs {lacking!r}.")

    def priority(self, slots: Slots) -> Tensor:
        assert slots.spec and slots.keys is not None and slots.values is not None and slots.queries is not None
        priority = torch.full(slots.positions.shape, -torch.inf, dtype=torch.float32, device=slots.positions.device)
        for index, positions in enumerate(slots.positions):
            counts = (positions < ABSENT).sum(1, keepdim=True)
            if not (count := int(counts.min())):  # a window can leave heads unequal, and their oldest then go first
                continue
            order = positions.argsort(1).gather(1, counts - count + torch.arange(count, device=counts.device))
            keys, values = (part[index].take_along_dim(order[..., None], 1) for part in (slots.keys, slots.values))
            layer = Layer(slots.spec, index, slots.queries[index, :, :, -count:].float(), keys, values, seed=slots.seen)
            scores = self.scorer.score(layer).float().expand(order.shape)
            best = upload(self.scorer.order(scores, self.scorer.sinks), order.device).long()
            priority[index].scatter_(1, order.gather(1, best), -torch.arange(count).to(priority).expand(order.shape))
        return priority
