"""A verdict in one sentence, for the top of the page."""

from dataclasses import replace
from typing import Any

from kvdemo.schema.report import Report
from kvdemo.validation import plain
from kvdemo.verdicts.records import LaneVerdict, Verdict
from kvdemo.verdicts.sentences import (
    ALL_BUT_GONE,
    CAVEATS,
    NOTHING_TO_JUDGE,
    ONLY_WORDING_TO_JUDGE,
    WORD_FOR_WORD,
    closest,
    departures,
    listed,
    memory_of,
    subject,
)


def with_headline(report: Report, verdict: Verdict, names: list[str]) -> dict[str, Any]:
    """A verdict as the page gets it. `names` are those that the page gives the lanes."""
    sentence, note = headline(report, verdict, names)
    return dict(plain(verdict), headline=sentence, note=note)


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
    drifts = [result.drift for _, result in results if not result.is_full]
    kept, lost = ([lane for lane in lanes if lane.outcome == outcome] for outcome in ("kept", "lost"))
    if verdict.caveat in NOTHING_TO_JUDGE:
        return (ranked[0], note) if (ranked := closest(lanes, drifts)) else (note, "")
    if verdict.caveat in ONLY_WORDING_TO_JUDGE:
        others = departures(lanes, drifts)
        return (
            (f"{_keepers(kept, lanes, 'match', WORD_FOR_WORD)}.", " ".join([*others, note]))
            if kept
            else (others[0], note)
        )
    if verdict.caveat == "full cache wrong":
        lucky = f", though {subject(kept, 'give')} it" if kept else ""
        cut_off = any(result.is_full and result.finish == "length" for result in report.lanes)
        more = " Its reply was cut off, so more new tokens may help." * cut_off
        return f"Even the full cache misses the answer{lucky}.", f"So this run says little about compression.{more}"
    if kept:
        clauses = [_keepers(kept, lanes, "keep", "the answer")]
    else:
        clauses = ["No lane keeps the answer" if len(lost) == len(lanes) else "No lane is known to keep the answer"]
    droppers = [lane for lane in lost if lane.place_kept is not None and lane.place_kept < 0.5]
    if droppers and verdict.place:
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
