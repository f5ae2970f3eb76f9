"""The scores of `auto`: the root mean square of the attention that an entry gets from the probes."""

from dataclasses import dataclass

from torch import Tensor

from kvdemo.parts import Reader, Scorer, Steps


@dataclass(frozen=True)
class ProbeAttention(Scorer):
    needs = ("probes",)

    def rescore(self, scores: Tensor, reader: Reader) -> Steps[None]:
        probed = yield from reader.probes()
        for own, spec, layer in zip(scores, reader.spec.layers, probed, strict=True):
            own[: spec.kv_heads, spec.first_visible(reader.n) :] = (layer.squares / len(layer.positions)).sqrt().cpu()
