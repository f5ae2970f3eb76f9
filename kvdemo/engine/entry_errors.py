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
    if not changes or not np.array_equal(lane.compression.mask.numpy(), cache.spec.full_mask(context.n)):
        return None
    errors = torch.zeros(
        (len(cache.spec.layers), context.n), dtype=torch.float32, device=cache.groups[0].positions.device
    )
    for layer, full in enumerate(context.layers):
        held, count = cache.entries(layer), full.keys.shape[1]
        for ours, exact in ((held.keys, full.keys.float()), (held.values, full.values.float())):
            errors[layer, context.n - count :] += (
                (ours - exact).norm(dim=2) / exact.norm(dim=2).clamp(min=1e-12)
            ).mean(0) / 2
        yield
    return errors.clamp(max=1).mul(255).round().to(torch.uint8).cpu().numpy()
