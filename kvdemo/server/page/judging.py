"""Judges a page's finished runs again, by a suggested or a corrected answer. No model runs."""

from dataclasses import dataclass, replace
from typing import Any

from kvdemo.api.reader import suggest
from kvdemo.errors import RequestError
from kvdemo.schema.report import LaneReport, Report
from kvdemo.server.admission import parse_request
from kvdemo.validation import convert, plain
from kvdemo.verdicts.headline import with_headline
from kvdemo.verdicts.judge import verdict_of
from kvdemo.verdicts.reference import Judge

MOST_RUNS = 32  # in one call


@dataclass
class PageRun:
    """What a verdict needs of a run. Its masks are large, so the page reads them itself and sends `place_kept`."""

    specs: list[dict[str, Any]]
    ratio_changes: list[dict[str, Any]]
    names: list[str]
    lanes: list[dict[str, Any]]
    place_kept: list[float | None]


def find_answer(request: Any) -> Any:
    return plain(suggest(parse_request(request)))


def place(**question: Any) -> Any:
    """Where the context holds the answer."""
    return plain(Judge(_without_lanes(**question)).reference.place)


def judge(runs: Any, **question: Any) -> list[dict[str, Any]]:
    """A verdict for each of a question's runs."""
    asked, checked = _without_lanes(**question), convert(runs, list[PageRun], "runs", strict=False)
    if len(checked) > MOST_RUNS:
        raise RequestError(f"At most {MOST_RUNS} runs can be judged at once.")
    return [_verdict(asked, run) for run in checked]


def _without_lanes(request: Any, suggested: Any, pieces: Any, context_tokens: Any) -> Report:
    pieces = convert(pieces, list[str], "pieces")
    return Report(
        request=parse_request(request),
        context_ids=[0] * len(pieces[: convert(context_tokens, int, "context_tokens")]),  # only their number is read
        question_ids=[],
        prompt_pieces=pieces,
        suggested=convert(suggested, str | None, "suggested"),
        timing={},
        lanes=[],
    )


def _verdict(asked: Report, run: PageRun) -> dict[str, Any]:
    if not len(run.specs) == len(run.names) == len(run.lanes) == len(run.place_kept):
        raise RequestError("A run to be judged needs a spec, a name, a result and a share for each lane.")
    request = parse_request(asked.request.to_dict() | {"lanes": run.specs, "ratio_changes": run.ratio_changes})
    lanes = convert(
        [lane | {"kept": [], "final_kept": []} for lane in run.lanes], list[LaneReport], "lanes", strict=False
    )
    report = replace(asked, request=request, lanes=lanes)
    return with_headline(report, verdict_of(report, Judge(report), run.place_kept), run.names)
