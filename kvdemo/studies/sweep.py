"""One prompt answered by each strategy at each ratio, and the smallest cache that keeps the answer."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from kvdemo.engine.controls import Controls
from kvdemo.engine.lane_plan import resolve_lane
from kvdemo.engine.plan import Plan, check_lane
from kvdemo.engine.shared_context import SharedContext, in_groups
from kvdemo.errors import RequestError
from kvdemo.models.model import Model
from kvdemo.schema.events import Progress
from kvdemo.schema.lane import Lane
from kvdemo.schema.registry import bits_option
from kvdemo.schema.report import LaneReport, Report
from kvdemo.steps import Steps
from kvdemo.validation import choices_of
from kvdemo.verdicts.judge import smallest_keeper, verdict
from kvdemo.verdicts.records import Caveat, LaneVerdict, Outcome, Serving
from kvdemo.verdicts.sentences import CAVEATS, ONLY_WORDING_TO_JUDGE, WORD_FOR_WORD, share_of_memory, suggestion_note

RATIOS = (0.25, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
LANES_AT_ONCE = 8
GREEDY = {"temperature": 0, "ratio_changes": [], "forced_ids": None, "drift": True}


@dataclass
class Point:
    """Every field is described in docs/evaluation.md."""

    lane: Lane
    achieved_ratio: float
    drift: float  # this and the next are measured with the full cache's answer forced
    perplexity: float | None
    text: str  # this and the rest are as a plain run of the lane gives them
    size: float
    held_bytes: int
    held_share: float  # of the full cache's
    outcome: Outcome
    serving: Serving | None
    kept: float  # the share of the questions


@dataclass
class Sweep:
    answer: str
    full: Point
    points: list[Point]
    fraction: float
    recommendation: str | None = None  # set in the last one
    best: int | None = None  # the recommended point, by its index; set in the last one
    questions: list[str] = field(default_factory=list)  # if there are several


def sweep_lanes(lanes: list[Lane], ratios: tuple[float, ...] = RATIOS) -> list[Lane]:
    """Each distinct strategy at each ratio or size. KIVI and TurboQuant have neither, and go over their bits."""
    distinct = {lane.settings: lane for lane in lanes if not lane.is_full}
    if not distinct:
        raise RequestError("There is no strategy to sweep. Add a lane other than the full cache.")
    moving = [replace(lane, budget=None, pinned=False) for lane in distinct.values() if lane.follows_ratio]
    asked = {lane.slider for lane in moving if lane.size is not None and lane.slider is not None}
    swept = [
        lane.at_ratio(ratio)
        for ratio in sorted({*ratios, *asked})
        for lane in moving
        if ratio in ratios or lane.size is not None
    ]
    fixed = [one for lane in distinct.values() if not lane.follows_ratio for one in _at_all_bits(lane)]
    return swept + list({lane.settings: lane for lane in fixed}.values())


def _at_all_bits(lane: Lane) -> list[Lane]:
    option = bits_option(type(lane.settings)) if lane.settings and lane.settings.own_format else None
    if not option or lane.storage.keys != lane.storage.values or not lane.storage.bits:
        return [lane]
    return [Lane(lane.strategy, options=lane.options | {"bits": bits}) for bits in reversed(choices_of(option))]


def reachable_lanes(model: Model, plan: Plan, lanes: list[Lane]) -> list[Lane]:
    """The plan's own lanes have been checked, so only a size can be refused."""
    reachable = []
    for lane in lanes:
        with contextlib.suppress(RequestError):
            check_lane(resolve_lane(lane), model, plan.prompt)
            reachable.append(lane)
    return reachable


def run_sweep(
    model: Model, plan: Plan, controls: Controls, ratios: tuple[float, ...] = RATIOS, suggested: str | None = None
) -> Iterator[Progress | Sweep | None]:
    """Yield the sweep so far after each group of points, and None wherever it can pause."""
    lanes = reachable_lanes(model, plan, sweep_lanes([lane.lane for lane in plan.lanes], ratios))
    shared = SharedContext(model, plan, lanes, controls)
    yield from shared.read()
    baseline = replace((yield from shared.run([Lane("full")], **GREEDY)), suggested=suggested)
    answer, judged = baseline.lanes[0], verdict(baseline)
    full = point_of(Lane("full"), answer, answer, judged.lanes[0])
    points: list[Point] = []
    for group in in_groups(lanes, LANES_AT_ONCE):
        yield Sweep(answer.text, full, points, len(points) / len(lanes))
        points = points + (yield from _measure(shared, baseline, group))
    best = None if judged.caveat == "full cache wrong" else best_point(points)
    advice = _advice(points, best, judged.caveat)
    if judged.basis == "suggested":
        advice += f" {suggestion_note(judged.answers)}"
    yield Sweep(answer.text, full, points, 1.0, advice, best)


