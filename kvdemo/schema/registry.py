"""What a strategy is, and all that are known by name."""

import dataclasses
import functools
import importlib
import inspect
import re
from collections.abc import Hashable, Mapping
from typing import Any, ClassVar, TypeVar, cast, dataclass_transform

from pydantic import field_validator

from kvdemo.errors import RequestError, brief, unknown
from kvdemo.schema.plugins import is_plugin, load_plugins
from kvdemo.schema.storage import UNQUANTISED, Storage
from kvdemo.validation import Record, choices_of, option, record

STORAGE_OPTIONS = ("keys", "values", "rotate")
FULL = "full"


def _frozen(option: Any) -> Any:
    """Strategies and analyses are memoised by their options, so those must be hashable."""
    return tuple(option) if isinstance(option, list) else option


@record(kw_only=True, noun="option")
class Strategy(Record):
    """Its fields are its options, and its method `recipe` says what it does.

    With a class method `formats(bits)`, which gives one for keys and one for values, its name is also a format's.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    paper: ClassVar[str] = ""
    summary: ClassVar[str] = ""
    idea: ClassVar[str] = "Others"  # the heading under which menus list it
    default_size: ClassVar[float | None] = None  # of a strategy that works to a size; its ratio is then of the memory
    takes_budget: ClassVar[bool] = True  # whether entries per head can stand in for its ratio
    amount_options: ClassVar[tuple[str, ...]] = ()  # those that, if given, decide what stays in place of the ratio

    keys: str | None = option(None, "The format of the keys")
    values: str | None = option(None, "The format of the values")
    rotate: bool | None = option(
        None, "Rotate before quantising; by default as the format's engine does", choices=(True, False)
    )

    @field_validator("*", mode="before")
    @classmethod
    def _freeze_lists(cls, value: Any) -> Any:
        return _frozen(value)

    def __post_init__(self) -> None:
        """Override it to check what a type and a range cannot say."""

    @classmethod
    def is_named(cls, name: str) -> bool:
        """Case, spaces and hyphens do not matter."""
        return _key(name) == _key(cls.name)

    @classmethod
    def choices(cls) -> dict[str, list[Any]]:
        """The values of those options that name other strategies."""
        return {side: [UNQUANTISED, *named_formats()] for side in ("keys", "values") if _inherits(cls, side)}

    @property
    def own_format(self) -> str | None:
        return self.name if _is_format(type(self)) else None

    @property
    def follows_ratio(self) -> bool:
        """Whether the lane's ratio or budget decides what stays."""
        return False

    @property
    def chooses_bits(self) -> bool:
        """Whether it quantises the context in a way of its own."""
        return False

    @property
    def storage_options(self) -> list[str]:
        """A plug-in that declares an option under one of these names keeps its own meaning of it."""
        return [name for name in (*STORAGE_OPTIONS, "bits") if _inherits(type(self), name)]

    @property
    def storage(self) -> Storage:
        given = {name: getattr(self, name) for name in self.storage_options}
        keys, values = (given.get(side) or self.own_format or UNQUANTISED for side in ("keys", "values"))
        bits = getattr(self, "bits", None) if self.own_format else given.get("bits")
        return _storage(keys, values, bits, given.get("rotate"), bits_are_given=not self.own_format)


@record(kw_only=True, noun="option")
class Evicting(Strategy):
    """Removes entries from the context. Without a `recipe`, each head keeps its best `score`s."""

    lends_scores: ClassVar[bool] = True  # whether another strategy's option `scorer` can name it

    bits: int | None = option(
        None, "Bits per number, for keys or values in kivi or turboquant", choices=(1, 2, 3, 4, 8)
    )

    @property
    def follows_ratio(self) -> bool:
        return all(getattr(self, name) is None for name in self.amount_options)

    def score(self, layer: Any) -> Any:
        """Scores for a kvdemo.Layer: [kv_head, n], or [n] for all heads alike. Higher stays longer."""
        return layer.positions


