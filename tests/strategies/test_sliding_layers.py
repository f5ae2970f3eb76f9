"""A layer with a window of its own is pruned, scored and counted within that window."""

import oracle
import pytest
import torch
from cases import BUILT_IN, EVICTING, ROLLING
from oracle import ids

import kvdemo
from kvdemo import Lane, Report
from kvdemo.calculator.configs import shape_of
from kvdemo.calculator.deployment import scale_lane
from kvdemo.calculator.shapes import Layers
from kvdemo.engine.phrases import REPEAT
from kvdemo.schema.spec import LayerSpec, ModelSpec
from kvdemo.verdicts.places import share_held
from kvdemo.verdicts.records import Place

N, REACH = 100, 8  # the tiny Gemma's first and last layers have a window of 9, which counts the new token


def run(model, *lanes, **fields):
    request = {"context_ids": ids(N), "question_ids": ids(3, 1), "forced_ids": ids(20, 2), "lanes": lanes}
    return kvdemo.run(request | fields, model)


def entries(table):
    return sum(len(head) for layer in table for head in layer)


@pytest.mark.parametrize("name", BUILT_IN)
def test_no_lane_holds_what_a_layer_cannot_see_and_sizes_count_the_rest(name, tiny):
    report = run(tiny("gemma3"), Lane("full"), Lane(name, 0.5))
    full, lane = report.lanes
    assert report.windows == [9, None, 9] and Report.from_dict(report.to_dict()) == report
    assert [layer[0] for layer in full.kept] == [list(range(first, N)) for first in (N - REACH, 0, N - REACH)]
    assert (full.size, full.achieved_ratio, full.held_bytes) == (1, 0, 2 * (122 + 2 * REACH) * 32 * 2)
    for table, seen in ((lane.kept, N), (lane.final_kept, 122)):
        assert all(min(head, default=seen) >= seen - REACH for layer in table[::2] for head in layer)
    assert lane.achieved_ratio == pytest.approx(1 - entries(lane.kept) / entries(full.kept))
    if name in EVICTING:
        assert lane.achieved_ratio == pytest.approx(0.5, abs=0.03)
        assert lane.size == pytest.approx((1 - lane.achieved_ratio) * (33 / 32 if "matching" in name else 1))
        assert lane.cache_bytes < 0.75 * full.cache_bytes
    if name in ROLLING:
        assert entries(lane.final_kept) == pytest.approx(entries(full.final_kept) / 2, abs=6)


@pytest.mark.parametrize("family", ["gemma3", "mistral"])
@pytest.mark.parametrize("name", EVICTING)
def test_at_ratio_0_nothing_that_a_layer_sees_is_dropped(name, family, tiny):
    full, lane = run(tiny(family), Lane("full"), Lane(name, 0)).lanes
    assert lane.final_kept == full.final_kept and lane.logprobs == pytest.approx(full.logprobs, abs=1e-4)


@pytest.mark.parametrize("name", ["kvzip", "attention_matching"])
def test_a_replay_is_scored_with_the_attention_that_the_model_really_pays(name, tiny, folder):
    """The replay is one chunk, so stock's attention over context and replay is KVzip's softmax."""
    model, n = tiny("mistral"), 40
    [lane] = run(model, Lane(name, 0.5), context_ids=ids(n)).lanes
    replayed = ids(n) + model.tokenizer.encode(REPEAT) + ids(n)
    weights = oracle.masked_run(oracle.stock(folder("mistral")), replayed)[1][:, :, n : n + 10, :n]
    if name == "attention_matching":
        weights = weights / weights.sum(-1, keepdim=True)
    scores = weights.unflatten(1, (2, -1)).amax((2, 3))
    assert torch.equal(oracle.as_mask(lane.kept, n), scores >= scores.flatten().topk(30).values[-1])


@pytest.mark.parametrize("name", ["kvzip", "attention_matching"])
def test_a_replay_is_scored_with_alibi(name, folder):
    """With steep slopes, the replay pays attention only to the context's end."""
    model = kvdemo.load_model(folder("gpt2"), "cpu")
    model.decoder.spec = ModelSpec((LayerSpec(4, 1, 8, 8, 0.01, slopes=(2.0,) * 4),) * 2)
    [lane] = run(model, Lane(name, 0.9)).lanes
    assert all(position < 4 or position > 85 for layer in lane.kept for head in layer for position in head)


def test_the_verdict_does_not_blame_a_lane_for_a_window(tiny):
    report = run(tiny("gemma3"), Lane("full"))
    assert share_held(report, report.lanes[0], Place(10, 14, "")) == 1


def test_the_calculator_counts_a_window_as_a_run_does(tiny):
    lane = Lane("knorm", 0.5)
    [real] = run(tiny("gemma3"), lane, forced_ids=[5], question_ids=[6]).lanes
    deployment = scale_lane(lane, [Layers("full", 1, 2, 16, 16), Layers("sliding", 2, 2, 16, 16, 9)], N, 1)
    assert deployment.lane_bytes == entries(real.kept) * 32 * 2 == deployment.full_bytes / 2


@pytest.mark.parametrize(
    ("config", "sliding"),
    [
        ({"layer_types": ["sliding_attention", "full_attention"] * 18}, 18),
        ({"model_type": "gemma3_text"}, 30),
        ({"sliding_window_pattern": 4}, 27),
        ({"model_type": "mistral"}, 36),
        ({"use_sliding_window": False}, 0),
        ({"use_sliding_window": True, "max_window_layers": 30}, 6),
    ],
)
def test_a_configs_sliding_layers_are_counted(config, sliding):
    shape = shape_of(
        {
            "num_hidden_layers": 36,
            "num_attention_heads": 8,
            "num_key_value_heads": 8,
            "head_dim": 64,
            "sliding_window": 128,
        }
        | config
    )
    deployment = scale_lane(Lane("full"), shape, 32_768, 1)
    assert deployment.full_bytes == 8 * 128 * 2 * (sliding * 127 + (36 - sliding) * 32_768)
    assert ("window 128" in str(deployment.figures())) == bool(sliding)
