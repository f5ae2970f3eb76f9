"""The request: one validated record that the page, the command line and both APIs run."""

import dataclasses
import os
import warnings
from collections.abc import Mapping
from dataclasses import field
from typing import Annotated, Any, cast

from pydantic import BeforeValidator, ValidationInfo, field_validator

from kvdemo.errors import RequestError, brief
from kvdemo.io.budgets import read_budgets
from kvdemo.io.document import read_document
from kvdemo.io.files import read_bytes
from kvdemo.io.json import read_json
from kvdemo.limits import MAX_CHARACTERS, MAX_LANES, MAX_NEW_TOKENS, MAX_REPORT_BYTES
from kvdemo.schema.lane import Lane, naming_lane
from kvdemo.schema.migrations import read_lane_of_format
from kvdemo.validation import Ids, Ratio, Record, Whole, as_list, build, convert, option, plain, record

FORMAT = 2
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INT8 = "int8"
DTYPES = ("float32", "bfloat16", "float16", INT8)
DEFAULT_STRATEGIES = ("full", "streaming_llm", "snapkv", "prefixkv")


@record()
class RatioChange(Record):
    """From new token `step` on, counted from 0, lanes with a ratio use this one. Those with a size get 1 − ratio."""

    step: int
    ratio: Ratio

    def __post_init__(self) -> None:
        if self.step < 0:
            raise RequestError(f"The step of a ratio change must be at least 0, not {self.step}.")


@record(kw_only=True)
class _Head(Record):
    format: int = FORMAT
    model: str = DEFAULT_MODEL
    dtype: str | None = None

    @field_validator("model", mode="before")
    @classmethod
    def _read_model_path(cls, name: Any) -> Any:
        return _as_text(name)


@record(kw_only=True)
class ContextSpec(Record):
    """The fields of a request that say what to compress."""

    system: str | None = None
    context: str = ""
    context_ids: Ids | None = None
    image: str | None = None

    @field_validator("system", "context", "image", mode="before")
    @classmethod
    def _check_context(cls, text: Any, info: ValidationInfo) -> Any:
        if info.field_name == "context" and isinstance(text, os.PathLike):
            text = _document(text)
        return _as_text(text) if info.field_name == "image" else check_text(text, str(info.field_name))

    def __post_init__(self) -> None:
        if self.system is not None and self.context_ids is not None:
            raise RequestError("system cannot go with context_ids, which replace the chat template. Give a text.")


@record(kw_only=True)
class Query(Record):
    """Those that say what to ask, and how to decode the answer."""

    question: str = ""
    question_ids: Ids | None = None
    answer_prefix: str = ""
    max_new_tokens: int = option(64, low=1, high=MAX_NEW_TOKENS)
    ignore_eos: bool = False
    temperature: float = option(0.0, low=0, high=100)
    top_p: float = option(1.0, low=0, high=1)
    seed: int = option(0, low=0, high=2**63 - 1)
    forced_ids: Ids | None = None

    @field_validator("question", "answer_prefix", mode="before")
    @classmethod
    def _check_question(cls, text: Any, info: ValidationInfo) -> Any:
        return check_text(text, str(info.field_name))

    def __post_init__(self) -> None:
        if self.forced_ids is not None and not 1 <= len(self.forced_ids) <= MAX_NEW_TOKENS:
            raise RequestError(f"forced_ids must hold 1 to {MAX_NEW_TOKENS:,} tokens, not {len(self.forced_ids):,}.")

    @property
    def steps(self) -> int:
        """The most new tokens that a lane can produce."""
        return len(self.forced_ids) if self.forced_ids else self.max_new_tokens


