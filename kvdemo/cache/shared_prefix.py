"""The full cache, reading one or more continuations of the same context.

Every row shares the context's keys and values, read once per step, and owns only its tail. The `full`
lane is one such row; drift needs another for each lane that has gone its own way.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvdemo.cache.memory import Memory
from kvdemo.cache.state import State
from kvdemo.schema.spec import LayerGroup, LayerSpec, ModelSpec


def _zeros(shape: tuple[int, ...], head_dim: int, dtype: torch.dtype, memory: Memory) -> Tensor:
    """[…, position, head_dim], stored with the positions last, which is how a CPU reads them fastest."""
    return memory.zeros((*shape[:-1], head_dim, shape[-1]), dtype).mT


def _keys_and_values(shape: tuple[int, ...], spec: LayerSpec, dtype: torch.dtype, memory: Memory) -> list[Tensor]:
    keys = _zeros(shape, spec.key_width, dtype, memory)
    return [keys, keys[..., : spec.value_width] if spec.latent else _zeros(shape, spec.value_width, dtype, memory)]


@dataclass(frozen=True)
class Prefix:
    """The unpruned entries of one group of layers: the newest of n tokens, as far as its window reaches."""

    layers: LayerGroup
    n: int
    keys: Tensor  # [layer, kv_head, entry, head_dim]
    values: Tensor

    @classmethod
    def empty(cls, layers: LayerGroup, n: int, dtype: torch.dtype, memory: Memory, first: int = 0) -> "Prefix":
        """For the tokens from position `first` on."""
        spec = layers.spec
        shape = (len(layers.layers), spec.kv_heads, min(n - first, spec.visible(n)))
        return cls(layers, n, *_keys_and_values(shape, spec, dtype, memory))

    @property
    def first(self) -> int:
        """The position of its first entry."""
        return self.n - self.keys.shape[2]

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + (0 if self.layers.spec.latent else self.values.nbytes)


class PrefixGroup:
    """A prefix with its tails."""

    def __init__(self, prefix: Prefix, most_rows: int, room: int, memory: Memory) -> None:
        self.prefix, self.layers = prefix, prefix.layers
        layers, heads, entries, _ = prefix.keys.shape
        # [layer, row, kv_head, room, head_dim]
        shape = layers, most_rows, heads, room
        self.keys, self.values = _keys_and_values(shape, self.layers.spec, prefix.keys.dtype, memory)
        self.stored = [self.keys] if self.layers.spec.latent else [self.keys, self.values]
        self.positions = torch.arange(prefix.first, prefix.n + room, dtype=torch.int32, device=memory.device)
        # [layer, row, kv_head, entry]: the newest query's attention, summed over each group of query heads.
        self.latest = torch.zeros((layers, most_rows, heads, entries + room), dtype=torch.float32, device=memory.device)
        self.peak: Tensor | None = None  # for the page: likewise, the most from any one of the group


class SharedPrefixCache:
    def __init__(
        self, spec: ModelSpec, prefixes: list[Prefix], state: State, most_rows: int, horizon: int, memory: Memory
    ) -> None:
        """It starts with one row, and has room until `horizon` tokens are seen."""
        self.spec, self.horizon, self.rows = spec, horizon, 1
        self.states = [state]  # for each row
        self._most_rows, self._memory = most_rows, memory
        self.groups = [PrefixGroup(prefix, most_rows, horizon - prefix.n, memory) for prefix in prefixes]

    def grow(self, horizon: int) -> None:
        self.horizon = horizon
        for index, old in enumerate(self.groups):
            new = self.groups[index] = PrefixGroup(old.prefix, self._most_rows, horizon - old.prefix.n, self._memory)
            new.keys[..., : old.keys.shape[3], :] = old.keys
            new.values[..., : old.values.shape[3], :] = old.values

    def regroup(self, sources: list[int]) -> None:
        """Let row i carry on from the old row `sources[i]`."""
        for tails in (tails for group in self.groups for tails in group.stored):
            moved = [(row, tails[:, source].clone()) for row, source in enumerate(sources) if row != source]
            for row, tail in moved:
                tails[:, row] = tail
        self.rows, self.states = len(sources), [self.states[source] for source in sources]
