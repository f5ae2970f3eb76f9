"""Attention of short sequences that each follow the same cache, with the statistics that a fit needs."""

import torch
from torch import Tensor

from kvdemo.attention.held import attend_held
from kvdemo.attention.layer import Layer
from kvdemo.attention.logits import attention_logits, sink_table
from kvdemo.attention.mask import Visibility
from kvdemo.attention.tiled import Attended
from kvdemo.cache.entries import KV
from kvdemo.schema.spec import LayerSpec
from kvdemo.steps import Steps

LOWEST_LOGIT = -40.0  # the squares of smaller weights would be denormal numbers, which are slow


def head_mask(spec: LayerSpec, head: int, queries: Tensor, keys: Tensor) -> Tensor:
    """[…, query, key], for the positions of one head's queries [query] and keys […, key]."""
    one_head = LayerSpec(1, 1, 0, 0, window=spec.window, slopes=spec.slopes and (spec.slopes[head],))
    return Visibility(one_head, keys.device).mask(queries, keys.unsqueeze(-2)).squeeze(-3)


def attend_probes(fresh: Layer, outside: KV, chunk: KV, positions: Tensor) -> Steps[tuple[Tensor, Attended, Attended]]:
    """`fresh` holds rows of tokens at `positions` [row, token], each behind the entries of a `chunk` and `outside` it.

    It returns the queries [kv_head, group, row × token, head_dim], as they were rounded to 16 bits. Then comes their
    attention to all but the chunk, and last their whole attention, with the squared weights on the chunk's entries.
    """
    spec, (rows, length), keys = fresh.spec, positions.shape, fresh.keys
    queries = fresh.queries.transpose(1, 2)
    queries = queries.clamp(-65504, 65504).half() if queries.dtype == torch.float32 else queries.contiguous()
    # First among each row's own tokens, with tensors [kv_head × row, token × group, …].
    flat = queries.to(keys.dtype).reshape(spec.kv_heads * rows, length * spec.group, -1)
    own_keys, own_values = (part.reshape(len(flat), length, -1) for part in (fresh.keys, fresh.values))
    logits = attention_logits(flat, own_keys.mT, spec.scale, spec.softcap)
    tokens = torch.arange(length, device=keys.device)
    mask = Visibility(spec, keys.device).mask(tokens[:, None].expand(-1, spec.group).flatten(), tokens[None])
    logits.unflatten(0, (-1, rows)).add_(mask[:, None])
    peaks = logits.amax(2, keepdim=True)
    weights = (
        logits.sub_(peaks)
        .clamp_(min=LOWEST_LOGIT)
        .exp_()
        .unflatten(0, (-1, rows))
        .mul_(mask.isfinite()[:, None])
        .flatten(0, 1)
    )
    peaks, totals, sums = (
        part.view(*queries.shape[:3], -1).transpose(1, 2)
        for part in (peaks, weights.sum(2, keepdim=True), weights @ own_values.float())
    )
    normalisers = peaks + totals.log()
    if (sinks := sink_table(spec, keys.device)) is not None:
        normalisers = normalisers.logaddexp(sinks)
    alone = Attended(sums * (peaks - normalisers).exp(), normalisers[..., 0], totals[..., :0])

    # Then with the context as well.
    queries, asking = queries.transpose(1, 2), positions.flatten()
    rest = (yield from attend_held(spec, queries, outside, asking, alone)) if outside.keys.shape[1] else alone
    return queries, rest, (yield from attend_held(spec, queries, chunk, asking, rest, "squares"))
