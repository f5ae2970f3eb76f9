"""KVzip (arXiv:2505.23416): keep what the model reads when it repeats the context."""

import torch
from torch import Tensor

from kvdemo.strategies.base import Analysis, Reader, Replay, sinks_option
from kvdemo.strategies.budget import Ranking
from kvdemo.strategies.registry import register
from kvdemo.strategies.replaying import Replaying

QUERIES_AT_ONCE = 128


@register
class KVzip(Replaying):
    name = "kvzip"
    title = "KVzip"
    paper = "https://arxiv.org/abs/2505.23416"
    summary = "Has the model repeat the context and keeps what it looked at, under one budget for all heads."

    sinks: int = sinks_option()

    def analyse(self, scores: Tensor, reader: Reader) -> Analysis:
        scores = torch.zeros_like(scores)  # the template's opening is not replayed, and goes first
        for replay in reader.replays():
            for index, layer in enumerate(reader.layers):
                peak = self._peak(replay, index, layer.keys, reader.geometry.scales[index])
                scores[index, :, replay.start : replay.stop] = peak.cpu()
        return Analysis(Ranking(scores, self.sinks), reader.layers)

    def _peak(self, replay: Replay, index: int, context: Tensor, scale: float) -> Tensor:
        """[kv_head, chunk]: the highest weight on each position, in a softmax over sinks, chunk and replay."""
        sinks = min(self.sinks, replay.start)
        keys = torch.cat([context[:, :sinks], context[:, replay.start : replay.stop], replay.keys[index]], 1).float()
        chunk_end = sinks + replay.stop - replay.start
        columns = torch.arange(keys.shape[1], device=keys.device)
        peaks = []
        for first in range(0, replay.keys[index].shape[1], QUERIES_AT_ONCE):
            queries = replay.queries[index][:, :, first : first + QUERIES_AT_ONCE].float() * scale
            own = columns[chunk_end + first :][: queries.shape[2]]
            logits = (queries @ keys[:, None].mT).masked_fill_(columns > own[:, None], -torch.inf)
            peaks.append(logits.softmax(-1)[..., sinks:chunk_end].amax((1, 2)))
        return torch.stack(peaks).amax(0)
