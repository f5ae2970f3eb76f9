"""The report: what a run found, as plain data that saves to JSON."""

import base64
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, cast

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, with_config

from kvdemo.errors import RequestError, brief
from kvdemo.io.files import write_file
from kvdemo.io.json import read_json
from kvdemo.limits import MAX_REPORT_BYTES
from kvdemo.schema.attention_codes import decode_mean
from kvdemo.schema.migrations import add_first_release_sizes, report_from_format_1
from kvdemo.schema.registry import FULL
from kvdemo.schema.request import FORMAT, Request, check_format, read_request
from kvdemo.schema.spec import Mask
from kvdemo.validation import convert, plain

Positions = list[list[list[int]]]  # [layer][kv_head], sorted; a layer without attention has no heads

# A report is checked when it is opened. One that the engine builds is not, as its masks hold millions of numbers.
_checked_on_opening = with_config(ConfigDict(extra="forbid", allow_inf_nan=False))


def to_positions(mask: Mask) -> Positions:
    """A mask as lists. They share their int objects, which on a long context would outweigh a lane's cache."""
    numbers = np.array(range(mask.shape[2]), dtype=object)
    return [[numbers[head].tolist() for head in layer] for layer in mask]


@_checked_on_opening
@dataclass(kw_only=True)
class LaneReport:
    """Every field is described in docs/reference.md."""

    strategy: str
    ratio: float | None
    achieved_ratio: float
    token_ids: list[int]
    text: str
    logprobs: list[float]
    kl: list[float] | None = None
    kept: Positions
    final_kept: Positions
    cache_bytes: int
    index_bytes: int = 0
    size: float | None = None
    held_bytes: int | None = None
    full_held_bytes: int | None = None
    pieces: list[str] = field(default_factory=list)
    first_divergence: int | None = None
    attention_lost: list[float] | None = None
    finish: str = "length"
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def is_full(self) -> bool:
        return self.strategy == FULL

    @property
    def drift(self) -> float | None:
        """Mean KL per new token."""
        return sum(self.kl) / len(self.kl) if self.kl else None

    def __repr__(self) -> str:
        size, drift = (
            "" if figure is None else f", {name} {figure:.3f}"
            for name, figure in (("size", self.size), ("drift", self.drift))
        )
        return f"<{self.strategy}, {self.achieved_ratio:.0%} removed{size}{drift}: {brief(self.text)}>"


