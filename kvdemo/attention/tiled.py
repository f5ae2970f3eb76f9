"""Attention of many queries over the same keys, a tile at a time, so that no n × n matrix ever exists.

A CPU does it in kernels/prefill.py. Torch does it on other devices, and for logits that are capped or biased.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvdemo import kernels
from kvdemo.attention.logits import attention_logits, sink_table
from kvdemo.attention.mask import Visibility
from kvdemo.cache.transfer import upload
from kvdemo.kernels import tasks
from kvdemo.schema.spec import LayerSpec
from kvdemo.steps import Steps

TILE = defaultdict(lambda: 1 << 24, cpu=1 << 19)  # weights that torch holds at once for each KV head, by device
FEWEST_ROWS = 192  # a product with fewer is bound by reading the keys
STEP_WORK = 1 << 32  # query heads × queries × keys × head_dim between the kernel's pauses: about 0.1 s on two cores
STEP_QUERIES = 48  # it then takes a multiple of this many, which fill its tiles

Statistic = Literal["sum", "squares", "peak"]
_CODES = {None: tasks.NOTHING, "sum": tasks.SUMS, "squares": tasks.SQUARES, "peak": tasks.PEAKS}


@dataclass(frozen=True)
class Attended:
    """All in float32."""

    outputs: Tensor  # [kv_head, group, q, value width]; without values, that width is 0
    normalisers: Tensor  # [kv_head, group, q]: the log of the softmax's denominator
    gathered: Tensor  # [kv_head, group, m]: the statistic of each key's weights, over the queries

    def share_of(self, whole: "Attended") -> Tensor:
        """[kv_head, group, q, 1]: how much of the weights in `whole`, which attended beyond this, are these keys'."""
        return (self.normalisers - whole.normalisers).nan_to_num_(0).exp_()[..., None]

    @property
    def nbytes(self) -> int:
        return self.outputs.nbytes + self.normalisers.nbytes + self.gathered.nbytes


def is_compiled(spec: LayerSpec, device: torch.device) -> bool:
    return device.type == "cpu" and not (spec.softcap or spec.slopes) and bool(kernels.load())


def attend(
    spec: LayerSpec,
    queries: Tensor,
    keys: Tensor,
    values: Tensor | None,
    asking: Tensor,
    seen: Tensor,
    statistic: Statistic | None = None,
    *,
    factors: Tensor | None = None,
    beyond: Tensor | None = None,
    bias: Tensor | None = None,
) -> Steps[Attended]:
    """Queries [kv_head, group, q, head_dim] at the positions `asking`, over keys and values at `seen`, which ascend.

    `factors` [q] multiply each query's weights in the statistic. `beyond` [kv_head, group, q] is the log of whatever
    else is in the softmax's denominator. `bias` [kv_head, m] is added to the logits.

    Positions that are on the host let a GPU skip the keys that a tile of queries cannot see. Unless the layer
    `is_compiled`, `seen` can also be [kv_head, m], with each head's own.
    """
    (heads, group, length, _), device = queries.shape, keys.device
    values = keys[..., :0] if values is None else values
    normalisers = torch.full((length, heads, group), -torch.inf, dtype=torch.float32, device=device).permute(1, 2, 0)
    if beyond is not None:
        normalisers.copy_(beyond)
    if (sinks := sink_table(spec, device)) is not None:
        normalisers.copy_(normalisers.logaddexp(sinks[..., 0]))
    outputs = normalisers.new_empty((length, heads, group, values.shape[2])).permute(1, 2, 0, 3)
    found = Attended(outputs, normalisers, normalisers.new_zeros((heads, group, seen.shape[-1])))
    factors = normalisers.new_ones(length) if factors is None else factors.float().contiguous()
    if not (length and seen.shape[-1]):
        outputs.zero_()
    elif is_compiled(spec, device):
        if bias is not None:  # as one more channel
            queries, keys = F.pad(queries.float(), (0, 1), value=1 / spec.scale), torch.cat([keys, bias[..., None]], 2)
        yield from _in_kernel(spec, queries, keys, values, asking, seen, statistic, factors, found)
    else:
        yield from _in_torch(spec, queries, keys, values, asking, seen, statistic, factors, found, bias)
    return found


