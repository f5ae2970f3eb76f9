"""The part that says which entries matter."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from kvdemo.attention.layer import Layer
from kvdemo.parts.base import Part
from kvdemo.parts.ranking import order_by_score
from kvdemo.parts.reader import Reader
from kvdemo.steps import Steps


@dataclass(frozen=True, kw_only=True)
class Scorer(Part):
    """It runs once for a context, whatever the ratio. This one prefers the newest entries."""

    follows_ratio: ClassVar[bool] = False  # whether `combine` reads the ratio, and so must run again for each

    sinks: int = 0  # first tokens that rank above all others
    newest: int = 0  # last tokens that rank next

    def score(self, layer: Layer) -> Tensor:
        """[kv_head, n], or [n] for all heads alike: higher scores stay longer."""
        return layer.positions

    def rescore(self, scores: Tensor, reader: Reader) -> Steps[None]:
        """After the prefill, change the scores [layer, kv_head, n] in place."""
        yield from ()

    @property
    def inputs(self) -> tuple["Scorer", ...]:
        """Other scorers. If there are any, `combine` gives the scores in place of `score` and `rescore`."""
        return ()

    def combine(self, inputs: list[Tensor], ratio: float) -> Tensor:
        """One layer's scores [kv_head, m], from each input's for the same m entries.

        An input's sinks and newest entries have its highest score in the layer, plus 1.
        """
        raise NotImplementedError

    def order(self, scores: Tensor, sinks: int) -> Tensor:
        """[kv_head, m]: the indices of a layer's m entries, from best to worst. The first `sinks` are sinks."""
        return order_by_score(scores, sinks, self.newest)
