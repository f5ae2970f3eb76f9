"""Attention of short sequences that each follow the same full cache, with the statistics that a fit needs."""

import torch
from torch import Tensor

from kvdemo.attention.logits import attention_logits
from kvdemo.attention.mask import Visibility
from kvdemo.attention.prefill import Layer
from kvdemo.schema.spec import LayerSpec
from kvdemo.steps import Steps

TILE = {"cpu": 1 << 20, "cuda": 1 << 26}  # attention weights held at once
LOWEST_LOGIT = -40.0  # the squares of smaller weights would be denormal numbers, which are slow


def head_mask(spec: LayerSpec, head: int, queries: Tensor, keys: Tensor) -> Tensor:
    """[…, query, key], for the positions of one head's queries [query] and keys […, key]."""
    own = LayerSpec(1, 1, 0, 0, window=spec.window, slopes=spec.slopes and (spec.slopes[head],))
    return Visibility(own, keys.device).mask(queries, keys.unsqueeze(-2)).squeeze(-3)


def attend_probes(
    fresh: Layer, keys: Tensor, values: Tensor, n: int, positions: Tensor
) -> Steps[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """`fresh` holds rows of tokens at `positions` [row, token], behind the last entries of a context of n.

    It returns, by KV head, the queries as they were rounded to 16 bits, their outputs and their normalisers, all in the
    order [row, token, group]. Last come the squared weights on each of the context's entries, summed.
    """
    spec, (rows, length), entries = fresh.spec, positions.shape, keys.shape[1]
    queries = fresh.queries.transpose(1, 2).flatten(1, 2)
    queries = queries.clamp(-65504, 65504).half() if queries.dtype == torch.float32 else queries.contiguous()
    outputs = queries.new_empty((*queries.shape[:2], spec.value_width), dtype=torch.float32)
    normalisers, squares = outputs.new_empty(queries.shape[:2]), outputs.new_zeros(keys.shape[:2])
    asking, seen = positions.flatten().repeat_interleave(spec.group), torch.arange(n - entries, n, device=keys.device)
    size = max(64, TILE[keys.device.type] // max(1, entries))
    scratch = outputs.new_empty(min(size, len(asking)) * entries)
    for head in range(spec.kv_heads):
        # First among each row's own tokens, and then with the context as well.
        own_keys, own_values = (part[head].unflatten(0, (rows, length)) for part in (fresh.keys, fresh.values))
        own = queries[head].to(keys.dtype)
        logits = attention_logits(own.unflatten(0, (rows, -1)), own_keys.mT, spec.scale, spec.softcap)
        logits += head_mask(spec, head, asking[: length * spec.group], positions[0])
        own_peak = logits.amax(2, keepdim=True)
        weights = logits.sub_(own_peak).exp_()
        own_peak, own_total, own_sum = (
            part.flatten(0, 1) for part in (own_peak, weights.sum(2, keepdim=True), weights @ own_values.float())
        )
        if spec.sink_logits:
            sinks = own_peak.new_tensor(spec.sink_logits).view(-1, spec.group, 1)[head].repeat(rows * length, 1)
            own_total += (sinks - own_peak).clamp(max=80).exp()
        for start in range(0, len(own), size):
            tile = slice(start, start + size)
            out = scratch[: len(own[tile]) * entries].view(1, len(own[tile]), entries)
            logits = attention_logits(own[None, tile], keys[None, head].mT, spec.scale, spec.softcap, out=out)[0]
            if spec.window or spec.slopes:
                logits += head_mask(spec, head, asking[tile], seen)
            peak = own_peak[tile].maximum(logits.amax(1, keepdim=True)) if entries else own_peak[tile]
            weights, own_share = logits.sub_(peak).clamp_(min=LOWEST_LOGIT).exp_(), (own_peak[tile] - peak).exp()
            total = weights.sum(1, keepdim=True) + own_total[tile] * own_share
            outputs[head, tile] = (weights @ values[head].float() + own_sum[tile] * own_share) / total
            normalisers[head, tile] = (peak + total.log())[:, 0]
            squares[head] += (total.pow(-2).T @ weights.square_())[0]
            yield
    return queries, outputs, normalisers, squares
