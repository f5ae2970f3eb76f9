"""`kvdemo.sweep`, over one question, many or none."""

from collections.abc import Iterator, Sequence

from kvdemo.api.reader import suggest
from kvdemo.api.runs import ModelLike, RequestLike, as_model, plan_for, with_files_read
from kvdemo.engine.controls import Controls
from kvdemo.errors import RequestError
from kvdemo.models.model import Model
from kvdemo.models.provenance import provenance
from kvdemo.schema.events import Progress
from kvdemo.schema.request import Request
from kvdemo.schema.rows import Row, lane_fields
from kvdemo.studies import question_sweep
from kvdemo.studies.sweep import RATIOS, Point, Sweep, run_sweep, sweep_lanes
from kvdemo.validation import as_list, parse_ratio


def questions_of(request: Request, more: Sequence[str]) -> list[str]:
    """All that a sweep is to ask. It refuses what it can before a model is loaded."""
    sweep_lanes(request.lanes)
    given = [more] if isinstance(more, str) else as_list(more)
    if not isinstance(given, list) or not all(isinstance(one, str) and one.strip() for one in given):
        raise RequestError("questions must be a list of texts, none of them blank.")
    questions = list(dict.fromkeys(filter(None, [request.question, *given])))
    if _asks_several(request, questions):
        question_sweep.check(request)
    return questions


def _asks_several(request: Request, questions: list[str]) -> bool:
    return len(questions) > 1 or (not questions and question_sweep.asks_nothing(request))


def sweep_events(
    model: Model, request: Request, questions: list[str], ratios: tuple[float, ...] = RATIOS
) -> Iterator[Progress | Sweep | None]:
    """The last is the whole sweep. A question with no expected answer gets one from the text, if it has one."""
    plans = [plan_for(model, request.replace(question=question)) for question in questions or [""]]  # may refuse
    yield Progress("Looking for the answer in the text", 0.0)
    suggestions = [suggest(request.replace(question=question)) for question in questions or [""]]
    answers = [suggestion.answer for suggestion in suggestions]
    if _asks_several(request, questions):
        events: Iterator[Progress | Sweep | None] = question_sweep.run_question_sweep(
            model, request, dict(zip(questions, answers, strict=False)), ratios
        )
    else:
        events = run_sweep(model, plans[0], Controls(), ratios, answers[0])
    for event in events:
        if isinstance(event, Sweep) and event.recommendation and suggestions[0].failure:
            event.recommendation += f" {suggestions[0].failure}"
        yield event


class SweepRows(list[Row]):
    """A row for each point, the full cache first."""

    recommendation: str
    best: Row | None
    questions: list[str]  # if there are several


def sweep(
    request: RequestLike,
    model: ModelLike | None = None,
    *,
    ratios: Sequence[float | str] | None = None,
    questions: Sequence[str] = (),
) -> SweepRows:
    """Answer a request with each of its strategies at each ratio, and find the smallest that keeps the answers.

    `questions` are asked besides the request's own. If there are none at all, the model makes some up.
    """
    request = with_files_read(request)
    steps = RATIOS if ratios is None else tuple(map(parse_ratio, ratios))
    asked = questions_of(request, questions)
    loaded = as_model(request.model if model is None else model, request.dtype)
    *_, found = sweep_events(loaded, request, asked, steps)
    assert isinstance(found, Sweep)
    rows = SweepRows(_point_row(point) | provenance(loaded) for point in [found.full, *found.points])
    rows.recommendation, rows.best = found.recommendation or "", None if found.best is None else rows[1 + found.best]
    rows.questions = found.questions
    return rows


def _point_row(point: Point) -> Row:
    fields = {name: value for name, value in vars(point).items() if name != "lane"}
    return lane_fields(point.lane) | fields | {"serving": point.serving and point.serving.text}
