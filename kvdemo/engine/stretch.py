"""One stretch of a cache, which a recipe compresses as if it were the whole context. All else stays as it is."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kvdemo.cache.entries import KV
from kvdemo.cache.layout import ABSENT
from kvdemo.engine.grown_cache import GrownCache
from kvdemo.parts import Grid, Probed
from kvdemo.steps import Steps

NOT_HELD = -1e4  # the bias of an entry that has already gone


class Stretch:
    """The part of a `Reader` that a compaction may use. Its positions count from `start`."""

    def __init__(self, grown: GrownCache, start: int, stop: int, probed: list[Probed]) -> None:
        """`probed` is in the cache's own positions, and has `squares` by position."""
        self.spec, self.n = replace(grown.cache.spec, state_shapes=()), stop - start
        self.protected = 0
        self._grown, self._start, self._stop = grown, start, stop
        self._probed = [
            replace(
                one,
                positions=one.positions - start,
                places=one.places - start,
                squares=one.squares[:, self._first(layer) : stop],
            )
            for layer, one in enumerate(probed)
        ]
        self._decoded: dict[int, KV] = {}  # the layer that is being rewritten

    def _first(self, layer: int) -> int:
        return self._start + self.spec.layers[layer].first_visible(self.n)

    def probes(self) -> Steps[list[Probed]]:
        yield from ()
        return self._probed

    @property
    def layers(self) -> Sequence[KV]:
        return _Layers(self)

    def entries(self, layer: int) -> KV:
        """With a place for every position of the stretch."""
        held = self._decoded.get(layer) or self._grown[layer]
        assert held.positions is not None
        wanted = torch.arange(self._first(layer), self._stop, dtype=torch.int32, device=held.keys.device)
        wanted = wanted.repeat(len(held.keys), 1)
        slots = torch.searchsorted(held.positions.contiguous(), wanted).clamp(max=held.keys.shape[1] - 1)
        found = held.at(slots)
        assert found.positions is not None and found.bias is not None
        return replace(found, bias=found.bias.masked_fill(found.positions != wanted, NOT_HELD), positions=None)

    def rewritten(self, layer: int, held: KV, rewrite: Steps[KV]) -> Steps[KV]:
        """The layer's `held` entries, with those of the stretch as `rewrite` gives them."""
        assert held.positions is not None
        self._decoded, first = {layer: held}, self._first(layer)
        inside = (held.positions >= first) & (held.positions < min(self._stop, ABSENT))
        new = (yield from rewrite).at((held.positions - first).clamp(0, self._stop - first - 1).long())

        def merged(ours: Tensor | None, old: Tensor | None) -> Any:
            if ours is None or old is None:
                return old
            return torch.where(inside if ours.ndim == 2 else inside[..., None], ours, old)

        old_grids = held.grids or [Grid(*[torch.zeros_like(held.positions)] * 3)] * len(new.grids)
        grids = tuple(
            Grid(merged(grid.bits, old.bits), merged(grid.steps, old.steps), grid.centres)
            for grid, old in zip(new.grids, old_grids, strict=True)
        )
        keys, values = merged(new.keys, held.keys), merged(new.values, held.values)
        return replace(held, keys=keys, values=values, bias=merged(new.bias, held.bias), grids=grids)


class _Layers(Sequence[KV]):
    """Each is decoded when it is wanted."""

    def __init__(self, stretch: Stretch) -> None:
        self._stretch = stretch

    def __len__(self) -> int:
        return len(self._stretch.spec.layers)

    def __getitem__(self, layer: Any) -> Any:
        return self._stretch.entries(range(len(self))[layer])
