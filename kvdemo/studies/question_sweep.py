"""The sweep over many questions about one text: the user's own, or made-up ones."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from kvdemo.engine.plan import Plan, resolve
from kvdemo.engine.shared_context import SharedContext, in_groups
from kvdemo.errors import RequestError
from kvdemo.models.model import Model
from kvdemo.schema.events import Progress
from kvdemo.schema.lane import Lane
from kvdemo.schema.request import Request
from kvdemo.studies.made_up_questions import make_up
from kvdemo.studies.sweep import GREEDY, LANES_AT_ONCE, Point, Sweep, point_of, reachable_lanes, sweep_lanes
from kvdemo.verdicts.judge import smallest_keeper, verdict
from kvdemo.verdicts.sentences import share_of_memory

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
    model: Model, request: Request, questions: list[str], ratios: tuple[float, ...]
) -> Iterator[Progress | Sweep]:
    """With no `questions`, it makes some up."""
    request, made_up = request.replace(**GREEDY), not questions
    if made_up:
        resolve(model, request)  # refuses before any work
        yield Progress("Making up questions", 0.0)
        if not (questions := make_up(model, request.context)):
            raise RequestError(f"{model.name} wrote no question about this text. Give some of your own.")
    plans = [resolve(model, request.replace(question=question)) for question in questions]
    lanes = reachable_lanes(model, plans[0], sweep_lanes([lane.lane for lane in plans[0].lanes], ratios))
    shared, points = SharedContext(model, plans[0], lanes), list[Point]()
    for group in in_groups(lanes, LANES_AT_ONCE):
        yield Progress(f"Asking {len(questions)} questions", len(points) / len(lanes))
        full, *others = (_merged(replies, made_up) for replies in _answered(shared, plans, [Lane("full"), *group]))
        points += others
    best = smallest_keeper({at: point for at, point in enumerate(points) if max(point.size, point.held_share) < 1})
    advice = _advice(None if best is None else points[best], len(questions), made_up)
    yield Sweep(full.text, replace(full, outcome="reference"), points, 1.0, advice, best, questions)


def _answered(shared: SharedContext, plans: list[Plan], lanes: list[Lane]) -> Iterator[Sequence[Point]]:
    """For each lane, a point for each question."""
    found = {
        at: list(map(point_of, lanes, report.lanes, report.lanes, verdict(report).lanes))
        for at, report in shared.ask(plans, lanes)
    }
    return zip(*(found[at] for at in sorted(found)), strict=True)


def _merged(points: Sequence[Point], made_up: bool) -> Point:
    drift, kept, share, held = (
        fmean(getattr(point, name) for point in points) for name in ("drift", "kept", "held_share", "held_bytes")
    )
    passes = drift <= MOST_DRIFT if made_up else kept >= ENOUGH - 1e-9
    point = replace(points[0], drift=drift, kept=kept, held_share=share, held_bytes=round(held), perplexity=None)
    return replace(point, outcome="kept" if passes else "lost")


def _advice(best: Point | None, count: int, made_up: bool) -> str:
    passes = f"keeps the full cache's answer to {ENOUGH:.0%} of the {count} questions"
    if made_up:
        passes = f"drifts at most {MOST_DRIFT} on {count} questions that the model made up"
    if not best:
        return f"Keep the full cache: no smaller one in this sweep {passes}."
    share = share_of_memory(best.held_share)
    return f"Use {best.lane.label}: at {share}, it is the smallest cache in this sweep that {passes}."