@_checked_on_opening
@dataclass(kw_only=True)
class Report:
    format: int = FORMAT
    request: Request
    context_ids: list[int]
    question_ids: list[int]
    timing: dict[str, Any]
    lanes: list[LaneReport]
    prompt_pieces: list[str] = field(default_factory=list)
    context_bytes: int = 0
    full_cache_bytes: int = 0
    windows: list[int | None] = field(default_factory=list)  # per layer, if any has a sliding window of its own
    suggested: str | None = None  # an answer found in the context, for the verdict of a request with no `expected`
    view: dict[str, Any] | None = None  # the page's plots, in reports that the page saved or that kept attention

    html_view: ClassVar[Callable[["Report"], str] | None] = None  # the public API supplies it

    def __repr__(self) -> str:
        lanes = "".join(f"\n  {lane!r}" for lane in self.lanes)
        return f"<kvdemo.Report of {self.request.model}, {len(self.context_ids):,} context tokens:{lanes}>"

    def _repr_html_(self) -> str | None:
        """A notebook looks for this method."""
        return Report.html_view and Report.html_view(self)

    @property
    def precision_note(self) -> str:
        """What a precision below float32 costs by itself, in words. Empty in float32."""
        dtype, drift = self.timing.get("dtype"), self.timing.get("precision_drift")
        if dtype in (None, "float32"):
            return ""
        cost = f"drifts {drift:.2g} from float32 on a fixed text" if isinstance(drift, float) else "drifts from float32"
        return (
            f"Each lane's drift is from the full cache in {dtype}. "
            f"That precision itself {cost}, which is no cost of compression."
        )

    def held_share(self, lane: int) -> float | None:
        """All that a lane holds at the end, against the full lane or else a full cache after the longest answer."""
        full = [other.held_bytes for other in self.lanes if other.is_full][:1]
        whole = max(filter(None, full or [other.full_held_bytes for other in self.lanes]), default=0)
        held = self._lane(lane).held_bytes
        return held / whole if held is not None and whole else None

    def mask(self, lane: int, final: bool = False) -> Mask:
        """[layer, kv_head, position]: what a lane kept of the context, or what it held of all tokens at the end."""
        result = self._lane(lane)
        table = [heads for heads in (result.final_kept if final else result.kept) if heads]  # the layers with attention
        length = len(self.context_ids) + final * (len(self.question_ids) + len(result.token_ids) - 1)
        mask = np.zeros((len(table), max(map(len, table)), length), bool)
        for rows, heads in zip(mask, table, strict=True):
            for row, positions in zip(rows, heads, strict=False):
                row[positions] = True
        return mask

    def keep_attention(self, lanes: list[NDArray[np.float32]]) -> None:
        self._attention = lanes  # not a field, as it is too large to save

    def attention(self, lane: int) -> NDArray[np.float32]:
        """[new token, layer, kv_head, position]. A report that was saved has only the mean, as one layer and head."""
        result = self._lane(lane)
        if hasattr(self, "_attention"):
            weights = self._attention[lane]
        else:
            try:
                rows = [
                    np.frombuffer(base64.b64decode(row), np.uint8)
                    for row in (self.view or {})["lanes"][lane]["attention"]
                ]
                weights = decode_mean(np.stack(rows))[:, None, None]
            except (LookupError, TypeError, ValueError):
                raise RequestError("This report holds no attention. Run it with attention=True.") from None
        return weights[..., : len(self.context_ids) + len(self.question_ids) + len(result.token_ids) - 1]

    def _lane(self, index: int) -> LaneReport:
        if not (isinstance(index, int) and -len(self.lanes) <= index < len(self.lanes)):
            raise RequestError(f"lane must be an index from 0 to {len(self.lanes) - 1}, not {brief(index)}.")
        return self.lanes[index]

    def to_dict(self) -> dict[str, Any]:
        return cast(dict[str, Any], plain(self))

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), separators=(",", ":"))

    def save(self, path: str | os.PathLike[str]) -> None:
        write_file(path, f"{self.to_json()}\n".encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        return cls.from_dict(read_json(path, MAX_REPORT_BYTES))

    @classmethod
    def from_dict(cls, data: Any) -> "Report":
        if isinstance(data, Mapping):
            check_format(saved_as := data.get("format", 1))
            data = {**(report_from_format_1(data) if saved_as == 1 else data), "format": FORMAT}
            if "request" in data:
                data = {**data, "request": read_request(data["request"], saved=True)}
        report: Report = convert(data, cls, "report", strict=False)
        if len(report.lanes) != len(report.request.lanes):
            raise RequestError(
                f"The report has {len(report.lanes)} lanes, but its request {len(report.request.lanes)}."
            )
        for lane in report.lanes:
            report._check_lane(lane)
        if len(report.windows) not in (0, len(report.lanes[0].kept)) or any(w and w < 1 for w in report.windows):
            raise RequestError("The report's windows must give each layer a number above 0, or null.")
        add_first_release_sizes(report)
        return report

    def _check_lane(self, lane: LaneReport) -> None:
        count = len(lane.token_ids)
        for name in ("logprobs", "kl", "attention_lost", "pieces"):
            values = getattr(lane, name)
            if values and len(values) != count:
                raise RequestError(f"Lane {lane.strategy} has {count} tokens but {len(values)} entries in {name}.")
        shape = [len(heads) for heads in self.lanes[0].kept]
        end = len(self.context_ids) + len(self.question_ids) + count
        for name, limit in (("kept", len(self.context_ids)), ("final_kept", end)):
            table = getattr(lane, name)
            if not any(shape) or [len(heads) for heads in table] != shape:
                raise RequestError(f"The {name} of lane {lane.strategy} does not list every layer and head.")
            if any(head and not 0 <= min(head) <= max(head) < limit for heads in table for head in heads):
                raise RequestError(f"The {name} of lane {lane.strategy} has a position outside 0 to {limit - 1}.")
