"""A saved report as the messages that its runs sent. saving.py goes the other way."""

import base64
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from kvdemo.api.recorder import pack
from kvdemo.errors import RequestError
from kvdemo.schema.report import LaneReport, Positions, Report, to_positions
from kvdemo.schema.slider import SliderPlace
from kvdemo.schema.spec import Mask
from kvdemo.validation import convert
from kvdemo.verdicts.names import lane_names
from kvdemo.viz.page_messages import Message, finished_message, prompt_message, start_message

MOST_ENTRIES = 2**26  # in all the masks of one run, which take eight bytes each as lists
# Older reports lack some of these.
TOKEN_VIEW = ("labels", "attention", "peak", "missed", "held", "shares", "flips", "text_bytes", "new_bits")
LANE_VIEW = ("preview", "plot", "error", "entry_bits", "full_text_bytes")


def page_of(report: Report) -> Message:
    """Each question's messages, the first one's first, and the counts over them."""
    try:
        view = report.view or {}
        questions: list[Message] = [{"messages": list(_first_question(report, view))}]
        for saved in view.get("follow_ups") or []:
            asked = {"question": str(saved["question"]), "expected": str(saved.get("expected") or "")}
            questions.append(asked | {"messages": list(_follow_up(report, view, saved))})
        return {"questions": questions, "tallies": view.get("tallies") or []}
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        if isinstance(error, RequestError):
            raise
        raise RequestError(f"What the page saved in this report is damaged ({type(error).__name__}).") from None


def _first_question(report: Report, view: Message) -> Iterator[Message]:
    # In a report with slider runs the slider moved every lane, though some may have stopped at their smallest size.
    apart = [] if view.get("ladder") else SliderPlace.of(report.request).apart
    lanes = [replace(lane, pinned=True) if at in apart else lane for at, lane in enumerate(report.request.lanes)]
    prompt = _prompt(report, view.get("labels"), view.get("picture"), lane_names(lanes, on_slider=True))
    yield prompt
    if planned := view.get("planned"):  # the report may have been saved before all of them were answered
        yield {"type": "slider_ratios", "ratios": convert(planned, list[float], "planned"), "note": ""}
    with_pins = replace(report, request=report.request.replace(lanes=lanes))
    for message in _run(with_pins, view.get("lanes") or [], None, view.get("slider"), prompt["names"]):
        for lane, spec in zip(message["lanes"], prompt["request"]["lanes"], strict=True) if "end" in message else ():
            lane["spec"] = spec  # as it was saved
        yield message
    for packed in view.get("ladder") or []:
        yield {"type": "slider_run", "messages": _unpacked(report, packed, prompt["names"])[1]}


def _follow_up(report: Report, view: Message, saved: Message) -> Iterator[Message]:
    names = lane_names(report.request.lanes, on_slider=True)
    for number, packed in enumerate(saved["runs"]):
        fields = {name: saved.get(name) or [] for name in ("context_ids", "question_ids", "prompt_pieces")}
        request = saved["request"] | {"context": report.request.context, "image": report.request.image}
        asked, messages = _unpacked(report, packed | fields, names, request)
        if number:
            yield {"type": "slider_run", "messages": messages}
        else:
            yield from [_prompt(asked, saved.get("labels"), view.get("picture"), names), *messages]


def _prompt(report: Report, labels: Any, picture: Any, names: list[str]) -> Message:
    return prompt_message(
        report.request,
        names,
        layer_heads=list(map(len, report.lanes[0].kept)),
        windows=report.windows,
        context_ids=report.context_ids,
        question_ids=report.question_ids,
        pieces=report.prompt_pieces,
        labels=labels,
        picture=picture,
    )


