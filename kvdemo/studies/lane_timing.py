"""What each lane costs by itself. In a comparison lanes share every step, so no lane has a time of its own."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kvdemo.api.runs import final_report
from kvdemo.engine.controls import Controls
from kvdemo.engine.decode import Run
from kvdemo.engine.plan import Plan
from kvdemo.engine.scheduler import stream_run
from kvdemo.models.model import Model

STEPS = 24


@dataclass
class Alone:
    lane: int
    first_token_s: float  # the prefill, with this strategy's statistics, and the question
    step_ms: float | None


def time_alone(model: Model, plan: Plan, controls: Controls) -> Iterator[Alone]:
    settings: dict[str, Any] = {"drift": False, "ignore_eos": True, "forced_ids": None, "ratio_changes": []}
    for index, lane in enumerate(plan.lanes):
        alone = plan.vary(lanes=[lane.lane], max_new_tokens=min(STEPS, plan.decoding.steps), **settings)
        timing = final_report(stream_run(Run(model, alone, controls))).timing
        controls.check()
        yield Alone(index, timing["first_token_s"], timing["step_ms"])
