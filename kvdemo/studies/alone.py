"""What each lane costs by itself. In a comparison lanes share every step, so no lane has a time of its own."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kvdemo.engine.api import final_report
from kvdemo.engine.batch import stream_run
from kvdemo.engine.controls import Controls
from kvdemo.engine.prompt import Job
from kvdemo.engine.run import Run
from kvdemo.models.model import Model

STEPS = 24


@dataclass
class Alone:
    lane: int
    first_token_s: float  # the prefill, with this strategy's statistics, and the question
    step_ms: float | None


def time_alone(model: Model, job: Job, controls: Controls) -> Iterator[Alone]:
    for index, lane in enumerate(job.request.lanes):
        settings: dict[str, Any] = {"drift": False, "ignore_eos": True, "forced_ids": None, "ratio_changes": []}
        request = job.request.replace(lanes=[lane], max_new_tokens=min(STEPS, job.request.steps), **settings)
        timing = final_report(stream_run(Run(model, Job(request, job.prompt), controls))).timing
        controls.check()
        yield Alone(index, timing["first_token_s"], timing["step_ms"])
