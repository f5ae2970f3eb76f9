"""How a cache encodes its entries, and the size that follows. An entry is one token's key and value in one KV head.

Sizes are counted so that every machine and every lane can be compared: an unquantised number is 16 bits, scales, biases
and residuals count, and room that is only reserved does not.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from kvdemo.cache.formats import ggml, mixed_bits
from kvdemo.cache.formats.base import NUMBER_BYTES, Counts, Format
from kvdemo.cache.formats.fp8 import FP8
from kvdemo.cache.formats.kivi import GROUP, KiviKeys, KiviValues
from kvdemo.cache.formats.mixed_bits import MixedBits
from kvdemo.cache.formats.rotation import Hadamard, RandomRotation
from kvdemo.cache.formats.turboquant import TurboQuant
from kvdemo.schema.spec import ModelSpec
from kvdemo.schema.storage import Storage

HeldFrom = Callable[[int], Counts]  # a position → how many entries each head holds from there on


def vectors_bytes(format: Format, width: int, held: Counts, residual: Counts, **extras: int) -> int:
    """Of the keys, or the values, of heads that hold `held` entries, `residual` of them unquantised."""
    return format.nbytes(held - residual, width, **extras) + Format().nbytes(residual, width)


def _formats(name: str, bits: int) -> tuple[Format, Format]:
    """For keys and for values, each rotated as its own engine or paper has it."""
    match name:
        case "q8_0" | "q4_0":
            blocks = ggml.Q8 if name == "q8_0" else ggml.Q4
            return blocks(rotation=ggml.KEY_ROTATION), blocks(rotation=ggml.VALUE_ROTATION)
        case "fp8":
            return FP8(), FP8()
        case "turboquant":
            return TurboQuant(bits, rotation=RandomRotation()), TurboQuant(bits, rotation=RandomRotation())
        case "kivi":
            return KiviKeys(bits), KiviValues(bits)
    return Format(), Format()


def _rotating(format: Format, rotate: bool | None) -> Format:
    """A format that is told to rotate does so at any width."""
    if rotate is None or format == Format():
        return format
    own = replace(format.rotation, least=2) if isinstance(format.rotation, Hadamard) else format.rotation
    return replace(format, rotation=(own or Hadamard()) if rotate else None)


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

    def key_channels(self, width: int) -> int:
        """How many of `width` the context's keys have."""
        return max(1, width - int(round(width * self.key_ratio, 6)))

    def longest_pass(self, seen: int) -> int | None:
        """How many tokens may follow `seen` in one pass, if that is limited. A residual holds one group."""
        return GROUP - seen % GROUP if self.keys.residual or self.values.residual else None

    def nbytes(self, spec: ModelSpec, held_from: HeldFrom, seen: int, planes: Counts | None = None) -> int:
        """Of a cache that has just been built after `seen` tokens. For mixed bits, `planes` is each head's sum."""
        held = held_from(0)
        keys, values = (held_from(format.residual_start(seen)) for format in (self.keys, self.values))
        total = (int(held.sum()) * self.biased + spec.state_numbers) * NUMBER_BYTES
        for group in spec.groups:
            layers = list(group.layers)
            more = {"planes": int(planes[layers].sum())} if planes is not None and self.has_mixed_bits else {}
            width = self.key_channels(group.spec.key_width)
            total += vectors_bytes(self.keys, width, held[layers], keys[layers], **more)
            if not group.spec.latent:
                total += vectors_bytes(self.values, group.spec.value_width, held[layers], values[layers], **more)
        return total

    def size(self, spec: ModelSpec, held_from: HeldFrom, seen: int, planes: Counts | None = None) -> float:
        """`nbytes` as a share of the unpruned cache's."""
        full = spec.cache_bytes(seen, NUMBER_BYTES)
        return self.nbytes(spec, held_from, seen, planes) / full if full else 1.0


MIXED_BITS = Encoding(mixed_bits.KEYS, mixed_bits.VALUES)
