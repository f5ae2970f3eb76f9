"""How large a cache is, counted so that every machine and every lane can be compared.

An unquantised number counts as 16 bits, whatever the machine computes in. Scales and biases count, and room that is
only reserved does not. An entry is one token's key and value in one KV head.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

NUMBER_BYTES = 2
GROUP = 32  # quantised keys share their scales in groups of this many entries

Mask = NDArray[np.bool_]  # [layer, kv_head, position]: the entries that a cache holds


def quantised_below(seen: int) -> int:
    """The first position still in full precision after `seen` tokens."""
    return seen // GROUP * GROUP


def value_group(head_dim: int) -> int:
    """How many channels of a quantised value share one scale."""
    return head_dim if head_dim < GROUP else math.gcd(head_dim, GROUP)


@dataclass(frozen=True)
class Storage:
    """How a lane stores its entries."""

    head_dim: int
    bits: int | None = None
    biased: bool = False  # each entry also has a bias on its attention logit

    def nbytes(self, whole: int, packed: int = 0, key_groups: int = 0) -> int:
        """Bytes of `whole` unquantised entries and `packed` quantised ones, whose keys form `key_groups` groups."""
        scale_and_minimum = 2 * NUMBER_BYTES
        codes = 2 * math.ceil(self.head_dim * (self.bits or 0) / 8)
        value_scales = self.head_dim // value_group(self.head_dim) * scale_and_minimum
        return (
            whole * 2 * self.head_dim * NUMBER_BYTES
            + packed * (codes + value_scales)
            + key_groups * self.head_dim * scale_and_minimum
            + (whole + packed) * self.biased * NUMBER_BYTES
        )

    def boundary(self, seen: int) -> int:
        """After `seen` tokens, the entries before this position are quantised."""
        return quantised_below(seen) if self.bits else 0

    def size(self, counts: NDArray[np.int64], whole: NDArray[np.int64], tokens: int) -> float:
        """The share of an unpruned context of `tokens` that heads take which keep `counts` [layer, kv_head] entries.

        `whole` [layer, kv_head] of them are unquantised.
        """
        if not tokens:
            return 1.0
        packed = counts - whole
        compressed = self.nbytes(int(whole.sum()), int(packed.sum()), _groups(packed))
        return compressed / Storage(self.head_dim).nbytes(counts.size * tokens)

    def size_of(self, kept: Mask) -> float:
        """The size of a context that was just compressed to the mask `kept`."""
        tokens = kept.shape[2]
        return self.size(kept.sum(2), kept[..., self.boundary(tokens) :].sum(2), tokens)

    def held_bytes(self, built: Mask, held: Mask) -> int:
        """Bytes of a cache that was built with the entries `built`, and has since come to hold `held`.

        A group's key scales stay when some of its entries are evicted, and every head gains a group at each boundary.
        """
        first, last = self.boundary(built.shape[2]), self.boundary(held.shape[2])
        heads = held.shape[0] * held.shape[1]
        key_groups = _groups(built[..., :first].sum(2)) + heads * (last - first) // GROUP
        return self.nbytes(int(held[..., last:].sum()), int(held[..., :last].sum()), key_groups)


def _groups(packed: NDArray[np.int64]) -> int:
    return int(np.ceil(packed / GROUP).sum())
