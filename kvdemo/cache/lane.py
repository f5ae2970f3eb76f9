"""One lane's cache: compact storage, the table of each slot's original position, and attention over both."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kvdemo.cache.memory import Memory
from kvdemo.cache.packed import PackedStore
from kvdemo.cache.store import Layout, PlainStore, Span, Store
from kvdemo.geometry import Geometry, Visibility
from kvdemo.kernels.tasks import Tasks, addresses
from kvdemo.logits import attention_logits

# Both lie beyond every real position, so the causal mask hides them. FREE is larger, so `max` finds a free slot.
FREE = 2**30
ABSENT = FREE - 1  # the table is as wide as the roomiest head; other heads have no such slot

# A layer's keys and values [kv_head, position, d], and their bias [kv_head, position] if any.
Source = Callable[[int], tuple[Tensor, Tensor, Tensor | None]]


def new_store(layout: Layout, memory: Memory) -> Store:
    return PackedStore(layout, memory) if layout.bits else PlainStore(layout, memory)


def measure(layout: Layout) -> int:
    """The bytes that a layout takes, read from tensors that hold no data."""
    return new_store(layout, Memory(torch.device("meta"))).nbytes


def evict(positions: Tensor, priority: Tensor, excess: Tensor, most: int) -> None:
    """Free each head's `excess` [layer, kv_head] entries of lowest priority; none has more than `most`."""
    priority = priority.float().clamp(max=torch.finfo(torch.float32).max).masked_fill(positions >= ABSENT, torch.inf)
    slots = (priority.min(-1, keepdim=True) if most == 1 else priority.topk(most, largest=False)).indices
    before = positions.gather(2, slots)
    goes = torch.arange(most, device=positions.device) < excess[..., None]
    positions.scatter_(2, slots, before.masked_fill(goes, FREE))


class _Bound(NamedTuple):
    """Views for one span, made once so that a step does no slicing."""

    span: Span
    queries: Tensor  # [head, group × length, d]
    keys: Tensor
    values: Tensor
    mask: Tensor  # [head, 1, capacity]
    attention: Tensor  # [head, capacity]
    out: Tensor


