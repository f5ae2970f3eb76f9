"""A verdict in one sentence, for the top of the page."""

from dataclasses import replace

from kvdemo.schema.report import Report
from kvdemo.verdicts.records import LaneVerdict, Verdict
from kvdemo.verdicts.sentences import (
    ALL_BUT_GONE,
    CAVEATS,
    NOTHING_TO_JUDGE,
    ONLY_WORDING_TO_JUDGE,
    closest,
    listed,
    memory_of,
    subject,
)


def headline(report: Report, verdict: Verdict, names: list[str]) -> tuple[str, str]:
    """The sentence, and a note on how far to trust it. Either may be empty."""
    results = [
        (replace(lane, name=name), result)
        for lane, name, result in zip(verdict.lanes, names, report.lanes, strict=True)
    ]
    lanes = [lane for lane, result in results if not result.is_full]
    note = CAVEATS[verdict.caveat] if verdict.caveat else ""
    if not lanes:
        return "No compressed lane ran, so there is nothing to compare.", note
    if verdict.caveat in (*NOTHING_TO_JUDGE, *ONLY_WORDING_TO_JUDGE):
        if verdict.caveat in ONLY_WORDING_TO_JUDGE and (same := [lane for lane in lanes if lane.outcome == "kept"]):
            return f"{_keepers(same, lanes, 'match', 'the full cache word for word')}.", note
        ranked = closest(lanes, [result.drift for _, result in results if not result.is_full])
        return (ranked[0], note) if ranked else (note, "")
    kept, lost = ([lane for lane in lanes if lane.outcome == outcome] for outcome in ("kept", "lost"))
    if kept:
        clauses = [_keepers(kept, lanes, "keep", "the answer")]
    else:
        clauses = ["No lane keeps the answer" if len(lost) == len(lanes) else "No lane is known to keep the answer"]
    droppers = [lane for lane in lost if lane.place_kept is not None and lane.place_kept < 0.5]
    if droppers and verdict.place and verdict.caveat != "full cache wrong":
        most = "" if max(lane.place_kept or 0 for lane in droppers) <= ALL_BUT_GONE else "most of "
        clauses.append(f"{listed(droppers)} dropped {most}“{verdict.place.text}”")
    elif lost and kept:
        clauses.append(f"{subject(lost, 'lose')} it")
    return f"{'; '.join(clauses)}.", note


def _keepers(kept: list[LaneVerdict], lanes: list[LaneVerdict], verb: str, what: str) -> str:
    if len(kept) == len(lanes) > 2:
        sentence = f"All {len(lanes)} {verb} {what}"
    else:
        sentence = "Only " * (len(kept) == 1 < len(lanes)) + f"{subject(kept, verb)} {what}"
    least = min(kept, key=lambda lane: lane.held_bytes or 0)
    if least.held_bytes is None or (least.held_share or 0) >= 1:
        return sentence
    alike = all(memory_of(lane) == memory_of(least) for lane in kept)
    return f"{sentence}, {'' if alike else f'{least.name} '}in {memory_of(least)}"
