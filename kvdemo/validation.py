"""pydantic's checks, with its errors worded for the user. Requests, reports and strategy options all use them."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, TypeVar, dataclass_transform

import pydantic
from pydantic import BeforeValidator, ConfigDict, TypeAdapter, ValidationError, ValidationInfo, field_validator
from pydantic.alias_generators import to_snake
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from kvdemo.errors import RequestError, brief, unknown
from kvdemo.limits import MAX_RATIO

T = TypeVar("T")

# By the first word of pydantic's error type.
_EXPECTED = {
    "int": "a whole number",
    "float": "a number",
    "finite": "a number",
    "bool": "true or false",
    "string": "text",
    "list": "a list",
    "tuple": "a list",
    "dict": "an object",
    "dataclass": "an object",
}
_BOUNDS = {"greater_than_equal": ("ge", "at least"), "less_than_equal": ("le", "at most")}
_STRICT = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True)


def option(
    default: T,
    help: str = "",
    *,
    low: float | None = None,
    high: float | None = None,
    choices: tuple[object, ...] | None = None,
) -> T:
    """Declare a field with a default, a line of help and its allowed values."""
    rules = {"description": help, "ge": low, "le": high, "json_schema_extra": choices and {"enum": list(choices)}}
    return dataclasses.field(default=default, metadata={key: rule for key, rule in rules.items() if rule is not None})


def choices_of(field: dataclasses.Field[Any]) -> list[Any]:
    return field.metadata.get("json_schema_extra", {}).get("enum", [])


def _whole(value: Any) -> Any:
    """Some writers of JSON give 3 as 3.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def as_list(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


Whole = Annotated[int, BeforeValidator(_whole)]
Ids = Annotated[list[Whole], BeforeValidator(as_list)]


class Record:
    """The base of every class that is decorated with `record`."""

    @field_validator("*", mode="before")
    @classmethod
    def _read_whole_numbers(cls, value: Any) -> Any:
        return _whole(value)

    @field_validator("*")
    @classmethod
    def _check_choices(cls, value: Any, info: ValidationInfo) -> Any:
        choices = choices_of(vars(cls)["__dataclass_fields__"][info.field_name])
        if choices and value is not None and value not in choices:
            raise RequestError(f"{info.field_name} must be one of {', '.join(map(str, choices))}, not {brief(value)}.")
        return value


@dataclass_transform(frozen_default=True)
def record(*, kw_only: bool = False, noun: str = "field", owner: str = "") -> Callable[[type[T]], type[T]]:
    """Make a frozen dataclass that checks its fields when it is built, and raises RequestError.

    A refusal speaks of the `owner`, by default the class's name, and calls a field a `noun`.
    """

    def decorate(cls: type[T]) -> type[T]:
        checked: Any = pydantic.dataclasses.dataclass(cls, frozen=True, kw_only=kw_only, config=_STRICT)
        validate, names = checked.__init__, [field.name for field in dataclasses.fields(checked)]
        spoken_of = owner or to_snake(cls.__name__).replace("_", " ")

        @functools.wraps(validate)
        def init(self: Any, /, *positional: Any, **named: Any) -> None:
            try:
                validate(self, *positional, **named)
            except ValidationError as error:
                raise worded(error, getattr(cls, "name", spoken_of), names, noun) from None

        checked.__init__ = init
        return checked

    return decorate


def build(cls: type[T], data: Any, name: str) -> T:
    """Make a record from a JSON object."""
    if not isinstance(data, Mapping):
        raise RequestError(f"{name} must be an object, not {brief(data)}.")
    return cls(**{str(key): value for key, value in data.items()})


def convert(value: Any, kind: Any, name: str, *, strict: bool = True) -> Any:
    """Return `value` as the annotated `kind`, or refuse it by `name`. Dataclasses are built only without `strict`."""
    try:
        return _adapter(kind).validate_python(value, strict=strict)
    except ValidationError as error:
        raise worded(error, name) from None


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(
        kind,
        config=None
        if dataclasses.is_dataclass(kind) or hasattr(kind, "__total__")
        else ConfigDict(allow_inf_nan=False),
    )


def worded(error: ValidationError, owner: str, names: Iterable[str] = (), noun: str = "field") -> RequestError:
    """The most telling of pydantic's errors about `owner`, as a sentence. `names` are a record's fields, in order."""
    # An unknown key explains a missing one, and the deepest error of a union is in the member that was meant.
    first = max(error.errors(), key=lambda one: (one["type"] == "unexpected_keyword_argument", len(one["loc"])))
    kind, given, context = first["type"], first["input"], first.get("ctx", {})
    if isinstance(cause := context.get("error"), RequestError):
        return cause
    fields, path = list(names), list(first["loc"])
    if fields and path and isinstance(path[0], int) and path[0] < len(fields):  # a positional argument
        path[0] = fields[path[0]]
    if kind == "unexpected_keyword_argument":
        if fields:
            return unknown(f"{owner} {noun}", path[-1], fields)
        return RequestError(f"{_place(owner, path[:-1])} has the unknown {noun} {brief(path[-1])}.")
    if kind == "missing":
        return RequestError(f"{_place(owner, path[:-1])} needs the {noun} {path[-1]!r}.")
    # Past a record's field, words in the path name the members of a union.
    place = _place(str(path[0]), [s for s in path[1:] if isinstance(s, int)]) if fields else _place(owner, path)
    if kind in _BOUNDS:
        key, words = _BOUNDS[kind]
        shown = f"{given:,}" if abs(given) < 1e18 else brief(given)
        return RequestError(f"{place} must be {words} {_whole(context[key]):,}, not {shown}.")
    if expected := _EXPECTED.get(kind.partition("_")[0]):
        return RequestError(f"{place} must be {expected}, not {brief(given)}.")
    return RequestError(f"{place} cannot be {brief(given)}. {first['msg']}.")


def _place(start: str, path: Iterable[str | int]) -> str:
    return start + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)


