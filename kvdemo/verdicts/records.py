"""A verdict as plain data. Every field is described in docs/evaluation.md."""

from dataclasses import dataclass, field
from typing import Literal

Basis = Literal["expected", "suggested", "full cache", "none"]
Outcome = Literal["kept", "lost", "unsure", "reference"]
Caveat = Literal[
    "forced",
    "answer in prefix",
    "no reference",
    "stopped",
    "open-ended",
    "no answer",
    "full cache wrong",
    "full cache unsure",
    "ratio moved",
    "sampled",
]


@dataclass
class Place:
    """Where the context, or a reply, holds the answer."""

    start: int  # token positions, half-open
    stop: int
    text: str


@dataclass
class Serving:
    engine: str | None  # None if no engine can run the lane
    flags: str | None
    text: str


@dataclass
class LaneVerdict:
    name: str
    outcome: Outcome
    size: float | None
    place_kept: float | None  # the share of the entries at the place that the lane held for answering
    serving: Serving | None = None
    held_bytes: int | None = None
    held_share: float | None = None  # of the full cache's
    said: Place | None = None  # where its reply gives the answer


@dataclass
class Verdict:
    text: str
    basis: Basis
    caveat: Caveat | None
    lanes: list[LaneVerdict]
    best: int | None  # the lane with the fewest bytes, other than the full cache, that kept the answer
    place: Place | None
    answers: list[str] = field(default_factory=list)  # the expected ones, or the suggested one


@dataclass
class LaneTally:
    name: str
    size: float | None
    kept: list[int]  # the numbers of questions, from 1
    lost: list[int]
    unsure: list[int]
    text: str  # such as "kept 2 of 3"
    held_bytes: int | None = None  # this and the next are means over the counted questions
    held_share: float | None = None


@dataclass
class Tally:
    text: str
    lanes: list[LaneTally]
    best: int | None  # the lane with the fewest bytes, other than the full cache, that kept every answer
    not_counted: list[str | None]  # for each question, why it is left out
