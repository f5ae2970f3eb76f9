"""Attention in one piece, with no step in place: for scorers that read its weights, and for autograd."""

import torch
from torch import Tensor

from kvdemo.attention import sdpa
from kvdemo.attention.layer import Layer
from kvdemo.attention.logits import sink_table
from kvdemo.attention.mask import Visibility
from kvdemo.schema.spec import LayerSpec


def attention_weights(spec: LayerSpec, queries: Tensor, keys: Tensor, asking: Tensor, seen: Tensor) -> Tensor:
    """float32 [kv_head, group, q, m], of queries [kv_head, group, q, head_dim] on keys [kv_head, m, head_dim].

    `asking` [q] and `seen` [m] are their positions.
    """
    logits = queries.float() * spec.scale @ keys[:, None].float().mT
    logits = torch.tanh(logits / spec.softcap) * spec.softcap if spec.softcap else logits
    logits = logits + Visibility(spec, keys.device).mask(asking, seen[None])[:, None]
    if (sinks := sink_table(spec, keys.device)) is None:
        return logits.softmax(3)
    return (logits - logits.logsumexp(3, keepdim=True).logaddexp(sinks)).exp()


def differentiable_rows(layer: Layer) -> Tensor:
    """As `Layer.rows`. Where SDPA serves, autograd need not keep the weights."""
    spec, asking = layer.spec, layer.positions[-layer.queries.shape[2] :]
    if spec.is_standard and not spec.slopes:
        mask = Visibility(spec, layer.keys.device).mask(asking, layer.positions[None])[0]
        output = sdpa.fused(layer.queries, layer.keys, layer.values, mask.to(layer.keys.dtype), spec.scale)
    else:
        weights = attention_weights(spec, layer.queries, layer.keys, asking, layer.positions)
        output = weights.to(layer.values.dtype) @ layer.values[:, None]
    return output.permute(2, 0, 1, 3).flatten(1)
