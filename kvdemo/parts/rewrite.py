"""The part that changes the entries that stay."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from kvdemo.attention.layer import Layer
from kvdemo.cache.entries import KV
from kvdemo.cache.state import State, state_bytes
from kvdemo.parts.base import Part
from kvdemo.parts.reader import Reader
from kvdemo.schema.spec import ModelSpec
from kvdemo.steps import Steps


class Rewriter:
    """A rewrite that has analysed one context."""

    nbytes = 0  # what it holds besides the reader's layers
    details: dict[str, Any] | None = None  # goes into the report
    state: State | None = None  # in place of the prefill's

    def for_mask(self, keep: Tensor, bits: Tensor | None) -> Steps["Rewriter"]:
        """The rewriter for one mask [layer, kv_head, n] and its bits.

        One that works on all layers at once does so here.
        """
        yield from ()
        return self

    def entries(self, layer: int, keep: Tensor, bits: Tensor | None = None) -> Steps[KV]:
        """The layer's entries as they should be stored, if those in `keep` [kv_head, entry] stay, with those `bits`."""
        raise NotImplementedError


class Replaced(Rewriter):
    """For a rewrite that does not depend on what stays."""

    def __init__(self, layers: list[KV], details: dict[str, Any] | None = None, state: State | None = None) -> None:
        self.layers, self.details, self.state = layers, details, state
        self.nbytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in layers) + state_bytes(state or {})

    def entries(self, layer: int, keep: Tensor, bits: Tensor | None = None) -> Steps[KV]:
        yield from ()
        return self.layers[layer]


@dataclass(frozen=True)
class Rewrite(Part):
    fits: ClassVar[bool] = False  # whether it fits them to each mask anew, which is slow and gives each entry a bias
    replaces_prefill: ClassVar[bool] = False  # whether it reads nothing that the prefill leaves

    @property
    def passes(self) -> int:
        """What its analysis costs besides the replays, in prefills. A second pass attends to twice as much."""
        return 0

    def observe(self, layer: Layer) -> Any:
        """See each layer of the prefill, as a scorer does. `analyse` gets the results."""

    def analyse(self, reader: Reader, observed: list[Any]) -> Steps[Rewriter]:
        raise NotImplementedError

    def working_bytes(self, spec: ModelSpec, n: int) -> int:
        """The most memory that it takes for a context of n tokens, besides the replays. By default, one more cache."""
        return spec.cache_bytes(n, 4)
