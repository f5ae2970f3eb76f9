"""What every strategy in the registry must do."""

import oracle
import pytest
import torch
from cases import BUILT_IN, EVICTING, ROLLING, SIZED, kivi
from hypothesis import example, given
from hypothesis import strategies as st
from oracle import ids

import kvdemo
from kvdemo.parts.ranking import Budget

LOSSLESS_AT_ZERO = [*EVICTING, "full"]


def run(model, lanes, n=200, **changes):
    request = {"context_ids": ids(n), "question_ids": ids(3, 1), "max_new_tokens": 4, "ignore_eos": True}
    return kvdemo.run({**request, "lanes": lanes, **changes}, model)


def sizes(table):
    return [len(head) for layer in table for head in layer]


def mean_size(table):
    return sum(sizes(table)) / len(sizes(table))


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_check_that_authors_run(name):
    assert len(kvdemo.check_strategy(name)) == (9 if name in SIZED else 4)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("name", EVICTING)
def test_ratio_is_the_share_removed_in_label_mask_and_bytes(name, family, tiny):
    lanes = [{"strategy": "full"}, {"strategy": name, "ratio": 0.2}, {"strategy": name, "ratio": 0.8}]
    full, *pruned = run(tiny(family), lanes).lanes
    spec = tiny(family).spec
    assert full.cache_bytes == spec.cache_bytes(206, 4)
    for lane, stay in zip(pruned, (160, 40), strict=True):
        assert [len(layer) for layer in lane.kept] == [layer.kv_heads for layer in spec.layers]
        assert all(head == sorted(set(head)) for layer in lane.kept for head in layer)
        rounding = 1 if name == "prefixkv" else 0  # its authors round each layer
        assert mean_size(lane.kept) == pytest.approx(stay, abs=rounding)
        assert lane.achieved_ratio == pytest.approx(1 - mean_size(lane.kept) / 200)
        entries = lane.cache_bytes / full.cache_bytes * 206
        assert mean_size(lane.final_kept) - 1e-6 <= entries <= (stay + 7) * 1.07  # a bias is 1/16 of so narrow a head


@pytest.mark.parametrize("name", EVICTING)
def test_three_quarters_removed_is_under_a_third_of_the_bytes(name, tiny):
    lanes = [{"strategy": "full"}, {"strategy": name, "ratio": 0.75}]
    full, lane = run(tiny("llama-wide"), lanes, 1000, question_ids=ids(20), max_new_tokens=64, drift=False).lanes
    assert lane.cache_bytes <= 0.32 * full.cache_bytes


@pytest.mark.parametrize("n", [0, 1, 5, 20])
@pytest.mark.parametrize("name", BUILT_IN)
def test_tiny_contexts(name, n, tiny):
    lanes = [{"strategy": "full"}, {"strategy": name, "ratio": 0}, {"strategy": name, "ratio": 0.95}]
    full, zero, most = run(tiny(), lanes, n, max_new_tokens=8).lanes
    assert len(most.token_ids) == 8
    assert most.achieved_ratio == pytest.approx(1 - mean_size(most.kept) / n if n else 0)
    assert zero.final_kept == full.final_kept
    if name in LOSSLESS_AT_ZERO:
        assert zero.token_ids == full.token_ids and zero.first_divergence is None
        assert zero.logprobs == pytest.approx(full.logprobs, abs=1e-4)


# The first and the last tokens of the context that each strategy's paper keeps whatever their scores.
PROTECTED = {
    **dict.fromkeys(["streaming_llm", "expected_attention", "kvzip", "attention_matching"], (4, 0)),
    **dict.fromkeys(["kvzip_plus", "kvgrad", "cur"], (4, 0)),
    "lagkv": (4, 64),
    "compactor": (8, 4),
    **dict.fromkeys(["snapkv", "pyramidkv", "adakv", "merging"], (0, 64)),
    **dict.fromkeys(["window", "tova", "h2o", "criticalkv"], (0, 1)),
    "prefixkv": (4, 1),
}


@pytest.mark.parametrize("ratio", [0.5, 0.99])
@pytest.mark.parametrize("name", PROTECTED)
def test_protected_tokens_stay(name, ratio, tiny):
    sinks, newest = PROTECTED[name]
    lane = run(tiny(), [{"strategy": name, "ratio": ratio}], max_new_tokens=20).lanes[0]
    for head in (head for layer in lane.final_kept for head in layer):
        assert head[:sinks] == list(range(sinks))
    for head in (head for layer in lane.kept for head in layer):
        assert head and {*range(sinks), *range(200 - min(newest, len(head) - sinks), 200)} <= set(head)
    assert lane.achieved_ratio >= min(ratio - 0.02, 1 - sinks / 200)


