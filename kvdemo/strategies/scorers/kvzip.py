"""KVzip (arXiv:2505.23416): keep what the model reads when it repeats the context."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvdemo.attention.logits import attention_logits, sink_table, softmax_
from kvdemo.attention.mask import Visibility
from kvdemo.steps import Steps
from kvdemo.strategies.parts import Reader, Replay, Scorer

QUERIES_AT_ONCE = 128


@dataclass(frozen=True)
class KVzip(Scorer):
    replays = True

    def rescore(self, scores: Tensor, reader: Reader) -> Steps[None]:
        scores.zero_()  # the template's opening is not replayed, and goes first
        for replay in (yield from reader.replays()):
            for index, spec in enumerate(reader.spec.layers):
                start = max(replay.start, spec.first_visible(reader.n))
                if start < replay.stop:
                    peaks = yield from self._peaks(reader, replay, index, start)
                    scores[index, : spec.kv_heads, start : replay.stop] = peaks.cpu()

    def _peaks(self, reader: Reader, replay: Replay, index: int, start: int) -> Steps[Tensor]:
        """[kv_head, chunk]: the highest weight on each position, in a softmax over sinks, chunk and replay."""
        spec, context, own = reader.spec.layers[index], reader.layers[index].keys, replay.keys[index]
        first, device = spec.first_visible(reader.n), own.device
        sinks = torch.arange(first, max(first, min(self.sinks, start)), device=device)
        seen = torch.cat([sinks, torch.arange(start, replay.stop, device=device)])
        keys = torch.cat([context[:, seen - first], own], 1)
        asking = reader.n + torch.arange(own.shape[1], device=device)
        positions, visibility = torch.cat([seen, asking])[None], Visibility(spec, device)
        peaks = torch.zeros((spec.kv_heads, len(seen)), device=device)
        for row in range(0, len(asking), QUERIES_AT_ONCE):
            rows, end = slice(row, row + QUERIES_AT_ONCE), len(seen) + row + QUERIES_AT_ONCE
            queries = replay.queries[index][:, :, rows].flatten(1, 2)
            logits = attention_logits(queries, keys[:, :end].mT, spec.scale, spec.softcap).unflatten(
                1, (spec.group, -1)
            )
            logits += visibility.mask(asking[rows], positions[:, :end])[:, None]
            peaks = peaks.maximum(softmax_(logits, sink_table(spec, device))[..., : len(seen)].amax((1, 2)))
            yield
        return peaks[:, len(sinks) :]
