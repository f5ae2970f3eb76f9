"""On a GPU, one Triton kernel attends for all caches of a decoding step's layer.

It reads its tasks from a table on the device. A captured graph therefore serves any caches that are loaded into it.
"""

import numpy as np
import torch
from torch import Tensor

from kvdemo.attention.buffers import Buffers
from kvdemo.attention.cached import Attention
from kvdemo.attention.step_tasks import describe
from kvdemo.kernels import tasks
from kvdemo.kernels.tasks import Tasks

KINDS = (tasks.Q8, tasks.Q4, tasks.FP8, tasks.MIXED_BITS)  # the quantised formats that it reads
PROGRAMS, MOST_PIECES = 2048, 32  # heads are cut into pieces until there are so many, which fills the largest GPU


def launch(table: Tensor, partials: Tensor, dtype: torch.dtype) -> None:
    from kvdemo.kernels.gpu import step_attention  # which imports Triton

    with torch.cuda.device_of(table):  # Triton launches on the current device
        step_attention.launch(table, partials, dtype)


class GpuStep:
    def __init__(self, buffers: Buffers) -> None:
        """With a task for each head of each of the rows of `buffers`. Until they are loaded, those do nothing."""
        spec, out = buffers.layers.spec, buffers.out
        count, self._dtype = len(out) * spec.kv_heads, out.dtype
        self._table = out.new_zeros((len(buffers.projected), count, tasks.STEP.itemsize // 8), dtype=torch.long)
        shape = count, min(MOST_PIECES, -(-PROGRAMS // count)), spec.group, tasks.RESULT + spec.key_width
        self._partials, self._layers = out.new_zeros(shape, dtype=torch.float32), self._table.unbind()

    def load(self, parts: list[Attention]) -> Tensor:
        """The table holds only addresses, so the caller must keep both `parts` and the returned scratch alive."""
        found = np.concatenate([_by_row(describe(part)) for part in parts], 1)
        # The logits of the weights that are wanted wait there until their softmax's total is known.
        sizes = found["group"] * (found["shared"] + found["capacity"]) * ((found["attention"] | found["peak"]) != 0)
        logits = self._partials.new_empty(int(sizes.sum(1).max()))
        found["partial"] = (logits.data_ptr() + logits.itemsize * (sizes.cumsum(1) - sizes)) * (sizes > 0)
        table = np.zeros(self._table.shape[:2], tasks.STEP)
        table[:, : found.shape[1]] = found
        self._table.copy_(torch.from_numpy(table.view(np.int64)).view_as(self._table), non_blocking=True)
        return logits

    def attend(self, layer: int) -> None:
        launch(self._layers[layer], self._partials, self._dtype)


def _by_row(records: Tasks) -> Tasks:
    """[layer, kv_head × row]. The rows that share a head's prefix are neighbours, and so find it in the GPU's cache."""
    rows = np.arange(records["rows"].max())
    copies = np.repeat(records[..., None], len(rows), 2)
    copies["rows"] = 1
    copies["queries"] += rows * copies["projected_step"]
    copies["out"] += rows * copies["out_step"]
    for side in (copies["keys"], copies["values"]):
        side["fresh"] += rows * copies["projected_step"]
        side["data"] += rows * copies["own_step"]
    for name in ("attention", "peak"):
        copies[name] += rows * copies["attention_step"] * (copies[name] != 0)
    return copies.reshape(len(copies), -1)
