"""A strategy as a request names it: a title and options. strategies/presets.py says what each one does."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar, dataclass_transform

from pydantic import field_validator

from kvdemo.errors import RequestError, unknown
from kvdemo.schema.storage import FORMATS, Storage
from kvdemo.validation import Record, build, option, record

STORAGE_OPTIONS = ("keys", "values", "rotate")


@record(kw_only=True, noun="option")
class Strategy(Record):
    """Its fields are its options."""

    name: ClassVar[str]
    title: ClassVar[str]
    paper: ClassVar[str] = ""
    summary: ClassVar[str] = ""
    own_format: ClassVar[str | None] = None  # of a strategy that is a format
    default_size: ClassVar[float | None] = None  # of a strategy that works to a size; its ratio is then of the memory
    takes_budget: ClassVar[bool] = True  # whether entries per head can stand in for its ratio

    keys: str | None = option(None, "The format of the keys", choices=FORMATS)
    values: str | None = option(None, "The format of the values", choices=FORMATS)
    rotate: bool | None = option(
        None, "Rotate before quantising; by default as the format's engine does", choices=(True, False)
    )

    @field_validator("*", mode="before")
    @classmethod
    def _freeze_lists(cls, value: Any) -> Any:
        """Analyses are memoised by their options, so those must be hashable."""
        return tuple(value) if isinstance(value, list) else value

    def __post_init__(self) -> None:
        """Override it to check what a type and a range cannot say."""

    @property
    def follows_ratio(self) -> bool:
        """Whether the lane's ratio or budget decides what stays."""
        return False

    @property
    def storage_bits(self) -> int | None:
        return getattr(self, "bits", None)

    @property
    def chooses_bits(self) -> bool:
        """Whether it quantises the context in a way of its own."""
        return False

    @property
    def storage_options(self) -> list[str]:
        """A plug-in that declares an option under one of these names keeps its own meaning of it."""
        own, inherited = ({field.name: field for field in dataclasses.fields(cls)} for cls in (self, Strategy))
        return [name for name in STORAGE_OPTIONS if own[name] is inherited[name]]

    @property
    def storage(self) -> Storage:
        given = {name: getattr(self, name) for name in self.storage_options}
        keys, values, rotate = map(given.get, STORAGE_OPTIONS)
        return Storage.of(self.own_format, keys, values, self.storage_bits, rotate)


@record(kw_only=True, noun="option")
class Evicting(Strategy):
    """Removes entries from the context. In a plug-in, each head keeps its best `score`s."""

    bits: int | None = option(None, "Also quantise the survivors to this many bits", choices=(1, 2, 3, 4, 8))

    @property
    def follows_ratio(self) -> bool:
        return True

    def score(self, layer: Any) -> Any:
        """A plug-in's scores for a kvdemo.Layer: [kv_head, n], or [n] for all heads alike. Higher stays longer."""
        return layer.positions


S = TypeVar("S", bound=Strategy)

_registry: dict[str, type[Strategy]] = {}


def _key(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


@dataclass_transform(kw_only_default=True, frozen_default=True)
def register(cls: type[S]) -> type[S]:
    """Make a Strategy subclass a checked, frozen dataclass, and offer it under its `name`."""
    taken = _registry.get(_key(cls.name))
    if taken and (taken.__module__, taken.__qualname__) != (cls.__module__, cls.__qualname__):
        raise RequestError(f"A strategy named {cls.name!r} already exists. Choose another name.")
    if "title" not in vars(cls):
        cls.title = cls.name
    _registry[_key(cls.name)] = cls = record(kw_only=True, noun="option")(cls)
    return cls


def registered() -> dict[str, type[Strategy]]:
    """The built-in strategies, and those of the plug-ins that have been loaded."""
    return {cls.name: cls for cls in _registry.values()}


def find(name: str) -> type[Strategy] | None:
    return _registry.get(_key(name))


def create(name: str, options: Mapping[str, Any]) -> Strategy:
    if not (cls := find(name)):
        raise unknown("strategy", name, registered())
    strategy = build(cls, options, cls.name)
    _ = strategy.storage  # refuses formats and bits that do not go together
    return strategy


def is_plugin(cls: type) -> bool:
    return not cls.__module__.startswith("kvdemo.")
