"""What a model's attention layers are like. Masks, sizes and scores all read this one description."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]  # [layer, kv_head, position]: the entries that a cache holds


def first_visible(window: int | None, seen: int) -> int:
    """The earliest position that a layer can still attend to after `seen` tokens. The window counts the next one."""
    return max(0, seen - window + 1) if window else 0


@dataclass(frozen=True)
class LayerSpec:
    kv_heads: int
    group: int  # query heads per KV head
    key_width: int
    value_width: int
    scale: float = 1.0  # the factor on attention logits
    window: int | None = None  # the model's own sliding window
    slopes: tuple[float, ...] | None = None  # ALiBi, per head; such models have no grouped heads

    @property
    def kind(self) -> Literal["full", "sliding"]:
        return "sliding" if self.window else "full"

    @property
    def query_heads(self) -> int:
        return self.kv_heads * self.group

    @property
    def projection_widths(self) -> list[int]:
        """The numbers that one token has in its queries, its keys and its values."""
        return [self.query_heads * self.key_width, self.kv_heads * self.key_width, self.kv_heads * self.value_width]

    def first_visible(self, seen: int) -> int:
        return first_visible(self.window, seen)

    def visible(self, seen: int) -> int:
        """The entries per head that an unpruned cache needs after `seen` tokens."""
        return seen - self.first_visible(seen)

    def is_plain(self, tokens: int) -> bool:
        """Whether each of `tokens` sees every earlier one, with no bias."""
        return self.slopes is None and tokens <= (self.window or tokens)

    def numbers(self, entries: int) -> int:
        """The numbers in the keys and values of `entries` per head."""
        return self.kv_heads * entries * (self.key_width + self.value_width)


@dataclass(frozen=True)
class LayerGroup:
    """Layers that differ at most in their scale. A cache stores them together, and works on all at once."""

    spec: LayerSpec
    layers: tuple[int, ...]
    scales: tuple[float, ...]


@dataclass(frozen=True)
class ModelSpec:
    layers: tuple[LayerSpec, ...]
    learned_positions: bool = False  # its table of positions ends, where rotary ones and ALiBi go on

    @cached_property
    def kv_heads(self) -> int:
        """The most that a layer has, which is the width of tables over all layers."""
        return max(layer.kv_heads for layer in self.layers)

    @cached_property
    def groups(self) -> tuple[LayerGroup, ...]:
        return tuple(
            LayerGroup(self.layers[indices[0]], indices, tuple(self.layers[index].scale for index in indices))
            for indices in self.alike(lambda layer: replace(layer, scale=1.0))
        )

    @cached_property
    def places(self) -> dict[int, tuple[int, int]]:
        """For each layer, the number of its group and its own number within that."""
        return {layer: (g, i) for g, group in enumerate(self.groups) for i, layer in enumerate(group.layers)}

    def alike(self, key: Callable[[LayerSpec], Hashable]) -> list[tuple[int, ...]]:
        """The layers' indices, split by `key`."""
        found: dict[Hashable, list[int]] = {}
        for index, layer in enumerate(self.layers):
            found.setdefault(key(layer), []).append(index)
        return [tuple(indices) for indices in found.values()]

    def full_mask(self, seen: int) -> Mask:
        """What an unpruned cache holds after `seen` tokens."""
        mask = np.zeros((len(self.layers), self.kv_heads, seen), bool)
        for own, layer in zip(mask, self.layers, strict=True):
            own[: layer.kv_heads, layer.first_visible(seen) :] = True
        return mask

    def cache_bytes(self, tokens: int, number_bytes: int) -> int:
        """Of the unpruned keys and values after `tokens`. A sliding layer counts only its window."""
        return sum(layer.numbers(layer.visible(tokens)) for layer in self.layers) * number_bytes

    def token_bytes(self, number_bytes: int) -> int:
        """Of one token's keys and values in all layers."""
        return sum(layer.numbers(1) for layer in self.layers) * number_bytes
