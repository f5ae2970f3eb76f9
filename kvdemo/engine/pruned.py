"""A strategy driving a lane's cache: the first pruning, eviction while decoding, and changes of ratio."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from kvdemo.cache.lane import ABSENT, FREE, LaneCache, evict
from kvdemo.cache.memory import Memory
from kvdemo.cache.store import Layout
from kvdemo.engine.prompt import Job
from kvdemo.models.model import Model
from kvdemo.strategies import Budget, Refitting, Rolling, Strategy
from kvdemo.strategies.base import Analysis, Slots


class Plan:
    """What one budget means for one lane: counts, limits and room. It touches no keys or values."""

    def __init__(self, model: Model, job: Job, strategy: Strategy, analysis: Analysis, budget: Budget) -> None:
        self._model, self._job, self._strategy = model, job, strategy
        self.ranking, self.budget = analysis.ranking, budget
        ranking = analysis.ranking
        self.counts = strategy.counts(ranking, budget).clamp(0, ranking.n) if ranking.n else ranking.evenly(0)
        self.rolling = strategy if isinstance(strategy, Rolling) and strategy.while_decoding else None
        self._per_layer = self.counts.amax(1).tolist()

    def keep(self) -> Tensor:
        return self.ranking.keep(self.counts)

    def limits(self, seen: int) -> Tensor:
        """[layer, 1]: the most entries per head after `seen` tokens."""
        if not self.rolling:
            return torch.full((self.ranking.layers, 1), seen)
        return torch.tensor(self.rolling.limits(self._per_layer, self.ranking, self.budget, seen))[:, None]

    def layout(self, held: Tensor, seen: int) -> Layout:
        """Room for a lane that holds `held` [layer, kv_head] after `seen` tokens, to the end of the run."""
        end, decoder = self._job.end, self._model.decoder
        capacity = held + (end - seen)
        if self.rolling:  # a new token joins before another leaves, and the question joins whole
            asked = held + max(0, self._job.prompt.length - seen)
            capacity = capacity.minimum(asked.maximum(self.limits(max(end - 1, 1)) + 1))
        dim, bits = decoder.geometry.head_dim, self._strategy.storage_bits
        return Layout(held, capacity, seen, end, dim, decoder.dtype, bits, isinstance(self._strategy, Refitting))

    def size(self) -> float:
        """The report's `size`, had the run begun with this plan."""
        storage, n = self._strategy.storage(self._model.geometry.head_dim), self.ranking.n
        newest = self.ranking.rank[..., storage.boundary(n) :]
        whole = (newest < self.counts[..., None]).sum(2) if storage.bits else self.counts
        return storage.size(self.counts.numpy(), whole.numpy(), n)


class Pruned:
    def __init__(
        self, model: Model, job: Job, strategy: Strategy, analysis: Analysis, memory: Memory, live: bool, record: bool
    ) -> None:
        """With `live`, the lane's later entries are also kept aside, so that a lower ratio can bring them back."""
        self._model, self._job, self._strategy, self._analysis, self._memory = model, job, strategy, analysis, memory
        self._record = record
        geometry, self._n = model.geometry, analysis.ranking.n
        shape = (geometry.layers, 2, geometry.kv_heads, job.end - self._n, geometry.head_dim)
        self.journal = torch.zeros(shape, dtype=model.decoder.dtype, device=memory.device) if live else None
        self._total: Tensor | None = None  # per slot, for strategies that read attention
        self.seen = self._n
        self.removals = 0  # how often the mask has changed, other than by growing

    @property
    def spare_bytes(self) -> int:
        return 0 if self.journal is None else self.journal.nbytes

    def plan(self, budget: Budget) -> Plan:
        return Plan(self._model, self._job, self._strategy, self._analysis, budget)

    def prune(self, budget: Budget, check: Callable[[], None] = lambda: None) -> Tensor:
        """Build the cache for `budget`, at the start or mid-run. Returns the context's mask.

        `check` is called before each layer, and may raise to give the work up.
        """
        plan = self._plan = self.plan(budget)
        self.removals += 1
        keep, device = plan.keep(), self._memory.device
        held = F.pad(keep, (0, self.seen - self._n), value=True)
        self._held = plan.counts + (self.seen - self._n)
        reads = plan.rolling is not None and plan.rolling.reads_attention
        total, latest = self._history() if reads else (torch.zeros(held.shape, device=device),) * 2
        if plan.rolling:
            self._anchors = torch.tensor(plan.rolling.anchors(keep), device=device).view(-1, 1, 1)
        if plan.rolling and self.seen > self._n:
            positions = torch.where(held, torch.arange(self.seen), FREE).to(device)
            self._evict(positions, total, latest)
            held = (positions < ABSENT).cpu()

        def source(layer: int) -> tuple[Tensor, Tensor, Tensor | None]:
            check()
            entries = self._analysis.layers[layer]
            if isinstance(self._strategy, Refitting) and self._n:
                entries = self._strategy.refit(self._analysis, layer, keep[layer], self._model.geometry.scales[layer])
            if self.journal is None or self.seen == self._n:
                return entries.keys, entries.values, entries.bias
            keys, values = self.journal[layer, :, :, : self.seen - self._n]
            bias = None if entries.bias is None else F.pad(entries.bias, (0, self.seen - self._n))
            return torch.cat([entries.keys, keys], 1), torch.cat([entries.values, values], 1), bias

        self.__dict__.pop("cache", None)  # never hold both
        self._memory.reset()
        self.built = held  # [layer, kv_head, seen]
        layout = plan.layout(self._held, self.seen)
        self.cache = LaneCache(self._model.geometry, held, layout, source, self._memory, self._record or reads)
        if reads:
            self._total = self.cache.by_slot(total)
            self.cache.latest.copy_(self.cache.by_slot(latest) * self._model.geometry.group)
        return keep

    def _history(self) -> tuple[Tensor, Tensor]:
        """Total and latest attention by position. An entry that comes back has its prefill score again."""
        total = F.pad(self._analysis.ranking.scores, (0, self.seen - self._n)).to(self._memory.device)
        if self._total is None:
            return total, torch.zeros_like(total)
        latest = self.cache.by_position(self.cache.latest, self.seen) / self._model.geometry.group
        return torch.where(self.cache.held(self.seen), self.cache.by_position(self._total, self.seen), total), latest

    def absorb(self, length: int, evicting: bool) -> None:
        """Finish a pass of `length` tokens. The question's earlier parts evict nothing."""
        cache, group = self.cache, self._model.geometry.group
        if self.journal is not None:
            self.journal[:, :, :, self.seen - self._n :][:, :, :, :length] = cache.fresh
        self.seen += length
        self._held = self._held + length
        total = latest = cache.latest
        if self._total is not None:
            total = self._total.scatter_(2, cache.slots, 0.0).add_(cache.received, alpha=1 / group)
            latest = cache.latest / group
        if evicting:
            self._evict(cache.positions, total, latest)
        cache.store.settle(cache.positions, self.seen)

    def _evict(self, positions: Tensor, total: Tensor, latest: Tensor) -> None:
        """Counts are kept on the host, so this never waits for the device."""
        if not self._plan.rolling:
            return
        limits = self._plan.limits(self.seen)
        excess = (self._held - limits).clamp(min=0)
        if not (most := int(excess.max())):
            return
        self._held = self._held - excess
        self.removals += 1
        slots = Slots(positions, total, latest, self.seen, int(limits.max()), self._anchors)
        evict(positions, self._plan.rolling.priority(slots), excess.to(positions.device, non_blocking=True), most)
