"""The part that evicts while the model writes."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from kvdemo.parts.base import Part
from kvdemo.parts.ranking import Budget
from kvdemo.schema.spec import LayerSpec


@dataclass(frozen=True)
class Quota:
    """What the allocator gave one group of layers."""

    budget: Budget
    layers: tuple[int, ...]
    n: int  # the entries that each head had to choose from
    counts: list[int]  # per layer, the most that a head kept
    protected: int
    beside: int = 0  # the first tokens, a system prompt, which are held beside the budget and are in no count above


@dataclass(frozen=True)
class Slots:
    """A group of layers' entries while decoding. Tensors are [layer, kv_head, slot]; empty slots are ignored."""

    positions: Tensor
    total: Tensor  # the prefill score, plus all attention received since, summed over each group of query heads
    latest: Tensor  # attention from the newest query
    seen: int  # tokens so far
    limit: int  # entries that the fullest layer may keep
    anchors: Tensor  # [layer, 1, 1]: earlier positions are never evicted
    # For a policy that reads entries:
    spec: LayerSpec | None = None
    keys: Tensor | None = None  # [layer, kv_head, slot, head_dim], after RoPE
    values: Tensor | None = None
    queries: Tensor | None = None  # [layer, kv_head, group, token, head_dim]: the newest, or zeros before any


@dataclass(frozen=True, kw_only=True)
class Policy(Part):
    """Goes on evicting as new tokens arrive, so that the budget holds. This one drops the oldest past the sinks."""

    reads_attention: ClassVar[bool] = False  # whether it reads Slots.total or Slots.latest
    reads_entries: ClassVar[bool] = False  # whether it reads Slots.keys, values or queries

    sinks: int = 0
    interval: int = 1  # it evicts only once a head is so many entries over its limit
    queries: int = 0  # how many of the newest it reads
    endless: bool = False  # it holds only the sinks and the newest, and so may pass a rotary model's limit

    def limits(self, quota: Quota, visible: int) -> list[int]:
        """Per layer, the entries that a head may hold when an unpruned one holds `visible`."""
        return [max(quota.budget.per_head(visible), min(visible, self.sinks))] * len(quota.layers)

    def anchors(self, keep: Tensor) -> list[int]:
        """Per layer, the position before which nothing is evicted, given the context's mask [layer, kv_head, n]."""
        return [self.sinks] * len(keep)

    def priority(self, slots: Slots) -> Tensor:
        """[layer, kv_head, slot]: the lowest goes first."""
        return torch.where(slots.positions < slots.anchors, torch.inf, slots.positions.float())
