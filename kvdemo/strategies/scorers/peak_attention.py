"""Attention matching's scores: the most attention that an entry gets from any query of the context's replay."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvdemo.parts import Reader, Scorer, Steps
from kvdemo.strategies.reference_queries import ReferenceQueries


@dataclass(frozen=True)
class PeakAttention(Scorer):
    needs = ("replay",)

    def rescore(self, scores: Tensor, reader: Reader) -> Steps[None]:
        replays = yield from reader.replays()
        for index, (spec, layer) in enumerate(zip(reader.spec.layers, reader.layers, strict=True)):
            for head, keys in enumerate(layer.keys):
                queries = ReferenceQueries.gather(spec, head, [replay.queries[index] for replay in replays], keys)
                peaks = torch.zeros(len(keys), device=keys.device)
                for _, logits in queries.tiles():
                    peaks = peaks.maximum(torch.softmax(logits, -1, out=logits).amax(0))
                    yield
                scores[index, head, spec.first_visible(reader.n) :] = peaks.cpu()
