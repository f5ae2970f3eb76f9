"""The messages from which the page builds a run, live or saved. web/types.d.ts lists every field.

A question opens with its `prompt`. A run is a `start`, a `step` for each new token and `finished`.
Arrays travel as little-endian base64.
"""

from typing import Any

from kvdemo.schema.lane import Lane
from kvdemo.schema.report import Report
from kvdemo.schema.request import Request
from kvdemo.schema.slider import SliderPlace
from kvdemo.validation import plain
from kvdemo.verdicts.headline import with_headline
from kvdemo.verdicts.judge import verdict

Message = dict[str, Any]

RESULTS = ("timing", "context_bytes", "full_cache_bytes", "windows", "suggested")


def form_of(request: Request) -> Message:
    """What the page fills its form from."""
    return {"request": request.to_dict(), "slider": plain(SliderPlace.of(request))}


def prompt_message(
    request: Request,
    names: list[str],
    *,
    layer_heads: list[int],
    windows: list[int | None],
    context_ids: list[int],
    question_ids: list[int],
    pieces: list[str],
    labels: dict[str, str] | None,
    picture: Message | None,
) -> Message:
    """What all of a question's runs share. A report may lack the tokens' `pieces` and `labels`."""
    return {
        "type": "prompt",
        **form_of(request),
        "names": names,
        "layer_heads": layer_heads,
        "windows": windows,
        "context_ids": context_ids,
        "question_ids": question_ids,
        "pieces": pieces or [f"[{token}]" for token in context_ids + question_ids],
        "labels": labels or {},
        "picture": picture if picture and picture["uri"].startswith("data:image/") else None,  # never another host's
    }


def start_message(
    lanes: list[Lane], drawn: list[Message], end: int, slider: float | None, columns: list[int], run: str | None = None
) -> Message:
    """`drawn` has each lane's size, mask and view, and `columns` its place on the page. `run` names its log."""
    facts = [{"spec": plain(lane), **_facts(lane, slider), **more} for lane, more in zip(lanes, drawn, strict=True)]
    by_size = any(lane.movable and lane.size is not None for lane in lanes)
    return {
        "type": "start",
        "id": run,
        "end": end,
        "ratio": slider,
        "bySize": by_size,
        "columns": columns,
        "lanes": facts,
    }


def _facts(lane: Lane, slider: float | None) -> Message:
    """What the page must know of a lane, so that it need not know the strategies' rules."""
    bits = (
        str(lane.storage)
        if lane.storage.quantised
        else "a few bits" * bool(lane.settings and lane.settings.chooses_bits)
    )
    apart = not lane.movable or lane.slider != slider
    about = [lane.setting.removeprefix(lane.title).strip(" ()"), lane.amount * apart]
    return {"about": ", ".join(filter(None, about)), "movable": lane.movable, "bits": bits}


def finished_message(report: Report, names: list[str]) -> Message:
    """The report, less the prompt and the masks: the page has those already."""
    masks = ("kept", "final_kept")
    lanes = [{name: value for name, value in vars(lane).items() if name not in masks} for lane in report.lanes]
    return {
        "type": "finished",
        "results": {name: getattr(report, name) for name in RESULTS} | {"lanes": plain(lanes)},
        "ratio_changes": plain(report.request.ratio_changes),
        "verdict": with_headline(report, verdict(report), names),
        "precision": report.precision_note,
    }
