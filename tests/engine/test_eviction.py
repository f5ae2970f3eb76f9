"""The cache under eviction and ratio changes, against slow and obvious versions."""

import itertools

import numpy as np
import oracle
import pytest
import torch
from cases import EVICTING
from hypothesis import example, given, settings
from hypothesis import strategies as st
from oracle import ids

import kvdemo
from kvdemo.schema.attention_codes import ATTENTION_DECADES

RATIOS = st.integers(0, 99).map(lambda percent: percent / 100)


def latest(earlier, later):
    return earlier if later is None else later


@settings(max_examples=80)
@example(name="attention_matching", family="llama", n=70, asked=3, ratio=0.6, changes={4: 0.9, 8: 0.2})
@example(name="attention_matching", family="gemma3", n=40, asked=2, ratio=0.5, changes={2: 0.7})
@example(name="merging", family="llama", n=70, asked=3, ratio=0.6, changes={4: 0.9})
@given(
    name=st.sampled_from(EVICTING),
    family=st.sampled_from(["llama", "gpt2", "gemma3"]),
    n=st.integers(1, 90),
    asked=st.integers(1, 6),
    ratio=RATIOS,
    changes=st.dictionaries(st.integers(1, 11), RATIOS, max_size=4),
)
def test_random_ratio_changes_equal_a_masked_run(name, family, n, asked, ratio, changes, tiny, folder):
    request = {"context_ids": ids(n), "question_ids": ids(asked, 1), "max_new_tokens": 12, "ignore_eos": True}
    request["ratio_changes"] = [{"step": step, "ratio": value} for step, value in changes.items()]
    _, report, (frames,) = oracle.traced(tiny(family), {**request, "lanes": [{"strategy": name, "ratio": ratio}]})
    lane = report.lanes[0]
    visible = oracle.pruned_once(report, lane)
    shown = visible[:, :, -1].numpy().copy()  # what the page draws
    for step, frame in enumerate(frames):
        position = n + asked - 1 + step
        if step:
            visible[:, :, position] = torch.from_numpy(frame.detail > 0 if step in changes else shown)
        shown.flat[frame.flips] ^= True
    assert (shown == oracle.as_mask(lane.final_kept, shown.shape[2]).numpy()).all()
    stock, tokens = oracle.stock(folder(family)), oracle.fed(report, lane)
    if name in ("attention_matching", "merging"):
        ratios = list(itertools.accumulate([ratio, *map(changes.get, range(1, 12))], latest))
        rewrites = oracle.refits(tiny(family), request["context_ids"], [ratio] * (asked - 1) + ratios, name)
        expected, attention = oracle.stepped_run(stock, tokens, visible, n, rewrites)
    else:
        expected, attention = oracle.masked_run(stock, tokens, visible)
    assert lane.logprobs == pytest.approx(oracle.chosen(expected, lane), abs=2e-4)
    drawn = 10 ** ((frames[-1].mean.astype(float) - 255) * ATTENTION_DECADES / 254)
    assert np.allclose(drawn, attention[:, :, -1].mean((0, 1)), rtol=0.032, atol=2e-6)  # half a step, and bfloat16


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("name", ["h2o", "tova"])
@pytest.mark.parametrize("ratio", [0.3, 0.8])
def test_attention_driven_eviction_equals_the_obvious_version(name, family, ratio, tiny, folder):
    n, asked, steps = 41, 4, 14
    request = {"context_ids": ids(n), "question_ids": ids(asked, 1), "forced_ids": ids(steps, 2)}
    report = kvdemo.run({**request, "lanes": [{"strategy": name, "ratio": ratio}]}, tiny(family))
    lane, stock, spec = report.lanes[0], oracle.stock(folder(family)), tiny(family).spec
    layers, heads, group = len(spec.layers), spec.kv_heads, spec.layers[0].group
    tokens = oracle.fed(report, lane)
    visible = torch.ones(layers, heads, len(tokens), len(tokens), dtype=torch.bool)
    held = [[[] for _ in range(heads)] for _ in range(layers)]
    before = 0
    for seen in (n, *range(n + asked, len(tokens) + 1)):
        logprobs, attention = oracle.masked_run(stock, tokens[:seen], visible[:, :, :seen, :seen])
        budget = max(1, seen * round(100 * (1 - ratio)) // 100)
        for layer, head in np.ndindex(layers, heads):
            entries = held[layer][head] + list(range(before, seen))
            if name == "h2o":
                scores = attention[layer, head * group : (head + 1) * group].sum((0, 1))
                newest = entries[len(entries) - budget // 2 :]
            else:
                scores, newest = attention[layer, :, -1].mean(0), entries[-1:] if seen == n else []
            older = sorted(set(entries) - set(newest), key=scores.tolist().__getitem__, reverse=True)
            held[layer][head] = sorted(newest + older[: budget - len(newest)])
        visible[:, :, seen:, :seen] = oracle.as_mask(held, seen)[:, :, None]
        assert seen != n or lane.kept == held
        before = seen
    assert lane.final_kept == held
    assert lane.logprobs == pytest.approx(oracle.chosen(logprobs, lane), abs=1e-4)


def test_streaming_llm_rolls_its_window_and_keeps_its_sinks(tiny):
    request = {"context_ids": ids(40), "question_ids": ids(5), "forced_ids": ids(16)}
    lane = kvdemo.run({**request, "lanes": [{"strategy": "streaming_llm", "ratio": 0.75}]}, tiny()).lanes[0]
    assert lane.kept[0][0] == [0, 1, 2, 3, *range(34, 40)]
    assert lane.final_kept[2][1] == [0, 1, 2, 3, *range(49, 60)]