@record(kw_only=True)
class Request(Query, ContextSpec, _Head):
    """Every field is described in docs/reference.md."""

    expected: Annotated[str | list[str] | None, BeforeValidator(as_list)] = None
    question_visible: bool = False
    thinking: bool = False
    lanes: list[Lane] = field(default_factory=lambda: [Lane(name) for name in DEFAULT_STRATEGIES])
    drift: bool = True
    ratio_changes: list[RatioChange] = field(default_factory=list)

    @field_validator("lanes", mode="before")
    @classmethod
    def _read_lanes(cls, lanes: Any, info: ValidationInfo) -> Any:
        return _read_lanes(lanes, info.data.get("format"), saved=False)

    @field_validator("ratio_changes", mode="before")
    @classmethod
    def _read_changes(cls, changes: Any) -> Any:
        if not isinstance(changes, list | tuple):
            return changes
        return [one if isinstance(one, RatioChange) else build(RatioChange, one, "A ratio change") for one in changes]

    def __post_init__(self) -> None:
        check_format(self.format)
        object.__setattr__(self, "format", FORMAT)
        if self.dtype not in (None, *DTYPES):
            raise RequestError(f"The dtype must be one of {', '.join(DTYPES)}, not {brief(self.dtype)}.")
        for answer in [self.expected] if isinstance(self.expected, str) else self.expected or []:
            check_text(answer, "expected answer")
            if not answer.strip():
                raise RequestError("An expected answer cannot be blank. Give its words, or leave `expected` out.")
        if not (self.context or self.question or self.context_ids or self.question_ids or self.image):
            raise RequestError("The request has no context and no question. Give at least one.")
        ContextSpec.__post_init__(self)
        Query.__post_init__(self)

    @classmethod
    def from_dict(cls, data: Any) -> "Request":
        """Read a request's JSON object, or the request inside a report's."""
        return read_request(request_part(data))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Request":
        return cls.from_dict(read_json(path, MAX_REPORT_BYTES))  # it may be inside a report

    def to_dict(self) -> dict[str, Any]:
        return cast(dict[str, Any], plain(self))

    def replace(self, **changes: Any) -> "Request":
        return dataclasses.replace(self, **changes)

    def at_ratio(self, ratio: float) -> "Request":
        """With the slider at `ratio` from the start."""
        return self.replace(lanes=[lane.at_ratio(ratio) for lane in self.lanes], ratio_changes=[])


def read_request(data: Any, saved: bool = False) -> Request:
    """A null stands for a field's default. A request that is `saved` in a report opens without its plug-ins."""
    if isinstance(data, Mapping):
        check_format(data.get("format") or FORMAT)
        known = {field.name for field in dataclasses.fields(Request)}
        data = {key: value for key, value in data.items() if value is not None or key not in known}
        for name in ("system", "context", "question"):  # before the lanes, whose strategies need torch
            check_text(data.get(name), name)
        if "lanes" in data and (saved or "format" not in data):
            data["lanes"] = _read_lanes(data["lanes"], data.get("format"), saved)
    return build(Request, data, "request")


def _read_lanes(lanes: Any, format: Any, saved: bool) -> Any:
    if not isinstance(lanes, list | tuple):
        return lanes
    if not 1 <= len(lanes) <= MAX_LANES:
        raise RequestError(f"A request takes 1 to {MAX_LANES} lanes, not {len(lanes)}.")
    return [read_lane_of_format(lane, index, format, saved) for index, lane in enumerate(lanes)]


def request_part(data: Any) -> Any:
    """Take the request out of a report; pass anything else through."""
    return data["request"] if isinstance(data, Mapping) and "request" in data and "timing" in data else data


def as_request(request: Request | Mapping[str, Any]) -> Request:
    return request if isinstance(request, Request) else Request.from_dict(request)


def with_profiles_read(lanes: list[Lane]) -> list[Lane]:
    """Put each budget file's numbers in place of its path, so that a report replays without the file.

    Only the Python API and the command line call this. Everywhere else a path is refused.
    """
    read = []
    for index, lane in enumerate(lanes):
        if lane.strategy == "prefixkv" and isinstance(path := lane.options.get("profile"), str):
            with naming_lane(index, lane.title):
                lane = dataclasses.replace(lane, options={**lane.options, "profile": read_budgets(path)})
        read.append(lane)
    return read


def check_format(version: object) -> None:
    if convert(version, Whole, "format") not in range(1, FORMAT + 1):
        raise RequestError(
            f"This kvdemo reads formats up to {FORMAT}, not {brief(version)}. A newer file needs an upgrade."
        )


def context_field(context: Any) -> dict[str, Any]:
    """From a list of ids, or from one or several texts and paths of documents, which a blank line joins."""
    if not isinstance(parts := as_list(context), list):
        return {"context": context}
    if parts and all(isinstance(part, str | os.PathLike) for part in parts):
        return {"context": "\n\n".join(part if isinstance(part, str) else _document(part) for part in parts)}
    return {"context_ids": parts}


def _document(path: os.PathLike[str]) -> str:
    document = read_document(read_bytes(path), os.fspath(path))
    for warning in document.warnings:
        warnings.warn(warning, stacklevel=2)
    return document.text


def _as_text(path: Any) -> Any:
    return os.fspath(path) if isinstance(path, os.PathLike) else path


def check_text(text: Any, name: str) -> Any:
    if not isinstance(text, str):
        return text
    if len(text) > MAX_CHARACTERS:
        raise RequestError(f"The {name} has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"The {name} has half of a Unicode character at position {error.start:,}.") from None
    return text
