"""The most memory that a plan can need, known before its prefill. The benchmark checks it against measured peaks."""

from dataclasses import replace

import torch
from torch import Tensor

from kvdemo.attention.sdpa import MASK_CELLS
from kvdemo.attention.tiled import FEWEST_ROWS, TILE
from kvdemo.cache.compressed import CompressedCache
from kvdemo.cache.memory import ALIGN, Memory, aligned
from kvdemo.engine.eviction import room
from kvdemo.engine.lane_plan import LanePlan
from kvdemo.engine.model_runner import LONGEST_PASS
from kvdemo.engine.plan import Plan
from kvdemo.engine.sizes import budget_within, estimated_size, mean_kept
from kvdemo.models.model import Model
from kvdemo.parts import Scorer
from kvdemo.parts.guard import Guarded
from kvdemo.parts.ranking import Budget, Size
from kvdemo.parts.reader import GRADIENT_CHUNK, LOGITS_AT_ONCE, REPLAY_CHUNK
from kvdemo.parts.recipes import needs_of
from kvdemo.schema.spec import ModelSpec

_PADDING = 8 * ALIGN  # for each group of layers: its few tensors each start on a boundary

# Bytes for each head's every token, besides its key and value.
SCORER_TABLES = 32  # scores, order and rank, and the sorting that makes them
LANE_TABLES = 48  # positions, masks and attention, and the report's lists
SLACK, SPARE_ENTRIES = 0.02, 2  # in each head, for allocators that round
LOGIT_COPIES = 6  # of each row's, for sampling and drift


def reference_rows(plan: Plan) -> int:
    """Rows of the full cache when every lane has gone its own way."""
    return sum(plan.drift or lane.is_full for lane in plan.lanes)


def full_cache_bytes(model: Model, plan: Plan, horizon: int) -> int:
    """A `full` lane with room until `horizon` tokens. Its tail keeps what leaves a sliding window."""
    n = len(plan.prompt.context)
    return model.cache_bytes(n) + (horizon - n) * model.spec.token_bytes(model.decoder.dtype.itemsize)


def lane_bytes(model: Model, plan: Plan, lane: LanePlan) -> int:
    """The most that a lane's cache holds.

    Only where its ratio may fall, or a plug-in allocates, is that every entry.
    """
    spec, recipe, n = model.spec, lane.recipe, len(plan.prompt.context)
    counts, bits, seen = torch.zeros((len(spec.layers), spec.kv_heads), dtype=torch.long), None, 0
    if recipe.scorer and not (plan.may_move(lane) or isinstance(recipe.allocator, Guarded)):
        (counts, bits), seen = _most_kept(spec, lane, n, plan.prompt.protected), n
    # A cache that is built later can start one more group of quantised keys in each head.
    horizon = plan.end + (recipe.encoding.longest_pass(0) or 0)
    space, no_data = room(None, plan.prompt.length, horizon), Memory(torch.device("meta"))
    cache = CompressedCache.empty(spec, recipe.encoding, counts, seen, space, model.decoder.dtype, no_data, seen, bits)
    # Keys that lack channels keep those of later tokens apart, unquantised.
    later = plan.end - n + 1 if recipe.encoding_at(Budget(1.0)).key_ratio else 0
    return aligned(cache.nbytes + later * spec.token_bytes(model.decoder.dtype.itemsize) + _PADDING * len(spec.groups))


def _most_kept(spec: ModelSpec, lane: LanePlan, n: int, protected: int) -> tuple[Tensor, Tensor | None]:
    """The mean entries [layer, kv_head] that a head keeps at most, and with mixed bits a table with their bits."""
    recipe, budget, length = lane.recipe, lane.target, n - protected
    if isinstance(budget, Size):
        # Scores decide how many entries a format with a residual leaves whole, and so how many fit.
        plain = replace(recipe, scorer=Scorer(), policy=None) if recipe.encoding.longest_pass(0) else recipe
        budget = budget_within(budget, recipe, length, lambda one: estimated_size(spec, plain, n, one, protected))
        # The next larger one, since scores can also decide whether one more block of entries fits.
        budget = Budget(max(0.0, budget.ratio - 1 / (max(1, length) * recipe.allocator.steps_per_entry)))

    def kept(budget: Budget) -> Tensor:
        means = torch.tensor([mean_kept(layer, recipe, n, budget, protected) for layer in spec.layers])
        return (means * (1 + SLACK) + SPARE_ENTRIES).long()[:, None].expand(-1, spec.kv_heads)

    visible = torch.tensor([layer.visible(n) for layer in spec.layers])[:, None]
    counts = (kept(budget) + protected + (recipe.encoding.longest_pass(0) or 0)).minimum(visible)
    if not (planes := recipe.allocator.planes(budget, length)) or recipe.reads_in_chunks(n, False):
        return (counts if not planes else (2 * counts).minimum(visible)), None
    places = torch.arange(int(counts.max()))
    return counts, torch.stack([places < kept(one).minimum(counts - protected)[..., None] for one in planes]).sum(
        0, dtype=torch.uint8
    )


