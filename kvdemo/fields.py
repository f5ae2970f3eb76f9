"""Typed, range-checked dataclass fields: requests, reports and strategy options all use them."""

import dataclasses
import functools
import math
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from kvdemo.errors import RequestError, brief, unknown
from kvdemo.limits import MAX_RATIO

T = TypeVar("T")

_NOUNS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    list: "a list",
    dict: "an object",
}


def option(
    default: T,
    help: str = "",
    *,
    low: float | None = None,
    high: float | None = None,
    choices: tuple[object, ...] | None = None,
) -> T:
    """Declare a field with a default, a line of help and its allowed values."""
    rules = {"help": help, "low": low, "high": high, "choices": choices}
    return dataclasses.field(default=default, metadata=rules)


def _field_types(cls: type) -> dict[str, Any]:
    """Map each of a dataclass's fields to its annotation."""
    hints = typing.get_type_hints(cls)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


# Annotated, because mypy does not take a dataclass's class for hashable.
field_types: Callable[[type], dict[str, Any]] = functools.cache(_field_types)


def without_none(kind: Any) -> Any:
    """Turn `X | None` into `X`."""
    if typing.get_origin(kind) in (types.UnionType, typing.Union):
        return next(arg for arg in typing.get_args(kind) if arg is not type(None))
    return kind


def convert(value: Any, kind: Any, name: str) -> Any:
    """Return `value` as the annotated `kind`, or refuse it by `name`."""
    inner = without_none(kind)
    if inner is Any or (value is None and inner is not kind):
        return value
    if inner is not kind and isinstance(value, list | tuple):  # of `str | list[str] | None`, take the list
        inner = next((member for member in typing.get_args(kind) if typing.get_origin(member) is list), inner)
    origin = typing.get_origin(inner) or inner
    if dataclasses.is_dataclass(origin) and isinstance(origin, type):
        return value if isinstance(value, origin) else build(origin, value, name)
    if origin in (list, tuple) and isinstance(value, list | tuple):
        item = typing.get_args(inner)[0]
        if item is int and set(map(type, value)) <= {int}:  # masks hold millions of these
            return origin(value)
        return origin(convert(entry, item, f"{name}[{i}]") for i, entry in enumerate(value))
    if origin in (int, float):
        if type(value) is int and abs(value) < 2**64:
            return origin(value)
        if isinstance(value, float) and math.isfinite(value) and (origin is float or value.is_integer()):
            return origin(value)
    elif isinstance(value, origin):
        return value
    raise RequestError(f"{name} must be {_NOUNS.get(origin, 'a list')}, not {brief(value)}.")


def check(record: Any) -> None:
    """Convert and range-check every field of a dataclass instance, in place."""
    kinds = field_types(type(record))
    for field in dataclasses.fields(record):
        value = convert(getattr(record, field.name), kinds[field.name], field.name)
        object.__setattr__(record, field.name, value)
        if value is None:
            continue
        low, high, choices = (field.metadata.get(rule) for rule in ("low", "high", "choices"))
        if choices is not None and value not in choices:
            raise RequestError(f"{field.name} must be one of {', '.join(map(str, choices))}, not {brief(value)}.")
        if low is not None and value < low:
            raise RequestError(f"{field.name} must be at least {low:,}, not {value:,}.")
        if high is not None and value > high:
            raise RequestError(f"{field.name} must be at most {high:,}, not {value:,}.")


def build(cls: type[T], data: Any, name: str, *, noun: str = "field") -> T:
    """Make a dataclass from a JSON object, refusing unknown and missing keys."""
    if not isinstance(data, Mapping):
        raise RequestError(f"{name} must be an object, not {brief(data)}.")
    for key in data:
        if key not in field_types(cls):
            raise unknown(f"{name} {noun}", key, field_types(cls))
    for field in dataclasses.fields(cls):  # type: ignore[arg-type]
        required = field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
        if required and field.name not in data:
            raise RequestError(f"{name} needs the {noun} {field.name!r}.")
    return cls(**data)


def plain(record: Any) -> Any:
    """Turn dataclasses into JSON-ready dicts, without copying lists of numbers."""
    if dataclasses.is_dataclass(record):
        return {field.name: plain(getattr(record, field.name)) for field in dataclasses.fields(record)}
    if isinstance(record, list) and record and dataclasses.is_dataclass(record[0]):
        return [plain(item) for item in record]
    return record


def parse_ratio(value: Any) -> float:
    """Read the share removed from `0.5`, `"0.5"` or `"50%"`."""
    percent = isinstance(value, str) and value.strip().endswith("%")
    if isinstance(value, str):
        try:
            value = float(value.strip().removesuffix("%")) / (100 if percent else 1)
        except ValueError:
            raise RequestError(f"ratio must be a number such as 0.5 or 50%, not {brief(value)}.") from None
    ratio: float = convert(value, float, "ratio")
    if 0 <= ratio <= MAX_RATIO:
        return ratio
    hint = f" For {ratio:g} percent, write {ratio / 100:g} or {ratio:g}%." if 1 <= ratio <= 99 and not percent else ""
    raise RequestError(f"ratio is the share removed and must be from 0 to {MAX_RATIO}, not {ratio:g}.{hint}")
