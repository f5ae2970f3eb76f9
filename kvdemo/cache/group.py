"""The compressed entries of one group of layers, with the table of each slot's original position."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from kvdemo.cache.encoding import Encoding
from kvdemo.cache.entries import KV
from kvdemo.cache.formats.base import NUMBER_BYTES, Format, TokenFormat
from kvdemo.cache.formats.kivi import KiviKeys
from kvdemo.cache.formats.mixed_bits import Grid, MixedBits
from kvdemo.cache.layout import ABSENT, FREE, Layout
from kvdemo.cache.memory import Memory
from kvdemo.cache.stores.base import Shape, Store
from kvdemo.cache.stores.encoded import TokenStore
from kvdemo.cache.stores.kivi_keys import KiviKeyStore
from kvdemo.cache.stores.latent import LatentValues
from kvdemo.cache.stores.mixed_bits import MixedBitsStore
from kvdemo.cache.stores.narrowed import NarrowedKeys
from kvdemo.cache.stores.plain import PlainStore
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


def _gather(vectors: Tensor, index: Tensor) -> Tensor:
    """Of [kv_head, entry, head_dim], along whichever axis lies last in memory."""
    if vectors.stride(2) == 1:
        return vectors[torch.arange(len(vectors), device=index.device)[:, None], index]
    return vectors.mT.gather(2, index[:, None].expand(-1, vectors.shape[2], -1)).mT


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
        self.positions = layout.free_positions().to(memory.device)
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

    def held_bytes_from(self, first: int) -> int:
        """Of the entries from position `first` on, counted as every size is."""
        positions = self.positions.masked_fill(self.positions < first, FREE) if first else self.positions
        biases = 0 if self.bias is None else int((positions < ABSENT).sum()) * NUMBER_BYTES
        queries = 0 if self.queries is None else self.queries.numel() * NUMBER_BYTES
        return biases + queries + sum(store.held_bytes(positions, self.seen) for store in self.stores)

    def load(self, layer: int, held: Tensor, entries: KV) -> None:
        """Fill a layer with those of the m `entries` that are `held` [kv_head, m]."""
        keys, values, bias, grids = entries.keys, entries.values, entries.bias, entries.grids
        if isinstance(self.keys, NarrowedKeys) and entries.channels is not None:
            self.keys.rank_channels(layer, entries.channels)
        if not (count := held.shape[1]):
            return
        positions = self.positions[layer]
        taken = torch.arange(positions.shape[1]) < held.sum(1, keepdim=True)
        index = torch.zeros(taken.shape, dtype=torch.long).masked_scatter_(taken, held.nonzero()[:, 1])
        taken, index = taken.to(positions.device), index.to(positions.device)
        own = index + (self.seen - count) if entries.positions is None else entries.positions.gather(1, index)
        positions.copy_(torch.where(taken, own, positions))
        for side, (store, vectors) in enumerate(zip(self.stores, (keys, values), strict=True)):
            chosen = _gather(vectors, index)
            if isinstance(store, MixedBitsStore):
                store.load_on_grid(layer, chosen, positions, grids[side].of_entries(index) if grids else None)
            else:
                store.load(layer, chosen, positions)
        if self.bias is not None and bias is not None:
            self.bias[layer] = bias.gather(1, index).masked_fill(~taken, 0)

    def take_codes(self, old: "CacheGroup", changed: Sequence[int]) -> None:
        """Copy the bytes of the entries that were loaded from `old` unchanged. Rounding them again would add error."""
        slots = torch.arange(old.positions.shape[2])
        by_position = old.by_position((old.layout.starts[..., None] + slots + 1).to(old.positions.device), self.seen)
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
        free_lowest(
            self.positions, priority, limits.to(priority.device, non_blocking=priority.is_cuda), self.excess(limits)
        )
        self.most_held = self.most_held.minimum(limits)
        self.removals += 1

    def decoded(self, layer: int) -> list[Tensor]:
        """A layer's keys and values [kv_head, slot, head_dim] in float32. It undoes what a pass has prepared."""
        if self.slots.shape[2]:
            self.expect(0)
            for store in self.stores:
                store.claim(self.slots, self.seen)
                store.locate(self.slots, self.positions)
        slots = int(self.layout.capacity[layer].max())
        return [
            torch.cat([F.pad(span.float(), (0, 0, 0, slots - span.shape[1])) for span in store.read(layer)])
            for store in self.stores
        ]

    def grids(self, layer: int) -> tuple[Grid, ...]:
        """By slot, with mixed bits."""
        return tuple(s.grid(layer, self.positions[layer]) for s in self.stores if isinstance(s, MixedBitsStore))

    def entries(self, layer: int) -> KV:
        """Those that a layer holds, in the order of their positions. See `decoded`."""
        positions = self.positions[layer].clamp(max=ABSENT)
        bias = torch.zeros_like(self.latest[layer]) if self.bias is None else self.bias[layer]
        if not (slots := int(self.layout.capacity[layer].max())):
            nothing = (bias.new_zeros((len(bias), 0, store.head_dim)) for store in self.stores)
            return KV(next(nothing), next(nothing), bias[:, :0], positions=positions[:, :0])
        keys, values = self.decoded(layer)
        order = positions[:, :slots].argsort(1)[:, : int((positions < ABSENT).sum(1).max())]
        return KV(keys, values, bias, self.grids(layer), positions=positions).at(order)

    def by_position(self, table: Tensor, length: int) -> Tensor:
        """Spread a per-slot table over positions 0 to `length`, with zeros where nothing is held."""
        spread = table.new_zeros((*table.shape[:2], length + 1))
        return spread.scatter_(2, self.positions.clamp(max=length).long(), table)[..., :length]

    def by_slot(self, table: Tensor) -> Tensor:
        """Pick each slot's entry from a table [layer, kv_head, position], with zeros for the rest."""
        return F.pad(table, (0, 1)).gather(2, self.positions.clamp(max=table.shape[2]).long())

    def held(self, length: int) -> Tensor:
        """The mask [layer, kv_head, position]."""
        return self.by_position(self.positions < ABSENT, length)