def cache_bytes(model: Model, plan: Plan) -> int:
    """The keys and values that last through the run: the lanes, and if it is needed the context with its tails."""
    n = len(plan.prompt.context)
    tails = reference_rows(plan) * (plan.end - n) * model.spec.token_bytes(model.decoder.dtype.itemsize)
    lanes = sum(lane_bytes(model, plan, lane) for lane in plan.lanes if not lane.is_full)
    return aligned(model.cache_bytes(n) + tails + _PADDING * len(model.spec.groups)) * plan.reads_context + lanes


def working_bytes(model: Model, plan: Plan) -> int:
    """All else: statistics, tables, and whichever of the prefill and the question takes more."""
    spec, n, recipes = model.spec, len(plan.prompt.context), plan.recipes
    entries = len(spec.layers) * spec.kv_heads * plan.end
    scorers, rewrites = {scorer for r in recipes for scorer in r.scorers}, {r.rewrite for r in recipes if r.rewrite}
    kept = entries * (SCORER_TABLES * len(scorers) + LANE_TABLES * len(recipes))
    compacting = {r.rewrite: r.compaction for r in recipes if r.reads_in_chunks(n, bool(plan.prompt.picture))}
    for rewrite in rewrites:  # one that reads in chunks works on no more than it would read whole
        kept += rewrite.working_bytes(spec, compaction.whole if (compaction := compacting.get(rewrite)) else n)
    kept += model.cache_bytes(n) * (not plan.reads_context)
    kept += sum(map(plan.may_move, plan.lanes)) * (plan.end - n) * spec.token_bytes(model.decoder.dtype.itemsize)
    needs = needs_of(recipes)
    gradients = model.decoder.gradient_bytes(min(n, GRADIENT_CHUNK), n) if "gradients" in needs else 0
    logits = 4 * LOGIT_COPIES * min(n, LOGITS_AT_ONCE) * model.vocabulary * ("logprobs" in needs)
    return (
        kept
        + _replay_bytes(model, n, needs)
        + max(_prefill_bytes(model, n, needs), gradients, logits, _question_bytes(model, plan))
    )


def _replay_bytes(model: Model, n: int, needs: set[str]) -> int:
    """Each token's queries and keys. Its hidden states, outputs and gradients are about as wide as its queries."""
    queries, keys = (sum(layer.projection_widths[part] for layer in model.spec.layers) for part in (0, 1))
    replay = (queries + keys + queries * len(needs & {"hidden_states", "over_context"})) * ("replay" in needs)
    return n * (replay + (2 * queries + keys) * ("gradients" in needs)) * model.decoder.dtype.itemsize


def peak_bytes(model: Model, plan: Plan) -> int:
    """What a server admits a run by."""
    return cache_bytes(model, plan) + working_bytes(model, plan)


def answering_bytes(model: Model, plan: Plan) -> int:
    """The same for a run that starts from a context which has been analysed."""
    spec, rewrites = model.spec, {recipe.rewrite for recipe in plan.recipes if recipe.rewrite}
    tables = len(spec.layers) * spec.kv_heads * plan.end * LANE_TABLES * len(plan.lanes)
    fitting = sum(rewrite.working_bytes(spec, len(plan.prompt.context)) for rewrite in rewrites)
    return cache_bytes(model, plan) + tables + max(fitting, _question_bytes(model, plan))


def _prefill_bytes(model: Model, n: int, needs: set[str]) -> int:
    widest = max(model.spec.layers, key=lambda layer: sum(layer.projection_widths))
    keys = n + min(n, REPLAY_CHUNK) * ("replay" in needs)
    copies = 2 * keys * sum(widest.projection_widths) * 4  # a layer's tensors as attention and scorers lay them out
    tile = widest.kv_heads * min(max(TILE[model.decoder.device.type], FEWEST_ROWS * keys), widest.group * keys * keys)
    return model.decoder.working_bytes(n) + copies + 4 * (tile + min(MASK_CELLS, keys * keys))


def _question_bytes(model: Model, plan: Plan) -> int:
    rows, length = reference_rows(plan) + len(plan.lanes), min(LONGEST_PASS, len(plan.prompt.question))
    length = min(length, max(1, LONGEST_PASS * 4 // rows))
    buffers = rows * length * sum(sum(layer.projection_widths) for layer in model.spec.layers)
    weights = 3 * max(layer.query_heads for layer in model.spec.layers) * length * plan.end
    states = 3 * rows * model.spec.state_numbers  # the old, the batch of them and the new
    return 4 * (buffers + weights + states + LOGIT_COPIES * rows * model.vocabulary)
