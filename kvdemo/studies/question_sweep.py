"""The sweep over many questions about one text: the user's own, or made-up ones."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from statistics import fmean

from kvdemo.engine.plan import Plan, resolve
from kvdemo.engine.shared_context import SharedContext, in_groups
from kvdemo.errors import RequestError
from kvdemo.models.model import Model
from kvdemo.schema.events import Progress
from kvdemo.schema.lane import Lane
from kvdemo.schema.request import Request
from kvdemo.studies.made_up_questions import make_up
from kvdemo.studies.sweep import GREEDY, LANES_AT_ONCE, Point, Sweep, best_point, point_of, reachable_lanes, sweep_lanes
from kvdemo.verdicts.judge import verdict
from kvdemo.verdicts.sentences import share_of_memory, suggestion_note

ENOUGH = 0.9  # of the user's questions must keep their answers
MOST_DRIFT = 0.02  # on made-up questions, whose answers nobody knows


def asks_nothing(request: Request) -> bool:
    """Whether it is a text and no more."""
    others = request.question, request.question_ids, request.context_ids, request.answer_prefix, request.expected
    return bool(request.context) and not any(others) and not request.image


def check(request: Request) -> None:
    if request.question_visible:
        raise RequestError("With question_visible, each question has a cache of its own. Use eval for several.")
    if request.expected or request.question_ids or request.answer_prefix:
        raise RequestError("expected, question_ids and answer_prefix go with one question. Use eval for several.")


def run_question_sweep(
    model: Model, request: Request, asked: Mapping[str, str | None], ratios: tuple[float, ...]
) -> Iterator[Progress | Sweep]:
    """`asked` has each question, with its suggested answer if there is one. With no questions, it makes some up."""
    request, made_up = request.replace(**GREEDY), not asked
    if made_up:
        yield Progress("Making up questions", 0.0)
        if not (asked := dict.fromkeys(make_up(model, request.context))):
            raise RequestError(f"{model.name} wrote no question about this text. Give some of your own.")
    plans = [resolve(model, request.replace(question=question)) for question in asked]
    lanes = reachable_lanes(model, plans[0], sweep_lanes([lane.lane for lane in plans[0].lanes], ratios))
    shared, points = SharedContext(model, plans[0], lanes), list[Point]()
    for group in in_groups(lanes, LANES_AT_ONCE):
        yield Progress(f"Asking {len(asked)} questions", len(points) / len(lanes))
        answered = list(_answered(shared, plans, [Lane("full"), *group], list(asked.values())))
        counted = [bool(point.kept) for point in answered[0]]  # a miss of the full cache's is no fault of a lane
        full, *others = (_merged(replies, counted, made_up) for replies in answered)
        points += others
    best = best_point(points)
    advice = _advice(None if best is None else points[best], counted, made_up)
    if found := [answer for answer in asked.values() if answer]:
        advice += f" {suggestion_note(found)}"
    yield Sweep(full.text, replace(full, outcome="reference"), points, 1.0, advice, best, list(asked))


def _answered(
    shared: SharedContext, plans: list[Plan], lanes: list[Lane], suggested: list[str | None]
) -> Iterator[Sequence[Point]]:
    """For each lane, a point for each question."""
    found = {}
    for at, report in shared.ask(plans, lanes):
        judged = verdict(replace(report, suggested=suggested[at]))
        found[at] = list(map(point_of, lanes, report.lanes, report.lanes, judged.lanes))
    return zip(*(found[at] for at in sorted(found)), strict=True)


def _merged(points: Sequence[Point], counted: list[bool], made_up: bool) -> Point:
    drift, share, held = (
        fmean(getattr(point, name) for point in points) for name in ("drift", "held_share", "held_bytes")
    )
    kept = fmean([point.kept for point in compress(points, counted)] or [0.0])
    passes = drift <= MOST_DRIFT if made_up else kept >= ENOUGH - 1e-9
    point = replace(points[0], drift=drift, kept=kept, held_share=share, held_bytes=round(held), perplexity=None)
    return replace(point, outcome="kept" if passes else "lost" if any(counted) else "unsure")


def _advice(best: Point | None, counted: list[bool], made_up: bool) -> str:
    count = sum(counted)
    if not count:
        return "Even the full cache misses every answer, so try a larger model."
    missed = f"Even the full cache misses {len(counted) - count} of the {len(counted)} answers, which are not counted. "
    opening = missed * (count < len(counted))
    passes = f"keeps the answers to {ENOUGH:.0%} of the {count} questions" if count > 1 else "keeps the other answer"
    if made_up:
        passes = f"drifts at most {MOST_DRIFT} on {count} questions that the model made up"
    if not best:
        return f"{opening}Keep the full cache: no smaller one in this sweep {passes}."
    share = share_of_memory(best.held_share)
    return f"{opening}Use {best.lane.label}: at {share}, it is the smallest cache in this sweep that {passes}."
