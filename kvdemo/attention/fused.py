"""On a CPU, one call attends for all caches of a decoding step's layer.

In torch that takes some thirty operations on a few kilobytes each, and their overhead outweighs the arithmetic.
"""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvdemo import kernels
from kvdemo.attention.cached import Attention, CompressedAttention, SharedPrefixAttention
from kvdemo.cache.formats.codebook import Codebook, codebook
from kvdemo.cache.formats.fp8 import E4M3
from kvdemo.cache.formats.ggml import Q4Blocks, Q8Blocks
from kvdemo.cache.formats.kivi import KiviKeys, KiviValues
from kvdemo.cache.formats.mixed_bits import MixedBits
from kvdemo.cache.layout import ABSENT
from kvdemo.cache.stores.base import Store
from kvdemo.cache.stores.encoded import EncodedStore
from kvdemo.cache.stores.kivi_keys import KiviKeyStore
from kvdemo.cache.stores.mixed_bits import MixedBitsStore
from kvdemo.cache.stores.plain import PlainStore
from kvdemo.kernels import tasks
from kvdemo.kernels.tasks import Tasks, addresses, row_step

PIECE = 2048  # the most slots in one task of a quantised cache. Arithmetic bounds those, so every thread should help.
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


def serves(attention: Attention) -> bool:
    """Whether the kernel can do this cache's part of the pass."""
    spec, out = attention.cache.layers.spec, attention.buffers.out
    return (
        (out.device.type, attention.buffers.length) == ("cpu", 1)
        and out.dtype in (torch.float32, torch.bfloat16)
        and spec.is_standard
        and not spec.key_width % tasks.CHANNELS
        and (isinstance(attention, SharedPrefixAttention) or all(map(_is_readable, attention.cache.stores)))
        and bool(kernels.load())
    )


def _is_readable(store: Store) -> bool:
    if not isinstance(store, EncodedStore) or type(store.format) not in _KINDS:
        return isinstance(store, PlainStore)
    bits = store.format.bits if isinstance(store.format, _Packed) else 8
    code_bytes = store.head_dim * (bits & -bits) // 8  # three bits are packed as one and two
    return not store.head_dim % tasks.BLOCK and not code_bytes % tasks.WIDEST


@functools.cache
def _levels(head_dim: int, bits: int) -> Tensor:
    return F.pad(codebook(head_dim, bits, torch.device("cpu")), (0, tasks.WIDEST - 2**bits))


def _describe_store(store: Store, side: Tasks) -> None:
    if isinstance(store, PlainStore):
        side["data"] = store.addresses()
        return
    assert isinstance(store, EncodedStore)
    format, starts, codes, ring = (
        store.format,
        store.layout.starts.numpy(),
        store.tensors["codes"],
        store.tensors["ring"],
    )
    side["kind"], side["row_bytes"] = _KINDS[type(format)], codes.shape[1]
    side["data"] = codes.data_ptr() + starts * codes.shape[1]
    side["ring"], side["ring_size"] = addresses(ring), ring.shape[2]
    side["ring_start"] = store.ring_start.data_ptr()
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


