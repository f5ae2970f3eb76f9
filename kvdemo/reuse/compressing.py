"""Making a Cache: from a context, or from a saved file."""

import dataclasses
import os
from typing import Any

import torch

from kvdemo.api import ModelLike, as_model, models, with_files_read
from kvdemo.cache.allocator import Memory
from kvdemo.cache.encoding import Encoding
from kvdemo.cache.packed import pack
from kvdemo.engine.analysis import analyse
from kvdemo.engine.compression import Compressor
from kvdemo.engine.controls import Controls
from kvdemo.engine.lane_plan import LanePlan, resolve_lane
from kvdemo.engine.plan import Plan, resolve
from kvdemo.errors import RequestError, brief
from kvdemo.models.hub import Notify
from kvdemo.models.model import Model
from kvdemo.parts import Scorer
from kvdemo.parts.ranking import Budget
from kvdemo.parts.recipe import Recipe
from kvdemo.reuse import saving
from kvdemo.reuse.cache import CONTEXT_IDS, Cache
from kvdemo.reuse.header import EvictionHeader, Header
from kvdemo.schema.events import Progress
from kvdemo.schema.lane import read_lane
from kvdemo.schema.plugins import available
from kvdemo.schema.request import Request
from kvdemo.schema.strategy import is_plugin
from kvdemo.steps import Steps
from kvdemo.validation import as_list, plain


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
    lane = {"strategy": strategy, "ratio": ratio, "budget": budget, "size": size, "options": options}
    fields = {"system": system, "image": image, "seed": seed, "lanes": [lane], "question_ids": [0]}
    return compress_request(Request.from_dict(given | fields), model, notify)


def compress_request(request: Request, model: ModelLike | None = None, notify: Notify | None = None) -> Cache:
    """Of a request with one lane. A question of one token stands for those to come."""
    if not (request.context.strip() or request.context_ids or request.image):
        raise RequestError("The context is empty, so there is nothing to compress.")
    request = with_files_read(request.replace(question_ids=[0], max_new_tokens=1))
    loaded = models.get(request.model, notify) if model is None else as_model(model)
    steps = _compress(loaded, resolve(loaded, request), request.system)
    while True:
        try:
            event = next(steps)
        except StopIteration as end:
            return end.value
        if notify and isinstance(event, Progress):
            notify(event.stage, event.fraction)


@torch.inference_mode()
def _compress(model: Model, plan: Plan, system: str | None) -> Steps[Cache]:
    memory, prompt, [lane] = Memory(model.decoder.device), plan.prompt, plan.lanes
    model.check_unchanged()
    prefill = not (lane.recipe.rewrite and lane.recipe.rewrite.replaces_prefill)
    context = (yield from analyse(model, plan, [lane.recipe], memory, Controls(), prefill))[0]
    compressor = Compressor(model, context, lane, memory)
    allocation = compressor.allocate(lane.budget)
    compressed = yield from compressor.build(allocation, compressor.history(None), context.n, context.n)
    eviction = compressed.eviction
    header = Header(
        model=model.identity,
        lane=plain(lane.lane),
        size=allocation.size(),
        details=compressor.details(allocation),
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
        key_ratio=allocation.encoding.key_ratio,
        needs_plugin=is_plugin(type(lane.lane.settings))
        and (bool(eviction) or lane.recipe.encoding != Encoding.of(lane.lane.storage)),
    )
    ids = torch.tensor(prompt.context, dtype=torch.int32)
    return Cache(model, lane, header, pack(compressed.cache) | {CONTEXT_IDS: ids})


@torch.inference_mode()
def load_cache(path: str | os.PathLike[str], model: ModelLike) -> Cache:
    """Open a saved cache for the model that made it, on that model's device and in its precision."""
    header, tensors = saving.read(path)
    loaded = as_model(model)
    header.model.require(loaded.identity, f"The cache {path}")
    lane = _saved_lane(header)
    try:
        ids = tensors[CONTEXT_IDS]
        if ids.ndim != 1 or ids.dtype != torch.int32 or not 0 <= int(ids.min()) <= int(ids.max()) < loaded.vocabulary:
            raise ValueError("its context is not a list of this model's ids")
        placed = Cache(loaded, lane, header, tensors).checkpoint().compressed.cache
    except (KeyError, ValueError, RuntimeError) as error:
        raise saving.damaged(path, str(error)) from None
    return Cache(loaded, lane, dataclasses.replace(header, model=loaded.identity), pack(placed) | {CONTEXT_IDS: ids})


def _saved_lane(header: Header) -> LanePlan:
    """If a plug-in's work ended with the compression, its cache also opens without it."""
    available()
    lane = read_lane(header.lane, 0, saved=True)
    if lane.settings:
        return resolve_lane(lane)
    if header.needs_plugin:
        raise RequestError(
            f"This cache needs the plug-in with the strategy {brief(lane.strategy)}, "
            "to read it or to go on evicting. Load that first."
        )
    recipe = Recipe(Scorer(), encoding=Encoding.of(lane.storage))
    return LanePlan(lane, lane.title, recipe, Budget(lane.ratio or 0.0, lane.budget), movable=False)
