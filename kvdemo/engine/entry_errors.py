"""For a lane that removes nothing: how far the entries that it holds are from the full cache's."""

import numpy as np
import torch
from numpy.typing import NDArray

from kvdemo.engine.context import Context
from kvdemo.engine.lane_state import LaneState
from kvdemo.steps import Steps


def entry_errors(lane: LaneState, context: Context) -> Steps[NDArray[np.uint8] | None]:
    """[layer, context]: the error's length in 255ths of the entry's, as the mean over heads, keys and values."""
    if not (lane.checkpoint and context.n):
        return None
    cache = lane.checkpoint.cache
    changes = lane.plan.recipe.rewrite or cache.groups[0].encoding.quantised
    if not changes or not np.array_equal(lane.compression.kept.numpy(), cache.spec.full_mask(context.n)):
        return None
    errors = torch.zeros((len(cache.spec.layers), context.n), dtype=torch.float32)
    for group in cache.groups:
        for layer, held in zip(group.layers.layers, group.entries(), strict=True):
            full = context.layers[layer]
            count = full.keys.shape[1]  # the slots begin with these, in order
            for ours, exact in zip(held, (full.keys.float(), full.values.float()), strict=True):
                shares = (ours[:, :count] - exact).norm(dim=2) / exact.norm(dim=2).clamp(min=1e-12)
                errors[layer, context.n - count :] += shares.mean(0).cpu() / 2
            yield
    return errors.clamp(max=1).mul(255).round().to(torch.uint8).numpy()
