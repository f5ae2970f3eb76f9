"""The most memory that a plan can need, known before its prefill. The benchmark checks it against measured peaks."""

import torch

from kvdemo.attention.sdpa import MASK_CELLS
from kvdemo.attention.tiled import FEWEST_ROWS, TILE
from kvdemo.cache.compressed import CompressedCache
from kvdemo.cache.memory import ALIGN, Memory, aligned
from kvdemo.engine.eviction import room
from kvdemo.engine.model_runner import LONGEST_PASS
from kvdemo.engine.plan import Plan
from kvdemo.models.model import Model
from kvdemo.parts.ranking import Budget
from kvdemo.parts.reader import GRADIENT_CHUNK, REPLAY_CHUNK
from kvdemo.parts.recipes import Recipe, needs_of

_PADDING = 8 * ALIGN  # for each group of layers: its few tensors each start on a boundary

# Bytes for each head's every token, besides its key and value.
SCORER_TABLES = 32  # scores, order and rank, and the sorting that makes them
LANE_TABLES = 48  # positions, masks and attention, and the report's lists
LOGIT_COPIES = 6  # of each row's, for sampling and drift


def reference_rows(plan: Plan) -> int:
    """Rows of the full cache when every lane has gone its own way."""
    return sum(plan.drift or lane.is_full for lane in plan.lanes)


def full_cache_bytes(model: Model, plan: Plan, horizon: int) -> int:
    """A `full` lane with room until `horizon` tokens. Its tail keeps what leaves a sliding window."""
    n = len(plan.prompt.context)
    return model.cache_bytes(n) + (horizon - n) * model.spec.token_bytes(model.decoder.dtype.itemsize)


def lane_bytes(model: Model, plan: Plan, recipe: Recipe) -> int:
    """A lane's cache with nothing pruned: how much stays is not known yet, and the ratio may fall to 0."""
    spec = model.spec
    nothing = torch.zeros((len(spec.layers), spec.kv_heads), dtype=torch.long)
    # A cache that is built later can start one more group of quantised keys in each head.
    horizon = plan.end + (recipe.encoding.longest_pass(0) or 0)
    space, no_data = room(None, plan.prompt.length, horizon), Memory(torch.device("meta"))
    cache = CompressedCache.empty(spec, recipe.encoding, nothing, 0, space, model.decoder.dtype, no_data)
    # Keys that lack channels keep those of later tokens apart, unquantised.
    later = plan.end - len(plan.prompt.context) + 1 if recipe.encoding_at(Budget(1.0)).key_ratio else 0
    return aligned(cache.nbytes + later * spec.token_bytes(model.decoder.dtype.itemsize) + _PADDING * len(spec.groups))


def cache_bytes(model: Model, plan: Plan) -> int:
    """All keys and values: the context, the full cache's tails and the lanes."""
    n = len(plan.prompt.context)
    tails = reference_rows(plan) * (plan.end - n) * model.spec.token_bytes(model.decoder.dtype.itemsize)
    lanes = sum(lane_bytes(model, plan, lane.recipe) for lane in plan.lanes if not lane.is_full)
    return aligned(model.cache_bytes(n) + tails + _PADDING * len(model.spec.groups)) + lanes


def working_bytes(model: Model, plan: Plan) -> int:
    """All else: statistics, tables, and whichever of the prefill and the question takes more."""
    spec, n, recipes = model.spec, len(plan.prompt.context), plan.recipes
    entries = len(spec.layers) * spec.kv_heads * plan.end
    scorers, rewrites = {scorer for r in recipes for scorer in r.scorers}, {r.rewrite for r in recipes if r.rewrite}
    kept = entries * (SCORER_TABLES * len(scorers) + LANE_TABLES * len(recipes))
    compacting = {r.rewrite: r.compaction for r in recipes if r.reads_in_chunks(n, bool(plan.prompt.picture))}
    for rewrite in rewrites:  # one that reads in chunks works on no more than it would read whole
        kept += rewrite.working_bytes(spec, compaction.whole if (compaction := compacting.get(rewrite)) else n)
    kept += sum(lane.movable for lane in plan.lanes) * (plan.end - n) * spec.token_bytes(model.decoder.dtype.itemsize)
    needs = needs_of(recipes)
    gradients = model.decoder.gradient_bytes(min(n, GRADIENT_CHUNK), n) if "gradients" in needs else 0
    return (
        kept
        + _replay_bytes(model, n, needs)
        + max(_prefill_bytes(model, n, needs), gradients, _question_bytes(model, plan))
    )


def _replay_bytes(model: Model, n: int, needs: set[str]) -> int:
    """Each token's queries and keys. Its hidden states, outputs and gradients are about as wide as its queries."""
    queries, keys = (sum(layer.projection_widths[part] for layer in model.spec.layers) for part in (0, 1))
    replay = (queries + keys + queries * len(needs & {"hidden_states", "over_context"})) * ("replay" in needs)
    return n * (replay + (2 * queries + keys) * ("gradients" in needs)) * model.decoder.dtype.itemsize


def peak_bytes(model: Model, plan: Plan) -> int:
    """What a server admits a run by."""
    return cache_bytes(model, plan) + working_bytes(model, plan)


def _prefill_bytes(model: Model, n: int, needs: set[str]) -> int:
    widest = max(model.spec.layers, key=lambda layer: sum(layer.projection_widths))
    keys = n + min(n, REPLAY_CHUNK) * ("replay" in needs)
    copies = 2 * keys * sum(widest.projection_widths) * 4  # a layer's tensors as attention and scorers lay them out
    tile = widest.kv_heads * min(max(TILE[model.decoder.device.type], FEWEST_ROWS * keys), widest.group * keys * keys)
    return model.decoder.working_bytes(n) + copies + 4 * (tile + min(MASK_CELLS, keys * keys))


def _question_bytes(model: Model, plan: Plan) -> int:
    rows, length = reference_rows(plan) + len(plan.lanes), min(LONGEST_PASS, len(plan.prompt.question))
    buffers = rows * length * sum(sum(layer.projection_widths) for layer in model.spec.layers)
    weights = 3 * max(layer.query_heads for layer in model.spec.layers) * length * plan.end
    states = 3 * rows * model.spec.state_numbers  # the old, the batch of them and the new
    return 4 * (buffers + weights + states + LOGIT_COPIES * rows * model.vocabulary)
