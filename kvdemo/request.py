"""The request: one validated record that the page, the command line and both APIs run."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

from kvdemo import fields
from kvdemo.errors import RequestError, brief
from kvdemo.fields import option
from kvdemo.files.budgets import read_budgets
from kvdemo.files.jsonfile import read_json
from kvdemo.limits import MAX_CHARACTERS, MAX_LANES, MAX_NEW_TOKENS
from kvdemo.models.catalogue import CPU_MODELS

if TYPE_CHECKING:
    from kvdemo.strategies import Strategy

FORMAT = 1
DEFAULT_RATIO = 0.5
DEFAULT_STRATEGIES = ("full", "streaming_llm", "snapkv", "prefixkv")


@dataclass(frozen=True)
class Lane:
    """One strategy at one ratio or budget."""

    strategy: str
    ratio: float | None = None
    budget: int | None = option(None, low=1)
    options: dict[str, Any] = field(default_factory=dict)
    pinned: bool = False  # ratio changes leave this lane alone

    def __post_init__(self) -> None:
        if self.ratio is not None:
            object.__setattr__(self, "ratio", fields.parse_ratio(self.ratio))
        fields.check(self)
        if self.ratio is not None and self.budget is not None:
            raise RequestError("A lane takes either a ratio or a budget, not both.")
        if isinstance(path := self.options.get("profile"), str | os.PathLike):
            # Held as numbers, so that a report replays without the file.
            object.__setattr__(self, "options", {**self.options, "profile": read_budgets(path)})
        strategy = self.build()
        object.__setattr__(self, "strategy", strategy.name)
        if strategy.follows_ratio and self.ratio is None and self.budget is None:
            object.__setattr__(self, "ratio", DEFAULT_RATIO)

    @property
    def title(self) -> str:
        return self.build().title

    @property
    def movable(self) -> bool:
        """Whether the slider and `ratio_changes` set its ratio."""
        return self.build().follows_ratio and self.ratio is not None and not self.pinned

    def build(self) -> "Strategy":
        from kvdemo import strategies  # imports torch: oversized requests are refused before that

        return strategies.create(self.strategy, self.options)


@dataclass(frozen=True)
class RatioChange:
    """From new token number `step` on, counted from 0, lanes with a ratio use this one."""

    step: int
    ratio: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "ratio", fields.parse_ratio(self.ratio))
        fields.check(self)
        if self.step < 0:
            raise RequestError(f"The step of a ratio change must be at least 0, not {self.step}.")


@dataclass(frozen=True, kw_only=True)
class Request:
    """Every field is described in docs/requests.md."""

    format: int = FORMAT
    model: str = CPU_MODELS[0]
    context: str = ""
    question: str = ""
    answer_prefix: str = ""
    expected: str | list[str] | None = None
    question_visible: bool = False
    context_ids: list[int] | None = None
    question_ids: list[int] | None = None
    image: str | None = None
    lanes: list[Lane] = field(default_factory=lambda: [Lane(name) for name in DEFAULT_STRATEGIES])
    max_new_tokens: int = option(64, low=1, high=MAX_NEW_TOKENS)
    ignore_eos: bool = False
    temperature: float = option(0.0, low=0, high=100)
    top_p: float = option(1.0, low=0, high=1)
    seed: int = option(0, low=0, high=2**63 - 1)
    drift: bool = True
    forced_ids: list[int] | None = None
    ratio_changes: list[RatioChange] = field(default_factory=list)

    def __post_init__(self) -> None:
        for name in ("context", "question", "answer_prefix"):
            check_text(getattr(self, name), name)
        for name in ("model", "image"):
            if isinstance(getattr(self, name), os.PathLike):
                object.__setattr__(self, name, os.fspath(getattr(self, name)))
        if isinstance(self.lanes, list | tuple):
            if not 1 <= len(self.lanes) <= MAX_LANES:
                raise RequestError(f"A request takes 1 to {MAX_LANES} lanes, not {len(self.lanes)}.")
            object.__setattr__(self, "lanes", [_as_lane(lane, index) for index, lane in enumerate(self.lanes)])
        fields.check(self)
        check_format(self.format)
        for answer in [self.expected] if isinstance(self.expected, str) else self.expected or []:
            check_text(answer, "expected answer")
            if not answer.strip():
                raise RequestError("An expected answer cannot be blank. Give its words, or leave `expected` out.")
        if not (self.context or self.question or self.context_ids or self.question_ids or self.image):
            raise RequestError("The request has no context and no question. Give at least one.")
        if self.forced_ids is not None and not 1 <= len(self.forced_ids) <= MAX_NEW_TOKENS:
            raise RequestError(f"forced_ids must hold 1 to {MAX_NEW_TOKENS:,} tokens, not {len(self.forced_ids):,}.")

    @property
    def steps(self) -> int:
        """The most new tokens that a lane can produce."""
        return len(self.forced_ids) if self.forced_ids else self.max_new_tokens

    @classmethod
    def from_dict(cls, data: Any) -> "Request":
        """Read a request's JSON object, or the request inside a report's."""
        data = request_part(data)
        if isinstance(data, Mapping):
            check_format(data.get("format") or FORMAT)
            check_text(data.get("context"), "context")  # before any lane is made, which imports torch
            data = {
                key: value for key, value in data.items() if value is not None or key not in fields.field_types(cls)
            }
        return fields.build(cls, data, "request")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Request":
        return cls.from_dict(read_json(path))

    def to_dict(self) -> dict[str, Any]:
        return cast(dict[str, Any], fields.plain(self))

    def replace(self, **changes: Any) -> "Request":
        return dataclasses.replace(self, **changes)

    def at_ratio(self, ratio: float) -> "Request":
        """The same request with the slider at `ratio` from the start."""
        lanes = [dataclasses.replace(lane, ratio=ratio) if lane.movable else lane for lane in self.lanes]
        return self.replace(lanes=lanes, ratio_changes=[])


@contextlib.contextmanager
def naming_lane(index: int, name: object) -> Iterator[None]:
    """Say which lane a refusal is about."""
    try:
        yield
    except RequestError as error:
        which = f" ({name[:40]})" if isinstance(name, str) and name.isprintable() else ""
        raise RequestError(f"Lane {index + 1}{which}: {error}") from None


def _as_lane(lane: Any, index: int) -> Lane:
    with naming_lane(index, lane.get("strategy") if isinstance(lane, Mapping) else None):
        return lane if isinstance(lane, Lane) else fields.build(Lane, lane, "lane")


def request_part(data: Any) -> Any:
    """Take the request out of a report; pass anything else through."""
    return data["request"] if isinstance(data, Mapping) and "request" in data and "timing" in data else data


def as_request(request: Request | Mapping[str, Any]) -> Request:
    return request if isinstance(request, Request) else Request.from_dict(request)


def check_format(version: object) -> None:
    if fields.convert(version, int, "format") != FORMAT:
        raise RequestError(f"This kvdemo reads format {FORMAT}, not {brief(version)}. A newer file needs an upgrade.")


def check_text(text: object, name: str) -> None:
    if not isinstance(text, str):
        return
    if len(text) > MAX_CHARACTERS:
        raise RequestError(f"The {name} has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"The {name} has half of a Unicode character at position {error.start:,}.") from None