def best_point(points: list[Point]) -> int | None:
    """The smallest that keeps the answer, of those that save memory."""
    return smallest_keeper({at: point for at, point in enumerate(points) if max(point.size, point.held_share) < 1})


def _measure(shared: SharedContext, baseline: Report, lanes: list[Lane]) -> Steps[list[Point]]:
    """Force the full cache's answer on the lanes, then let those that would have left it answer freely."""
    full = baseline.lanes[0]
    forced = (yield from shared.run(lanes, **GREEDY | {"forced_ids": full.token_ids})).lanes
    free = [replace(result, finish=full.finish) for result in forced]
    if departing := [index for index, result in enumerate(forced) if result.first_divergence is not None]:
        rerun = yield from shared.run([lanes[index] for index in departing], **GREEDY | {"drift": False})
        for index, result in zip(departing, rerun.lanes, strict=True):
            free[index] = result
    request = baseline.request.replace(lanes=[Lane("full"), *lanes])
    judged = verdict(replace(baseline, request=request, lanes=[full, *free]))
    return list(map(point_of, lanes, forced, free, judged.lanes[1:]))


def point_of(lane: Lane, forced: LaneReport, free: LaneReport, judged: LaneVerdict) -> Point:
    assert free.size is not None and free.held_bytes is not None and judged.held_share is not None
    return Point(
        lane=lane,
        achieved_ratio=forced.achieved_ratio,
        drift=forced.drift or 0.0,
        perplexity=math.exp(min(700.0, -sum(forced.logprobs) / len(forced.logprobs))),
        text=free.text,
        size=free.size,
        held_bytes=free.held_bytes,
        held_share=judged.held_share,
        outcome=judged.outcome,
        serving=judged.serving,
        kept=float(judged.outcome in ("kept", "reference")),
    )


def _advice(points: list[Point], best: int | None, caveat: Caveat | None) -> str:
    sentences = [CAVEATS[caveat]] if caveat else []
    if caveat in ("answer in prefix", "full cache wrong"):  # a point that gives the answer then does so by luck
        return sentences[0]
    by_wording = caveat in ONLY_WORDING_TO_JUDGE
    passes = f"matches {WORD_FOR_WORD}" if by_wording else "keeps the answer"
    if best is not None:
        lane, share = points[best].lane.label, share_of_memory(points[best].held_share)
        sentences.append(f"Use {lane}: at {share}, it is the smallest cache in this sweep that {passes}.")
        sentences += _luck(points, points[best], passes)
        if (chosen := points[best].serving) and any(point.serving and point.serving.engine for point in points):
            sentences.append(chosen.text)
    elif caveat:  # the full cache is then no safe advice either
        sentences.append(f"No smaller cache in this sweep {passes}.")
    else:
        sentences.append("Keep the full cache: no smaller one in this sweep is known to keep the answer.")
    limit = 1 if best is None else points[best].held_share
    if not by_wording and (unsure := sum(point.outcome == "unsure" and point.held_share < limit for point in points)):
        sentences.append(f"The verdict is unsure about {unsure} smaller {'one' if unsure == 1 else 'ones'}.")
    return " ".join(sentences)


def _luck(points: list[Point], best: Point, passes: str) -> list[str]:
    """If the best point's strategy fails with more memory, say so, and name the smallest point with no such doubt."""

    def failures_above(point: Point) -> list[Point]:
        alike = (other for other in points if line_name(other.lane) == line_name(point.lane))
        return [other for other in alike if other.size > point.size and other.outcome != "kept"]

    if not (failed := failures_above(best)):
        return []
    sentences = [
        f"That may be luck: with more memory, {min(failed, key=lambda other: other.size).lane.label} does not."
    ]
    steady = {at: point for at, point in enumerate(points) if point.held_share < 1 and not failures_above(point)}
    if (safer := smallest_keeper(steady)) is not None:
        lane, share = points[safer].lane.label, share_of_memory(points[safer].held_share)
        sentences.append(f"{lane}, at {share}, {passes} at every larger setting too.")
    return sentences


def line_name(lane: Lane) -> str:
    """Equal for the points of one strategy that differ only in their amount, or in their bits if it has none."""
    if lane.follows_ratio:
        return lane.setting
    return replace(lane, options={name: value for name, value in lane.options.items() if name != "bits"}).setting
