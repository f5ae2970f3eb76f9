"""The result of a rewrite that does not depend on what stays."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from kvdemo.cache.state import State, state_bytes
from kvdemo.steps import Steps
from kvdemo.strategies.parts import KV


@dataclass
class Replaced:
    layers: list[KV]
    details: dict[str, Any] = field(default_factory=dict)
    state: State | None = None
    nbytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.nbytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in self.layers) + state_bytes(
            self.state or {}
        )

    def entries(self, layer: int, keep: Tensor, bits: Tensor | None = None) -> Steps[KV]:
        yield from ()
        return self.layers[layer]
