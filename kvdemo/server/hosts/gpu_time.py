"""How many seconds of GPU time to ask for: a task's guess for each stage, corrected by the times that calls took."""

import math
from collections import defaultdict, deque
from dataclasses import dataclass

from kvdemo.errors import RequestError
from kvdemo.models.model import Model
from kvdemo.schema.report import Report
from kvdemo.server.tasks.gpu_pace import Stages
from kvdemo.server.tasks.task import Task

# The scheduler multiplies a duration by 1.5, and a visitor who is not signed in has 120 s a day.
MOST_SECONDS = 80
USUAL_SECONDS = MOST_SECONDS // 5  # slider runs fill a short run's call up to this

REMEMBERED = 16  # observations of each stage, for each model
PRIOR_SECONDS = 1.0  # the guesses count as one observation of this length
MARGIN = 1.25  # on what was observed
LOWEST, HIGHEST = 0.2, 8.0  # the corrections; so one odd call cannot shut out the requests that would correct it

REMEDIES = {
    "start": "Try again later.",
    "prefill": "Most of it is the prefill: shorten the context, or leave out the strategies that read it again.",
    "building": "Most of it is refitting: shorten the context, or use fewer lanes of auto and attention matching.",
    "decoding": "Most of it is writing: ask for fewer new tokens or lanes.",
}


@dataclass(frozen=True)
class Observed:
    """For some stages of one call, the seconds that were guessed and those that it took. It pickles."""

    guessed: Stages
    took: Stages

    @classmethod
    def of_run(cls, guessed: Stages, report: Report) -> "Observed":
        """Lanes may have ended early, so the guess is cut to the steps that ran."""
        timing, steps = report.timing, max(len(lane.token_ids) for lane in report.lanes) - 1
        took = {"building": timing["first_token_s"] - timing["prefill_s"], "decoding": timing["decode_s"]}
        took["prefill"] = timing["prefill_s"]
        return cls(guessed | {"decoding": guessed["decoding"] * steps / report.request.steps}, took)


class CostModel:
    def __init__(self) -> None:
        self._seen: dict[tuple[str, str], deque[tuple[float, float]]] = defaultdict(lambda: deque(maxlen=REMEMBERED))

    def learn(self, model: Model, observed: Observed) -> None:
        for stage, seconds in observed.took.items():
            self._seen[model.name, stage].append((observed.guessed[stage], seconds))

    def corrected(self, model: Model, guessed: Stages) -> Stages:
        def factor(stage: str) -> float:
            seen = list(self._seen[model.name, stage])
            took, expected = MARGIN * sum(amount for _, amount in seen), sum(amount for amount, _ in seen)
            return min(HIGHEST, max(LOWEST, (PRIOR_SECONDS + took) / (PRIOR_SECONDS + expected)))

        return {stage: seconds * factor(stage) for stage, seconds in guessed.items()}

    def seconds(self, model: Model, task: Task) -> int:
        """Without the slider runs. A task that no call could hold is refused."""
        stages = self.corrected(model, task.gpu_seconds(model))
        if (seconds := math.ceil(sum(stages.values()))) > MOST_SECONDS:
            raise RequestError(
                f"The request may take {seconds} s of GPU time, and one call gets at most {MOST_SECONDS}. "
                + REMEDIES[max(stages, key=stages.__getitem__)]
            )
        return seconds

    def slider_runs_seconds(self, model: Model, task: Task, seconds: int) -> int:
        """What to add to the task's `seconds` for its slider runs."""
        if not task.slider_runs or not task.slider_runs.ratios:
            return 0
        slider_runs = len(set(task.slider_runs.ratios) - task.slider_runs.answered)
        slider_runs += bool(slider_runs)  # and one for where the slider is left
        stages = self.corrected(model, task.gpu_seconds(model))
        each = stages["building"] + stages["decoding"]
        allowed = USUAL_SECONDS - seconds if seconds <= USUAL_SECONDS else seconds // 4
        fitting = int(min(allowed, MOST_SECONDS - seconds) / each)  # time for part of a run would buy nothing
        return math.ceil(min(slider_runs, fitting) * each)
