"""A cache at rest: named tensors with no spare room and no padding. They are also what a saved cache holds."""

import torch
from torch import Tensor

from kvdemo.cache.compressed import CompressedCache
from kvdemo.cache.encoding import Encoding
from kvdemo.cache.group import CacheGroup
from kvdemo.cache.layout import ABSENT, FREE, Layout
from kvdemo.cache.memory import Memory
from kvdemo.limits import MAX_TOKENS
from kvdemo.schema.spec import LayerGroup, ModelSpec

Packed = dict[str, Tensor]

POSITION = torch.int16
assert torch.iinfo(POSITION).max + 1 >= MAX_TOKENS


def pack(cache: CompressedCache) -> Packed:
    """Of a cache that was built with no room to spare and has not been fed since. The two share their entries."""
    packed = {f"state.{name}": tensor.contiguous() for name, tensor in cache.states[0].items()}
    for number, group in enumerate(cache.groups):
        assert not (group.positions == FREE).any() and group.seen == group.layout.horizon
        held = group.positions < ABSENT
        fields = {"counts": group.layout.loaded.int(), "positions": group.positions[held].to(POSITION)}
        fields |= {
            name: table[held] for name, table in (("bias", group.bias), ("total", group.total)) if table is not None
        }
        for side, store in (("keys", group.keys), ("values", group.values)):
            fields |= {f"{side}.{name}": tensor for name, tensor in (store.tensors | store.tables).items()}
        packed |= {f"{number}.{name}": tensor for name, tensor in fields.items()}
    return packed


def unpack(
    packed: Packed, spec: ModelSpec, encoding: Encoding, seen: int, dtype: torch.dtype, device: torch.device
) -> CompressedCache:
    """A cache to be forked, not fed: it shares `packed`'s entries. Tensors that do not fit raise a ValueError."""
    groups = []
    for number, layers in enumerate(spec.groups):
        fields = {name.partition(".")[2]: tensor for name, tensor in packed.items() if name.startswith(f"{number}.")}
        groups.append(_group(fields, layers, encoding, seen, dtype, device))
    state = {name: _take(packed, f"state.{name}", (1, *shape)).to(device) for name, shape in spec.state_shapes}
    return CompressedCache(spec, groups, [state])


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
    layout = Layout(counts, seen, counts, seen, seen, len(packed.get("keys.planes", [0])[1:]))
    positions = _take(packed, "positions", (layout.rows,))
    if layout.rows and not 0 <= int(positions.min()) <= int(positions.max()) < seen:
        raise ValueError("an entry lies outside the context")
    group = CacheGroup(layers, encoding, layout, dtype, _Unallocated(device))
    held = group.positions == FREE
    group.positions[held] = positions.to(group.positions)
    group.total = torch.zeros_like(group.latest) if "total" in packed else None
    for name, table in (("bias", group.bias), ("total", group.total)):
        if table is not None:
            table[held] = _take(packed, name, (layout.rows,)).to(table)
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
