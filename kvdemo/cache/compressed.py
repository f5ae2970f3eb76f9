"""A compressed cache. It holds all of its own state, and needs neither the run nor the context that made it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from kvdemo.cache.encoding import Encoding
from kvdemo.cache.entries import KV
from kvdemo.cache.formats.base import NUMBER_BYTES
from kvdemo.cache.group import CacheGroup
from kvdemo.cache.layout import Layout
from kvdemo.cache.memory import Memory
from kvdemo.cache.state import State, state_bytes
from kvdemo.cache.tables import join, part_of
from kvdemo.schema.spec import LayerGroup, ModelSpec

# (a group, the entries [layer, kv_head] that it holds, the tokens seen) → the slots that its heads need
Capacity = Callable[[LayerGroup, Tensor, int], Tensor]


@dataclass(eq=False)
class CompressedCache:
    spec: ModelSpec
    groups: list[CacheGroup]  # one for each of the spec's
    states: list[State] = field(default_factory=lambda: [{}])  # for its one row
    rows = 1  # of a pass's batch

    @classmethod
    def empty(
        cls,
        spec: ModelSpec,
        encoding: Encoding,
        counts: Tensor,
        seen: int,
        room: tuple[Capacity, int],
        dtype: torch.dtype,
        memory: Memory,
        context: int = 0,
        bits: Tensor | None = None,
    ) -> "CompressedCache":
        """To be loaded with `counts` [layer, kv_head] entries. `room` is its capacity, and the horizon that gives.

        For mixed bits, `bits` [layer, kv_head, position] has those of each entry that will be loaded on a grid.
        """
        (capacity, horizon), groups = room, []
        for layers in spec.groups:
            loaded = part_of(counts, layers)
            group_bits = torch.zeros(0, dtype=torch.uint8) if bits is None else part_of(bits, layers)
            fresh = int(loaded.sum()) - int(group_bits.count_nonzero()) + (horizon - seen) * loaded.numel()
            planes = int(group_bits.sum()) + encoding.fresh_planes(fresh)
            layout = Layout(capacity(layers, loaded, seen), horizon, loaded, seen, context, planes)
            groups.append(CacheGroup(layers, encoding, layout, dtype, memory))
        return cls(spec, groups)

    @property
    def seen(self) -> int:
        """The tokens that it has been fed, whether or not it still holds them."""
        return self.groups[0].seen

    @property
    def encoding(self) -> Encoding:
        return self.groups[0].encoding

    @property
    def horizon(self) -> int:
        """When `seen` reaches this, the cache must be forked with more room before it is fed again."""
        return self.groups[0].layout.horizon

    @property
    def nbytes(self) -> int:
        return sum(group.nbytes for group in self.groups) + state_bytes(self.states[0])

    @property
    def index_bytes(self) -> int:
        return sum(group.index_bytes for group in self.groups)

    @property
    def held_bytes(self) -> int:
        return int(self.held_bytes_from(0))

    def held_bytes_from(self, first: int) -> Tensor:
        """Without the entries before position `first`. It does not wait for the device, and so may lie there."""
        state = torch.tensor(self.spec.state_numbers * NUMBER_BYTES)
        return sum((group.held_bytes_from(first) for group in self.groups), state)

    def load(self, layer: int, held: Tensor, entries: KV) -> None:
        group, index = self.spec.places[layer]
        self.groups[group].load(index, held, entries)

    def entries(self, layer: int) -> KV:
        group, index = self.spec.places[layer]
        return self.groups[group].entries(index)

    def bits(self) -> Tensor:
        """uint8 [layer, kv_head, position], with mixed bits."""
        return join(self.spec, [group.bits() for group in self.groups])

    def fork(self, room: tuple[Capacity, int], memory: Memory) -> "CompressedCache":
        """An independent copy with the given room. A cache grows by being replaced with its fork."""
        capacity, horizon = room
        groups = [g.fork(capacity(g.layers, g.most_held, g.seen), horizon, memory) for g in self.groups]
        return CompressedCache(self.spec, groups, self.states)

    def commit(self) -> None:
        for group in self.groups:
            group.commit()

    def held(self, length: int) -> Tensor:
        """The mask [layer, kv_head, position]."""
        return join(self.spec, [group.held(length) for group in self.groups])