def _unpacked(
    report: Report, packed: Message, names: list[str], request: Message | None = None
) -> tuple[Report, list[Message]]:
    """A run in a `view` has no prompt, and its masks are bits."""
    data = {name: getattr(report, name) for name in ("format", "context_ids", "question_ids", "prompt_pieces")}
    data |= {name: value for name, value in packed.items() if name not in ("specs", "columns", "views", "slider")}
    data["request"] = (request or report.request.to_dict()) | {"lanes": packed["specs"], "ratio_changes": []}
    data["request"]["format"] = report.format
    heads, context = list(map(len, report.lanes[0].kept)), len(data["context_ids"])
    lengths = [(context, context + len(data["question_ids"]) + len(lane["token_ids"]) - 1) for lane in data["lanes"]]
    require_room(heads, lengths)
    data["lanes"] = [
        lane
        | {
            name: positions(mask_of(lane[name], heads, n), heads)
            for name, n in zip(("kept", "final_kept"), ends, strict=True)
        }
        for lane, ends in zip(data["lanes"], lengths, strict=True)
    ]
    run = Report.from_dict(data)
    return run, list(_run(run, packed["views"], packed.get("columns"), packed.get("slider"), names))


def require_room(heads: list[int], lengths: list[tuple[int, int]]) -> None:
    if sum(map(bool, heads)) * max(heads) * sum(max(1, length) for pair in lengths for length in pair) > MOST_ENTRIES:
        raise RequestError("The report is too large for the page. Open it with kvdemo.Report.load.")


def mask_of(text: str, heads: list[int], length: int) -> Mask:
    """The bits are of the layers with attention, each padded to the most heads."""
    shape = sum(map(bool, heads)), max(heads), length
    return np.unpackbits(np.frombuffer(base64.b64decode(text), np.uint8))[: np.prod(shape)].reshape(shape).astype(bool)


def positions(mask: Mask, heads: list[int]) -> Positions:
    layers = iter(to_positions(mask))
    return [next(layers)[:count] if count else [] for count in heads]


def _run(
    report: Report, views: list[Message], columns: list[int] | None, slider: float | None, names: list[str]
) -> Iterator[Message]:
    lanes, prompt = report.lanes, len(report.context_ids) + len(report.question_ids)
    require_room(list(map(len, lanes[0].kept)), [(prompt, prompt + len(lane.token_ids)) for lane in lanes])
    views, columns = [*views, *[{}] * len(lanes)][: len(lanes)], columns or list(range(len(lanes)))
    steps = max(len(lane.token_ids) for lane in lanes)
    end = views[0].get("end") or prompt + steps
    if not prompt + steps - 1 <= end <= prompt + max(steps, report.request.steps):
        raise ValueError(end)
    drawn = [
        {"size": lane.size, "kept": pack(np.packbits(report.mask(at)))} | {name: view.get(name) for name in LANE_VIEW}
        for at, (lane, view) in enumerate(zip(lanes, views, strict=True))
    ]
    slider = SliderPlace.of(report.request).start if slider is None else slider
    yield start_message(report.request.lanes, drawn, end, slider, columns)
    changes = {change.step: change.ratio for change in report.request.ratio_changes}
    views = [
        view if view.get("flips") else view | {"flips": _last_flips(report, at, end)} for at, view in enumerate(views)
    ]
    for step in range(steps):
        tokens = [_token(at, lane, views[at], step) for at, lane in enumerate(lanes) if step < len(lane.token_ids)]
        yield {"type": "step", "ratio": changes.get(step), "tokens": tokens}
    yield finished_message(report, [names[column] for column in columns])


def _token(index: int, lane: LaneReport, view: Message, step: int) -> Message:
    text = lane.pieces[step] if lane.pieces else "" if step else lane.text
    seen = {name: view[name][step] if view.get(name) else None for name in TOKEN_VIEW}
    return seen | {
        "lane": index,
        "text": text,
        "labels": seen["labels"] or (text if lane.pieces else f"[{lane.token_ids[step]}]"),
        "logprob": lane.logprobs[step],
        "kl": lane.kl[step] if lane.kl else None,
        "lost": lane.attention_lost[step] if lane.attention_lost else None,
        "departs": step == lane.first_divergence,
    }


def _last_flips(report: Report, lane: int, end: int) -> list[str]:
    """A report with no view has only the first mask and the last, so all that differs changes at the last token."""
    first, last = (
        np.pad(mask, ((0, 0), (0, 0), (0, end - mask.shape[2])), constant_values=True)
        for mask in (report.mask(lane), report.mask(lane, final=True))
    )
    return [""] * (len(report.lanes[lane].token_ids) - 1) + [pack(np.flatnonzero(first != last).astype(np.int32))]
