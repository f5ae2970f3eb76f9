"""The sweep, as the page orders it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kvdemo.engine.context import Context
from kvdemo.engine.controls import Controls
from kvdemo.engine.peak_bytes import cache_bytes, working_bytes
from kvdemo.engine.plan import resolve
from kvdemo.models.model import Model
from kvdemo.schema.lane import Lane
from kvdemo.schema.request import Request
from kvdemo.server.sessions.sessions import Session
from kvdemo.server.tasks import gpu_pace
from kvdemo.server.tasks.task import Answer, Order, Task
from kvdemo.studies.sweep import LANES_AT_ONCE, Point, line_name, run_sweep, sweep_lanes
from kvdemo.validation import plain
from kvdemo.viz.page_messages import Message


@dataclass(frozen=True)
class SweepTask(Task):
    @classmethod
    def check_request(cls, request: Request) -> None:
        sweep_lanes(request.lanes)  # refuses lanes that have nothing to sweep

    @classmethod
    def planned(cls, model: Model, request: Request, order: Order) -> "SweepTask":
        return cls(resolve(model, request, on_slider=True))

    @property
    def _points(self) -> list[Lane]:
        return sweep_lanes([lane.lane for lane in self.plan.lanes])

    def peak_bytes(self, model: Model) -> int:
        analysed = self.plan.vary(lanes=[lane.lane for lane in self.plan.lanes if not lane.is_full])
        at_once = self.plan.vary(lanes=self._points[:LANES_AT_ONCE], drift=True)
        return cache_bytes(model, at_once) + max(working_bytes(model, variant) for variant in (analysed, at_once))

    def gpu_seconds(self, model: Model) -> gpu_pace.Stages:
        """Each point is scored on the full cache's answer, and then writes its own."""
        plan, runs = self.plan, 2 * math.ceil(len(self._points) * 1.25)
        building = gpu_pace.building(model, plan)["building"] * runs / len(plan.lanes)
        opening = gpu_pace.opening(model, plan, plan.prompt.length * gpu_pace.passes(plan))
        return opening | {"building": building} | gpu_pace.decoding(model, plan, runs + 2, plan.decoding.steps)

    def perform(self, model: Model, controls: Controls, context: Context | None, answer: Answer) -> Iterator[Any]:
        return run_sweep(model, self.plan, controls)

    def messages(self, model: Model, results: Iterator[Any], session: Session) -> Iterator[Message]:
        for sweep in results:
            points = {"full": _point(sweep.full), "points": list(map(_point, sweep.points))}
            yield {"type": "sweep", **plain(sweep), **points}


def _point(point: Point) -> Message:
    return {**plain(point), "name": point.lane.label, "line": line_name(point.lane)}
