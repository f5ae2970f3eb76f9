"""Drift, perplexity and bytes against ratio, for one prompt, with the full cache's answer forced."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kvdemo.engine.controls import Controls
from kvdemo.engine.prompt import Job
from kvdemo.events import Progress
from kvdemo.models.model import Model
from kvdemo.report import LaneReport
from kvdemo.request import Lane
from kvdemo.strategies.base import BITS
from kvdemo.studies.shared_context import SharedContext, in_groups

RATIOS = (0.25, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
LANES_AT_ONCE = 8


@dataclass
class Point:
    lane: Lane
    achieved_ratio: float
    drift: float
    perplexity: float  # of the full cache's answer
    cache_bytes: int
    same_answer: bool  # greedy decoding would write the full cache's answer, token for token


@dataclass
class Sweep:
    answer: str
    full: Point
    points: list[Point]
    fraction: float
    recommendation: str | None = None  # set in the last one


def sweep_lanes(lanes: list[Lane], ratios: tuple[float, ...] = RATIOS) -> list[Lane]:
    """Each distinct strategy at each ratio. KIVI has none, and is swept over its bits."""
    distinct = {lane.build(): lane for lane in lanes if lane.strategy != "full"}
    moving = [lane for strategy, lane in distinct.items() if strategy.follows_ratio]
    fixed = [lane for strategy, lane in distinct.items() if not strategy.follows_ratio and lane.strategy != "kivi"]
    if any(lane.strategy == "kivi" for lane in lanes):
        fixed += [Lane("kivi", options={"bits": bits}) for bits in reversed(BITS)]
    return [replace(lane, ratio=ratio, budget=None, pinned=False) for ratio in ratios for lane in moving] + fixed


def sweep(model: Model, job: Job, controls: Controls, ratios: tuple[float, ...] = RATIOS) -> Iterator[Progress | Sweep]:
    """Yield the sweep so far after each group of points."""
    lanes = sweep_lanes(job.request.lanes, ratios)
    shared = SharedContext(model, job, lanes, controls)
    yield from shared.read()
    settings = {"temperature": 0, "ratio_changes": [], "drift": True}
    answer = shared.run([Lane("full")], **settings).lanes[0]
    forced = {**settings, "forced_ids": answer.token_ids}
    full = _point(Lane("full"), answer)
    # A forced run reserves room for the answer alone; count the full cache likewise.
    full.cache_bytes = model.geometry.cache_bytes(job.prompt.length + len(answer.token_ids) - 1, model.decoder.dtype)
    points: list[Point] = []
    for group in in_groups(lanes, LANES_AT_ONCE):
        yield Sweep(answer.text, full, points, len(points) / len(lanes))
        points = points + list(map(_point, group, shared.run(group, **forced).lanes))
    yield Sweep(answer.text, full, points, 1.0, recommend(full, points))


def _point(lane: Lane, result: LaneReport) -> Point:
    perplexity = math.exp(min(700.0, -sum(result.logprobs) / len(result.logprobs)))
    same = result.first_divergence is None
    return Point(lane, result.achieved_ratio, result.drift or 0.0, perplexity, result.cache_bytes, same)


def describe(lane: Lane) -> str:
    strategy = lane.build()
    parts = [f"{lane.ratio:.0%} removed"] if strategy.follows_ratio and lane.ratio is not None else []
    parts += [f"{strategy.storage_bits} bits"] if strategy.storage_bits else []
    return strategy.title + (" with " + " and ".join(parts) if parts else "")


def recommend(full: Point, points: list[Point]) -> str:
    good = [point for point in points if point.same_answer and point.cache_bytes < full.cache_bytes]
    if not good:
        return "Keep the full cache: no smaller one in this sweep gives its answer to this prompt word for word."
    best = min(good, key=lambda point: (point.cache_bytes, point.drift))
    return (
        f"Use {describe(best.lane)}: at {best.cache_bytes / 1e6:.1f} MB against {full.cache_bytes / 1e6:.1f} MB, "
        "it is the smallest cache in this sweep that still gives the full cache's answer to this prompt."
    )
