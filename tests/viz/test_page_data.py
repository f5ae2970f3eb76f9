"""What Python gives the page to draw: peaks of attention, what a lane misses, rounding errors and saved runs."""

import numpy as np
import oracle
import pytest
import torch
from oracle import ids

import kvdemo
from kvdemo.cache.formats.ggml import Q4Blocks
from kvdemo.engine.tracer import MISSED
from kvdemo.schema.attention_codes import decode_peak
from kvdemo.schema.events import Started
from kvdemo.viz.opening import page_of
from kvdemo.viz.saving import report_of

LANES = [{"strategy": "full"}, {"strategy": "knorm", "ratio": 0.7}]
REQUEST = {"context_ids": ids(40), "question_ids": ids(3, 1), "forced_ids": ids(4, 2), "lanes": LANES}


@torch.inference_mode()
def test_a_cell_is_the_highest_weight_of_any_head_and_a_miss_is_the_full_caches(tiny, stock):
    _, report, frames = oracle.traced(tiny(), REQUEST)
    tokens, visible = oracle.fed(report, report.lanes[1]), oracle.pruned_once(report, report.lanes[1])
    full, pruned = (oracle.masked_run(stock(), tokens, mask)[1][:, :, -4:] for mask in (None, visible))
    for lane_frames, weights in zip(frames, (full, pruned), strict=True):
        assert np.allclose([decode_peak(frame.peak) for frame in lane_frames], weights.amax((0, 1)), atol=1 / 254)
    gone = ~visible[:, :, -4:].repeat_interleave(full.shape[1] // visible.shape[1], 1)
    for frame, lacking in zip(frames[1], (full * gone).amax((0, 1)) * 254 + 1, strict=True):
        places, codes = frame.missed.T
        assert len(places) and np.allclose(codes, lacking[places], atol=1)
        assert set(np.flatnonzero(lacking > MISSED)) <= set(places)
    assert not any(len(frame.missed) for frame in frames[0])


@torch.inference_mode()
def test_a_lane_that_only_rounds_shows_each_entrys_error(tiny, stock):
    lanes = [*LANES, {"strategy": "q8_0"}, {"strategy": "q4_0", "options": {"rotate": False}}]
    events, _, _ = oracle.traced(tiny("llama-wide"), REQUEST | {"lanes": lanes})
    full, pruned, eight, four = (lane.error for lane in next(e for e in events if isinstance(e, Started)).lanes)
    assert full is None and pruned is None and eight.mean() < four.mean() / 8
    first = stock("llama-wide")(torch.tensor([ids(40)]), use_cache=True).past_key_values.layers[0]
    errors = [(Q4Blocks().round_trip(x[0]) - x[0]).norm(dim=2) / x[0].norm(dim=2) for x in (first.keys, first.values)]
    assert np.allclose(four[0], 255 * torch.stack(errors).mean((0, 1)), atol=1)


@pytest.mark.parametrize("family", ["llama", "gemma3", "lfm2"])
@pytest.mark.parametrize("attention", [False, True])
def test_a_report_comes_back_from_the_page_as_it_went(family, attention, tiny):
    request = REQUEST | {"lanes": [*LANES, {"strategy": "h2o"}], "ratio_changes": [{"step": 2, "ratio": 0.2}]}
    report = kvdemo.run(request, tiny(family), attention=attention)
    again = kvdemo.Report.from_dict(report_of(page_of(report)))
    assert again.to_dict() | {"view": None} == report.to_dict() | {"view": None}
    assert not attention or again.view["lanes"] == report.view["lanes"]
