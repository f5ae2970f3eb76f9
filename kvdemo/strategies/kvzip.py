"""KVzip (arXiv:2505.23416): keep what the model reads when it repeats the context. And two ways to weigh that."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from kvdemo.parts import (
    Evicting,
    Reader,
    Recipe,
    Replay,
    Scorer,
    Steps,
    attend,
    register,
)
from kvdemo.strategies.common.allocators import AcrossLayers
from kvdemo.strategies.common.bases import sinks_option
from kvdemo.strategies.common.projected_values import projected_norms


@register
class KVzip(Evicting):
    name = "kvzip"
    title = "KVzip"
    idea = "Keep what a replay reads"
    paper = "https://arxiv.org/abs/2505.23416"
    summary = "Has the model repeat the context and keeps what it looked at, under one budget for all heads."

    sinks: int = sinks_option()

    def recipe(self) -> Recipe:
        return Recipe(ReplayAttention(sinks=self.sinks), AcrossLayers())


@register
class KVzipPlus(Evicting):
    name = "kvzip_plus"
    title = "KVzip+"
    idea = "Keep what a replay reads"
    paper = "https://arxiv.org/abs/2601.07891"
    summary = "As KVzip, but weighs the attention by how much each value would change the token that reads it."

    sinks: int = sinks_option()

    def recipe(self) -> Recipe:
        return Recipe(ReplayOutput(sinks=self.sinks), AcrossLayers())


@register
class KVgrad(Evicting):
    name = "kvgrad"
    title = "KVgrad"
    idea = "Keep what a replay reads"
    paper = "https://openreview.net/forum?id=cg1wTCJjjk"
    summary = "As KVzip, but weighs the attention by its effect on the last layer, which a backward pass finds."

    sinks: int = sinks_option()

    def recipe(self) -> Recipe:
        return Recipe(ReplayGradient(sinks=self.sinks), AcrossLayers())


@dataclass(frozen=True)
class ReplayAttention(Scorer):
    needs: ClassVar[tuple[str, ...]] = ("replay",)

    def replays(self, reader: Reader) -> Steps[list[Replay]]:
        return reader.replays()

    def query_weights(self, replay: Replay, layer: int) -> Tensor | None:
        """[length]: how much each token of the replay counts. If they differ, so do the values, by what they add."""
        return None

    def rescore(self, scores: Tensor, reader: Reader) -> Steps[None]:
        scores.zero_()  # the template's opening is not replayed, and goes first
        for replay in (yield from self.replays(reader)):
            for index, spec in enumerate(reader.spec.layers):
                first = spec.first_visible(reader.n)
                if (start := max(replay.start, first)) >= replay.stop:
                    continue
                weights = self.query_weights(replay, index)
                peaks = yield from self._peaks(reader, replay, index, start, weights)
                if weights is not None:
                    values = reader.layers[index].values[:, start - first : replay.stop - first]
                    peaks = peaks * projected_norms(values, reader.output_projection(index), 2)
                scores[index, : spec.kv_heads, start : replay.stop] = peaks.amax(1)

    def _peaks(self, reader: Reader, replay: Replay, index: int, start: int, weights: Tensor | None) -> Steps[Tensor]:
        """[kv_head, group, chunk]: the most attention on each position, in a softmax over sinks, chunk and replay."""
        spec, context, replayed = reader.spec.layers[index], reader.layers[index].keys, replay.keys[index]
        first, device = spec.first_visible(reader.n), replayed.device
        sinks = torch.arange(first, max(first, min(self.sinks, start)), device=device)
        seen = torch.cat([sinks, torch.arange(start, replay.stop, device=device)])
        queries, asking = replay.queries[index], reader.n + torch.arange(replayed.shape[1], device=device)
        if (beyond := replay.own_normalisers.get(index)) is None:
            alone = replace(spec, sink_logits=None)
            beyond = (yield from attend(alone, queries, replayed, None, asking, asking)).normalisers
        keys = context.index_select(1, seen - first)
        found = yield from attend(spec, queries, keys, None, asking, seen, "peak", factors=weights, beyond=beyond)
        return found.gathered[..., len(sinks) :]


@dataclass(frozen=True)
class ReplayOutput(ReplayAttention):
    """KVzip+ (arXiv:2601.07891): what an entry adds to a token, as a share of that token's hidden state."""

    needs = ("replay", "hidden_states", "output_projection")

    def query_weights(self, replay: Replay, layer: int) -> Tensor:
        return 1 / replay.hidden_states[layer].float().norm(dim=1).clamp(min=1e-12)


@dataclass(frozen=True)
class ReplayGradient(ReplayAttention):
    """ReplayGradient: what an entry adds to a token, times how much the last layer's output moves with that token's."""

    needs = ("gradients", "output_projection")

    def replays(self, reader: Reader) -> Steps[list[Replay]]:
        return reader.gradient_replays()

    def query_weights(self, replay: Replay, layer: int) -> Tensor:
        return replay.gradients[layer].float().norm(dim=1)
