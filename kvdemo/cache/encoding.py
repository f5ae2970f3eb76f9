"""How a cache encodes its entries, and the size that follows. An entry is one token's key and value in one KV head.

Sizes are counted so that every machine and every lane can be compared: an unquantised number is 16 bits, scales, biases
and residuals count, and room that is only reserved does not.
"""

from collections.abc import Callable
from dataclasses import dataclass

from kvdemo.cache.formats.base import NUMBER_BYTES, Counts, Format
from kvdemo.cache.formats.kivi import GROUP, KiviKeys, KiviValues
from kvdemo.schema.spec import ModelSpec

HeldFrom = Callable[[int], Counts]  # a position → how many entries each head holds from there on


def vectors_bytes(format: Format, width: int, held: Counts, residual: Counts, **extras: int) -> int:
    """Of the keys, or the values, of heads that hold `held` entries, `residual` of them unquantised."""
    return format.nbytes(held - residual, width, **extras) + Format().nbytes(residual, width)


@dataclass(frozen=True)
class Encoding:
    keys: Format = Format()
    values: Format = Format()
    biased: bool = False  # each entry also has a bias on its attention logit

    @classmethod
    def of_bits(cls, bits: int | None, biased: bool = False) -> "Encoding":
        """What a lane's option `bits` means."""
        return cls(KiviKeys(bits), KiviValues(bits), biased) if bits else cls(biased=biased)

    @property
    def quantised(self) -> bool:
        return (self.keys, self.values) != (Format(), Format())

    def longest_pass(self, seen: int) -> int | None:
        """How many tokens may follow `seen` in one pass, if that is limited. A residual holds one group."""
        return GROUP - seen % GROUP if self.quantised else None

    def nbytes(self, spec: ModelSpec, held_from: HeldFrom, seen: int) -> int:
        """Of a cache that has just been built after `seen` tokens."""
        held = held_from(0)
        keys, values = (held_from(format.residual_start(seen)) for format in (self.keys, self.values))
        total = (int(held.sum()) * self.biased + spec.state_numbers) * NUMBER_BYTES
        for group in spec.groups:
            layers = list(group.layers)
            total += vectors_bytes(self.keys, group.spec.key_width, held[layers], keys[layers])
            if not group.spec.latent:
                total += vectors_bytes(self.values, group.spec.value_width, held[layers], values[layers])
        return total

    def size(self, spec: ModelSpec, held_from: HeldFrom, seen: int) -> float:
        """`nbytes` as a share of the unpruned cache's."""
        full = spec.cache_bytes(seen, NUMBER_BYTES)
        return self.nbytes(spec, held_from, seen) / full if full else 1.0
