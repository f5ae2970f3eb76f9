"""How long a GPU should take over each stage of a task: the work that it counts, at prices on the slow side.

The counts are those of benchmarks/launches.py. The prices are for the half of an RTX Pro 6000 that ZeroGPU gives, from
its data sheet and from rules of thumb. No GPU has checked them, so the server corrects them by the times that it sees.
"""

import math

from kvdemo.engine.lane_plan import LanePlan
from kvdemo.engine.plan import Plan
from kvdemo.models.model import Model
from kvdemo.parts.recipes import extra_passes, needs_of

START_SECONDS = 7  # attaching the GPU, moving the weights, and the first use of its libraries

# Seconds for each:
LAUNCH, GRAPHED_LAUNCH = 1e-5, 2e-6
OPERATION = 1 / 50e12  # of a matrix product in 16 bits
BYTE = 1 / 400e9  # read from the GPU's memory
WEIGHT = 40 * BYTE  # of attention, where torch holds it as a matrix, to score or to fit
CELL = 1e-7  # of a lane's mask, which the host draws and reports

# Launches in each layer:
PASS_LAUNCHES = 50  # to read some tokens
LANE_LAUNCHES = 170  # to score, build and ask one lane
FIT_LAUNCHES = 700  # to probe and refit one chunk
STEP_LAUNCHES = 15  # in the graph of a decoding step

LANE_STEP_LAUNCHES = 35  # outside that graph, for each lane's eviction, drift and maps
FIT_TOKENS = 768  # that one chunk adds
FIT_WEIGHTS = 4e6  # for each query head of a chunk

Stages = dict[str, float]  # seconds


def passes(plan: Plan) -> int:
    """How often the prompt is read."""
    return 1 + extra_passes(plan.recipes)


def opening(model: Model, plan: Plan, tokens: int) -> Stages:
    """The call's start, and reading that many `tokens` with the plan's prompt in the cache."""
    spec, length = model.spec, plan.prompt.length
    weights = tokens * sum(layer.query_heads * layer.visible(length) for layer in spec.layers) / 2
    operations = (
        2 * tokens * model.decoder.linear_bytes / model.decoder.dtype.itemsize + 4 * weights * spec.layers[0].key_width
    )
    launches = _depth(model) * PASS_LAUNCHES * math.ceil(tokens / 512)
    scoring = weights * WEIGHT * bool(needs_of(plan.recipes) & {"received", "replay"})
    return {"start": START_SECONDS, "prefill": launches * LAUNCH + operations * OPERATION + scoring}


def building(model: Model, plan: Plan) -> Stages:
    return {"building": sum(_lane_seconds(model, plan, lane) for lane in plan.lanes)}


def decoding(model: Model, plan: Plan, lanes: int, steps: int) -> Stages:
    """Each lane is counted as two full caches: its own, and the one that measures its drift."""
    launches = _depth(model) * STEP_LAUNCHES * GRAPHED_LAUNCH + lanes * LANE_STEP_LAUNCHES * LAUNCH
    read = model.decoder.linear_bytes + 2 * lanes * model.cache_bytes(plan.end)
    return {"decoding": steps * (launches + read * BYTE)}


def _depth(model: Model) -> int:
    return len(model.spec.layers) + len(model.spec.without_attention)


def _lane_seconds(model: Model, plan: Plan, lane: LanePlan) -> float:
    layers, n, compaction = model.spec.layers, len(plan.prompt.context), lane.recipe.compaction
    seconds = len(layers) * (LANE_LAUNCHES * LAUNCH + model.spec.kv_heads * plan.end * CELL)
    if not lane.recipe.refits:
        return seconds
    fits = math.ceil(n / FIT_TOKENS) + (
        max(0, plan.end - n - compaction.newest) // compaction.block if compaction else 0
    )
    # A fit to the probes goes chunk by chunk. One to a replay meets every query with every entry, several times.
    weights = 3 * n * n if "replay" in lane.recipe.needs else FIT_WEIGHTS * max(fits - 1, n / FIT_TOKENS)
    return (
        seconds
        + len(layers) * fits * FIT_LAUNCHES * LAUNCH
        + sum(layer.query_heads for layer in layers) * weights * WEIGHT
    )
