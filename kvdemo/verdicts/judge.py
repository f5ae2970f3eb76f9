"""The one judgement of a report that the page, the command line, the sweep and the exports all show."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from kvdemo.schema.report import Report
from kvdemo.verdicts.engine_flags import serving
from kvdemo.verdicts.names import lane_names
from kvdemo.verdicts.places import share_held
from kvdemo.verdicts.records import Caveat, LaneVerdict, Outcome, Verdict
from kvdemo.verdicts.reference import Judge, Reference
from kvdemo.verdicts.sentences import CAVEATS, NOTHING_TO_JUDGE, suggestion_note, verdict_text


class Judged(Protocol):
    """A lane of a verdict, or a point of a sweep."""

    @property
    def outcome(self) -> Outcome: ...

    @property
    def held_bytes(self) -> int | None: ...


def verdict(report: Report) -> Verdict:
    """Which lanes kept the answer, and which of those is smallest. See docs/evaluation.md."""
    judge = Judge(report)
    place = judge.reference.place
    return verdict_of(report, judge, [share_held(report, lane, place) if place else None for lane in report.lanes])


def verdict_of(report: Report, judge: Judge, place_kept: Sequence[float | None]) -> Verdict:
    """`place_kept` is each lane's share of the answer's place. With it, the report needs no masks."""
    reference, place = judge.reference, judge.reference.place
    names = lane_names(report.request.lanes)
    lanes = [
        LaneVerdict(
            name,
            judge.outcome(lane),
            lane.size,
            place_kept[index],
            serving(spec, lane),
            lane.held_bytes,
            report.held_share(index),
            judge.said(lane),
        )
        for index, (name, spec, lane) in enumerate(zip(names, report.request.lanes, report.lanes, strict=True))
    ]
    compressed = {index: lane for index, lane in enumerate(lanes) if not report.lanes[index].is_full}
    caveat = _caveat(report, reference, lanes)
    drifts = [report.lanes[index].drift for index in compressed]
    text = verdict_text(list(compressed.values()), drifts, caveat, place, reference.basis)
    best = smallest_keeper(compressed)
    if best is not None and caveat != "ratio moved" and _ratio_moved(report):  # the size in the text needs it too
        text += f" {CAVEATS['ratio moved']}"
    if best is not None:
        text = " ".join([text, *_how_to_serve(compressed, best)])
    answers = [answer.text for answer in reference.answers]
    if reference.basis == "suggested":
        text += f" {suggestion_note(answers)}"
    return Verdict(text, reference.basis, caveat, lanes, best, place, answers)


def _how_to_serve(lanes: Mapping[int, LaneVerdict], best: int) -> list[str]:
    """Where the comparison has a lane that an engine can run: how to use the best one, and the best of those."""
    runnable = {index: lane for index, lane in lanes.items() if lane.serving and lane.serving.engine}
    chosen = [lanes[index] for index in dict.fromkeys([best, smallest_keeper(runnable)]) if index is not None]
    return [f"{lane.name}: {lane.serving.text}" for lane in chosen if lane.serving and runnable]


def smallest_keeper(lanes: Mapping[int, Judged]) -> int | None:
    """The index of the lane that kept the answer with the fewest bytes. Of equals, the first."""
    held = {at: lane.held_bytes for at, lane in lanes.items() if lane.outcome == "kept" and lane.held_bytes is not None}
    return min(held, key=held.__getitem__, default=None)


def _caveat(report: Report, reference: Reference, lanes: list[LaneVerdict]) -> Caveat | None:
    """The one that matters most."""
    results = list(zip(report.lanes, (lane.outcome for lane in lanes), strict=True))
    if reference.caveat in NOTHING_TO_JUDGE:
        return reference.caveat
    stopped = [outcome for lane, outcome in results if lane.finish == "stopped"]
    if "unsure" in stopped or (stopped and reference.caveat):
        return "stopped"
    if reference.caveat:
        return reference.caveat
    full = next((outcome for lane, outcome in results if lane.is_full), None)
    if full in ("lost", "unsure"):
        return "full cache wrong" if full == "lost" else "full cache unsure"
    if _ratio_moved(report):
        return "ratio moved"
    if stopped:
        return "stopped"
    return "sampled" if report.request.temperature > 0 else None


def _ratio_moved(report: Report) -> bool:
    return any(
        change.step < len(lane.token_ids) and change.ratio != spec.slider and spec.movable
        for change in report.request.ratio_changes
        for spec, lane in zip(report.request.lanes, report.lanes, strict=True)
    )
