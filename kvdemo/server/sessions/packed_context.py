"""A context as bytes. A ZeroGPU worker may not outlive its call, so the main process keeps these for the next."""

import io
from collections.abc import Hashable
from dataclasses import dataclass, replace

import torch

from kvdemo.engine.context import Context, serves
from kvdemo.engine.lane_plan import LanePlan
from kvdemo.engine.plan import Plan
from kvdemo.models.model import Model
from kvdemo.schema.plugins import is_plugin


def _can_be_packed(lane: LanePlan) -> bool:
    """What a plug-in's rewrite leaves may be of its own classes. Such a lane is analysed again."""
    return not (lane.recipe.rewrite and is_plugin(type(lane.lane.settings)))


@dataclass(frozen=True)
class PackedContext:
    """Only `of` and `unpack` touch a tensor, and only a worker calls them.

    A class from a plug-in's file cannot be pickled, so what a context holds by scorer or recipe is packed by lane.
    """

    identity: Hashable
    lanes: list[LanePlan]
    data: bytes

    @classmethod
    def of(cls, context: Context, plan: Plan) -> "PackedContext":
        """With all that the lanes of `plan`, which has just run on it, have used."""
        lanes = list(filter(_can_be_packed, plan.lanes))
        by_lane = [
            (
                [context.analyses[scorer] for scorer in lane.recipe.scorers if scorer in context.analyses],
                context.rewriters.get(lane.recipe.rewrite) if lane.recipe.rewrite else None,
                context.checkpoints.get(lane.key),
            )
            for lane in lanes
        ]
        file = io.BytesIO()
        torch.save((replace(context, analyses={}, rewriters={}, checkpoints={}), by_lane), file)
        return cls(context.identity, lanes, file.getvalue())

    def unpack(self) -> Context:
        """Each tensor returns to the device that it was on: keys and values to the GPU, and rankings to the CPU."""
        context: Context
        context, by_lane = torch.load(io.BytesIO(self.data), weights_only=False)  # a worker's bytes, never a visitor's
        for lane, (analyses, rewriter, refitted) in zip(self.lanes, by_lane, strict=True):
            context.analyses.update(zip(lane.recipe.scorers, analyses, strict=False))
            if lane.recipe.rewrite and rewriter:
                context.rewriters[lane.recipe.rewrite] = rewriter
            if refitted:
                context.checkpoints[lane.key] = refitted
        return context

    @property
    def nbytes(self) -> int:
        return len(self.data)

    def serves(self, model: Model, plan: Plan) -> bool:
        return serves(self.identity, {part for lane in self.lanes for part in lane.recipe.parts}, model, plan)

    def lacks_refit(self, lane: LanePlan) -> bool:
        """Whether the lane would still have to fit its cache."""
        return lane.recipe.refits and lane.key not in {lane.key for lane in self.lanes}
