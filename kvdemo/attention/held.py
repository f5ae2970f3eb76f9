"""Attention of many queries over the entries that a cache holds, which can differ from head to head."""

from dataclasses import replace

import torch
from torch import Tensor

from kvdemo.attention import tiled
from kvdemo.attention.tiled import Attended, Statistic
from kvdemo.cache.entries import KV
from kvdemo.cache.layout import ABSENT
from kvdemo.schema.spec import LayerSpec
from kvdemo.steps import Steps


def attend_held(
    spec: LayerSpec, queries: Tensor, held: KV, asking: Tensor, earlier: Attended, statistic: Statistic | None = None
) -> Steps[Attended]:
    """As `tiled.attend`, in one softmax with the `earlier` keys. Those had the layer's sink logits, if it has any."""
    assert held.positions is not None
    spec, beyond = replace(spec, sink_logits=None), earlier.normalisers
    if held.positions.ndim == 1 or not tiled.is_compiled(spec, queries.device):
        steps = tiled.attend(
            spec, queries, held.keys, held.values, asking, held.positions, statistic, beyond=beyond, bias=held.bias
        )
        found = yield from steps
    else:  # the CPU's kernel takes each head at its own length
        assert not statistic
        parts = []
        for head, count in enumerate((held.positions < ABSENT).sum(1).tolist()):
            one, seen = slice(head, head + 1), held.positions[head, :count]
            keys, values, bias = held.keys[one, :count], held.values[one, :count], held.bias
            steps = tiled.attend(
                spec.of_head(head),
                queries[one],
                keys,
                values,
                asking,
                seen,
                beyond=beyond[one],
                bias=None if bias is None else bias[one, :count],
            )
            parts.append((yield from steps))
        outputs, normalisers = (
            torch.cat([part.outputs for part in parts]),
            torch.cat([part.normalisers for part in parts]),
        )
        found = Attended(outputs, normalisers, earlier.gathered)
    found.outputs.addcmul_(earlier.outputs, earlier.share_of(found))
    return found
