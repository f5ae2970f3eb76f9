"""A serving engine's prefill: every token attends to entries that are already quantised."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from kvdemo.parts import KV, Encoding, Format, Layer, ModelSpec, Reader, Replaced, Rewrite, Rewriter, Steps, TokenFormat


@dataclass(frozen=True)
class QuantisedPrefill(Rewrite):
    replaces_prefill = True

    encoding: Encoding

    @property
    def passes(self) -> int:
        return 1

    def working_bytes(self, spec: ModelSpec, n: int) -> int:
        """Its own entries, and one layer's on their way through a format."""
        return spec.cache_bytes(n, 4) + 16 * max(layer.numbers(n) for layer in spec.layers)

    def analyse(self, reader: Reader, observed: list[Any]) -> Steps[Rewriter]:
        layers, state = yield from reader.read_through(self._quantised, "Prefill into a quantised cache")
        return Replaced(layers, state=state)

    def _quantised(self, layer: Layer) -> KV:
        keys = _as_stored(self.encoding.keys, layer.keys)
        if layer.spec.latent:
            return KV(keys, keys[..., : layer.spec.value_width])
        return KV(keys, _as_stored(self.encoding.values, layer.values))


def _as_stored(format: Format, vectors: Tensor) -> Tensor:
    """A format with a residual, as KIVI's are, quantises only after the prefill."""
    return format.round_trip(vectors) if isinstance(format, TokenFormat) and not format.residual else vectors
