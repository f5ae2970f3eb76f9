"""One stretch of a checkpoint, which a recipe sees as if it were the whole context."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kvdemo.cache.entries import KV
from kvdemo.engine.checkpoint import Checkpoint


class Stretch(Sequence[KV]):
    """For each layer, the entries from `start` to `stop` that its window reaches, with a place for every position."""

    def __init__(self, checkpoint: Checkpoint, start: int, stop: int) -> None:
        self.checkpoint, self.start, self.stop, self.n = checkpoint, start, stop, stop - start
        # The recurrent state belongs to a context's start.
        self.spec = replace(checkpoint.spec, state_shapes=()) if start else checkpoint.spec
        self._latest: dict[int, KV] = {}

    def first(self, layer: int) -> int:
        """The position of that layer's first entry."""
        return self.start + self.spec.layers[layer].first_visible(self.n)

    def all_entries(self, layer: int) -> KV:
        """The checkpoint's, inside the stretch and outside. Only the latest layer stays decoded."""
        if (entries := self._latest.get(layer)) is None:
            self._latest = {layer: (entries := self.checkpoint.entries(layer))}
        return entries

    def __len__(self) -> int:
        return len(self.spec.layers)

    def __getitem__(self, layer: Any) -> Any:
        if isinstance(layer, slice):
            return [self[index] for index in range(len(self))[layer]]
        layer = range(len(self))[layer]
        return self.all_entries(layer).between(self.first(layer), self.stop)
