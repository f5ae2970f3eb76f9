"""On a CPU, one call attends for all caches of a decoding step's layer.

In torch that takes some thirty operations on a few kilobytes each, and their overhead outweighs the arithmetic.
"""

import numpy as np
import torch
from torch import Tensor

from kvdemo import kernels
from kvdemo.geometry import Geometry
from kvdemo.kernels.tasks import CHANNELS, TASK, Tasks, addresses, row_step


def serves(geometry: Geometry, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the kernel can do this model's decoding."""
    return device.type == "cpu" and dtype == torch.float32 and not geometry.head_dim % CHANNELS and bool(kernels.load())


def new_tasks(geometry: Geometry, projected: Tensor, out: Tensor) -> Tasks:
    """Tasks that know a pass's buffers: [layer, row, query heads + 2 kv_heads, 1, d] and [row, query heads, 1, d]."""
    tasks, group = np.zeros((geometry.layers, geometry.kv_heads), TASK), geometry.group
    queries, keys, values = projected[:, 0].split([geometry.query_heads, geometry.kv_heads, geometry.kv_heads], 1)
    tasks["queries"], tasks["out"] = addresses(queries[:, ::group]), addresses(out[:1, ::group])
    tasks["fresh_key"], tasks["fresh_value"] = addresses(keys), addresses(values)
    tasks["projected_step"], tasks["out_step"] = row_step(projected, 1), row_step(out, 0)
    tasks["rows"], tasks["group"], tasks["dim"] = len(out), group, geometry.head_dim
    tasks["scale"] = np.array(geometry.scales)[:, None]
    return tasks


class FusedAttention:
    """It holds only addresses, so whoever owns it keeps the caches and buffers alive."""

    def __init__(self, parts: list[Tasks]) -> None:
        tasks, threads = np.concatenate(parts, 1), torch.get_num_threads()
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
