"""Describes a cache's part of a decoding step to the kernels, as STEP records.

The CPU's and the GPU's read the same.
"""

import functools
from collections.abc import Container

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvdemo.attention.cached import Attention, CompressedAttention, SharedPrefixAttention
from kvdemo.cache.formats.codebook import Codebook, codebook
from kvdemo.cache.formats.fp8 import E4M3
from kvdemo.cache.formats.ggml import Q4Blocks, Q8Blocks
from kvdemo.cache.formats.kivi import KiviKeys, KiviValues
from kvdemo.cache.formats.mixed_bits import MixedBits
from kvdemo.cache.group import CacheGroup
from kvdemo.cache.layout import ABSENT
from kvdemo.cache.shared_prefix import PrefixGroup
from kvdemo.cache.stores.base import Store
from kvdemo.cache.stores.encoded import EncodedStore
from kvdemo.cache.stores.kivi_keys import KiviKeyStore
from kvdemo.cache.stores.mixed_bits import MixedBitsStore
from kvdemo.cache.stores.plain import PlainStore
from kvdemo.kernels import tasks
from kvdemo.kernels.tasks import Tasks, addresses, row_step

# By exact class, because a plug-in's subclass may encode otherwise.
_KINDS = {
    Q8Blocks: tasks.Q8,
    Q4Blocks: tasks.Q4,
    KiviKeys: tasks.KIVI_KEYS,
    KiviValues: tasks.KIVI_VALUES,
    MixedBits: tasks.MIXED_BITS,
    E4M3: tasks.FP8,
    Codebook: tasks.CODEBOOK,
}
_Packed = KiviKeys | KiviValues | Codebook


def is_readable(cache: CacheGroup | PrefixGroup, kinds: Container[int] = _KINDS.values()) -> bool:
    """Whether a kernel that knows these `kinds` of format can attend over the cache."""
    stores = cache.stores if isinstance(cache, CacheGroup) else ()
    return cache.layers.spec.is_standard and all(_is_readable(store, kinds) for store in stores)


def _is_readable(store: Store, kinds: Container[int]) -> bool:
    if not isinstance(store, EncodedStore) or _KINDS.get(type(store.format), -1) not in kinds:
        return isinstance(store, PlainStore)
    bits = store.format.bits if isinstance(store.format, _Packed) else 8
    code_bytes = store.head_dim * (bits & -bits) // 8  # three bits are packed as one and two
    return not store.head_dim % tasks.BLOCK and not code_bytes % tasks.WIDEST


def describe(attention: Attention) -> Tasks:
    """[layer, kv_head]. The records hold only addresses, so the caller must keep `attention` alive.

    A kernel makes its own masks, so from now on `attention` does not.
    """
    attention.in_torch, buffers = False, attention.buffers
    spec, (queries, *fresh) = buffers.layers.spec, buffers.views()
    records = np.zeros((len(queries), spec.kv_heads), tasks.STEP)
    records["queries"], records["out"] = addresses(queries[:, 0]), addresses(buffers.out[:1])
    records["keys"]["fresh"], records["values"]["fresh"] = (addresses(vectors[:, 0]) for vectors in fresh)
    records["projected_step"], records["out_step"] = row_step(buffers.projected, 1), row_step(buffers.out, 0)
    records["rows"], records["group"], records["dim"] = len(buffers.out), spec.group, spec.key_width
    records["scale"], records["slope"] = np.array(buffers.layers.scales)[:, None], spec.slopes or 0
    records["window"], records["position"] = min(spec.window or ABSENT, ABSENT), attention.positions.data_ptr()
    records["size"] = queries.itemsize
    if isinstance(attention, CompressedAttention):
        _describe_compressed(attention, records)
    else:
        _describe_shared(attention, records)
    return records


def _describe_compressed(attention: CompressedAttention, records: Tasks) -> None:
    cache = attention.cache
    _describe_store(cache.keys, records["keys"])
    _describe_store(cache.values, records["values"])
    records["capacity"], records["slot"] = cache.layout.capacity.numpy(), addresses(cache.slots)
    records["positions"], records["attention"] = addresses(cache.positions), addresses(cache.latest) * attention.record
    records["bias"], records["peak"] = (0 if table is None else addresses(table) for table in (cache.bias, cache.peak))


def _describe_shared(attention: SharedPrefixAttention, records: Tasks) -> None:
    cache, prefix, keys, values = attention.cache, attention.cache.prefix, records["keys"], records["values"]
    keys["shared"], values["shared"] = addresses(prefix.keys), addresses(prefix.values)
    keys["data"], values["data"] = addresses(cache.keys[:, 0]), addresses(cache.values[:, 0])
    records["shared"], records["capacity"] = prefix.keys.shape[2], cache.keys.shape[3]
    records["own_step"], records["in_order"] = row_step(cache.keys, 1), True
    records["slot"], records["positions"] = attention.slots.data_ptr(), cache.positions.data_ptr()
    records["peak"] = 0 if cache.peak is None else addresses(cache.peak[:, 0])
    records["attention"] = addresses(cache.latest[:, 0]) * attention.record
    records["attention_step"] = row_step(cache.latest, 1)


@functools.cache
def _levels(head_dim: int, bits: int) -> Tensor:
    return F.pad(codebook(head_dim, bits, torch.device("cpu")), (0, tasks.WIDEST - 2**bits))


def _describe_store(store: Store, side: Tasks) -> None:
    if isinstance(store, PlainStore):
        side["data"] = store.addresses()
        return
    assert isinstance(store, EncodedStore)
    format, starts = store.format, store.layout.starts.numpy()
    codes, ring = store.tensors["codes"], store.tensors["ring"]
    side["kind"], side["row_bytes"] = _KINDS[type(format)], codes.shape[1]
    side["data"] = codes.data_ptr() + starts * codes.shape[1]
    if ring.shape[2]:
        side["ring"], side["ring_size"], side["ring_start"] = (
            addresses(ring),
            ring.shape[2],
            store.ring_start.data_ptr(),
        )
    if format.rotation and (matrices := format.rotation.matrices(store.head_dim, store.device)):
        side["rotation"], side["inverse"] = (matrix.data_ptr() for matrix in matrices)
    if isinstance(format, _Packed):
        side["bits"] = format.bits
    if isinstance(format, Codebook):
        side["table"] = _levels(store.head_dim, format.bits).data_ptr()
    if isinstance(store, KiviKeyStore | MixedBitsStore):
        table, index = store.lookup
        side["table"], side["index_step"] = table.data_ptr(), row_step(index, 0)
        side["index"] = index.data_ptr() + starts * side["index_step"]
    if "centres" in store.tensors:
        side["centre"] = addresses(store.tensors["centres"].unflatten(0, starts.shape))
