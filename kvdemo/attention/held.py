"""Attention of many queries over the entries that a compressed cache holds, which differ from head to head."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from kvdemo.attention import tiled
from kvdemo.attention.tiled import Attended, Statistic
from kvdemo.cache.entries import KV
from kvdemo.cache.layout import ABSENT
from kvdemo.schema.spec import LayerSpec
from kvdemo.steps import Steps


def attend_held(
    spec: LayerSpec,
    queries: Tensor,
    held: KV,
    n: int,
    asking: Tensor,
    statistic: Statistic | None = None,
    beyond: Tensor | None = None,
) -> Steps[Attended]:
    """As `tiled.attend`. Entries with no positions of their own are the newest of n."""
    slots, parts = held.keys.shape[1], list[Attended]()
    if held.positions is None:
        seen = torch.arange(n - slots, n, device=queries.device)
        return (yield from tiled.attend(spec, queries, held.keys, held.values, asking, seen, statistic, beyond=beyond))
    for head, count in enumerate((held.positions < ABSENT).sum(1).tolist()):
        one, own = slice(head, head + 1), (slice(head, head + 1), slice(count))
        found = yield from tiled.attend(
            spec.of_head(head),
            queries[one],
            held.keys[own],
            held.values[own],
            asking,
            held.positions[head, :count].long(),
            statistic,
            beyond=None if beyond is None else beyond[one],
            bias=None if held.bias is None else held.bias[own],
        )
        parts.append(replace(found, gathered=F.pad(found.gathered, (0, slots - count))))
    return Attended(*(torch.cat(tensors) for tensors in zip(*(vars(part).values() for part in parts), strict=True)))
