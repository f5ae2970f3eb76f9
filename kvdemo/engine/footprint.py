"""The most key and value memory that a request can need, known before its prefill."""

import torch

from kvdemo.cache.lane import measure
from kvdemo.cache.memory import ALIGN, aligned
from kvdemo.cache.store import Layout
from kvdemo.engine.prompt import Job
from kvdemo.models.model import Model
from kvdemo.request import Request
from kvdemo.sizes import GROUP
from kvdemo.strategies import Refitting, Strategy

_PADDING = 8 * ALIGN  # each of a store's few tensors starts on a boundary


def reference_rows(request: Request) -> int:
    """Rows of the full cache when every lane has gone its own way."""
    return sum(request.drift or lane.strategy == "full" for lane in request.lanes)


def lane_room(model: Model, job: Job, strategy: Strategy) -> int:
    """A lane's bytes with nothing pruned: how much stays is not known yet, and the ratio may fall to 0."""
    geometry, end = model.geometry, job.end
    entries = torch.full((geometry.layers, geometry.kv_heads), end)
    biased = isinstance(strategy, Refitting)
    layout = Layout(
        entries, entries, 0, end + GROUP, geometry.head_dim, model.decoder.dtype, strategy.storage_bits, biased
    )
    return aligned(measure(layout) + _PADDING)


def run_room(model: Model, job: Job, with_context: bool = True) -> int:
    n = len(job.prompt.context)
    tokens = n * with_context + reference_rows(job.request) * (job.end - n)
    lanes = sum(lane_room(model, job, lane.build()) for lane in job.request.lanes if lane.strategy != "full")
    return aligned(model.geometry.cache_bytes(tokens, model.decoder.dtype) + _PADDING) + lanes
