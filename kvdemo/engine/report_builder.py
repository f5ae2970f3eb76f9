"""From a run that has ended to its report."""

from typing import Any, NamedTuple

from torch import Tensor

from kvdemo.cache.formats.base import NUMBER_BYTES, Format
from kvdemo.engine.checkpoint import Checkpoint
from kvdemo.engine.decode import Run
from kvdemo.engine.lane_state import LaneState
from kvdemo.models.model import Model
from kvdemo.models.text_stream import pieces
from kvdemo.parts.recipes import Recipe
from kvdemo.schema.events import Finished
from kvdemo.schema.report import LaneReport, Positions, Report, to_positions
from kvdemo.schema.request import RatioChange, Request
from kvdemo.schema.spec import ModelSpec

RESISTING = 0.3  # of a model's `key_drift`


class Answered(NamedTuple):
    """In place of Finished, for a question to a kept cache."""

    answer: LaneReport
    checkpoint: Checkpoint | None  # after all but the answer's last token


def last_event(run: Run) -> Finished | Answered:
    if request := run.plan.request:
        return Finished(_report(run, request))
    return Answered(_lane_report(run, run.lanes[0]), run.lanes[0].checkpoint)


def _report(run: Run, request: Request) -> Report:
    prompt, spec = run.plan.prompt, run.model.spec
    windows = spec.by_model_layer([layer.window for layer in spec.layers], lambda: None)
    spare_bytes = sum(lane.recompressor.spare_bytes for lane in run.lanes if lane.recompressor)
    changes = [RatioChange(step, ratio) for step, ratio in sorted(run.schedule.changes.items())]
    return Report(
        request=request.replace(ratio_changes=changes),
        context_ids=prompt.context,
        question_ids=prompt.question,
        timing=run.timing.summary(),
        lanes=[_lane_report(run, lane) for lane in run.lanes],
        prompt_pieces=pieces(run.model.tokenizer, prompt.context + prompt.question),
        context_bytes=run.context_bytes + spare_bytes,
        full_cache_bytes=run.full_cache_bytes,
        windows=windows if any(windows) else [],
    )


def _lane_report(run: Run, lane: LaneState) -> LaneReport:
    assert lane.finish and lane.final
    tokens, recipe, drift = lane.tokens, lane.plan.recipe, run.plan.drift
    kept = lane.compression.mask[..., lane.compression.protected :]
    unpruned = sum(layer.kv_heads * layer.visible(kept.shape[2]) for layer in run.model.spec.layers)
    return LaneReport(
        strategy=lane.plan.lane.strategy,
        ratio=lane.plan.lane.ratio if recipe.scorer else 0.0,
        achieved_ratio=1 - int(kept.sum()) / unpruned if unpruned else 0.0,
        token_ids=[token.id for token in tokens],
        text="".join(token.text for token in tokens),
        logprobs=[token.logprob for token in tokens],
        kl=[token.kl or 0.0 for token in tokens] if drift else None,
        kept=listed_positions(run.model.spec, lane.compression.mask),
        final_kept=listed_positions(run.model.spec, lane.final.mask.cpu()),
        cache_bytes=tokens[-1].cache_bytes,
        index_bytes=lane.final.index_bytes,
        size=lane.compression.size,
        held_bytes=int(lane.final.held_bytes),
        full_held_bytes=run.model.spec.cache_bytes(lane.final.mask.shape[2], NUMBER_BYTES),
        pieces=[token.text for token in tokens],
        first_divergence=next((index for index, token in enumerate(tokens) if token.departs), None),
        attention_lost=[token.attention_lost or 0.0 for token in tokens] if drift else None,
        finish=lane.finish,
        details=lane.compression.details | _format_details(run.model.spec, recipe) | _key_warning(run.model, recipe),
    )


def _format_details(spec: ModelSpec, recipe: Recipe) -> dict[str, Any]:
    """What decides whether a serving engine can run a lane that only quantises."""
    if recipe.scorer or not recipe.encoding.quantised:
        return {}
    widths = {head_dim for layer in spec.layers for head_dim in (layer.key_width, layer.value_width)}
    return {"head_widths": sorted(widths), "latent": any(layer.latent for layer in spec.layers)}


def _key_warning(model: Model, recipe: Recipe) -> dict[str, Any]:
    """`auto` takes the keys' mean out before it rounds them, and so is spared."""
    encoding = recipe.encoding
    if encoding.keys == Format() or encoding.has_mixed_bits or model.key_drift < RESISTING:
        return {}
    cost = f"at 4 bits, they alone drift {model.key_drift:.2g} on a fixed text"
    return {"warning": f"This model's keys resist quantising: {cost}. Try keys=f16, or auto."}


def listed_positions(spec: ModelSpec, mask: Tensor) -> Positions:
    """Each layer lists the heads that it has, so a layer without attention lists none."""
    listed = zip(to_positions(mask.numpy()), spec.layers, strict=True)
    return spec.by_model_layer([heads[: layer.kv_heads] for heads, layer in listed], list)
