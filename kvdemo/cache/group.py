"""The compressed entries of one group of layers, with the table of each slot's original position."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from kvdemo.cache.encoding import Encoding
from kvdemo.cache.entries import KV, span_of
from kvdemo.cache.formats.base import NUMBER_BYTES, Format, TokenFormat
from kvdemo.cache.formats.kivi import KiviKeys
from kvdemo.cache.formats.mixed_bits import MixedBits
from kvdemo.cache.layout import ABSENT, FREE, Layout
from kvdemo.cache.memory import Memory
from kvdemo.cache.stores.base import Shape, Store
from kvdemo.cache.stores.encoded import TokenStore
from kvdemo.cache.stores.kivi_keys import KiviKeyStore
from kvdemo.cache.stores.latent import LatentValues
from kvdemo.cache.stores.mixed_bits import MixedBitsStore
from kvdemo.cache.stores.narrowed import NarrowedKeys
from kvdemo.cache.stores.plain import PlainStore
from kvdemo.cache.transfer import upload
from kvdemo.schema.spec import LayerGroup


def _new_store(format: Format, shape: Shape, memory: Memory) -> Store:
    if isinstance(format, MixedBits):
        return MixedBitsStore(format, shape, memory)
    if isinstance(format, TokenFormat):
        return TokenStore(format, shape, memory)
    return KiviKeyStore(format, shape, memory) if isinstance(format, KiviKeys) else PlainStore(format, shape, memory)


def _highest(table: Tensor, count: int) -> Tensor:
    """The indices of each head's highest numbers."""
    if count > 1:
        return table.topk(count).indices
    if table.is_cpu:  # NumPy's search is vectorised, and torch's is not
        return torch.from_numpy(table.numpy().argmax(2, keepdims=True))
    return table.argmax(2, keepdim=True)


def free_lowest(positions: Tensor, priority: Tensor, limits: Tensor, most: int) -> None:
    """Free the entries of lowest priority until each head is within `limits` [layer, 1]. None is over by `most`."""
    empty = positions >= ABSENT
    excess = positions.shape[2] - empty.sum(2) - limits
    priority = priority.float().clamp(max=torch.finfo(torch.float32).max).masked_fill(empty, torch.inf)
    slots = (priority.min(-1, keepdim=True) if most == 1 else priority.topk(most, largest=False)).indices
    goes = torch.arange(most, device=positions.device) < excess[..., None]
    positions.scatter_(2, slots, positions.gather(2, slots).masked_fill(goes, FREE))


