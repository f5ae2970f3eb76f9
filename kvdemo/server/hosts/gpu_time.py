"""How many seconds of GPU time to ask for."""

import math

from kvdemo.engine.plan import Plan
from kvdemo.eval import lane_timing, sweep
from kvdemo.models.model import Model
from kvdemo.parts.recipe import extra_passes
from kvdemo.server.sessions.packed_context import PackedContext
from kvdemo.server.tasks.ladder import MOST_REFITTED
from kvdemo.server.tasks.task import Task

MOST_SECONDS = 120
# Guesses at an eager GPU's pace, on the slow side.
START_SECONDS = 8  # attaching the GPU and moving the weights
LAYER_STEP_SECONDS = 0.0004  # one layer of a decoding step, and as much again for each lane in it
LAYER_TOKEN_SECONDS = 0.00001  # one layer of the prefill, per token
HEAD_REFIT_SECONDS = 0.00001  # refitting one KV head, per entry
BYTE_SECONDS = 5e-9  # moving a context between a worker and the main process
RUNG_START_SECONDS = 0.4  # building a rung's caches and capturing its step
# The most that a ladder may add to a call. Each smaller one is tried if the visitor's quota refuses the one before.
LADDER_SECONDS = (15, 5, 0)
EXAMPLE_LADDER_SECONDS = 60


def task_seconds(model: Model, task: Task, context: PackedContext | None = None) -> int:
    """Without the ladder. A run that is given a `context` does not repeat the work in it."""
    plan, length = task.plan, task.plan.prompt.length
    lanes, steps = len(plan.lanes), plan.decoding.steps
    tokens = len(plan.prompt.question) if context else length * (1 + extra_passes(plan.recipes))
    refits = sum(context.lacks_refit(lane) if context else lane.recipe.refits for lane in plan.lanes)
    if task.study:
        rounds = tokens // length
        tokens += rounds * sum(map(len, task.study.queries))
        lanes, steps = len(task.study.queries), rounds
    elif task.kind == "sweep":  # each point is scored on the full cache's answer, and then writes its own
        lanes = 2 * math.ceil(len(sweep.sweep_lanes([own.lane for own in plan.lanes])) * 1.25) + 2
    elif task.kind == "alone":
        tokens, lanes, steps = tokens + length * lanes, 2 * lanes, min(steps, lane_timing.STEPS)
    reading = _depth(model) * tokens * (1 + length / 8000) * LAYER_TOKEN_SECONDS
    refitting = 0 if task.study else refits * _refit_seconds(model, length) * lanes / len(plan.lanes)
    moving = _moved_bytes(model, plan, context) * BYTE_SECONDS if task.drawn else 0
    return math.ceil(START_SECONDS + reading + refitting + moving + _decoding_seconds(model, lanes, steps))


def ladder_allowances(model: Model, task: Task, context: PackedContext | None = None) -> list[int]:
    """The seconds to add for the task's ladder, from the most generous down to none."""
    if not task.ladder or not task.ladder.ratios:
        return [0]
    plan, spare = task.plan, MOST_SECONDS - task_seconds(model, task, context)
    if task.example:
        return [min(EXAMPLE_LADDER_SECONDS, spare)]
    rungs = len(set(task.ladder.ratios) - task.ladder.answered) + 1  # one more for wherever the slider is left
    refits = sum(recipe.refits for recipe in plan.recipes)
    start = RUNG_START_SECONDS + refits * _refit_seconds(model, min(plan.prompt.length, MOST_REFITTED))
    wanted = math.ceil(rungs * (start + _decoding_seconds(model, len(plan.lanes), plan.decoding.steps)))
    return sorted({min(most, wanted, spare) for most in LADDER_SECONDS}, reverse=True)


def _moved_bytes(model: Model, plan: Plan, context: PackedContext | None) -> int:
    """A context comes in if there is one, and goes out if it is new or has a new refit."""
    if context:
        return context.nbytes * (1 + any(map(context.lacks_refit, plan.lanes)))
    rewrites = sum(recipe.rewrite is not None for recipe in plan.recipes)
    return model.cache_bytes(len(plan.prompt.context)) * (1 + 2 * rewrites)


def _depth(model: Model) -> int:
    return len(model.spec.layers) + len(model.spec.without_attention)


def _refit_seconds(model: Model, entries: int) -> float:
    """For one refitting lane to be built, with at most `entries` per head."""
    return sum(layer.kv_heads for layer in model.spec.layers) * entries * HEAD_REFIT_SECONDS


def _decoding_seconds(model: Model, lanes: int, steps: int) -> float:
    return _depth(model) * steps * (1 + lanes) * LAYER_STEP_SECONDS
