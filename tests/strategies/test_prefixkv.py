"""PrefixKV's search, and its decoding."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import ids, prefixkv_mask

import kvdemo

RATIOS = st.integers(0, 99).map(lambda percent: percent / 100)


@settings(max_examples=150)
@given(st.integers(1, 120), st.integers(1, 30), st.integers(0, 4), RATIOS, st.sampled_from([0, 1, 8]), st.booleans())
def test_prefixkv_search_ends_and_meets_its_budget(n, layers, sinks, ratio, sharpness, exact):
    scores = torch.rand(layers, 1, n, generator=torch.Generator().manual_seed(n)).add(0.01) ** sharpness
    recipe, keep = prefixkv_mask(scores, ratio, sinks=sinks, exact_budget=exact)
    assert keep[..., :sinks].all() and keep[..., -1].all()
    wanted = min(int(ratio * n * layers), max(0, n - sinks - 1) * layers)
    assert wanted - (0 if exact else layers) <= (~keep).sum() <= wanted
    assert min(recipe.policy.anchors(keep)) >= sinks


def test_prefixkv_ends_where_the_authors_search_loops():
    assert prefixkv_mask(torch.ones(30, 1, 101), 0.5, sinks=1)[1].sum() == 1515


def test_prefixkv_decodes_after_a_prefill_that_removed_nothing(tiny):
    lanes = [{"strategy": "prefixkv", "options": {"profile": [0.04, 0, 0.5]}}, {"strategy": "prefixkv", "ratio": 0.5}]
    request = {"context_ids": ids(5), "question_ids": ids(1), "forced_ids": ids(95), "lanes": lanes}
    profiled, searched = kvdemo.run(request, tiny()).lanes
    assert [len(layer[0]) for layer in profiled.final_kept] == [96, 100, 50]
    assert [len(layer[0]) for layer in searched.final_kept] == [50, 50, 50]
    assert all(layer[0][:4] == [0, 1, 2, 3] for layer in profiled.final_kept + searched.final_kept)
