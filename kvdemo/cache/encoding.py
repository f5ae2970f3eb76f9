"""How a cache encodes its entries, and the size that follows. An entry is one token's key and value in one KV head.

Sizes are counted so that every machine and every lane can be compared: an unquantised number is 16 bits, scales, biases
and residuals count, and room that is only reserved does not.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from kvdemo.cache.formats import mixed_bits
from kvdemo.cache.formats.base import NUMBER_BYTES, Counts, Format
from kvdemo.cache.formats.kivi import GROUP
from kvdemo.cache.formats.mixed_bits import MixedBits
from kvdemo.cache.formats.rotation import Hadamard
from kvdemo.schema.registry import named_formats
from kvdemo.schema.spec import ModelSpec
from kvdemo.schema.storage import UNQUANTISED, Storage

HeldFrom = Callable[[int], Counts]  # a position → how many entries each head holds from there on


def vectors_bytes(format: Format, head_dim: int, held: Counts, residual: Counts, **extras: int) -> int:
    """Of the keys, or the values, of heads that hold `held` entries, `residual` of them unquantised."""
    return format.nbytes(held - residual, head_dim, **extras) + Format().nbytes(residual, head_dim)


def _formats(name: str, bits: int) -> tuple[Format, Format]:
    """For keys and for values."""
    return (Format(), Format()) if name == UNQUANTISED else named_formats()[name].formats(bits)


def _rotating(format: Format, rotate: bool | None) -> Format:
    """A format that is told to rotate does so at any width."""
    if rotate is None or format == Format():
        return format
    rotation = replace(format.rotation, least=2) if isinstance(format.rotation, Hadamard) else format.rotation
    return replace(format, rotation=(rotation or Hadamard()) if rotate else None)


@dataclass(frozen=True)
class Encoding:
    keys: Format = Format()
    values: Format = Format()
    biased: bool = False  # each entry also has a bias on its attention logit
    key_ratio: float = 0.0  # the share of the keys' channels that the context's entries lack; the allocator sets it

    @classmethod
    def of(cls, storage: Storage, biased: bool = False) -> "Encoding":
        keys, values = _formats(storage.keys, storage.bits or 0)[0], _formats(storage.values, storage.bits or 0)[1]
        return cls(_rotating(keys, storage.rotate), _rotating(values, storage.rotate), biased)

    @property
    def quantised(self) -> bool:
        return (self.keys, self.values) != (Format(), Format())

    @property
    def has_mixed_bits(self) -> bool:
        return isinstance(self.keys, MixedBits)

    @property
    def for_more_entries(self) -> "Encoding":
        """To count the bytes of entries that join a cache, whose heads have paid for their centres already."""
        return replace(self, keys=replace(self.keys, centred=False)) if isinstance(self.keys, MixedBits) else self

    def fresh_planes(self, entries: int) -> int:
        """What so many entries take before they are compacted, on one side."""
        return entries * mixed_bits.MOST_BITS * self.has_mixed_bits

    def key_channels(self, head_dim: int) -> int:
        """How many of `head_dim` the context's keys have."""
        return max(1, head_dim - int(round(head_dim * self.key_ratio, 6)))

    def longest_pass(self, seen: int) -> int | None:
        """How many tokens may follow `seen` in one pass, if that is limited. A residual holds one group."""
        return GROUP - seen % GROUP if self.keys.residual or self.values.residual else None

    def nbytes(self, spec: ModelSpec, held_from: HeldFrom, seen: int, planes: Counts | None = None) -> int:
        """Of a cache that has just been built after `seen` tokens. For mixed bits, `planes` is each head's sum."""
        held = held_from(0)
        keys, values = (
            held_from(format.residual_start(seen)) if format.residual else 0 * held
            for format in (self.keys, self.values)
        )
        total = (int(held.sum()) * self.biased + spec.state_numbers) * NUMBER_BYTES
        for group in spec.groups:
            layers = list(group.layers)
            more = {"planes": int(planes[layers].sum())} if planes is not None and self.has_mixed_bits else {}
            head_dim = self.key_channels(group.spec.key_width)
            total += vectors_bytes(self.keys, head_dim, held[layers], keys[layers], **more)
            if not group.spec.latent:
                total += vectors_bytes(self.values, group.spec.value_width, held[layers], values[layers], **more)
        return total


MIXED_BITS = Encoding(mixed_bits.KEYS, mixed_bits.VALUES)
