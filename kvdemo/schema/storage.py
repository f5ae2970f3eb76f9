"""How a lane stores its entries, by name. cache/encoding.py turns the names into formats."""

from dataclasses import dataclass

UNQUANTISED = "f16"


@dataclass(frozen=True)
class Storage:
    keys: str = UNQUANTISED
    values: str = UNQUANTISED
    bits: int | None = None  # None if neither format takes it
    rotate: bool | None = None  # None leaves it to each format
    take_bits: frozenset[str] = frozenset()  # those of the two formats that do

    @property
    def quantised(self) -> bool:
        return (self.keys, self.values) != (UNQUANTISED, UNQUANTISED)

    def __str__(self) -> str:
        """Such as "q8_0 keys and 4-bit kivi values"."""
        keys, values = (f"{self.bits}-bit " * (name in self.take_bits) + name for name in (self.keys, self.values))
        text = keys if keys == values else f"{keys} keys and {values} values"
        return text + {None: "", True: ", rotated", False: ", not rotated"}[self.rotate]
