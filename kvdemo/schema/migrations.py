"""Brings what earlier releases saved up to today's formats. The rules here are those of the release that saved it."""

import contextlib
import copy
import math
from bisect import bisect_left
from collections.abc import Mapping
from typing import Any

from kvdemo.errors import RequestError
from kvdemo.schema.lane import ForeignLane, Lane, read_lane
from kvdemo.schema.rows import Row, lane_fields

GROUP = 32
Positions = list[list[list[int]]]


# Requests and links


def read_lane_of_format(lane: Any, index: int, format: Any, saved: bool) -> Lane:
    """Where no format is stated, a lane has today's meaning. Only one that has none is read as format 1."""
    try:
        return read_lane(lane_from_format_1(lane) if format == 1 else lane, index, saved)
    except RequestError:
        with contextlib.suppress(RequestError):
            if format is None:
                return read_lane(lane_from_format_1(lane), index, saved)
        raise


def lane_from_format_1(lane: Any) -> Any:
    """There, `bits` on a strategy that is no format also made KIVI the format of each side that named none."""
    options = lane.get("options") if isinstance(lane, Mapping) else None
    if not (isinstance(options, Mapping) and options.get("bits")):
        return lane
    if "".join(filter(str.isalpha, str(lane.get("strategy")))).lower() in ("kivi", "turboquant"):
        return lane
    return {**lane, "options": {**options, **{side: options.get(side) or "kivi" for side in ("keys", "values")}}}


# Reports


def report_from_format_1(report: Mapping[str, Any]) -> dict[str, Any]:
    """Its request states its own format."""
    return {**report, "view": _view_from_format_1(report.get("view"))}


def _view_from_format_1(view: Any) -> Any:
    """A report that the page saved has more runs in its view, each with its lanes as `specs`."""
    if isinstance(view, list):
        return [_view_from_format_1(item) for item in view] if view and isinstance(view[0], Mapping) else view
    if not isinstance(view, Mapping):
        return view
    specs = {"specs": list(map(lane_from_format_1, view["specs"]))} if isinstance(view.get("specs"), list) else {}
    return {key: _view_from_format_1(value) for key, value in view.items()} | specs


def add_first_release_sizes(report: Any) -> None:
    """A `Report` from before `size` and `held_bytes` holds all that decides them. It must have been checked."""
    context, prompt = len(report.context_ids), len(report.context_ids) + len(report.question_ids)
    heads = sum(map(len, report.lanes[0].kept))
    number_bytes = 4 if report.timing.get("dtype") == "float32" else 2
    bytes_per_channel = 2 * heads * (prompt + report.request.steps - 1) * number_bytes
    if report.full_cache_bytes <= 0 or not bytes_per_channel or report.full_cache_bytes % bytes_per_channel:
        return
    for spec, lane in zip(report.request.lanes, report.lanes, strict=True):
        if lane.size is None and lane.token_ids:
            seen, width = prompt + len(lane.token_ids) - 1, report.full_cache_bytes // bytes_per_channel
            bits, biased = spec.storage.bits, spec.strategy == "attention_matching"
            lane.size, lane.held_bytes = _sizes(lane.kept, lane.final_kept, context, seen, width, bits, biased)


def _sizes(
    kept: Positions, final_kept: Positions, context: int, seen: int, width: int, bits: int | None, biased: bool
) -> tuple[float, int]:
    """A lane's `size` and `held_bytes`, from its masks after `context` and after `seen` tokens.

    That release quantised keys and values alike up to the last multiple of 32, and held sliding layers whole.
    """
    built, held = ([head for layer in table for head in layer] for table in (kept, final_kept))
    first, last = (tokens // GROUP * GROUP if bits else 0 for tokens in (context, seen))
    whole_entry = 2 * width * 2
    value_groups = 1 if width < GROUP else width // math.gcd(width, GROUP)
    packed_entry = 2 * math.ceil(width * (bits or 0) / 8) + 4 * value_groups

    def nbytes(heads: list[list[int]], boundary: int, key_groups: int) -> int:
        entries, packed = sum(map(len, heads)), sum(bisect_left(head, boundary) for head in heads)
        return (entries - packed) * whole_entry + packed * packed_entry + key_groups * 4 * width + 2 * biased * entries

    groups = sum(math.ceil(bisect_left(head, first) / GROUP) for head in built)
    size = nbytes(built, first, groups) / (len(built) * context * whole_entry) if context else 1.0
    return size, nbytes(held, last, groups + len(held) * (last - first) // GROUP)


# Evaluations


def results_from_format_1(saved: dict[str, Any]) -> dict[str, Any]:
    """They keep all their fields, and gain today's, except for those that statistics work out."""
    results = copy.deepcopy(saved)
    summary = results["summary"]
    held = "held_bytes" if "held_bytes" in summary[0] else "cache_bytes"  # some have only the latter
    for row in summary:
        row.setdefault("held_share", row[held] / summary[0][held])
    if "verdict" in results:
        return results
    # In the earliest, each case had its own context.
    for lane, row in enumerate(summary):
        size = row.get("target_size")
        fields = lane_fields(ForeignLane(row["strategy"], None if size else row["ratio"], size=size))
        fields["name"] = fields["name"] if row["ratio"] or size else row["strategy"]
        row |= fields | {"lane": lane, "score": row["accuracy"], "size": row["bytes_share"], "options": {}} | row
    for at, answer in enumerate(results["answers"]):
        lane = at // results["cases"]
        answer |= {"lane": lane, "context": answer["case"], "score": float(answer["correct"]), "question": ""}
    return results | {"metric": "Answers found", "only_right": False, "contexts": results["cases"], "skipped": []}


def evaluation_settings(results: dict[str, Any]) -> dict[str, Any]:
    """Those that the saved results ran with. The seed is None if they did not record it."""
    usual = {"seed": None, "only_right": False, "total_bytes": False}
    return {name: results.get(name, value) for name, value in usual.items()}


def case_fields(answer: Row) -> tuple[str, ...]:
    """The fields that can tell which case a saved answer is to. Before the digest it had one or both of the others."""
    return ("prompt_digest",) if "prompt_digest" in answer else ("question", "answer")


def usable_replies(journalled: list[Any]) -> list[Any]:
    """The first release's have no sizes, so they are made again."""
    return [reply for reply in journalled if {"size", "held_bytes"} <= reply.keys()]
