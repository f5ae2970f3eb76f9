"""How a lane stores its entries, by name. cache/encoding.py turns the names into formats."""

from dataclasses import dataclass

from kvdemo.errors import RequestError

UNQUANTISED = "f16"
FORMATS = (UNQUANTISED, "q8_0", "q4_0", "fp8", "turboquant", "kivi")
BITS = {"kivi": (2, 4, 8), "turboquant": (1, 2, 3, 4)}  # of the formats that take the option
DEFAULT_BITS = 4


@dataclass(frozen=True)
class Storage:
    keys: str = UNQUANTISED
    values: str = UNQUANTISED
    bits: int | None = None  # None if neither format takes it
    rotate: bool | None = None  # None leaves it to each format

    @classmethod
    def of(
        cls, own: str | None, keys: str | None, values: str | None, bits: int | None, rotate: bool | None
    ) -> "Storage":
        """From a lane's options. `own` is the format of a strategy that is one."""
        default = own or ("kivi" if bits else UNQUANTISED)
        keys, values = keys or default, values or default
        allowed = [BITS[name] for name in (keys, values) if name in BITS]
        if bits and not allowed and not own:
            raise RequestError(f"bits has no effect with {keys} keys and {values} values. Leave it out.")
        if rotate and keys == values == UNQUANTISED:
            raise RequestError("rotate has no effect on unquantised entries. Give keys or values a format.")
        for choices in allowed:
            if bits and bits not in choices:
                raise RequestError(f"bits must be one of {', '.join(map(str, choices))}, not {bits}.")
        return cls(keys, values, (bits or DEFAULT_BITS) if allowed else None, rotate)

    @property
    def quantised(self) -> bool:
        return (self.keys, self.values) != (UNQUANTISED, UNQUANTISED)

    def __str__(self) -> str:
        """Such as "q8_0 keys and q4_0 values". KIVI's formats are only their bits, as the option is."""
        if self.keys == self.values:
            text = f"{self.bits} bits" if self.keys == "kivi" else self._name(self.keys)
        else:
            text = f"{self._name(self.keys)} keys and {self._name(self.values)} values"
        return text + {None: "", True: ", rotated", False: ", not rotated"}[self.rotate]

    def _name(self, format: str) -> str:
        return f"{self.bits}-bit {format}" if format in BITS else format
