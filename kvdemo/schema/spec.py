"""What a model's attention layers are like. Masks, sizes and scores all read this one description."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]  # [layer, kv_head, position]: the entries that a cache holds
T = TypeVar("T")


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
    softcap: float | None = None  # logits are squeezed into this range by tanh
    sink_logits: tuple[float, ...] | None = None  # per query head: a learned logit that takes a share of the softmax
    latent: bool = False  # one vector per token serves all heads: its key, whose first channels are also its value

    @property
    def kind(self) -> Literal["full", "sliding", "latent"]:
        return "latent" if self.latent else "sliding" if self.window else "full"

    @property
    def is_standard(self) -> bool:
        """Whether the weights are a plain softmax and the values as wide as the keys, as fused kernels assume."""
        return not (self.softcap or self.sink_logits or self.latent) and self.key_width == self.value_width

    @property
    def query_heads(self) -> int:
        return self.kv_heads * self.group

    @property
    def projection_widths(self) -> list[int]:
        """The numbers that one token has in its queries, its keys and its values."""
        return [self.query_heads * self.key_width, self.kv_heads * self.key_width, self.kv_heads * self.value_width]

    def of_head(self, head: int) -> "LayerSpec":
        sinks = self.sink_logits and self.sink_logits[head * self.group : (head + 1) * self.group]
        return replace(self, kv_heads=1, slopes=self.slopes and (self.slopes[head],), sink_logits=sinks)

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
        return self.kv_heads * entries * (self.key_width + (0 if self.latent else self.value_width))


@dataclass(frozen=True)
class LayerGroup:
    """Layers that differ at most in their scale and sink logits. A cache works on all of them at once."""

    spec: LayerSpec
    layers: tuple[int, ...]
    scales: tuple[float, ...]
    sink_logits: tuple[tuple[float, ...], ...] = ()  # per layer, if they have any


@dataclass(frozen=True)
class ModelSpec:
    """`layers` are those with attention. Everything in the engine numbers them so; a report numbers all layers."""

    layers: tuple[LayerSpec, ...]
    learned_positions: bool = False  # its table of positions ends, where rotary ones and ALiBi go on
    rotation_known: bool = True  # whether keys and queries can be rotated to other positions
    without_attention: tuple[int, ...] = ()  # the model's own numbers of its other layers
    # What recurrent and convolution layers carry from token to token. Its size is fixed, and no strategy changes it.
    state_shapes: tuple[tuple[str, tuple[int, ...]], ...] = ()

    @cached_property
    def state_numbers(self) -> int:
        return sum(math.prod(shape) for _, shape in self.state_shapes)

    def by_model_layer(self, items: list[T], missing: Callable[[], T]) -> list[T]:
        """Spread one item per attention layer over all the model's layers."""
        rest = iter(items)
        depth = len(self.layers) + len(self.without_attention)
        return [missing() if layer in self.without_attention else next(rest) for layer in range(depth)]

    @cached_property
    def kv_heads(self) -> int:
        """The most that a layer has, which is the width of tables over all layers."""
        return max(layer.kv_heads for layer in self.layers)

    @cached_property
    def groups(self) -> tuple[LayerGroup, ...]:
        groups = []
        for indices in self.alike(lambda layer: replace(layer, scale=1.0, sink_logits=layer.sink_logits and (0.0,))):
            members = [self.layers[index] for index in indices]
            sink_logits = tuple(layer.sink_logits for layer in members if layer.sink_logits)
            groups.append(LayerGroup(members[0], indices, tuple(layer.scale for layer in members), sink_logits))
        return tuple(groups)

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
        for row, layer in zip(mask, self.layers, strict=True):
            row[: layer.kv_heads, layer.first_visible(seen) :] = True
        return mask

    def cache_bytes(self, tokens: int, number_bytes: int) -> int:
        """Of the unpruned cache after `tokens`, with any recurrent state. A sliding layer counts only its window."""
        entries = sum(len(group.layers) * group.spec.numbers(group.spec.visible(tokens)) for group in self.groups)
        return (entries + self.state_numbers) * number_bytes

    def token_bytes(self, number_bytes: int) -> int:
        """Of one token's keys and values in all layers."""
        return sum(layer.numbers(1) for layer in self.layers) * number_bytes
