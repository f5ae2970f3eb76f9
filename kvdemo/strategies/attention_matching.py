"""Attention matching (after arXiv:2602.16284): refit the survivors to answer as the whole context did."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kvdemo.strategies.base import KV, Analysis, Reader, Refitting
from kvdemo.strategies.budget import Ranking
from kvdemo.strategies.registry import register
from kvdemo.strategies.replaying import Replaying

SINKS = 4
RIDGE = 0.01
MASS_RANGE = (0.05, 20.0)
QUERIES_AT_ONCE = 1024


@register
class AttentionMatching(Replaying, Refitting):
    name = "attention_matching"
    title = "Attention matching"
    paper = "https://arxiv.org/abs/2602.16284"
    summary = "Keeps what a replay of the context reads, then refits the survivors to stand in for what was dropped."

    def analyse(self, scores: Tensor, reader: Reader) -> Analysis:
        queries, peaks = [], []
        for index, layer in enumerate(reader.layers):
            queries.append(torch.cat([replay.queries[index].flatten(1, 2) for replay in reader.replays()], 1))
            blocks = _attention(queries[-1], layer.keys, reader.geometry.scales[index])
            peaks.append(torch.stack([weights.amax(1) for weights in blocks]).amax(0))
        return Analysis(Ranking(torch.stack(peaks).cpu(), SINKS), reader.layers, queries)

    def refit(self, analysis: Analysis, layer: int, keep: Tensor, scale: float) -> KV:
        full = analysis.layers[layer]
        values = full.values.clone()
        bias = torch.zeros(keep.shape, device=values.device)
        for head, mask in enumerate(keep):
            if mask.any() and not mask.all():
                kept = mask.nonzero()[:, 0].to(values.device)
                queries = analysis.queries[layer][head]
                bias[head, kept], fitted = _fit(queries, full.keys[head], full.values[head].float(), kept, scale)
                values[head, kept] = fitted.to(values.dtype)
        return KV(full.keys, values, bias)


def _attention(queries: Tensor, keys: Tensor, scale: float) -> Iterator[Tensor]:
    """Softmax of queries [..., q, d] over the context's keys [..., n, d] alone, a block of rows at a time."""
    for block in queries.split(QUERIES_AT_ONCE, -2):
        yield ((block.float() * scale) @ keys.float().mT).softmax(-1)


def _fit(queries: Tensor, keys: Tensor, values: Tensor, kept: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """One head's log masses [kept] and values [kept, d]."""
    blocks = [(weights[:, kept], weights @ values) for weights in _attention(queries, keys, scale)]
    share, target = (torch.cat(parts).double() for parts in zip(*blocks, strict=True))
    mass = (1 + _ridge(share, 1 - share.sum(1, keepdim=True))[:, 0]).clamp(*MASS_RANGE)
    mix = share * mass
    mix /= mix.sum(1, keepdim=True).clamp(min=1e-300)
    start = values[kept].double()
    return mass.log().float(), start + _ridge(mix, target - mix @ start)


def _ridge(inputs: Tensor, residual: Tensor) -> Tensor:
    gram = inputs.T @ inputs
    gram.diagonal().add_(RIDGE)
    return torch.cholesky_solve(inputs.T @ residual, torch.linalg.cholesky(gram))
