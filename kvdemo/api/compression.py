"""Making a Cache or a Chat: from a context, or from a saved file."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import torch

from kvdemo.api import cache_file
from kvdemo.api.cache import Cache, Texts
from kvdemo.api.cache_header import ChatHeader, Header, from_saved
from kvdemo.api.cache_info import CacheInfo
from kvdemo.api.chat import Chat, History
from kvdemo.api.first_checkpoint import OnFull, compressed
from kvdemo.api.runs import ModelLike, as_model, models
from kvdemo.api.turns import Turns
from kvdemo.cache.encoding import Encoding
from kvdemo.cache.packed import Packed
from kvdemo.engine.checkpoint import Checkpoint
from kvdemo.engine.lane_plan import LanePlan, resolve_lane
from kvdemo.engine.plan import check_lanes, token_limit, within_reach
from kvdemo.engine.position_limit import require_span
from kvdemo.engine.sequences import GROWTH
from kvdemo.errors import RequestError, brief
from kvdemo.models.model import Model
from kvdemo.models.prompt import Prompt, check_fits, check_ids, encode_context
from kvdemo.parts import Scorer
from kvdemo.parts.ranking import Budget
from kvdemo.parts.recipes import Recipe
from kvdemo.schema.events import Notify, follow
from kvdemo.schema.lane import Lane, read_lane
from kvdemo.schema.messages import read_messages
from kvdemo.schema.plugins import is_plugin
from kvdemo.schema.request import ContextSpec, Query, context_field, with_profiles_read
from kvdemo.validation import build


def compress(
    model: ModelLike,
    context: Texts,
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
    """Read texts, documents or a list of ids once, and keep what the strategy leaves. `options` are the strategy's.

    `notify(stage, fraction)` hears of progress.
    """
    lane = read_lane({"strategy": strategy, "ratio": ratio, "budget": budget, "size": size, "options": options}, 0)
    spec = build(ContextSpec, context_field(context) | {"system": system, "image": image}, "context")
    return compress_context(model, spec, lane, Query(seed=seed).seed, notify)


@torch.inference_mode()
def compress_context(
    model: ModelLike, spec: ContextSpec, lane: Lane, seed: int, notify: Notify | None, on_full: OnFull | None = None
) -> Cache:
    if not (spec.context.strip() or spec.context_ids or spec.image):
        raise RequestError("The context is empty, so there is nothing to compress.")
    plan = resolve_lane(*with_profiles_read([lane]))
    loaded = models.get(model, notify) if isinstance(model, str) else as_model(model)
    limit = token_limit(loaded, plan.recipe, bool(spec.image))
    prompt = encode_context(loaded, spec, limit)
    if loaded.max_positions - 2 < (n := len(prompt.context)) < limit - 1:
        check_ids(loaded, context=prompt.context)
        length = n - prompt.protected
        per_head = (
            plan.target.per_head(length) if isinstance(plan.target, Budget) else round(length * plan.target.share)
        )
        require_span(loaded, prompt.protected + per_head + GROWTH + 1)
    else:
        check_fits(loaded, prompt, 1, None, limit)
    plan = resolve_lane(within_reach(loaded, prompt, plan)) if lane.has_default_size else plan
    check_lanes(loaded, prompt, [plan])
    info = _info(loaded, plan, spec, prompt, seed)
    return Cache(info, follow(compressed(info, prompt, on_full), notify).packed())


def start_chat(
    model: ModelLike,
    strategy: str = "auto",
    ratio: float | str | None = None,
    *,
    budget: int | None = None,
    size: float | str | None = None,
    system: str | None = None,
    memory_mb: float | None = None,
    **options: Any,
) -> Chat:
    """A conversation with no document. The keywords are those of `compress` and `Cache.chat`."""
    fields = {"strategy": strategy, "ratio": ratio, "budget": budget, "size": size, "options": options}
    return empty_cache(model, ContextSpec(system=system), fields, memory_mb is not None).chat(memory_mb)


@torch.inference_mode()
def empty_cache(model: ModelLike, spec: ContextSpec, lane: dict[str, Any], bounded: bool) -> Cache:
    """Of the chat template's opening alone. A policy that is `bounded` by memory needs no ratio too."""
    plan, loaded = resolve_lane(read_lane(lane, 0)), as_model(model)
    if bounded and plan.recipe.policy and all(lane.get(name) is None for name in ("ratio", "budget", "size")):
        plan = resolve_lane(read_lane(lane | {"ratio": 0.0}, 0))
    prompt = encode_context(loaded, spec, loaded.max_positions)
    prompt = dataclasses.replace(prompt, protected=len(prompt.context))
    check_fits(loaded, prompt, 1, None, loaded.max_positions)
    check_lanes(loaded, prompt, [plan], sizes=False)
    info = dataclasses.replace(_info(loaded, plan, spec, prompt, 0), empty=True)
    return Cache(info, follow(compressed(info, prompt), None).packed())


def _info(model: Model, lane: LanePlan, spec: ContextSpec, prompt: Prompt, seed: int) -> CacheInfo:
    goes_on = bool(lane.recipe.policy or lane.recipe.encoding != Encoding.of(lane.lane.storage))
    needs_plugin = goes_on and is_plugin(type(lane.lane.settings))
    return CacheInfo(model, lane, spec.system, prompt.picture is not None, prompt.tail, seed, needs_plugin)


def load_cache(path: str | os.PathLike[str], model: ModelLike) -> Cache:
    """Open a saved cache for the model that made it, on that model's device and in its precision."""
    header, tensors, _ = cache_file.read(path)
    if isinstance(header, ChatHeader):
        raise RequestError(f"{path} is a saved chat, and not a cache. Open it with load_chat.")
    return Cache(info := _saved_info(path, as_model(model), header), _opened(path, info, header, tensors))


def load_chat(path: str | os.PathLike[str], model: ModelLike) -> Chat:
    """Go on with a saved chat, as `load_cache` opens a cache. Nothing is read again."""
    header, tensors, checksum = cache_file.read(path)
    if not isinstance(header, ChatHeader):
        raise RequestError(f"{path} is a saved cache, and not a chat. Open it with load_cache, and call its chat().")
    if len(header.states) != len(header.done) + 1:
        raise cache_file.damaged(path, "its states do not match its turns")
    info, states = _saved_info(path, as_model(model), header.states[0]), []
    for at, saved in enumerate(header.states):
        named = {name.partition("/")[2]: tensor for name, tensor in tensors.items() if name.startswith(f"{at}/")}
        states.append(_opened(path, info, saved, named))
    history = History(list(map(read_messages, header.turns)), list(zip(header.done, states[1:], strict=True)))
    return Chat(Turns(info, states[0], header.memory), history, {Path(path).expanduser().resolve(): checksum})


def _saved_info(path: object, model: Model, header: Header) -> CacheInfo:
    header.model.require(model.identity, f"The cache {path}")
    framing = header.system, header.picture, header.tail
    return CacheInfo(model, _saved_lane(header), *framing, header.seed, header.needs_plugin, header.empty)


@torch.inference_mode()
def _opened(path: object, info: CacheInfo, header: Header, tensors: Packed) -> Checkpoint:
    try:
        return from_saved(info, header, tensors)
    except (KeyError, ValueError, RuntimeError) as error:
        raise cache_file.damaged(path, str(error)) from None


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
