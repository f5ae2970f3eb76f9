"""The tokens that a cache holds beside its document's share, and never removes."""

from dataclasses import dataclass

from torch import Tensor

from kvdemo.schema.spec import LayerSpec


@dataclass(frozen=True)
class Protected:
    """System prompts. One that was given to `compress` opens the context, and one from a conversation follows it."""

    opening: int = 0  # the first tokens
    start: int = 0  # the positions of a conversation's system prompt
    stop: int = 0

    @property
    def positions(self) -> list[int]:
        return [*range(self.opening), *range(self.start, self.stop)]

    def __len__(self) -> int:
        return self.opening + self.stop - self.start

    def visible(self, layer: LayerSpec, seen: int) -> int:
        """How many of them the layer's window still reaches after `seen` tokens."""
        first = layer.first_visible(seen)
        return max(0, min(self.opening, seen) - first) + max(0, min(self.stop, seen) - max(self.start, first))

    def covers(self, positions: Tensor) -> Tensor:
        return (positions < self.opening) | ((positions >= self.start) & (positions < self.stop))

    def gaps(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The stretches from `start` to `stop` that are not protected."""
        start = max(start, self.opening)
        return [(a, b) for a, b in ((start, min(stop, self.start)), (max(start, self.stop), stop)) if a < b]
