"""Keys of which the context's have only each head's best channels. Later ones have all."""

from typing import Self

import torch
from torch import Tensor

from kvdemo.cache.formats.base import NUMBER_BYTES
from kvdemo.cache.layout import ABSENT
from kvdemo.cache.memory import Memory
from kvdemo.cache.stores.base import Shape, Store


class NarrowedKeys(Store):
    """A narrower store, in any format, has the best channels of every key. The others of later keys lie beside it."""

    def __init__(self, narrow: Store, shape: Shape, memory: Memory) -> None:
        super().__init__(narrow.format, shape, memory)
        self._narrow, self.tensors, self.tables = narrow, narrow.tensors, narrow.tables
        heads, later = self.layout.capacity.shape, self.layout.horizon - self.layout.context
        # [layer, kv_head, place, channel]. The first place stays zero, and stands for every key of the context.
        self.tensors["later"] = memory.zeros((*heads, 1 + later, self.head_dim - narrow.head_dim), self.dtype)
        self.tables["channels"] = torch.arange(self.head_dim, dtype=torch.int16, device=self.device).repeat(*heads, 1)

    def rank_channels(self, layer: int, channels: Tensor) -> None:
        """Before loading: each head's channels [kv_head, head_dim], from best to worst."""
        self.tables["channels"][layer] = channels

    def _split(self, keys: Tensor, channels: Tensor) -> tuple[Tensor, ...]:
        ordered = keys.gather(2, channels[:, None].expand_as(keys))
        return ordered.tensor_split([self._narrow.head_dim], 2)

    def _places_of(self, positions: Tensor) -> Tensor:
        return torch.where(positions < ABSENT, positions - self.layout.context + 1, 0).clamp(min=0).long()

    def load(self, layer: int, vectors: Tensor, positions: Tensor) -> None:
        best, rest = self._split(vectors, self.tables["channels"][layer].long())
        self._narrow.load(layer, best, positions)
        places, later = self._places_of(positions)[..., None], self.tensors["later"][layer]
        later.scatter_(1, places.expand_as(rest), rest.to(self.dtype).masked_fill(places == 0, 0))

    def copy_from(self, other: Self) -> None:
        self._narrow.copy_from(other._narrow)
        self.tensors["later"][:, :, : other.tensors["later"].shape[2]] = other.tensors["later"]
        self.tables["channels"].copy_(other.tables["channels"])

    def packed(self, rows: Tensor, seen: int) -> dict[str, Tensor]:
        later = self.tensors["later"][:, :, : 1 + seen - self.layout.context].clone()
        return self._narrow.packed(rows, seen) | {"later": later, "channels": self.tables["channels"]}

    def expect(self, length: int) -> None:
        self._narrow.expect(length)
        self._channels = self.tables["channels"].long()
        self._back = self._channels.argsort(2)
        self._places = self._channels.new_zeros((*self.layout.capacity.shape, int(self.layout.capacity.max())))
        self._fresh_places = self._channels.new_zeros(length)

    def claim(self, slots: Tensor, seen: int) -> None:
        self._narrow.claim(slots, seen)
        first = seen - self.layout.context + 1
        torch.arange(first, first + slots.shape[2], out=self._fresh_places)

    def locate(self, slots: Tensor, positions: Tensor) -> None:
        self._narrow.locate(slots, positions)
        self._places.copy_(self._places_of(positions))

    def write(self, layer: int, vectors: Tensor) -> None:
        best, rest = self._split(vectors, self._channels[layer])
        self._narrow.write(layer, best)
        self.tensors["later"][layer].index_copy_(1, self._fresh_places, rest)

    def read(self, layer: int) -> list[Tensor]:
        blocks = zip(self.layout.blocks(layer, self.device), self._narrow.read(layer), strict=True)
        return [self._joined(layer, heads, best, self._places[layer], self._back[layer]) for (heads, _), best in blocks]

    def entries(self, layer: int, positions: Tensor, seen: int) -> Tensor:
        best, back = self._narrow.entries(layer, positions, seen), self.tables["channels"][layer].long().argsort(1)
        return self._joined(layer, slice(None), best, self._places_of(positions), back)

    def _joined(self, layer: int, heads: slice, best: Tensor, places: Tensor, back: Tensor) -> Tensor:
        """Those heads' keys with all their channels, in the model's order again."""
        later = self.tensors["later"][layer, heads]
        rest = later.gather(1, places[heads, : best.shape[1], None].expand(-1, -1, later.shape[2]))
        ordered = torch.cat([best.mT, rest.mT], 1)
        return ordered.gather(1, back[heads, :, None].expand_as(ordered)).mT

    def commit(self, positions: Tensor, seen: int) -> None:
        self._narrow.commit(positions, seen)

    def held_bytes(self, positions: Tensor, counts: Tensor, seen: int) -> Tensor:
        later = self._places_of(positions).count_nonzero() * (self.head_dim - self._narrow.head_dim)
        return self._narrow.held_bytes(positions, counts, seen) + later * NUMBER_BYTES