@pytest.mark.parametrize("name", [name for name in EVICTING if name not in PROTECTED])
def test_the_other_strategies_protect_nothing(name, tiny):
    lane = run(tiny(), [{"strategy": name, "ratio": 0.99}]).lanes[0]
    heads = [head for layer in lane.kept for head in layer]
    assert set(sizes(lane.kept)) == {2} and not all(199 in head for head in heads)


@given(st.integers(1, 32_768), st.integers(0, 99))
@example(200, 80)
def test_a_budget_is_the_decimal_ratios_own(n, percent):
    assert Budget(percent / 100).per_head(n) == max(1, n * (100 - percent) // 100)


@pytest.mark.parametrize("ratio", [0.3, 0.8])
@pytest.mark.parametrize("name", EVICTING)
def test_a_long_answer_holds_the_budget_or_says_that_it_prunes_once(name, ratio, tiny):
    lanes = [{"strategy": name, "ratio": ratio}, {"strategy": name, "budget": 20}]
    share, constant = run(tiny(), lanes, 50, max_new_tokens=98 if name in ROLLING else 30, drift=False).lanes
    assert mean_size(constant.kept) == pytest.approx(20, abs=1)
    if name in ROLLING:
        wanted = 150 * (1 - share.achieved_ratio)
        assert mean_size(share.final_kept) == pytest.approx(wanted, abs=1 if name == "prefixkv" else 1e-6)
        assert sizes(constant.final_kept) == sizes(constant.kept)
        assert constant.cache_bytes == tiny().cache_bytes(1) * (mean_size(constant.kept) + 3)
    else:
        assert sizes(share.final_kept) == [size + 32 for size in sizes(share.kept)]


@pytest.mark.parametrize("name", EVICTING)
def test_the_ratio_moves_both_ways(name, tiny):
    lanes = [{"strategy": name, "ratio": 0.5}]
    still = run(tiny(), lanes, 100, max_new_tokens=12).lanes[0]
    up = run(tiny(), lanes, 100, max_new_tokens=12, ratio_changes=[{"step": 5, "ratio": 0.8}]).lanes[0]
    down = run(tiny(), lanes, 100, max_new_tokens=12, ratio_changes=[{"step": 5, "ratio": 0}]).lanes[0]
    assert up.logprobs[:5] == down.logprobs[:5] == still.logprobs[:5]
    assert up.logprobs[5] != still.logprobs[5] != down.logprobs[5]
    assert up.cache_bytes < still.cache_bytes < down.cache_bytes
    assert mean_size(up.final_kept) == pytest.approx(22.8 if name in ROLLING else 34, abs=2)
    assert set(sizes(down.final_kept)) == {114}


@pytest.mark.parametrize("name", EVICTING)
def test_the_slider_preview_equals_a_real_run(name, tiny):
    request = {"context_ids": ids(150), "question_ids": ids(3), "max_new_tokens": 9}
    events, _, _ = oracle.traced(tiny(), {**request, "lanes": [{"strategy": name}]})
    preview = next(event for event in events if hasattr(event, "lanes")).lanes[0].preview
    if name == "compactor":  # each ratio has a ranking of its own, so any preview would be wrong
        assert preview is None
        return
    percents = (0, 7, 33, 90, 99)
    report = kvdemo.run({**request, "lanes": [{"strategy": name, "ratio": p / 100} for p in percents]}, tiny())
    for percent, lane in zip(percents, report.lanes, strict=True):
        assert (oracle.as_mask(lane.kept, 150).numpy() == (preview.rank < preview.counts[percent][..., None])).all()
        assert lane.size == preview.sizes[percent]


@pytest.mark.parametrize("name", EVICTING)
def test_bits_combine_with_eviction(name, tiny):
    lanes = [{"strategy": name, "ratio": 0.5, "options": kivi(bits)} for bits in (None, 8, 2)]
    plain, eight, two = run(tiny("llama-wide"), lanes, 300, forced_ids=ids(40, 2), drift=False).lanes
    assert plain.kept == eight.kept == two.kept
    assert two.cache_bytes < eight.cache_bytes < 0.55 * plain.cache_bytes
    error = torch.tensor([eight.logprobs, two.logprobs]).sub(torch.tensor(plain.logprobs)).abs().median(1).values
    assert error[0] < 0.1 and error[0] < error[1] / 4


@pytest.mark.parametrize("name", EVICTING)
def test_image_tokens_are_pruned_too(name, tiny, picture):
    request = {"image": picture, "question": "What is it?", "lanes": [{"strategy": name, "ratio": 0.6}]}
    report = kvdemo.run({**request, "max_new_tokens": 2}, tiny("llava"))
    patches = {position for position, token in enumerate(report.context_ids) if token == 2}
    assert len(patches) == 16
    assert 0 < mean_size([[patches.intersection(head) for head in layer] for layer in report.lanes[0].kept]) < 10
