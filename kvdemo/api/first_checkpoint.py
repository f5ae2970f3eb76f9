"""Compressing the context of a cache that is to be kept."""

from collections.abc import Callable
from dataclasses import replace

from kvdemo.api.cache_info import CacheInfo
from kvdemo.cache.memory import Memory
from kvdemo.engine.analyse import prefill
from kvdemo.engine.checkpoint import Checkpoint
from kvdemo.engine.context import Context, prefilled
from kvdemo.engine.controls import Controls
from kvdemo.engine.growth import compress_context
from kvdemo.engine.kept_cache import extended
from kvdemo.models.prompt import Prompt
from kvdemo.steps import Steps

OnFull = Callable[[Context], None]


def compressed(info: CacheInfo, prompt: Prompt, on_full: OnFull | None = None) -> Steps[Checkpoint]:
    """The prompt has been checked. If it passes the model's limit, the lane is endless, and reads the rest in parts.

    `on_full` is handed the full cache, unless the context is read in parts so that there never is one.
    """
    model, recipe = info.model, info.lane.recipe
    if len(prompt.context) >= model.max_positions:
        first, rest = prompt.context[: model.max_positions - 1], prompt.context[model.max_positions - 1 :]
        return (yield from extended(model, (yield from compressed(info, replace(prompt, context=first))), rest, recipe))
    model.check_unchanged()
    exact = bool(prefilled([recipe], prompt)) and bool(
        on_full or not (recipe.rewrite and recipe.rewrite.replaces_prefill)
    )
    context = (yield from prefill(model, prompt, info.seed, [recipe], Memory(model.decoder.device), Controls(), exact))[
        0
    ]
    if on_full and exact and not prompt.picture:
        on_full(context)
    return info.kept((yield from compress_context(model.decoder, context, info.lane)))