class FusedAttention:
    def __init__(self, parts: list[Attention]) -> None:
        """`parts` are of one group of layers. The kernel makes its own masks, so they no longer do."""
        self._parts = parts  # the tasks hold only addresses, so this keeps the tensors alive
        self._buffers: list[Tensor] = []
        for part in parts:
            part.in_torch = False
        found, threads = np.concatenate(list(map(self._tasks_of, parts)), 1), torch.get_num_threads()
        # Each thread takes a run of neighbours, so deal the tasks out like cards, the heaviest first.
        heaviest = np.argsort(-found["rows"] * (found["shared"] + found["capacity"]), 1)
        dealt = np.argsort(np.arange(found.shape[1]) % threads, kind="stable")
        self._tasks = np.ascontiguousarray(np.take_along_axis(found, heaviest[:, dealt], 1))
        self._layers = [(len(layer), layer.ctypes.data) for layer in self._tasks]
        self._launch = kernels.loaded().decode_attention

    def attend(self, layer: int) -> None:
        self._launch(*self._layers[layer])

    def _tasks_of(self, attention: Attention) -> Tasks:
        """[layer, task]: one for each KV head, or for each piece of one."""
        buffers = attention.buffers
        spec, (queries, *fresh) = buffers.layers.spec, buffers.views()
        records = np.zeros((len(queries), spec.kv_heads), tasks.STEP)
        records["queries"], records["out"], records["size"] = (
            addresses(queries[:, 0]),
            addresses(buffers.out[:1]),
            queries.itemsize,
        )
        records["keys"]["fresh"], records["values"]["fresh"] = (addresses(vectors[:, 0]) for vectors in fresh)
        records["projected_step"], records["out_step"] = row_step(buffers.projected, 1), row_step(buffers.out, 0)
        records["rows"], records["group"], records["dim"] = len(buffers.out), spec.group, spec.key_width
        records["scale"], records["slope"] = np.array(buffers.layers.scales)[:, None], spec.slopes or 0
        records["window"], records["position"] = min(spec.window or ABSENT, ABSENT), attention.positions.data_ptr()
        if isinstance(attention, CompressedAttention):
            cache = attention.cache
            _describe_store(cache.keys, records["keys"])
            _describe_store(cache.values, records["values"])
            records["capacity"], records["slot"] = cache.layout.capacity.numpy(), addresses(cache.slots)
            records["positions"], records["bias"] = (
                addresses(cache.positions),
                0 if cache.bias is None else addresses(cache.bias),
            )
            records["attention"] = addresses(cache.latest) * attention.record
            records["peak"] = 0 if cache.peak is None else addresses(cache.peak)
            if not attention.record and all(isinstance(store, EncodedStore) for store in cache.stores):
                return self._in_pieces(records)
        else:
            self._describe_shared(attention, records)
        return records

    def _in_pieces(self, whole: Tasks) -> Tasks:
        """Their number depends on the cache alone, so the result is the same with any number of threads."""
        count, first = -(-int(whole["capacity"].max()) // PIECE), whole[0, 0]
        if count < 2:
            return whole
        shared = 1 + count * first["group"] * (tasks.RESULT + first["dim"])
        self._buffers.append(torch.zeros((*whole.shape, shared), dtype=torch.float32))
        whole["pieces"], whole["partial"] = count, addresses(self._buffers[-1])
        copies = np.repeat(whole[..., None], count, 2)
        copies["piece"] = np.arange(count)
        size = -(-copies["capacity"] // (count * tasks.BLOCK)) * tasks.BLOCK  # KIVI's groups stay whole
        copies["first_slot"] = start = np.minimum(copies["piece"] * size, copies["capacity"])
        copies["capacity"] = np.minimum(size, copies["capacity"] - start)
        copies["positions"] += 4 * start
        copies["bias"] += 4 * start * (copies["bias"] > 0)
        for side in (copies["keys"], copies["values"]):
            side["data"] += start * side["row_bytes"]
            side["index"] += start * side["index_step"]
        return copies.reshape(len(copies), -1)

    def _describe_shared(self, attention: SharedPrefixAttention, records: Tasks) -> None:
        cache, prefix = attention.cache, attention.cache.prefix
        self._buffers.append(cache.positions.int())
        records["keys"]["shared"], records["values"]["shared"] = addresses(prefix.keys), addresses(prefix.values)
        records["keys"]["data"], records["values"]["data"] = addresses(cache.keys[:, 0]), addresses(cache.values[:, 0])
        records["shared"], records["capacity"] = prefix.keys.shape[2], cache.keys.shape[3]
        records["own_step"], records["in_order"] = row_step(cache.keys, 1), True
        records["slot"], records["positions"] = attention.slots.data_ptr(), self._buffers[-1].data_ptr()
        records["peak"] = 0 if cache.peak is None else addresses(cache.peak[:, 0])
        records["attention"], records["attention_step"] = (
            addresses(cache.latest[:, 0]) * attention.record,
            row_step(cache.latest, 1),
        )
