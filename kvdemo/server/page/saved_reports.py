"""Judging a saved run for the page."""

import base64
from typing import Any

import numpy as np

from kvdemo.errors import RequestError
from kvdemo.schema.report import Positions, Report, to_positions
from kvdemo.server.messages import Message
from kvdemo.viz.page_data import judgement

MOST_ENTRIES = 2**26  # in all the masks of one report, which take eight bytes each as lists


def judge(report: Report) -> Message:
    kept, answers = report.lanes[0].kept, [lane.token_ids for lane in report.lanes]
    _require_room(sum(map(len, kept)), _mask_lengths(report.context_ids, report.question_ids, answers))
    return judgement(report)


def judge_packed(report: dict[str, Any], layer_heads: list[int]) -> Message:
    """Check and judge a run whose masks are bits: a slider run, or a report whose lists are too large to upload.

    `layer_heads` has the number of KV heads in each of the model's layers.
    """
    try:
        answers = [lane["token_ids"] for lane in report["lanes"]]
        lengths = _mask_lengths(report["context_ids"], report["question_ids"], answers)
        _require_room(sum(map(bool, layer_heads)) * max(layer_heads), lengths)
        lanes = [
            lane | {name: _unpack(lane[name], layer_heads, length) for name, length in by_layer.items()}
            for lane, by_layer in zip(report["lanes"], lengths, strict=True)
        ]
    except RequestError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise RequestError(f"The report is damaged ({type(error).__name__}: {error}).") from None
    return judge(Report.from_dict(report | {"lanes": lanes}))


def _mask_lengths(context: list[int], question: list[int], answers: list[list[int]]) -> list[dict[str, int]]:
    """The positions in each lane's two masks."""
    prompt = len(context) + len(question)
    return [{"kept": len(context), "final_kept": prompt + len(answer) - 1} for answer in answers]


def _require_room(rows: int, lengths: list[dict[str, int]]) -> None:
    if rows * sum(max(1, length) for own in lengths for length in own.values()) > MOST_ENTRIES:
        raise RequestError("The report is too large for the page. Open it with kvdemo.Report.load.")


def _unpack(text: str, layer_heads: list[int], length: int) -> Positions:
    """The bits are of the layers with attention, each padded to the most heads."""
    shape = sum(map(bool, layer_heads)), max(layer_heads), length
    bits = np.unpackbits(np.frombuffer(base64.b64decode(text), np.uint8))
    layers = iter(to_positions(bits[: np.prod(shape)].reshape(shape).astype(bool)))
    return [next(layers)[:heads] if heads else [] for heads in layer_heads]
