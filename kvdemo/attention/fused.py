"""On a CPU, one call attends for all caches of a decoding step's layer.

In torch that takes some thirty operations on a few kilobytes each, and their overhead outweighs the arithmetic.
"""

import numpy as np
import torch
from torch import Tensor

from kvdemo import kernels
from kvdemo.attention.cached import Attention
from kvdemo.attention.step_tasks import describe, is_readable
from kvdemo.kernels import tasks
from kvdemo.kernels.tasks import Tasks, addresses

PIECE = 2048  # the most slots in one task of a quantised cache. Arithmetic bounds those, so every thread should help.


def serves(attention: Attention) -> bool:
    """Whether the kernel can do this cache's part of the pass."""
    out = attention.buffers.out
    return (
        (out.device.type, attention.buffers.length) == ("cpu", 1)
        and out.dtype in (torch.float32, torch.bfloat16)
        and not attention.cache.layers.spec.key_width % tasks.CHANNELS
        and is_readable(attention.cache)
        and bool(kernels.load())
    )


class FusedAttention:
    def __init__(self, parts: list[Attention]) -> None:
        """`parts` are of one group of layers."""
        self._parts = parts  # the tasks hold only addresses, so this keeps the tensors alive
        self._buffers: list[Tensor] = []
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
        whole = describe(attention)
        quantised = all(whole[side]["kind"].any() for side in ("keys", "values"))
        return self._in_pieces(whole) if quantised and not attention.record else whole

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
