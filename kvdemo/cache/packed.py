"""A cache at rest: named tensors with no spare room and no padding. They are also what a saved cache holds."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from kvdemo.cache.compressed import CompressedCache
from kvdemo.cache.encoding import Encoding
from kvdemo.cache.group import CacheGroup
from kvdemo.cache.layout import ABSENT, FREE, Layout
from kvdemo.cache.memory import Memory
from kvdemo.schema.spec import LayerGroup, ModelSpec

Packed = dict[str, Tensor]


@dataclass(frozen=True)
class PackedCache:
    tensors: Packed
    spec: ModelSpec
    encoding: Encoding
    seen: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, cache: CompressedCache) -> "PackedCache":
        """It shares the entries of a cache that has no room to spare."""
        like = cache.groups[0]
        return cls(_pack(cache), cache.spec, cache.encoding, cache.seen, like.dtype, like.positions.device)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @cached_property
    def held_bytes(self) -> int:
        return self.unpacked().held_bytes

    def unpacked(self) -> CompressedCache:
        """A cache to be forked, not fed: it shares these entries. Tensors that do not fit raise a ValueError."""
        tensors, groups = self.tensors, []
        for number, layers in enumerate(self.spec.groups):
            fields = {
                name.partition(".")[2]: tensor for name, tensor in tensors.items() if name.startswith(f"{number}.")
            }
            groups.append(_group(fields, layers, self.encoding, self.seen, self.dtype, self.device))
        state = {
            name: _take(tensors, f"state.{name}", (1, *shape)).to(self.device) for name, shape in self.spec.state_shapes
        }
        return CompressedCache(self.spec, groups, [state])


def _pack(cache: CompressedCache) -> Packed:
    packed = {f"state.{name}": tensor.contiguous() for name, tensor in cache.states[0].items()}
    for number, group in enumerate(cache.groups):
        packed |= {f"{number}.{name}": tensor.contiguous() for name, tensor in _pack_group(group).items()}
    return packed


def _pack_group(group: CacheGroup) -> Packed:
    layout, (positions, slots) = group.layout, group.positions.sort(dim=2, stable=True)
    held, narrow = positions < ABSENT, group.seen <= torch.iinfo(torch.int16).max + 1
    fields = {
        "counts": held.sum(2).int().cpu(),
        "positions": positions[held].to(torch.int16 if narrow else torch.int32),
    }
    tables = {"bias": group.bias, "total": group.total}
    fields |= {name: table.gather(2, slots)[held] for name, table in tables.items() if table is not None}
    if group.queries is not None:
        fields["queries"] = group.queries
    if (layout.loaded_after, layout.context) != (group.seen, group.seen) or not layout.loaded.equal(fields["counts"]):
        fields |= {"loaded": layout.loaded.int(), "built": torch.tensor([layout.loaded_after, layout.context])}
    as_built = "built" not in fields and group.seen == layout.horizon and layout.rows == len(fields["positions"])
    rows = (layout.starts.to(slots.device)[..., None] + slots)[held]
    for side, store in (("keys", group.keys), ("values", group.values)):
        tensors = store.tensors | store.tables if as_built else store.packed(rows, group.seen)
        fields |= {f"{side}.{name}": tensor for name, tensor in tensors.items()}
    return fields


class _Unallocated(Memory):
    """Its tensors have a shape and no data."""

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")


def _group(
    packed: Packed, layers: LayerGroup, encoding: Encoding, seen: int, dtype: torch.dtype, device: torch.device
) -> CacheGroup:
    counts = _take(packed, "counts", (len(layers.layers), layers.spec.kv_heads)).long()
    if counts.min() < 0 or counts.max() > layers.spec.visible(seen):
        raise ValueError("a head has an impossible number of entries")
    loaded, (loaded_after, context) = counts, (seen, seen)
    if "built" in packed:  # it has been fed since
        loaded, (loaded_after, context) = (
            _take(packed, "loaded", counts.shape).long(),
            _take(packed, "built", (2,)).tolist(),
        )
    if not (0 <= context <= loaded_after <= seen and 0 <= loaded.min() <= loaded.max() <= loaded_after):
        raise ValueError("it was built with entries that it cannot have had")
    layout = Layout(counts, seen, loaded, loaded_after, context, len(packed.get("keys.planes", [0])[1:]))
    positions = _take(packed, "positions", (layout.rows,))
    if layout.rows and not 0 <= int(positions.min()) <= int(positions.max()) < seen:
        raise ValueError("an entry lies outside the context")
    group = CacheGroup(layers, encoding, layout, dtype, _Unallocated(device))
    held, group.seen, group.most_held = group.positions == FREE, seen, counts
    group.positions[held] = positions.to(group.positions)
    group.total = torch.zeros_like(group.latest) if "total" in packed else None
    for name, table in (("bias", group.bias), ("total", group.total)):
        if table is not None:
            table[held] = _take(packed, name, (layout.rows,)).to(table)
    if group.total is not None:  # until the next pass, the scores stand in for the newest attention
        group.latest.copy_(group.total)
    if "queries" in packed:
        shape = *counts.shape, layers.spec.group, packed["queries"].shape[-2], layers.spec.key_width
        group.queries = _take(packed, "queries", shape).to(device, dtype)
    for side, store in (("keys", group.keys), ("values", group.values)):
        for tensors in (store.tensors, store.tables):
            for name, empty in tensors.items():
                place = device if empty.is_meta else empty.device
                tensors[name] = _take(packed, f"{side}.{name}", tuple(empty.shape)).to(place, empty.dtype)
    return group


def _take(packed: Packed, name: str, shape: tuple[int, ...]) -> Tensor:
    if name not in packed or packed[name].shape != shape:
        raise ValueError(f"the tensor {name} is missing or has the wrong shape")
    return packed[name]
