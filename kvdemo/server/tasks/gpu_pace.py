"""Guesses at how long a GPU takes over each stage of a task, for a model of about 1.5B. They are on the slow side."""

from kvdemo.engine.lane_plan import LanePlan
from kvdemo.engine.plan import Plan
from kvdemo.models.model import Model
from kvdemo.parts.recipes import extra_passes
from kvdemo.server.sessions.packed_context import PackedContext

START_SECONDS = 5  # attaching the GPU and moving the weights
LAYER_STEP_SECONDS = 0.0004  # one layer of a decoding step, and as much again for each lane in it
LAYER_TOKEN_SECONDS = 0.00001  # one layer of the prefill, per token
FIT_SECONDS = 0.025  # launching the kernels that refit up to FIT_ENTRIES of one KV head
FIT_ENTRIES = 1024
PAIR_SECONDS = 2e-10  # one query and one entry, in a refit to a replay
BYTE_SECONDS = 5e-9  # moving a context between a worker and the main process
BUILD_SECONDS = 0.4  # building the caches and capturing the step

Stages = dict[str, float]  # seconds


def passes(plan: Plan) -> int:
    """How often the prompt is read."""
    return 1 + extra_passes(plan.recipes)


def opening(model: Model, plan: Plan, tokens: int) -> Stages:
    """The call's start, and reading that many `tokens` with the plan's prompt in the cache."""
    prefill = _depth(model) * tokens * (1 + plan.prompt.length / 8000) * LAYER_TOKEN_SECONDS
    return {"start": START_SECONDS, "prefill": prefill}


def answering(model: Model, plan: Plan, to_build: list[LanePlan]) -> Stages:
    """Building the caches of some of the plan's lanes, and decoding all of them."""
    refitting = sum(_refit_seconds(model, len(plan.prompt.context), lane) for lane in to_build if lane.recipe.refits)
    for lane in plan.lanes:
        if compaction := lane.recipe.compaction:
            n, block = len(plan.prompt.context), compaction.block
            blocks = max(0, plan.end - n - compaction.newest) // block
            refitting += blocks * (BUILD_SECONDS + _refit_seconds(model, block, lane))
    return {"building": BUILD_SECONDS + refitting} | decoding(model, len(plan.lanes), plan.decoding.steps)


def decoding(model: Model, lanes: int, steps: int) -> Stages:
    return {"decoding": _depth(model) * steps * (1 + lanes) * LAYER_STEP_SECONDS}


def moving(model: Model, plan: Plan, context: PackedContext | None) -> Stages:
    """A context comes in if there is one, and goes out if it is new or has a new refit."""
    if context:
        return {"moving": context.nbytes * (1 + any(map(context.lacks_refit, plan.lanes))) * BYTE_SECONDS}
    # A refit keeps the queries and outputs of every query head, for about twice the context's tokens.
    group = max(layer.group for layer in model.spec.layers)
    kept = sum(2 * group if recipe.refits else 1 for recipe in set(plan.recipes) if recipe.rewrite)
    return {"moving": model.cache_bytes(len(plan.prompt.context)) * (1 + kept) * BYTE_SECONDS}


def _depth(model: Model) -> int:
    return len(model.spec.layers) + len(model.spec.without_attention)


def _refit_seconds(model: Model, n: int, lane: LanePlan) -> float:
    """A fit to the probes goes chunk by chunk. One to a replay meets every query with every survivor."""
    seconds = 0.0
    for layer in model.spec.layers:
        pairs = layer.group * layer.visible(n) ** 2 * ("replay" in lane.recipe.needs)
        seconds += layer.kv_heads * (FIT_SECONDS * max(1, layer.visible(n) / FIT_ENTRIES) + PAIR_SECONDS * pairs)
    return seconds
