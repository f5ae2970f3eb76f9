"""What a run emits as it goes. Every record is small and picklable, to cross a ZeroGPU worker's pipe."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvdemo.schema.report import Report


@dataclass
class Progress:
    stage: str
    fraction: float


Notify = Callable[[str, float], object]  # hears each Progress, where there is no stream of events
T = TypeVar("T")


def follow(steps: Generator[Any, None, T], notify: Notify | None) -> T:
    """Do all the steps, and tell `notify` of their progress."""
    while True:
        try:
            event = next(steps)
        except StopIteration as end:
            return end.value
        if notify and isinstance(event, Progress):
            notify(event.stage, event.fraction)


@dataclass
class Preview:
    """A lane's context mask at every slider position: an entry stays when its rank is below its head's count."""

    rank: NDArray[np.uint16]  # [layer, kv_head, context]
    counts: NDArray[np.uint16]  # [percent, layer, kv_head]
    sizes: list[float]  # [percent]
    mean_bits: list[float | None]  # [percent]: of the entries that stay, if each has bits of its own


@dataclass
class EntryBits:
    """The bits that a rounding lane stores for each number of an entry, without the scales."""

    keys: int
    values: int
    # The newest keys and values may wait in 16 bits to be rounded. They do so from these positions on.
    unrounded_keys: int | None
    unrounded_values: int | None
    # If entries differ: the bits of each that is held now, in the order of the flat [layer, kv_head, position] mask.
    # Entries that come later have `keys` and `values`.
    own: NDArray[np.uint8] | None


@dataclass
class LaneStart:
    kept: NDArray[np.bool_]  # [layer, kv_head, context]
    size: float
    preview: Preview | None
    plot: dict[str, Any] | None  # the strategy's own view
    # [layer, context]: of a lane that removes nothing, in 255ths of its entries' length
    error: NDArray[np.uint8] | None
    bits: EntryBits | None  # None if the lane rounds nothing
    full_text_bytes: int  # what `size` is a share of


@dataclass
class Started:
    """The context is read and pruned. Sent only by a run with a tracer."""

    lanes: list[LaneStart]


@dataclass
class LaneFrame:
    """What the page draws for one new token of one lane."""

    flips: NDArray[np.int32]  # entries of the flat [layer, kv_head, position] mask that left or came back
    mean: NDArray[np.uint8]  # [position]: attention, averaged over layers and heads
    peak: NDArray[np.uint8]  # [position]: its maximum over them
    missed: NDArray[np.int32]  # [count, 2]: positions, and the full cache's peak in the heads that lack them here
    detail: NDArray[np.uint8] | None  # [layer, kv_head or 1, position]: peaks, as fine as the tracer has room for
    held_bytes: int
    held_share: float  # of a full cache after as many tokens
    text_bytes: int  # the text's part of `held_bytes`; the rest is the question's, the answer's and a system prompt's
    bits: EntryBits | None  # only when they have changed


@dataclass
class Token:
    """One lane's new token. `text` never holds part of a character."""

    lane: int
    id: int
    text: str
    logprob: float
    kl: float | None
    attention_lost: float | None
    departs: bool  # the first token that the full cache would not have chosen
    cache_bytes: int
    frame: LaneFrame | None = field(default=None, repr=False)


@dataclass
class Step:
    index: int
    tokens: list[Token]  # of the lanes still running
    new_ratio: float | None  # set where a ratio change took effect


@dataclass
class Finished:
    report: Report


Event = Progress | Started | Step | Finished