S = TypeVar("S", bound=Strategy)

_registry: dict[str, type[Strategy]] = {}


def _key(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


@dataclass_transform(kw_only_default=True, frozen_default=True)
def register(cls: type[S]) -> type[S]:
    """Make a Strategy subclass a checked, frozen dataclass, and offer it under its `name`."""
    if is_plugin(cls):
        importlib.import_module("kvdemo.strategies")
    taken = _registry.get(_key(cls.name))
    if taken and (taken.__module__, taken.__qualname__) != (cls.__module__, cls.__qualname__):
        raise RequestError(f"A strategy named {cls.name!r} already exists. Choose another name.")
    if "title" not in vars(cls):
        cls.title = cls.name
    _registry[_key(cls.name)] = cls = record(kw_only=True, noun="option")(cls)
    return cls


def available() -> dict[str, type[Strategy]]:
    """Every strategy. The built-in ones register themselves as plug-ins do, so they are loaded when first wanted."""
    importlib.import_module("kvdemo.strategies")
    load_plugins()
    return {cls.name: cls for cls in sorted(_registry.values(), key=lambda cls: (is_plugin(cls), cls.name != FULL))}


def find(name: str) -> type[Strategy] | None:
    if _key(name) not in _registry:
        importlib.import_module("kvdemo.strategies")
    if _key(name) not in _registry:
        load_plugins()
    return _registry.get(_key(name))


def create(name: str, options: Mapping[str, Any]) -> Strategy:
    if not (cls := find(name)):
        raise unknown("strategy", name, available())
    given: dict[str, Any] = {str(key): _frozen(value) for key, value in options.items()}
    try:
        hash(tuple(given.values()))
    except TypeError:
        strategy = cls(**given)
    else:
        strategy = _made_once(cast(Hashable, cls), **given)
    _ = strategy.storage  # refuses formats and bits that do not go together
    return strategy


@functools.lru_cache(maxsize=256, typed=True)
def _made_once(cls: type[Strategy], /, **options: Any) -> Strategy:
    """A lane asks for its strategy often, and a plug-in's may be slow to make."""
    return cls(**options)


def named_formats() -> dict[str, Any]:
    """The strategies whose names `keys` and `values` can take."""
    return {name: cls for name, cls in available().items() if _is_format(cls)}


def bits_option(cls: type[Strategy]) -> dataclasses.Field[int] | None:
    return vars(cls)["__dataclass_fields__"].get("bits")


def _is_format(cls: type[Strategy]) -> bool:
    return inspect.ismethod(getattr(cls, "formats", None))


def _inherits(cls: type[Strategy], name: str) -> bool:
    return vars(cls)["__dataclass_fields__"].get(name) is vars(Evicting)["__dataclass_fields__"][name]


def _storage(keys: str, values: str, bits: int | None, rotate: bool | None, bits_are_given: bool) -> Storage:
    found = {name: find(name) for name in (keys, values) if name != UNQUANTISED}
    formats, takers = {name: cls for name, cls in found.items() if cls and cls.name == name and _is_format(cls)}, {}
    for side, name in (("keys", keys), ("values", values)):
        if name != UNQUANTISED and name not in formats:
            names = ", ".join([UNQUANTISED, *named_formats()])
            raise RequestError(f"{side} must be one of {names}, not {brief(name)}.")
        if name in formats and (field := bits_option(formats[name])):
            takers[name], allowed = field.default, choices_of(field)
            if bits and allowed and bits not in allowed:
                raise RequestError(f"bits must be one of {', '.join(map(str, allowed))}, not {bits}.")
    if bits and not takers and bits_are_given:
        raise RequestError(
            f"bits has no effect with {keys} keys and {values} values. Leave it out, or set keys and values to kivi."
        )
    if rotate and not formats:
        raise RequestError("rotate has no effect on unquantised entries. Give keys or values a format.")
    default: Any = next(iter(takers.values()), None)
    return Storage(keys, values, (bits or default) if takers else None, rotate, frozenset(takers))
