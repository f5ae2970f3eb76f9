"""How many seconds of GPU time to ask for: a guess for each stage of a task, corrected by the times that calls took."""

import math
from collections import defaultdict, deque
from dataclasses import dataclass

from kvdemo.engine.lane_plan import LanePlan
from kvdemo.engine.plan import Plan
from kvdemo.errors import RequestError
from kvdemo.models.model import Model
from kvdemo.parts.recipes import extra_passes
from kvdemo.schema.report import Report
from kvdemo.server.sessions.packed_context import PackedContext
from kvdemo.server.tasks.task import Task
from kvdemo.studies import sweep

# The scheduler multiplies a duration by 1.5, and a visitor who is not signed in has 120 s a day.
MOST_SECONDS = 80
USUAL_SECONDS = MOST_SECONDS // 5  # slider runs fill a short run's call up to this
EXAMPLE_SECONDS = 60  # the same for an example, which is the Space's own call

# Guesses at a GPU's pace with a model of about 1.5B, on the slow side.
START_SECONDS = 5  # attaching the GPU and moving the weights
LAYER_STEP_SECONDS = 0.0004  # one layer of a decoding step, and as much again for each lane in it
LAYER_TOKEN_SECONDS = 0.00001  # one layer of the prefill, per token
FIT_SECONDS = 0.025  # launching the kernels that refit up to FIT_ENTRIES of one KV head
FIT_ENTRIES = 1024
PAIR_SECONDS = 2e-10  # one query and one entry, in a refit to a replay
BYTE_SECONDS = 5e-9  # moving a context between a worker and the main process
BUILD_SECONDS = 0.4  # building the caches and capturing the step

REMEMBERED = 16  # observations of each stage, for each model
PRIOR_SECONDS = 1.0  # the guesses count as one observation of this length
MARGIN = 1.25  # on what was observed
LOWEST, HIGHEST = 0.2, 8.0  # the corrections; so one odd call cannot shut out the requests that would correct it

Stages = dict[str, float]  # seconds
REMEDIES = {
    "start": "Try again later.",
    "prefill": "Most of it is the prefill: shorten the context, or leave out the strategies that read it again.",
    "building": "Most of it is refitting: shorten the context, or use fewer lanes of auto and attention matching.",
    "moving": "Most of it is keeping the context for follow-ups: shorten that.",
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
        took |= {} if timing["prefill_reused"] else {"prefill": timing["prefill_s"]}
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

    def seconds(self, model: Model, task: Task, context: PackedContext | None = None) -> int:
        """Without the slider runs. A task that no call could hold is refused."""
        stages = self.corrected(model, guess(model, task, context))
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
        slider_runs = (
            len(set(task.slider_runs.ratios) - task.slider_runs.answered) + 1
        )  # one more for wherever the slider is left
        wanted = slider_runs * sum(self.corrected(model, _answering(model, task.plan, task.plan.lanes)).values())
        usual = EXAMPLE_SECONDS if task.example else USUAL_SECONDS
        allowed = usual - seconds if seconds <= usual else seconds // 4  # slider runs add a quarter
        return min(allowed if task.example else math.ceil(wanted), allowed, MOST_SECONDS - seconds)


def guess(model: Model, task: Task, context: PackedContext | None = None) -> Stages:
    """A run that is given a `context` does not repeat the work in it."""
    plan, length = task.plan, task.plan.prompt.length
    tokens = len(plan.prompt.question) if context else length * (1 + extra_passes(plan.recipes))
    stages = _answering(model, plan, [lane for lane in plan.lanes if not context or context.lacks_refit(lane)])
    if task.study:
        rounds = tokens // length
        tokens += rounds * sum(map(len, task.study.queries))
        stages = {"decoding": _decoding_seconds(model, len(task.study.queries), rounds)}
    elif task.kind == "sweep":  # each point is scored on the full cache's answer, and then writes its own
        points = math.ceil(len(sweep.sweep_lanes([lane.lane for lane in plan.lanes])) * 1.25)
        decoding = _decoding_seconds(model, 2 * points + 2, plan.decoding.steps)
        stages = {"building": stages["building"] * 2 * points / len(plan.lanes), "decoding": decoding}
    prefill = _depth(model) * tokens * (1 + length / 8000) * LAYER_TOKEN_SECONDS
    moving = _moved_bytes(model, plan, context) * BYTE_SECONDS if task.drawn else 0.0
    return {"start": START_SECONDS, "prefill": prefill, "moving": moving, **stages}


def _answering(model: Model, plan: Plan, to_build: list[LanePlan]) -> Stages:
    refitting = sum(_refit_seconds(model, len(plan.prompt.context), lane) for lane in to_build if lane.recipe.refits)
    decoding = _decoding_seconds(model, len(plan.lanes), plan.decoding.steps)
    for lane in plan.lanes:
        if compaction := lane.recipe.compaction:
            n, block = len(plan.prompt.context), compaction.block
            blocks = max(0, plan.end - n - compaction.newest) // block
            refitting += blocks * (BUILD_SECONDS + _refit_seconds(model, block, lane))
    return {"building": BUILD_SECONDS + refitting, "decoding": decoding}


def _moved_bytes(model: Model, plan: Plan, context: PackedContext | None) -> int:
    """A context comes in if there is one, and goes out if it is new or has a new refit."""
    if context:
        return context.nbytes * (1 + any(map(context.lacks_refit, plan.lanes)))
    # A refit keeps the queries and outputs of every query head, for about twice the context's tokens.
    group = max(layer.group for layer in model.spec.layers)
    kept = sum(2 * group if recipe.refits else 1 for recipe in set(plan.recipes) if recipe.rewrite)
    return model.cache_bytes(len(plan.prompt.context)) * (1 + kept)


def _depth(model: Model) -> int:
    return len(model.spec.layers) + len(model.spec.without_attention)


def _refit_seconds(model: Model, n: int, lane: LanePlan) -> float:
    """A fit to the probes goes chunk by chunk. One to a replay meets every query with every survivor."""
    seconds = 0.0
    for layer in model.spec.layers:
        pairs = layer.group * layer.visible(n) ** 2 * ("replay" in lane.recipe.needs)
        seconds += layer.kv_heads * (FIT_SECONDS * max(1, layer.visible(n) / FIT_ENTRIES) + PAIR_SECONDS * pairs)
    return seconds


def _decoding_seconds(model: Model, lanes: int, steps: int) -> float:
    return _depth(model) * steps * (1 + lanes) * LAYER_STEP_SECONDS