class _AnyTypeSchema(GenerateJsonSchema):
    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> JsonSchemaValue:
        return {}  # a plug-in's option may be of a type that JSON lacks


def controls(cls: type) -> list[dict[str, Any]]:
    """Each field of a record as the page needs it to draw and check a control, read from the JSON schema."""
    kinds = {"integer": "int", "number": "float", "boolean": "bool", "array": "budgets"}
    described = []
    for name, whole in TypeAdapter(cls).json_schema(schema_generator=_AnyTypeSchema)["properties"].items():
        schema = whole.get("anyOf", [{}])[0] | whole
        described.append(
            {
                "name": name,
                "type": kinds.get(schema.get("type"), "str"),
                "default": schema.get("default"),
                "help": schema.get("description", ""),
                "low": schema.get("minimum"),
                "high": schema.get("maximum"),
                "choices": schema.get("enum"),
            }
        )
    return described


def plain(value: Any) -> Any:
    """Turn dataclasses into JSON-ready dicts, without copying lists of numbers: a mask holds millions."""
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, list) and value and dataclasses.is_dataclass(value[0]):
        return [plain(item) for item in value]
    return value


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


def parse_size(value: Any) -> float:
    """Read a share of the full 16-bit cache from `0.25`, `"0.25"`, `"25%"` or `"1/4"`."""
    text = value.strip() if isinstance(value, str) else ""
    if isinstance(value, str):
        numerator, _, denominator = (text[:-1] + "/100" if text.endswith("%") else text).partition("/")
        try:
            value = float(numerator) / float(denominator or 1)
        except (ValueError, ZeroDivisionError):
            raise RequestError(f"size must be a number such as 0.25, 25% or 1/4, not {brief(value)}.") from None
    size: float = convert(value, float, "size")
    if 0 < size <= 1:
        return size
    bare = 1 < size <= 100 and not set(text) & set("%/")
    hint = f" For {size:g} percent, write {size / 100:g} or {size:g}%." if bare else ""
    raise RequestError(f"size is a share of the full cache, and must be above 0 and at most 1, not {size:g}.{hint}")


Ratio = Annotated[float, BeforeValidator(parse_ratio)]
