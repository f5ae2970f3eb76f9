"""Where a lane's memory goes: the bits of its entries, and the bytes of its text. It is all counted on the host."""

import numpy as np
from numpy.typing import NDArray

from kvdemo.cache.encoding import Encoding
from kvdemo.cache.formats.base import NUMBER_BYTES, Counts, Format
from kvdemo.cache.formats.mixed_bits import MixedBits
from kvdemo.schema.events import EntryBits
from kvdemo.schema.spec import Mask, ModelSpec

WIDE = 256  # numbers in a vector whose scales cost less than one bit a number


def number_bits(format: Format) -> int:
    """The bits of each number's code, without the scales. With mixed bits, those of a new entry."""
    bits = MixedBits.bits[-1] if isinstance(format, MixedBits) else getattr(format, "bits", None)
    return bits if isinstance(bits, int) else max(1, 8 * format.nbytes(np.ones((1, 1), np.int64), WIDE) // WIDE)


class Footprint:
    """Follows one lane through its answer. `text` is the positions that the lane's size is about."""

    def __init__(self, spec: ModelSpec, text: slice, end: int) -> None:
        self._spec, self._text, self._end = spec, text, end
        self._held: Mask = np.zeros(0, bool)
        self._own: NDArray[np.uint8] | None = None  # [layer, kv_head, position], with mixed bits
        self._unrounded: tuple[int | None, ...] | None = None
        self.full_text_bytes = spec.cache_bytes(text.stop - text.start, NUMBER_BYTES)
        self.text_bytes = 0

    def update(
        self, encoding: Encoding, seen: int, held: Mask | None = None, own: NDArray[np.uint8] | None = None
    ) -> EntryBits | None:
        """Count `text_bytes` again, and return the entries' bits if they have changed.

        The mask `held` and the entries' `own` bits are [layer, kv_head, seen]. They are None while they stay the same.
        """
        formats = (encoding.keys, encoding.keys if self._spec.layers[0].latent else encoding.values)
        unrounded = tuple(format.residual_start(seen) if format.residual else None for format in formats)
        moved, self._unrounded = unrounded != self._unrounded, unrounded
        if held is None and not moved:
            return None
        self._held = self._held if held is None else held
        keys, values = map(number_bits, formats)
        rounded_anew = own is not None and self._take(own, keys)
        self.text_bytes = self._count(encoding, seen)
        if not (encoding.quantised and (moved or rounded_anew)):
            return None
        unrounded_keys, unrounded_values = unrounded
        return EntryBits(keys, values, unrounded_keys, unrounded_values, None if own is None else own[self._held])

    def _take(self, own: NDArray[np.uint8], usual: int) -> bool:
        """Whether an entry that is held has other bits than before. Positions still to come will have the `usual`."""
        before, self._own = self._own, np.full((*own.shape[:2], self._end), usual, np.uint8)
        self._own[..., : own.shape[2]] = own
        return before is None or bool(((before[..., : own.shape[2]] != own) & self._held).any())

    def _count(self, encoding: Encoding, seen: int) -> int:
        """As a lane's `size` is counted."""
        text = self._text

        def held_from(first: int) -> Counts:
            return self._held[..., max(first, text.start) : text.stop].sum(2)

        planes = None if self._own is None else self._own[..., text].sum(2, dtype=np.int64)
        return encoding.nbytes(self._spec, held_from, seen, planes)