def _reach(spec: LayerSpec, asking: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
    """For each query, the first key that it sees, and the one after its last."""
    asking, seen = asking.long().contiguous(), seen.long().contiguous()
    stops = torch.searchsorted(seen, asking, right=True)
    return torch.searchsorted(seen, asking - spec.window, right=True) if spec.window else torch.zeros_like(stops), stops


def _in_kernel(
    spec: LayerSpec,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    asking: Tensor,
    seen: Tensor,
    statistic: Statistic | None,
    factors: Tensor,
    found: Attended,
) -> Steps[None]:
    compiled, parts, (heads, group, length, head_dim) = kernels.loaded(), torch.get_num_threads(), queries.shape
    # The kernel trusts every shape, and a plug-in may have given them.
    if (keys.shape, values.shape[:2], asking.shape, factors.shape) != (
        (heads, len(seen), head_dim),
        keys.shape[:2],
        (length,),
        (length,),
    ):
        raise ValueError(f"Queries {list(queries.shape)} and keys {list(keys.shape)} do not fit the other tensors.")
    queries = queries.float() if queries.stride(3) == 1 else queries.float().contiguous()
    keys, values, (firsts, stops) = keys.float().contiguous(), values.float().contiguous(), _reach(spec, asking, seen)
    gathered = found.gathered.new_zeros((parts if statistic else 0, *found.gathered.shape))
    task = np.zeros(1, tasks.PREFILL)
    task["head_step"], task["group_step"], task["query_step"] = (tasks.row_step(queries, axis) for axis in range(3))
    task["keys"], task["values"], task["gathered"] = keys.data_ptr(), values.data_ptr(), gathered.data_ptr()
    task["kv_heads"], task["group"], task["n"], task["parts"] = heads, group, len(seen), parts
    task["key_width"], task["value_width"] = head_dim, values.shape[2]
    task["statistic"], task["scale"] = _CODES[statistic], spec.scale
    size = max(1, STEP_WORK // (heads * group * spec.visible(len(seen)) * head_dim * STEP_QUERIES + 1)) * STEP_QUERIES
    for start in range(0, length, size):
        by_head = {"queries": queries, "normalisers": found.normalisers, "out": found.outputs}
        for name, tensor in by_head.items():
            task[name] = tensor[:, :, start:].data_ptr()
        for name, tensor in {"firsts": firsts, "stops": stops, "factors": factors}.items():
            task[name] = tensor[start:].data_ptr()
        task["length"] = min(size, length - start)
        compiled.prefill_attention(parts, task.ctypes.data)
        yield
    if statistic:
        found.gathered.copy_(gathered.amax(0) if statistic == "peak" else gathered.sum(0))


def _in_torch(
    spec: LayerSpec,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    asking: Tensor,
    seen: Tensor,
    statistic: Statistic | None,
    factors: Tensor,
    found: Attended,
    bias: Tensor | None,
) -> Steps[None]:
    (heads, group, length, _), device = queries.shape, keys.device
    count, on_host = seen.shape[-1], asking.is_cpu and seen.is_cpu and seen.ndim == 1
    firsts, stops = (
        (ends.tolist() for ends in _reach(spec, asking, seen)) if on_host else ([0] * length, [count] * length)
    )
    size = TILE[device.type] // (group * count)
    size = max(
        FEWEST_ROWS // group, min(size, count // 4) if min(stops) < count else size, 1
    )  # to skip most of the mask
    scratch = found.outputs.new_empty(heads * group * min(size, length) * count)  # fresh memory is slow
    visibility, asking, seen = Visibility(spec, device), upload(asking, device), torch.atleast_2d(upload(seen, device))
    for start in range(0, length, size):
        rows = slice(start, start + size)
        columns = slice(min(firsts[rows]), max(min(firsts[rows]) + 1, *stops[rows]))
        columns = slice(0, 1) if columns.start == count else columns
        tile, tile_keys = queries[:, :, rows].flatten(1, 2).to(keys.dtype), keys[:, columns].mT
        out = scratch[: heads * tile.shape[1] * tile_keys.shape[2]].view(heads, -1, tile_keys.shape[2])
        logits = attention_logits(tile, tile_keys, spec.scale, spec.softcap, out=out).unflatten(1, (group, -1))
        # Most often, only the last keys need a mask.
        masked = not on_host or spec.slopes or max(firsts[rows]) > columns.start
        if (plain := 0 if masked else max(0, min(stops[rows]) - columns.start)) < logits.shape[3]:
            logits[..., plain:] += visibility.mask(asking[rows], seen[:, columns][:, plain:])[:, None]
        if bias is not None:
            logits += bias[:, None, None, columns]
        beyond = found.normalisers[:, :, rows, None]
        peak = logits.amax(3, keepdim=True).maximum(beyond).clamp_(min=tasks.LOWEST)
        mass = logits.sub_(peak).exp_().sum(3, keepdim=True) + (beyond - peak).exp()
        weights = logits.div_(mass.clamp(min=1))
        beyond.copy_(peak + mass.log())
        blended = torch.bmm(weights.flatten(1, 2).to(values.dtype), values[:, columns])
        found.outputs[:, :, rows] = blended.unflatten(1, (group, weights.shape[2]))
        if statistic:
            gathered, weights = found.gathered[..., columns], weights.mul_(factors[rows, None])
            if statistic == "peak":
                gathered.copy_(gathered.maximum(weights.amax(2)))
            else:
                gathered += (weights.square_() if statistic == "squares" else weights).sum(2)
        yield
