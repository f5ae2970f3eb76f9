"""From a run that has ended to its report."""

from kvdemo.engine.generation import Run
from kvdemo.engine.lane import LaneState
from kvdemo.models.text_stream import pieces
from kvdemo.schema.report import LaneReport, Report, to_positions
from kvdemo.schema.request import RatioChange


def build_report(run: Run) -> Report:
    assert run.context
    prompt, windows = run.plan.prompt, [layer.window for layer in run.model.spec.layers]
    changes = [RatioChange(step, ratio) for step, ratio in sorted(run.schedule.changes.items())]
    return Report(
        request=run.plan.request.replace(ratio_changes=changes),
        context_ids=prompt.context,
        question_ids=prompt.question,
        timing=run.timing.summary(),
        lanes=[_lane_report(run, lane) for lane in run.lanes],
        prompt_pieces=pieces(run.model.tokenizer, prompt.context + prompt.question),
        context_bytes=run.context.nbytes + sum(lane.compressor.spare_bytes for lane in run.lanes if lane.compressor),
        full_cache_bytes=run.full_cache_bytes,
        windows=windows if any(windows) else [],
    )


def _lane_report(run: Run, lane: LaneState) -> LaneReport:
    assert run.context and lane.finish and lane.final
    tokens, recipe, drift = lane.tokens, lane.plan.recipe, run.plan.drift
    unpruned = sum(layer.kv_heads * layer.visible(run.context.n) for layer in run.model.spec.layers)
    rewriter = run.context.rewriters.get(recipe.rewrite) if recipe.rewrite else None
    return LaneReport(
        strategy=lane.plan.lane.strategy,
        ratio=lane.plan.lane.ratio if recipe.scorer else 0.0,
        achieved_ratio=1 - int(lane.kept.sum()) / unpruned if unpruned else 0.0,
        token_ids=[token.id for token in tokens],
        text="".join(token.text for token in tokens),
        logprobs=[token.logprob for token in tokens],
        kl=[token.kl or 0.0 for token in tokens] if drift else None,
        kept=to_positions(lane.kept.numpy()),
        final_kept=to_positions(lane.final.mask.numpy()),
        cache_bytes=tokens[-1].cache_bytes,
        index_bytes=lane.final.index_bytes,
        size=lane.size,
        held_bytes=lane.final.held_bytes,
        pieces=[token.text for token in tokens],
        first_divergence=next((index for index, token in enumerate(tokens) if token.departs), None),
        attention_lost=[token.attention_lost or 0.0 for token in tokens] if drift else None,
        finish=lane.finish,
        details=rewriter.details if rewriter else {},
    )
