"""Reading the context as a serving engine does: every token attends to entries that are already quantised."""

from dataclasses import dataclass

from torch import Tensor

from kvdemo.attention.prefill import Layer
from kvdemo.cache.encoding import Encoding
from kvdemo.cache.formats.base import Format, TokenFormat
from kvdemo.schema.spec import ModelSpec
from kvdemo.steps import Steps
from kvdemo.strategies.parts import KV, Reader, Rewrite, Rewriter
from kvdemo.strategies.rewrites.replaced import Replaced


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

    def analyse(self, reader: Reader) -> Steps[Rewriter]:
        layers, state = yield from reader.read_through(self._quantised, "Reading the context into a quantised cache")
        return Replaced(layers, state=state)

    def _quantised(self, layer: Layer) -> KV:
        keys = _as_stored(self.encoding.keys, layer.keys)
        if layer.spec.latent:
            return KV(keys, keys[..., : layer.spec.value_width])
        return KV(keys, _as_stored(self.encoding.values, layer.values))


def _as_stored(format: Format, vectors: Tensor) -> Tensor:
    """A format with a residual, as KIVI's are, quantises only after the prefill."""
    return format.round_trip(vectors) if isinstance(format, TokenFormat) and not format.residual else vectors
