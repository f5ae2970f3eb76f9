"""Where a cache's entries lie. Each head has its own number of slots, and a slot holds one entry or is free."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

# In a table of positions. Both lie beyond every real position, so the causal mask hides them.
FREE = 2**30  # the larger, so `max` finds a free slot
ABSENT = FREE - 1  # the table is as wide as the roomiest head; other heads have no such slot


class Span(NamedTuple):
    """Neighbouring heads of one capacity, which one batched product serves. Most layers are a single span."""

    heads: slice
    capacity: int
    start: int  # its first row, in storage that has a row for each slot

    @property
    def shape(self) -> tuple[int, int]:
        return self.heads.stop - self.heads.start, self.capacity

    @property
    def stop(self) -> int:
        return self.start + self.shape[0] * self.capacity


@dataclass(frozen=True)
class Layout:
    """The room of one group of layers. Its tensors are [layer, kv_head], on the CPU."""

    capacity: Tensor
    horizon: int  # the tokens seen by the time that it must grow
    loaded: Tensor  # the entries that the cache was built with
    loaded_after: int  # the tokens seen by then
    context: int = 0  # the tokens of the context; some stores treat later ones differently
    planes: int = 0  # with mixed bits: the sum of the entries' bits, and the room for those until the horizon

    @cached_property
    def rows(self) -> int:
        return int(self.capacity.sum())

    @cached_property
    def starts(self) -> Tensor:
        """Each head's first row."""
        return self.capacity.flatten().cumsum(0).view(self.capacity.shape) - self.capacity

    @cached_property
    def spans(self) -> list[list[Span]]:
        spans: list[list[Span]] = []
        start = 0
        for capacities in self.capacity.tolist():
            spans.append([])
            head = 0
            for capacity, heads in itertools.groupby(capacities):
                span = Span(slice(head, head + len(list(heads))), capacity, start)
                spans[-1].append(span)
                head, start = span.heads.stop, span.stop
        return spans

    @cached_property
    def widths(self) -> list[int]:
        """For each layer, the slots of its roomiest head."""
        return self.capacity.amax(1).tolist()

    @cached_property
    def _bounds(self) -> list[int]:
        return [*self.starts[:, 0].tolist(), self.rows]

    def layer_rows(self, layer: int) -> slice:
        return slice(self._bounds[layer], self._bounds[layer + 1])

    def blocks(self, layer: int, device: torch.device) -> list[tuple[slice, int]]:
        """The heads that attend in one product, with their slots.

        On a GPU a launch costs more than padding does, so there all heads of a layer go together.
        """
        if self.is_padded(layer, device):
            return [(slice(None), self.widths[layer])]
        return [(span.heads, span.capacity) for span in self.spans[layer]]

    def is_padded(self, layer: int, device: torch.device) -> bool:
        return device.type != "cpu" and len(self.spans[layer]) > 1

    def free_positions(self) -> Tensor:
        """[layer, kv_head, slot]: the table of positions of an empty cache."""
        slots = torch.arange(int(self.capacity.max()))
        return torch.where(slots < self.capacity[..., None], FREE, ABSENT).int()

    def rows_in(self, larger: "Layout") -> Tensor:
        """For each row, the row of the same slot in a layout where no head has less room."""
        shifts = (larger.starts - self.starts).flatten()
        return torch.arange(self.rows) + shifts.repeat_interleave(self.capacity.flatten())
