"""Tables on stdout and progress on stderr."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:  # here and below, what takes long to import waits until it is used
    from kvdemo.schema.report import Report
    from kvdemo.studies.sweep import Sweep
    from kvdemo.verdicts.records import Verdict

T = TypeVar("T")
MEMORY_COLUMNS = ("held", "of full", "context's size")
SIZE_NOTE = "Held is all that a lane holds at the end, at 16 bits. The context's size is a share of the full context."


def note(text: str, fraction: float = 0) -> None:
    print(text, file=sys.stderr, flush=True)


def _bar(*items: Any, **settings: Any) -> Any:
    from tqdm import tqdm

    return tqdm(*items, **settings)


def progress(items: Iterable[T], total: int, unit: str) -> Iterator[T]:
    """A bar that also suits a log file."""
    return iter(_bar(items, total=total, unit=unit, mininterval=0.1 if sys.stderr.isatty() else 10))


def follow(events: Iterable[T], steps: int) -> Iterator[T]:
    """Pass a run's events on, showing how far it is."""
    from kvdemo.schema.events import Progress, Step

    with _bar(total=1.0, bar_format="{desc} {bar} {elapsed}", leave=False, disable=None) as bar:
        for event in events:
            if isinstance(event, Progress | Step):
                writing = isinstance(event, Step)
                bar.n = (event.index + 1) / steps if isinstance(event, Step) else event.fraction
                bar.set_description_str("Writing" if writing else getattr(event, "stage", ""))
            yield event


@contextlib.contextmanager
def stages() -> Iterator[Callable[[str, float], None]]:
    """Hears of stages and how far each is. A terminal gets a bar, and a log a line for each stage."""
    latest = ""
    with _bar(total=1.0, bar_format="{desc} {bar} {elapsed}", leave=False, disable=None) as bar:

        def notify(stage: str, fraction: float) -> None:
            nonlocal latest
            if bar.disable and stage != latest:
                note(printable(stage))
            latest, bar.n = stage, fraction
            bar.set_description_str(printable(stage))

        yield notify


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def printable(text: str) -> str:
    """A model's text on one line, with no control character left to steer the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def report_table(report: "Report") -> str:
    from kvdemo.verdicts.judge import verdict

    judged = verdict(report)
    header = ["strategy", "removed", *MEMORY_COLUMNS, "drift", "attention lost", "departs at", "outcome", "answer"]
    rows = [
        [
            lane.strategy,
            f"{lane.achieved_ratio:.1%}",
            *memory_cells(lane.held_bytes, judgement.held_share, lane.size),
            "" if lane.drift is None else f"{lane.drift:.3f}",
            f"{sum(lane.attention_lost) / len(lane.attention_lost):.1%}" if lane.attention_lost else "",
            "" if lane.first_divergence is None else f"token {lane.first_divergence + 1}",
            judgement.outcome,
            printable(lane.text),
        ]
        for lane, judgement in zip(report.lanes, judged.lanes, strict=True)
    ]
    timing = report.timing
    step = f", then {timing['step_ms']:.0f} ms a step for all lanes together" if timing["step_ms"] else ""
    return (
        f"{table(header, rows)}\n\n{_lane_notes(report, judged)}{SIZE_NOTE}\n"
        f"{len(report.context_ids):,} context tokens. First token after {timing['first_token_s']:.2f} s{step} "
        f"({timing['device']}, {timing['dtype']}, {timing['mode']}).\n\n{printable(judged.text)}"
    )


def _lane_notes(report: "Report", judged: "Verdict") -> str:
    """What a lane chose, and how to serve it if an engine can or it is the best. The verdict may say that already."""
    notes = []
    for index, (lane, judgement) in enumerate(zip(report.lanes, judged.lanes, strict=True)):
        notes += [f"{judgement.name}: {lane.details[key]}" for key in ("choice", "warning") if key in lane.details]
        if judgement.serving and (index == judged.best or not lane.achieved_ratio):
            notes.append(f"{judgement.name}: {judgement.serving.text}")
    return "".join(f"{printable(note)}\n" for note in [*notes, report.precision_note] if note not in judged.text)


def sweep_table(sweep: "Sweep") -> str:
    header = ["lane", *MEMORY_COLUMNS, "drift"]
    header += ["answers kept", "outcome", "first answer"] if sweep.questions else ["perplexity", "outcome", "answer"]
    rows = [
        [
            point.lane.label,
            *memory_cells(point.held_bytes, point.held_share, point.size),
            f"{point.drift:.3f}",
            f"{point.kept:.0%}" if sweep.questions else f"{point.perplexity:.2f}",
            point.outcome,
            printable(point.text),
        ]
        for point in [sweep.full, *sorted(sweep.points, key=lambda point: point.lane.strategy)]
    ]
    asked = "".join(f"{printable(question)}\n" for question in sweep.questions) + "\n" * bool(sweep.questions)
    return f"{asked}{table(header, rows)}\n\n{SIZE_NOTE}\n\n{printable(sweep.recommendation or '')}"


def memory_cells(held_bytes: int | None, *shares: float | None) -> list[str]:
    held = "" if held_bytes is None else f"{held_bytes / 1e6:.2f} MB"
    return [held, *("" if share is None else f"{share:.1%}" for share in shares)]
