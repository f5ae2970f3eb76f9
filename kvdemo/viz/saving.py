"""The messages that a page holds as a report. Its `view` has what only the page draws, and the page's other runs."""

import base64
from collections.abc import Callable
from typing import Any

import numpy as np

from kvdemo.api.recorder import pack
from kvdemo.errors import RequestError
from kvdemo.schema.request import FORMAT
from kvdemo.schema.spec import Mask
from kvdemo.viz.opening import LANE_VIEW, TOKEN_VIEW, mask_of, positions, require_room
from kvdemo.viz.page_messages import Message


def report_of(page: Message) -> dict[str, Any]:
    """`page` is as `page_of` gives it. The first question's first run becomes the report's own."""
    try:
        first, *follow_ups = page["questions"]
        prompt, [shown, *others] = _runs(first["messages"])
        request, fields = _request(prompt, shown), _prompt_fields(prompt)
        view = {
            "picture": prompt["picture"],
            "labels": prompt["labels"],
            "slider": shown[0]["ratio"],
            "lanes": _views(shown),
        }
        view["ladder"] = [_packed(prompt, run) for run in others]
        view["planned"] = next((one["ratios"] for one in first["messages"] if one["type"] == "slider_ratios"), [])
        if follow_ups:
            view |= {"follow_ups": list(map(_follow_up, follow_ups)), "tallies": page["tallies"]}
        results = _results(prompt, shown, lambda mask: positions(mask, prompt["layer_heads"]))
        return {"format": FORMAT, "request": request, **fields, **results, "view": view}
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        if isinstance(error, RequestError):
            raise
        raise RequestError("The page's runs did not arrive whole. Reload it, and press Generate.") from None


def _runs(messages: list[Message]) -> tuple[Message, list[list[Message]]]:
    prompt, *rest = messages
    others = [message["messages"] for message in rest if message["type"] == "slider_run"]
    return prompt, [[message for message in rest if message["type"] in ("start", "step", "finished")], *others]


def _request(prompt: Message, run: list[Message]) -> Message:
    lanes = [lane["spec"] for lane in run[0]["lanes"]]
    return prompt["request"] | {"lanes": lanes, "ratio_changes": run[-1]["ratio_changes"]}


def _prompt_fields(prompt: Message) -> Message:
    return {
        "context_ids": prompt["context_ids"],
        "question_ids": prompt["question_ids"],
        "prompt_pieces": prompt["pieces"],
    }


def _follow_up(question: Message) -> Message:
    saved = {"question": question["question"], "expected": question["expected"], "runs": []}
    if not question["messages"]:
        return saved
    prompt, runs = _runs(question["messages"])
    request = _request(prompt, runs[0]) | {"context": "", "image": None}  # the report has these
    packed = [_packed(prompt, run) for run in runs]
    return saved | {"request": request, **_prompt_fields(prompt), "labels": prompt["labels"], "runs": packed}


def _packed(prompt: Message, run: list[Message]) -> Message:
    start = run[0]
    place = {"specs": [lane["spec"] for lane in start["lanes"]], "columns": start["columns"], "slider": start["ratio"]}
    return _results(prompt, run, lambda mask: pack(np.packbits(mask))) | place | {"views": _views(run)}


def _tokens(run: list[Message], lane: int) -> list[Message]:
    return [token for step in run[1:-1] for token in step["tokens"] if token["lane"] == lane]


def _views(run: list[Message]) -> list[Message]:
    return [
        {name: lane.get(name) for name in LANE_VIEW}
        | {"end": run[0]["end"]}
        | {name: [token.get(name) for token in _tokens(run, at)] for name in TOKEN_VIEW}
        for at, lane in enumerate(run[0]["lanes"])
    ]


def _results(prompt: Message, run: list[Message], written: Callable[[Mask], Any]) -> Message:
    """With each lane's two masks, as they are `written`."""
    heads, context, end = prompt["layer_heads"], len(prompt["context_ids"]), run[0]["end"]
    results, lanes = run[-1]["results"], []
    require_room(heads, [(context, end)] * len(results["lanes"]))
    for at, (start, result) in enumerate(zip(run[0]["lanes"], results["lanes"], strict=True)):
        kept, tokens = mask_of(start["kept"], heads, context), _tokens(run, at)
        held = np.pad(kept, ((0, 0), (0, 0), (0, end - context)), constant_values=True)
        for token in tokens:
            held.flat[np.frombuffer(base64.b64decode(token["flips"]), "<i4")] ^= True
        final = held[..., : len(prompt["pieces"]) + len(tokens) - 1]
        lanes.append(result | {"kept": written(kept), "final_kept": written(final)})
    return results | {"lanes": lanes}
