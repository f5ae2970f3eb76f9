"""How many seconds of GPU time to ask for."""

import math

from kvdemo.engine.plan import Plan
from kvdemo.eval import lane_timing, sweep
from kvdemo.models.model import Model
from kvdemo.server.tasks.ladder import MOST_REFITTED
from kvdemo.server.tasks.task import Task
from kvdemo.strategies.recipe import extra_passes

MOST_SECONDS = 120
# Guesses at an eager GPU's pace, on the slow side.
START_SECONDS = 8  # attaching the GPU and moving the weights
LAYER_STEP_SECONDS = 0.0004  # one layer of a decoding step, and as much again for each lane in it
LAYER_TOKEN_SECONDS = 0.00001  # one layer of the prefill, per token
HEAD_REFIT_SECONDS = 0.00001  # refitting one KV head, per entry
RUNG_START_SECONDS = 0.4  # building a rung's caches and capturing its step
# The most that a ladder may add to a call. Each smaller one is tried if the visitor's quota refuses the one before.
LADDER_SECONDS = (15, 5, 0)
EXAMPLE_LADDER_SECONDS = 60


def task_seconds(model: Model, task: Task) -> int:
    """Without the ladder."""
    plan, length = task.plan, task.plan.prompt.length
    lanes, steps = len(plan.lanes), plan.decoding.steps
    tokens = length * (1 + extra_passes(plan.recipes))
    if task.study:
        rounds = tokens // length
        tokens += rounds * sum(map(len, task.study.queries))
        lanes, steps = len(task.study.queries), rounds
    elif task.kind == "sweep":  # each point is scored on the full cache's answer, and then writes its own
        lanes = 2 * math.ceil(len(sweep.sweep_lanes([own.lane for own in plan.lanes])) * 1.25) + 2
    elif task.kind == "alone":
        tokens, lanes, steps = tokens + length * lanes, 2 * lanes, min(steps, lane_timing.STEPS)
    reading = len(model.spec.layers) * tokens * (1 + length / 8000) * LAYER_TOKEN_SECONDS
    refitting = 0 if task.study else _refit_seconds(model, plan, length) * lanes / len(plan.lanes)
    return math.ceil(START_SECONDS + reading + refitting + _decoding_seconds(model, lanes, steps))


def ladder_allowances(model: Model, task: Task) -> list[int]:
    """The seconds to add for the task's ladder, from the most generous down to none."""
    if not task.ladder or not task.ladder.ratios:
        return [0]
    plan, spare = task.plan, MOST_SECONDS - task_seconds(model, task)
    if task.example:
        return [min(EXAMPLE_LADDER_SECONDS, spare)]
    rungs = len(set(task.ladder.ratios) - task.ladder.answered) + 1  # one more for wherever the slider is left
    start = RUNG_START_SECONDS + _refit_seconds(model, plan, min(plan.prompt.length, MOST_REFITTED))
    wanted = math.ceil(rungs * (start + _decoding_seconds(model, len(plan.lanes), plan.decoding.steps)))
    return sorted({min(most, wanted, spare) for most in LADDER_SECONDS}, reverse=True)


def _refit_seconds(model: Model, plan: Plan, entries: int) -> float:
    """For each of the plan's refitting lanes to be built once, with at most `entries` per head."""
    heads = sum(layer.kv_heads for layer in model.spec.layers)
    return sum(recipe.refits for recipe in plan.recipes) * heads * entries * HEAD_REFIT_SECONDS


def _decoding_seconds(model: Model, lanes: int, steps: int) -> float:
    return len(model.spec.layers) * steps * (1 + lanes) * LAYER_STEP_SECONDS
