"""On a CPU, one call attends for all caches of a decoding step's layer.

In torch that takes some thirty operations on a few kilobytes each, and their overhead outweighs the arithmetic.
"""

import numpy as np
import torch

from kvdemo import kernels
from kvdemo.attention.decode import Attention, CompressedAttention, SharedPrefixAttention
from kvdemo.cache.stores.plain import PlainStore
from kvdemo.kernels.tasks import CHANNELS, TASK, Tasks, addresses, row_step


def serves(attention: Attention) -> bool:
    """Whether the kernel can do this cache's part of the pass."""
    spec, out = attention.cache.layers.spec, attention.buffers.out
    return (
        (out.device.type, out.dtype, attention.buffers.length) == ("cpu", torch.float32, 1)
        and spec.is_standard
        and not spec.key_width % CHANNELS
        and (
            isinstance(attention, SharedPrefixAttention)
            or all(isinstance(s, PlainStore) for s in attention.cache.stores)
        )
        and bool(kernels.load())
    )


def _tasks(attention: Attention) -> Tasks:
    """[layer, kv_head]."""
    buffers = attention.buffers
    spec, (queries, keys, values) = buffers.layers.spec, buffers.views()
    tasks = np.zeros((len(queries), spec.kv_heads), TASK)
    tasks["queries"], tasks["out"] = addresses(queries[:, 0]), addresses(buffers.out[:1])
    tasks["fresh_key"], tasks["fresh_value"] = addresses(keys[:, 0]), addresses(values[:, 0])
    tasks["projected_step"], tasks["out_step"] = row_step(buffers.projected, 1), row_step(buffers.out, 0)
    tasks["rows"], tasks["group"], tasks["dim"] = len(buffers.out), spec.group, spec.key_width
    tasks["scale"] = np.array(buffers.layers.scales)[:, None]
    if isinstance(attention, CompressedAttention):
        _describe_compressed(attention, tasks)
    else:
        _describe_shared(attention, tasks)
    return tasks


def _describe_compressed(attention: CompressedAttention, tasks: Tasks) -> None:
    cache = attention.cache
    assert isinstance(cache.keys, PlainStore) and isinstance(cache.values, PlainStore)
    tasks["keys"], tasks["values"] = cache.keys.addresses(), cache.values.addresses()
    tasks["capacity"] = cache.layout.capacity.numpy()
    tasks["slot"], tasks["mask"] = addresses(cache.slots), addresses(attention.mask)
    if attention.record:
        tasks["attention"] = addresses(cache.latest)


def _describe_shared(attention: SharedPrefixAttention, tasks: Tasks) -> None:
    cache, prefix = attention.cache, attention.cache.prefix
    tasks["shared_keys"], tasks["shared_values"] = addresses(prefix.keys), addresses(prefix.values)
    tasks["keys"], tasks["values"] = addresses(cache.keys[:, 0]), addresses(cache.values[:, 0])
    tasks["shared"], tasks["capacity"] = prefix.keys.shape[2], cache.keys.shape[3]
    tasks["own_step"], tasks["in_order"] = row_step(cache.keys, 1), True
    tasks["slot"], tasks["mask"] = attention.slots.data_ptr(), addresses(attention.mask[None])
    if attention.record:
        tasks["attention"], tasks["attention_step"] = addresses(cache.latest[:, 0]), row_step(cache.latest, 1)


class FusedAttention:
    def __init__(self, parts: list[Attention]) -> None:
        """`parts` are of one group of layers."""
        self._parts = parts  # the tasks hold only addresses, so this keeps the tensors alive
        tasks, threads = np.concatenate(list(map(_tasks, parts)), 1), torch.get_num_threads()
        # Each thread takes a run of neighbours, so deal the tasks out like cards, the heaviest first.
        heaviest = np.argsort(-tasks["rows"] * (tasks["shared"] + tasks["capacity"]), 1)
        dealt = np.argsort(np.arange(tasks.shape[1]) % threads, kind="stable")
        self._tasks = np.ascontiguousarray(np.take_along_axis(tasks, heaviest[:, dealt], 1))
        self._layers = [(len(layer), layer.ctypes.data) for layer in self._tasks]
        compiled = kernels.load()
        assert compiled
        self._launch = compiled.attention

    def attend(self, layer: int) -> None:
        self._launch(*self._layers[layer])
