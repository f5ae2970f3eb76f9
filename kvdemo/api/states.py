"""The work that makes a kept cache: compressing a context, and adding to one."""

from collections.abc import Callable
from dataclasses import replace

from kvdemo.api.cache_header import Header
from kvdemo.api.cache_state import CacheState
from kvdemo.cache.encoding import Encoding
from kvdemo.cache.memory import Memory
from kvdemo.engine import compaction
from kvdemo.engine.checkpoint import Room
from kvdemo.engine.compress import Compressor
from kvdemo.engine.context import Context, prefilled
from kvdemo.engine.controls import Controls
from kvdemo.engine.growing import extended, require_room
from kvdemo.engine.lane_plan import LanePlan
from kvdemo.engine.prefill import prefill
from kvdemo.engine.sequences import GROWTH
from kvdemo.errors import RequestError
from kvdemo.models.model import Model
from kvdemo.models.prompt import Prompt
from kvdemo.schema.plugins import is_plugin
from kvdemo.steps import Steps
from kvdemo.validation import plain

OnFull = Callable[[Context], None]


def compressed(
    model: Model, prompt: Prompt, lane: LanePlan, seed: int, system: str | None, on_full: OnFull | None = None
) -> Steps[CacheState]:
    """The prompt has been checked. If it passes the model's limit, the lane is endless, and reads the rest in parts.

    `on_full` is handed the full cache, unless the context is read in parts so that there never is one.
    """
    if len(prompt.context) >= model.max_positions:
        first, rest = prompt.context[: model.max_positions - 1], prompt.context[model.max_positions - 1 :]
        start = yield from compressed(model, replace(prompt, context=first), lane, seed, system)
        return (yield from with_more(start, rest, prompt.tail))
    model.check_unchanged()
    memory, rewrite = Memory(model.decoder.device), lane.recipe.rewrite
    exact = bool(prefilled([lane.recipe], prompt)) and bool(on_full or not (rewrite and rewrite.replaces_prefill))
    context = (yield from prefill(model, prompt, seed, [lane.recipe], memory, Controls(), exact))[0]
    checkpoint = yield from Compressor(model, context, lane).compress(Room(context.n, context.n, memory))
    if on_full and exact and not prompt.picture:
        on_full(context)
    recipe = lane.recipe
    header = Header(
        model=model.identity,
        lane=plain(lane.lane),
        size=checkpoint.compression.size,
        details=checkpoint.compression.details,
        system=system,
        picture=prompt.picture is not None,
        tail=prompt.tail,
        protected=prompt.protected,
        seed=seed,
        needs_plugin=is_plugin(type(lane.lane.settings))
        and bool(recipe.policy or recipe.encoding != Encoding.of(lane.lane.storage)),
    )
    return CacheState.of(model, lane, header, checkpoint)


def require_growth(lane: LanePlan) -> None:
    if not lane.recipe.grows:
        raise RequestError(
            f"The strategy {lane.lane.strategy} compresses once, so its cache cannot grow. Give compress all the texts "
            "together, or use auto, a format, or a strategy that prunes while decoding."
        )


def with_more(state: CacheState, ids: list[int], tail: str) -> Steps[CacheState]:
    """A cache whose context goes on with `ids`, and now ends in the text `tail`."""
    model, recipe, checkpoint = state.model, state.lane.recipe, state.checkpoint()
    model.check_unchanged()
    require_room(model, checkpoint, len(ids), 1, longest_read=GROWTH)
    checkpoint = yield from extended(model.decoder, checkpoint, ids, state.header.protected)
    now = compaction.described(checkpoint.cache, recipe, state.header.protected)
    return state.after(checkpoint, size=now.size, details=now.details if recipe.compaction else {}, tail=tail)