class LaneCache:
    rows = 1

    def __init__(
        self, geometry: Geometry, held: Tensor, layout: Layout, source: Source, memory: Memory, record: bool
    ) -> None:
        """Copy the entries in `held` [layer, kv_head, position]. With `record`, passes keep their attention."""
        self.geometry = geometry
        self.store = new_store(layout, memory)
        self.store.open()
        device, width = memory.device, int(layout.capacity.max())
        self.visibility = Visibility(geometry, device)
        slots = torch.arange(width)
        table = torch.where(slots < layout.capacity[..., None], FREE, ABSENT).int()
        every = torch.arange(held.shape[2], dtype=torch.int32)
        table.masked_scatter_(slots < layout.held[..., None], every.masked_select(held))
        self.positions = table.to(device)  # [layer, kv_head, slot]
        self.record = record
        # Summed over each group, for the pass's newest query and for all its queries. They are one for one token.
        self.latest = self.received = torch.zeros(table.shape, device=device)
        self._mask = torch.zeros(table.shape, device=device)
        self._bias: Tensor | None = None
        if held.shape[2]:
            self._load(source, held.shape[2])

    @property
    def index_bytes(self) -> int:
        """Bytes of the per-slot tables: positions, mask and attention."""
        tables = (self.positions, self._mask, self.latest, self._bias, getattr(self.store, "group_of", None))
        return sum(table.nbytes for table in tables if table is not None)

    def _load(self, source: Source, length: int) -> None:
        stored_bias = self.store.bias
        for layer, spans in enumerate(self.store.spans):
            keys, values, bias = source(layer)
            for span in spans:
                positions = self.positions[layer, span.heads, : span.capacity]
                index = positions.clamp(max=length - 1).long()
                wide = index[:, None].expand(-1, keys.shape[-1], -1)
                own_keys, own_values = (table[span.heads].mT.gather(2, wide).mT for table in (keys, values))
                self.store.fill(layer, span, own_keys, own_values, positions)
                if bias is not None and stored_bias is not None:
                    chosen_bias = bias[span.heads].gather(1, index).masked_fill(positions >= ABSENT, 0)
                    stored_bias[span.start : span.stop] = chosen_bias.flatten()
        if stored_bias is not None:
            rows = self.store.starts[..., None] + torch.arange(self.positions.shape[2], device=stored_bias.device)
            self._bias = stored_bias[rows.clamp(max=len(stored_bias) - 1)]

    def by_position(self, table: Tensor, length: int) -> Tensor:
        """Spread a per-slot table over positions 0 to `length`, with zeros where nothing is held."""
        spread = table.new_zeros((*table.shape[:2], length + 1))
        return spread.scatter_(2, self.positions.clamp(max=length).long(), table)[..., :length]

    def by_slot(self, table: Tensor) -> Tensor:
        """Pick each slot's entry from a table [layer, kv_head, position], with zeros for the rest."""
        return F.pad(table, (0, 1)).gather(2, self.positions.clamp(max=table.shape[2]).long())

    def held(self, length: int) -> Tensor:
        return self.by_position(self.positions < ABSENT, length)

    def bind(self, projected: Tensor, out: Tensor) -> None:
        """Attach to a pass's buffers: [layer, 1, query heads + 2 kv_heads, length, d] and [1, query heads, …]."""
        geometry, length = self.geometry, out.shape[2]
        self._length = length
        self.store.bind(length)
        self.slots = torch.zeros((*self.positions.shape[:2], length), dtype=torch.long, device=out.device)
        self.received = self.latest if length == 1 else torch.zeros_like(self.latest)
        self.fresh = projected[:, 0, geometry.query_heads :].unflatten(1, (2, -1))  # [layer, 2, kv_head, length, d]
        self._fresh = self.fresh.unbind()
        grouped = (geometry.kv_heads, geometry.group * length, geometry.head_dim)
        queries, out = projected[:, 0, : geometry.query_heads].view(-1, *grouped), out.view(grouped)
        self._bound = [
            [
                _Bound(
                    span,
                    queries[layer, span.heads],
                    *self.store.views(layer, span),
                    self._mask[layer, span.heads, None, : span.capacity],
                    self.latest[layer, span.heads, : span.capacity],
                    out[span.heads],
                )
                for span in spans
            ]
            for layer, spans in enumerate(self.store.spans)
        ]

    def describe(self, tasks: Tasks) -> bool:
        """Leave the bound pass to the fused kernel, unless the entries are quantised."""
        if not isinstance(self.store, PlainStore):
            return False
        tasks["keys"], tasks["values"] = self.store.addresses()
        tasks["capacity"] = self.store.layout.capacity.numpy()
        tasks["slot"], tasks["mask"] = addresses(self.slots), addresses(self._mask)
        if self.record:
            tasks["attention"] = addresses(self.latest)
        return True

    def begin(self, positions: Tensor, first: int) -> None:
        """Give free slots to the next pass's `positions`, which count from `first`."""
        self._queries = positions
        free = self.positions.max(2, keepdim=True) if self._length == 1 else self.positions.topk(self._length)
        self.slots.copy_(free.indices)
        self.positions.scatter_(2, self.slots, positions.int().expand_as(self.slots))
        self.store.claim(self.slots, self.positions, first)
        if self._length == 1:
            self._mask.copy_(self.visibility.mask(positions, self.positions)[:, :, 0])
            if self._bias is not None:
                self._mask += self._bias

    def attend(self, layer: int) -> None:
        self.store.update(layer, self._fresh[layer])
        scale = self.geometry.scales[layer]
        if self._length > 1:
            self._attend_block(layer, scale)
            return
        for _, queries, keys, values, mask, attention, out in self._bound[layer]:
            weights = attention_logits(queries, keys, scale).add_(mask).softmax(-1)
            torch.bmm(weights.to(values.dtype), values, out=out)
            if self.record:
                torch.sum(weights, 1, out=attention)

    def _attend_block(self, layer: int, scale: float) -> None:
        masks = self.visibility.mask(self._queries, self.positions[layer], layer)
        if self._bias is not None:
            masks = masks + self._bias[layer, :, None]
        for span, queries, keys, values, _, attention, out in self._bound[layer]:
            logits = attention_logits(queries, keys, scale).unflatten(1, (-1, self._length))
            weights = logits.add_(masks[span.heads, None, :, : span.capacity]).softmax(-1)
            torch.bmm(weights.flatten(1, 2).to(values.dtype), values, out=out)
            if self.record:
                attention.copy_(weights[:, :, -1].sum(1))
                self.received[layer, span.heads, : span.capacity] = weights.sum((1, 2))
