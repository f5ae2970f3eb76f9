"""Making a Cache: from a context, or from a saved file."""

import dataclasses
import os
from typing import Any

import torch

from kvdemo.api import cache_file
from kvdemo.api.cache import Cache
from kvdemo.api.cache_header import EvictionHeader, Header
from kvdemo.api.cache_state import CONTEXT_IDS, CacheState
from kvdemo.api.runs import ModelLike, as_model, models
from kvdemo.cache.encoding import Encoding
from kvdemo.cache.memory import Memory
from kvdemo.cache.packed import pack
from kvdemo.engine.checkpoint import Room
from kvdemo.engine.compress import Compressor
from kvdemo.engine.controls import Controls
from kvdemo.engine.lane_plan import LanePlan, resolve_lane
from kvdemo.engine.plan import check_lanes
from kvdemo.engine.prefill import prefill
from kvdemo.errors import RequestError, brief
from kvdemo.limits import MAX_TOKENS
from kvdemo.models.model import Model
from kvdemo.models.prompt import Prompt, check_fits, encode_context
from kvdemo.parts import Scorer
from kvdemo.parts.ranking import Budget
from kvdemo.parts.recipes import Recipe
from kvdemo.schema.events import Notify, follow
from kvdemo.schema.lane import Lane, read_lane
from kvdemo.schema.plugins import is_plugin
from kvdemo.schema.request import ContextSpec, Query, with_profiles_read
from kvdemo.steps import Steps
from kvdemo.validation import as_list, build, plain


def compress(
    model: ModelLike,
    context: str | list[int],
    strategy: str = "kvzip",
    ratio: float | str | None = None,
    *,
    budget: int | None = None,
    size: float | str | None = None,
    system: str | None = None,
    image: str | os.PathLike[str] | None = None,
    seed: int = 0,
    notify: Notify | None = None,
    **options: Any,
) -> Cache:
    """Read a text or a list of ids once, and keep what the strategy leaves of it. `options` are the strategy's.

    `notify(stage, fraction)` hears of progress.
    """
    given = {"context_ids" if isinstance(as_list(context), list) else "context": context}
    spec = build(ContextSpec, given | {"system": system, "image": image}, "context")
    lane = read_lane({"strategy": strategy, "ratio": ratio, "budget": budget, "size": size, "options": options}, 0)
    return compress_context(model, spec, lane, Query(seed=seed).seed, notify)


def compress_context(model: ModelLike, spec: ContextSpec, lane: Lane, seed: int, notify: Notify | None) -> Cache:
    if not (spec.context.strip() or spec.context_ids or spec.image):
        raise RequestError("The context is empty, so there is nothing to compress.")
    plan = resolve_lane(*with_profiles_read([lane]))
    loaded = models.get(model, notify) if isinstance(model, str) else as_model(model)
    prompt = encode_context(loaded, spec)
    check_fits(loaded, prompt, 1, None, MAX_TOKENS)
    check_lanes(loaded, prompt, [plan])
    return Cache(follow(_compress(loaded, prompt, plan, seed, spec.system), notify))


@torch.inference_mode()
def _compress(model: Model, prompt: Prompt, lane: LanePlan, seed: int, system: str | None) -> Steps[CacheState]:
    model.check_unchanged()
    memory, rewrite = Memory(model.decoder.device), lane.recipe.rewrite
    exact = not (rewrite and rewrite.replaces_prefill)
    context = (yield from prefill(model, prompt, seed, [lane.recipe], memory, Controls(), exact))[0]
    checkpoint = yield from Compressor(model, context, lane).compress(Room(context.n, context.n, memory))
    eviction = checkpoint.eviction
    header = Header(
        model=model.identity,
        lane=plain(lane.lane),
        size=checkpoint.compression.size,
        details=checkpoint.compression.details,
        system=system,
        picture=prompt.picture is not None,
        tail=prompt.tail,
        protected=prompt.protected,
        position_shift=context.positioning.shift,
        eviction=[
            EvictionHeader(quota, eviction.anchors[layers].flatten().tolist())
            for layers, quota in eviction.quotas.items()
        ]
        if eviction
        else [],
        key_ratio=checkpoint.cache.groups[0].encoding.key_ratio,
        needs_plugin=is_plugin(type(lane.lane.settings))
        and (bool(eviction) or lane.recipe.encoding != Encoding.of(lane.lane.storage)),
    )
    ids = torch.tensor(prompt.context, dtype=torch.int32)
    return CacheState(model, lane, header, pack(checkpoint.cache) | {CONTEXT_IDS: ids})


@torch.inference_mode()
def load_cache(path: str | os.PathLike[str], model: ModelLike) -> Cache:
    """Open a saved cache for the model that made it, on that model's device and in its precision."""
    header, tensors = cache_file.read(path)
    loaded = as_model(model)
    header.model.require(loaded.identity, f"The cache {path}")
    lane = _saved_lane(header)
    try:
        ids = tensors[CONTEXT_IDS]
        if ids.ndim != 1 or ids.dtype != torch.int32 or not 0 <= int(ids.min()) <= int(ids.max()) < loaded.vocabulary:
            raise ValueError("its context is not a list of this model's ids")
        placed = CacheState(loaded, lane, header, tensors).checkpoint().cache
    except (KeyError, ValueError, RuntimeError) as error:
        raise cache_file.damaged(path, str(error)) from None
    header = dataclasses.replace(header, model=loaded.identity)
    return Cache(CacheState(loaded, lane, header, pack(placed) | {CONTEXT_IDS: ids}))


def _saved_lane(header: Header) -> LanePlan:
    """If a plug-in's work ended with the compression, its cache also opens without it."""
    lane = read_lane(header.lane, 0, saved=True)
    if lane.settings:
        return resolve_lane(lane)
    if header.needs_plugin:
        raise RequestError(
            f"This cache needs the plug-in with the strategy {brief(lane.strategy)}, "
            "to read it or to go on evicting. Load that first."
        )
    recipe = Recipe(Scorer(), encoding=Encoding.of(lane.storage))
    return LanePlan(lane, recipe, Budget(lane.ratio or 0.0, lane.budget), lane.title, is_full=False, movable=False)