class CacheGroup:
    """Its tables are [layer, kv_head, slot]. No method that a decoding step calls waits for the device."""

    def __init__(
        self, layers: LayerGroup, encoding: Encoding, layout: Layout, dtype: torch.dtype, memory: Memory
    ) -> None:
        """An empty cache."""
        self.layers, self.encoding, self.layout, self.dtype = layers, encoding, layout, dtype
        head_dim = layers.spec.key_width
        self.keys = _new_store(
            encoding.keys, Shape(layout, encoding.key_channels(head_dim), dtype, torch.float32), memory
        )
        if self.keys.head_dim < head_dim:
            self.keys = NarrowedKeys(self.keys, Shape(layout, head_dim, dtype), memory)
        shape, latent = Shape(layout, layers.spec.value_width, dtype), layers.spec.latent
        self.values = LatentValues(self.keys, shape, memory) if latent else _new_store(encoding.values, shape, memory)
        self.positions = upload(layout.free_positions(), memory.device)
        self.bias = (
            torch.zeros(self.positions.shape, dtype=torch.float32, device=memory.device) if encoding.biased else None
        )
        # Attention, summed over each group of query heads: from the newest query, and in all, if a policy reads that.
        self.latest = torch.zeros(self.positions.shape, dtype=torch.float32, device=memory.device)
        self.total: Tensor | None = None
        self.peak: Tensor | None = None  # for the page: the most from any one of the group, in the newest query
        self.queries: Tensor | None = (
            None  # [layer, kv_head, group, token, head_dim]: the newest, if a policy reads them
        )
        self.slots = self.positions.new_zeros((0, 0, 1))  # of the pass that it expects
        self.seen = layout.loaded_after
        # [layer, kv_head], on the CPU. It is exact, except that a window may have taken more.
        self.most_held = layout.loaded
        self.removals = 0  # how often entries have been evicted or have left the window

    @property
    def stores(self) -> tuple[Store, Store]:
        return self.keys, self.values

    @property
    def nbytes(self) -> int:
        """Measured from the tensors: keys, values, scales and biases, reserved room included."""
        stored = sum(tensor.nbytes for store in self.stores for tensor in store.tensors.values())
        return stored + (0 if self.bias is None else self.layout.rows * self.bias.itemsize)

    @property
    def index_bytes(self) -> int:
        tables = [self.positions, self.latest, self.total, *self.keys.tables.values(), *self.values.tables.values()]
        padding = 0 if self.bias is None else (self.bias.numel() - self.layout.rows) * self.bias.itemsize
        return padding + sum(table.nbytes for table in tables if table is not None)

    def held_bytes_from(self, first: int) -> Tensor:
        """Of the entries from position `first` on, counted as every size is. It is on the host if that can tell."""
        positions = self.positions.masked_fill(self.positions < first, FREE) if first else self.positions
        counts = (positions < ABSENT).sum(2) if first or self.layers.spec.window else self.most_held
        queries = 0 if self.queries is None else self.queries.numel()
        others = (counts.sum() * (self.bias is not None) + queries) * NUMBER_BYTES
        return others + sum(store.held_bytes(positions, counts, self.seen) for store in self.stores)

    def load(self, layer: int, held: Tensor, entries: KV) -> None:
        """Fill a layer with those of the m `entries` that are `held` [kv_head, m]."""
        if isinstance(self.keys, NarrowedKeys) and entries.channels is not None:
            self.keys.rank_channels(layer, entries.channels)
        if not (count := held.shape[1]):
            return
        positions, held = self.positions[layer], upload(held, self.positions.device)
        width, numbers = positions.shape[1], torch.arange(count, device=held.device).expand_as(held)
        slots = held.cumsum(1).sub_(1).masked_fill_(~held, width)
        index = numbers.new_full((len(held), width + 1), -1).scatter_(1, slots, numbers)[:, :width]
        if entries.positions is None:
            entries = replace(entries, positions=span_of(self.seen - count, self.seen))
        taken, chosen = index >= 0, entries.at(index.clamp(min=0))
        positions.copy_(chosen.positions_by_head.where(taken, positions))
        for side, (store, vectors) in enumerate(zip(self.stores, (chosen.keys, chosen.values), strict=True)):
            if isinstance(store, MixedBitsStore):
                store.load_on_grid(layer, vectors, positions, chosen.grids[side] if chosen.grids else None)
            else:
                store.load(layer, vectors, positions)
        if self.bias is not None and chosen.bias is not None:
            self.bias[layer] = chosen.bias.masked_fill(~taken, 0)

    def take_codes(self, old: "CacheGroup", changed: Sequence[int]) -> None:
        """Copy the bytes of the entries that were loaded from `old` unchanged. Rounding them again would add error."""
        if not any(isinstance(store, TokenStore) for store in self.stores):
            return
        slots = torch.arange(old.positions.shape[2])
        by_position = old.by_position(upload(old.layout.starts[..., None] + slots + 1, old.positions.device), self.seen)
        by_position[..., list(changed)] = 0
        sources = self.by_slot(by_position)[self.positions != ABSENT] - 1  # for each row, or -1
        for ours, theirs in zip(self.stores, old.stores, strict=True):
            if isinstance(ours, TokenStore):
                ours.tensors["codes"][:-1][sources >= 0] = theirs.tensors["codes"][sources[sources >= 0]]

    def fork(self, capacity: Tensor, horizon: int, memory: Memory) -> "CacheGroup":
        """An independent copy with at least `capacity` [layer, kv_head] slots."""
        capacity, horizon = capacity.maximum(self.layout.capacity), max(horizon, self.layout.horizon)
        planes = self.layout.planes + self.encoding.fresh_planes((horizon - self.layout.horizon) * capacity.numel())
        layout = replace(self.layout, capacity=capacity, horizon=horizon, planes=planes)
        copy = CacheGroup(self.layers, self.encoding, layout, self.dtype, memory)
        for ours, theirs in zip(copy.stores, self.stores, strict=True):
            ours.copy_from(theirs)
        added = (0, copy.positions.shape[2] - self.positions.shape[2])
        positions = F.pad(self.positions, added, value=ABSENT)
        copy.positions = torch.where(positions < ABSENT, positions, copy.positions)
        copy.latest = F.pad(self.latest, added)
        copy.bias, copy.total = (None if table is None else F.pad(table, added) for table in (self.bias, self.total))
        copy.seen, copy.most_held, copy.removals = self.seen, self.most_held, self.removals
        copy.queries = self.queries
        return copy

    def expect(self, length: int) -> None:
        """Make the buffers for passes of `length` tokens."""
        self.slots = self.positions.new_zeros((*self.positions.shape[:2], length), dtype=torch.long)
        self.received = self.latest if length == 1 else torch.zeros_like(self.latest)  # from all the pass's queries
        for store in self.stores:
            store.expect(length)

    def append(self, positions: Tensor) -> None:
        """Give free slots to the next pass's `positions`. Each layer then writes its entries, and `commit` follows."""
        length = len(positions)
        self.slots.copy_(_highest(self.positions, length))
        self.positions.scatter_(2, self.slots, positions.int().expand_as(self.slots))
        if self.bias is not None:
            self.bias.scatter_(2, self.slots, 0.0)
        for store in self.stores:
            store.claim(self.slots, self.seen)

    def commit(self) -> None:
        """Finish the pass, and free what has left the layers' window."""
        spec, length = self.layers.spec, self.slots.shape[2]
        self.seen += length
        self.most_held = (self.most_held + length).clamp(max=spec.visible(self.seen))
        if self.total is not None:
            self.total.scatter_(2, self.slots, 0.0).add_(self.received)
        if first := spec.first_visible(self.seen):
            self.positions.masked_fill_(self.positions < first, FREE)
            self.removals += 1
        for store in self.stores:
            store.commit(self.positions, self.seen)

    def excess(self, limits: Tensor) -> int:
        """The most entries that a head can be over `limits` [layer, 1]."""
        return max(0, int((self.most_held - limits).max()))

    def evict(self, priority: Tensor, limits: Tensor) -> None:
        """Free the entries of lowest `priority` until each head is within `limits` [layer, 1], which is on the CPU."""
        free_lowest(self.positions, priority, upload(limits, priority.device), self.excess(limits))
        self.most_held = self.most_held.minimum(limits)
        self.removals += 1

    def decoded(self, layer: int) -> list[Tensor]:
        """Between passes: a layer's keys and values [kv_head, slot, head_dim] in float32."""
        return [store.entries(layer, self.positions[layer], self.seen) for store in self.stores]

    def entries(self, layer: int) -> KV:
        """Those that a layer holds, in the order of their positions."""
        positions = self.positions[layer, :, : self.layout.widths[layer]].clamp(max=ABSENT)
        bias = None if self.bias is None else self.bias[layer]
        if not positions.shape[1]:
            keys, values = (self.latest.new_zeros((len(positions), 0, store.head_dim)) for store in self.stores)
            return KV(keys, values, positions=positions)
        grids = tuple(store.grid(layer, positions) for store in self.stores if isinstance(store, MixedBitsStore))
        (keys, values), order = self.decoded(layer), positions.argsort(1)[:, : int(self.most_held[layer].max())]
        return KV(keys, values, bias, grids, positions=positions).at(order)

    def bits(self) -> Tensor:
        """uint8 [layer, kv_head, position], with mixed bits."""
        assert isinstance(self.keys, MixedBitsStore)
        return self.by_position(self.keys.bits(self.positions).to(torch.uint8), self.seen)

    def by_position(self, table: Tensor, length: int) -> Tensor:
        """Spread a per-slot table over positions 0 to `length`, with zeros where nothing is held."""
        return by_position([self], [table], table.dtype, length)[0]

    def by_slot(self, table: Tensor) -> Tensor:
        """Pick each slot's entry from a table [layer, kv_head, position], with zeros for the rest."""
        return F.pad(table, (0, 1)).gather(2, self.positions.clamp(max=table.shape[2]).long())

    def held(self, length: int) -> Tensor:
        """The mask [layer, kv_head, position]."""
        return by_position([self], [True], torch.bool, length)[0]


def by_position(groups: list[CacheGroup], tables: Sequence[Tensor | bool], dtype: torch.dtype, length: int) -> Tensor:
    """[cache, layer, kv_head, position]: a table by slot, or one value, for each of the groups.

    They are the same layers of several caches. Where a cache holds nothing, there is a zero.
    """
    spread = groups[0].positions.new_zeros((len(groups), *groups[0].positions.shape[:2], length + 1), dtype=dtype)
    for row, group, table in zip(spread, groups, tables, strict=True):
        row.scatter_(2, group.positions.clamp(max=length).long(), table)
    return spread[..., :length]
