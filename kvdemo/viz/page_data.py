"""What the page's views are told, both on a server and in an exported file."""

from typing import Any

from kvdemo import limits
from kvdemo.cache.formats.kivi import GROUP
from kvdemo.calculator.shapes import SHAPES
from kvdemo.schema.attention_codes import ATTENTION_DECADES
from kvdemo.schema.groups import described
from kvdemo.schema.lane import Lane
from kvdemo.schema.report import Report
from kvdemo.schema.request import Request
from kvdemo.validation import controls, plain
from kvdemo.verdicts.judge import verdict


def common_settings() -> dict[str, Any]:
    return {
        "numbers": {control["name"]: control for control in controls(Request) if control["low"] is not None},
        "maxPercent": round(100 * limits.MAX_RATIO),
        "strategies": described(),
        "shapes": {name: plain(shape) for name, shape in SHAPES.items()},
        "group": GROUP,
        "decades": ATTENTION_DECADES,
    }


def lane_facts(lane: Lane) -> dict[str, Any]:
    """What the page must know of a lane, so that it need not know the strategies' rules."""
    storage, packed = lane.storage, None
    if storage.quantised:  # KIVI's formats leave the newest group whole
        packed = {"reach": "groups" if "kivi" in (storage.keys, storage.values) else "all", "words": str(storage)}
    elif lane.settings and lane.settings.chooses_bits:
        packed = {"reach": "context", "words": "a few bits"}
    return {"title": lane.title, "movable": lane.movable, "packed": packed}


def judgement(report: Report) -> dict[str, Any]:
    """The request, the verdict, and each lane's facts and sizes."""
    return {
        "request": report.request.to_dict(),
        "verdict": plain(verdict(report)),
        "lanes": [
            {**lane_facts(spec), "size": lane.size, "held_bytes": lane.held_bytes}
            for spec, lane in zip(report.request.lanes, report.lanes, strict=True)
        ],
    }
