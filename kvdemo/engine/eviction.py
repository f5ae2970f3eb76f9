"""Holds a cache to its budget while tokens are added, and says how much room that takes."""

from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from kvdemo.cache.compressed import Capacity, CompressedCache
from kvdemo.cache.group import CacheGroup, free_lowest
from kvdemo.cache.layout import ABSENT, FREE
from kvdemo.cache.transfer import upload
from kvdemo.engine.model_runner import LONGEST_PASS
from kvdemo.engine.protected import Protected
from kvdemo.parts import Policy, Quota, Slots
from kvdemo.schema.spec import LayerGroup


@dataclass(frozen=True)
class Eviction:
    """A policy, with what it needs to know of the context's pruning. Both dicts are by a group's layers."""

    policy: Policy
    quotas: dict[tuple[int, ...], Quota]
    anchors: dict[tuple[int, ...], list[int]]  # one for each layer
    protected: Protected = field(default_factory=Protected)  # they stay whatever the policy says
    max_positions: int = 0  # the model's, if the cache may pass them
    shift: int = 0  # how far the sinks' keys have then been moved towards the newest

    @property
    def anchored(self) -> Protected:
        """The protected tokens and the sinks."""
        return replace(self.protected, opening=max(self.policy.sinks, self.protected.opening))

    def _beside(self, group: LayerGroup, seen: int) -> int:
        """The entries that each head holds beside its budget."""
        return replace(self.protected, opening=self.quotas[group.layers].beside).visible(group.spec, seen)

    def limits(self, group: LayerGroup, seen: int) -> Tensor:
        """[layer, 1]: the most entries per head after `seen` tokens."""
        beside, protected = self._beside(group, seen), self.protected.visible(group.spec, seen)
        limits = self.policy.limits(self.quotas[group.layers], group.spec.visible(seen) - beside)
        return torch.tensor([max(limit + beside, protected + bool(protected)) for limit in limits])[:, None]

    def _slots(
        self, group: LayerGroup, positions: Tensor, total: Tensor, latest: Tensor, seen: int, limits: Tensor
    ) -> Slots:
        limit = int(limits.max()) - self._beside(group, seen)
        return Slots(
            positions, total, latest, seen, limit, upload(self.anchors[group.layers], positions.device).view(-1, 1, 1)
        )

    def _priority(self, slots: Slots) -> Tensor:
        priority = self.policy.priority(slots)
        if not self.protected:
            return priority
        # A policy's own favourites go before a protected entry does.
        finite = priority.float().clamp(max=torch.finfo(torch.float32).max / 2)
        return finite.masked_fill(self.protected.covers(slots.positions), torch.inf)

    def apply(self, cache: CompressedCache, most: int | None = None) -> None:
        """With `most`, it does not wait for its interval, and no head keeps more entries than that."""
        for group in cache.groups:
            limits = self.limits(group.layers, group.seen)
            if most is not None:
                limits = limits.clamp(max=max(most, len(self.anchored) + 1))
            if group.excess(limits) >= (self.policy.interval if most is None else 1):
                total = group.latest if group.total is None else group.total
                slots = self._slots(group.layers, group.positions, total, group.latest, group.seen, limits)
                group.evict(self._priority(_with_entries(slots, group) if self.policy.reads_entries else slots), limits)

    def note_queries(self, cache: CompressedCache, queries: list[Tensor]) -> None:
        """A pass's, for each group of layers."""
        for group, fresh in zip(cache.groups, queries, strict=True) if self.policy.queries else ():
            known = [fresh] if group.queries is None else [group.queries, fresh]
            group.queries = torch.cat(known, 3)[:, :, :, -self.policy.queries :].clone()

    def thin(self, group: LayerGroup, held: Tensor, total: Tensor, latest: Tensor) -> Tensor:
        """Bring a mask within the budget, before a cache is built from it. All are [layer, kv_head, position]."""
        seen = held.shape[2]
        limits = self.limits(group, seen)
        if (most := int((held.sum(2) - limits).max())) <= 0 or self.policy.reads_entries:  # that has to wait for a pass
            return held
        positions = upload(torch.where(held, torch.arange(seen), FREE), total.device)
        slots = self._slots(group, positions, total, latest, seen, limits)
        free_lowest(positions, self._priority(slots), upload(limits, total.device), most)
        return (positions < ABSENT).cpu()


def _with_entries(slots: Slots, group: CacheGroup) -> Slots:
    spec, (layers, heads, width) = group.layers.spec, group.positions.shape
    decoded = zip(*map(group.decoded, range(layers)), strict=True)
    keys, values = (
        torch.stack([F.pad(layer, (0, 0, 0, width - layer.shape[1])) for layer in side]) for side in decoded
    )
    queries = keys.new_zeros((layers, heads, spec.group, 1, spec.key_width)) if group.queries is None else group.queries
    return replace(slots, spec=spec, keys=keys, values=values, queries=queries)


def room(eviction: Eviction | None, prompt_end: int, horizon: int) -> tuple[Capacity, int]:
    """The slots that last until `horizon` tokens are seen. Nothing is evicted before `prompt_end`."""

    def capacity(group: LayerGroup, held: Tensor, seen: int) -> Tensor:
        slots, unread = held + (horizon - seen), max(0, prompt_end - seen)
        if eviction:  # a new token joins before another leaves
            slots = slots.minimum(
                (held + max(1, unread)).maximum(eviction.limits(group, max(horizon - 1, 1)) + eviction.policy.interval)
            )
        if window := group.spec.window:
            slots = slots.clamp(max=window - 1 + max(1, min(unread, LONGEST_PASS)))
        return slots

    return capacity, horizon
