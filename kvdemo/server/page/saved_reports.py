"""Judging a saved run for the page. Its masks arrive as bits, because a report's lists can outgrow any upload."""

import base64
from typing import Any

import numpy as np

from kvdemo.errors import RequestError
from kvdemo.eval.verdict.verdict import verdict
from kvdemo.schema.report import Positions, Report, to_positions
from kvdemo.server.page.messages import Message, lane_facts
from kvdemo.validation import plain

MOST_ENTRIES = 2**26  # in all the masks of one report, which take eight bytes each as lists


def judge(report: dict[str, Any], layers: int, heads: int) -> Message:
    """The checked request, the verdict, and each lane's facts and sizes."""
    try:
        context = len(report["context_ids"])
        prompt = context + len(report["question_ids"])
        lengths = [{"kept": context, "final_kept": prompt + len(lane["token_ids"]) - 1} for lane in report["lanes"]]
        if layers * heads * sum(max(1, length) for own in lengths for length in own.values()) > MOST_ENTRIES:
            raise RequestError("The report is too large for the page. Open it with kvdemo.Report.load.")
        lanes = [
            lane | {name: _unpack(lane[name], (layers, heads, length)) for name, length in own.items()}
            for lane, own in zip(report["lanes"], lengths, strict=True)
        ]
    except RequestError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise RequestError(f"The report is damaged ({type(error).__name__}: {error}).") from None
    checked = Report.from_dict(report | {"lanes": lanes})
    return {
        "request": checked.request.to_dict(),
        "verdict": plain(verdict(checked)),
        "lanes": [
            {**lane_facts(spec), "size": lane.size, "held_bytes": lane.held_bytes}
            for spec, lane in zip(checked.request.lanes, checked.lanes, strict=True)
        ],
    }


def _unpack(text: str, shape: tuple[int, int, int]) -> Positions:
    bits = np.unpackbits(np.frombuffer(base64.b64decode(text), np.uint8))
    return to_positions(bits[: np.prod(shape)].reshape(shape).astype(bool))
