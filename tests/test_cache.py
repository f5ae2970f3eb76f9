"""The cache under eviction, ratio changes and quantisation, against slow and obvious versions."""

import numpy as np
import oracle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import ids
from test_contract import EVICTING

import kvdemo
from kvdemo.cache.lane import LaneCache, evict
from kvdemo.cache.memory import Arena, Memory
from kvdemo.cache.store import Layout
from kvdemo.events import ATTENTION_DECADES
from kvdemo.geometry import Geometry
from kvdemo.strategies import Budget, create

RATIOS = st.integers(0, 99).map(lambda percent: percent / 100)


@settings(max_examples=60)
@given(
    name=st.sampled_from([name for name in EVICTING if name != "attention_matching"]),
    family=st.sampled_from(["llama", "gpt2"]),
    n=st.integers(1, 90),
    asked=st.integers(1, 6),
    ratio=RATIOS,
    changes=st.dictionaries(st.integers(1, 11), RATIOS, max_size=4),
)
def test_random_ratio_changes_equal_a_masked_run(name, family, n, asked, ratio, changes, tiny, folder):
    request = {"context_ids": ids(n), "question_ids": ids(asked, 1), "max_new_tokens": 12, "ignore_eos": True}
    request["ratio_changes"] = [{"step": step, "ratio": value} for step, value in changes.items()]
    _, report, (frames,) = oracle.watched(tiny(family), {**request, "lanes": [{"strategy": name, "ratio": ratio}]})
    lane = report.lanes[0]
    visible = oracle.pruned_once(report, lane)
    shown = visible[:, :, -1].numpy().copy()  # what the page draws
    for step, frame in enumerate(frames):
        position = n + asked - 1 + step
        if step:
            visible[:, :, position] = torch.from_numpy(frame.detail > 0 if step in changes else shown)
        shown.flat[frame.flips] ^= True
    assert (shown == oracle.as_mask(lane.final_kept, shown.shape[2]).numpy()).all()
    expected, attention = oracle.masked_run(oracle.stock(folder(family)), oracle.fed(report, lane), visible)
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
    lane, stock, geometry = report.lanes[0], oracle.stock(folder(family)), tiny(family).geometry
    tokens = oracle.fed(report, lane)
    visible = torch.ones(geometry.layers, geometry.kv_heads, len(tokens), len(tokens), dtype=torch.bool)
    held = [[[] for _ in range(geometry.kv_heads)] for _ in range(geometry.layers)]
    before = 0
    for seen in (n, *range(n + asked, len(tokens) + 1)):
        logprobs, attention = oracle.masked_run(stock, tokens[:seen], visible[:, :, :seen, :seen])
        budget = max(1, seen * round(100 * (1 - ratio)) // 100)
        for layer, head in np.ndindex(geometry.layers, geometry.kv_heads):
            entries = held[layer][head] + list(range(before, seen))
            if name == "h2o":
                scores = attention[layer, head * geometry.group : (head + 1) * geometry.group].sum((0, 1))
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


def quantised(x, bits, dim):
    low, top = x.amin(dim, keepdim=True), 2**bits - 1
    step, low = ((x.amax(dim, keepdim=True) - low) / top).half().float(), low.half().float()
    return ((x - low) / step).round().clamp(0, top) * step + low


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("evicting", [False, True])
def test_packed_storage_reads_back_kivi_values(bits, evicting):
    n, end, dim = 70, 140, 64
    entries = torch.randn(2, 1, end, dim, generator=torch.Generator().manual_seed(0))
    layout = Layout(torch.tensor([[n]]), torch.tensor([[n + 1 if evicting else end]]), n, end, dim, torch.float32, bits)
    geometry, held = Geometry(1, 1, 1, dim, (1.0,), (None,)), torch.ones(1, 1, n, dtype=torch.bool)
    cache = LaneCache(geometry, held, layout, lambda _: (*entries[:, :, :n], None), Memory(entries.device), False)
    projected = torch.zeros(1, 1, 3, 1, dim)
    cache.bind(projected, torch.zeros(1, 1, 1, dim))
    for position in range(n, end):
        projected[0, 0, 1:, 0] = entries[:, 0, position]
        cache.begin(torch.tensor([position]), position)
        cache.attend(0)
        positions = cache.positions[0, 0].clone()
        if evicting:
            evict(cache.positions, cache.positions, torch.tensor([[1]]), 1)
        cache.store.settle(cache.positions, position + 1)
    keys, values = entries[:, 0].clone()
    keys[:128] = quantised(keys[:128].view(4, 32, dim), bits, 1).flatten(0, 1)
    values[:128] = quantised(values[:128].view(128, 2, 32), bits, 2).flatten(1)
    stored_keys, stored_values = cache.store.views(0, cache.store.spans[0][0])
    assert torch.allclose(stored_keys[0].T, keys[positions], atol=1e-5)
    assert torch.allclose(stored_values[0], values[positions], atol=1e-5)
    assert cache.store.codes.nbytes == 2 * (len(positions) + 1) * dim * bits // 8


def test_storage_is_allocated_once(tiny, monkeypatch):
    calls, zeros = [], Memory.zeros
    monkeypatch.setattr(Memory, "zeros", lambda self, *args: calls.append(self.device.type) or zeros(self, *args))
    counts = []
    for steps in (2, 80):
        calls.clear()
        kvdemo.run({"context_ids": ids(30), "max_new_tokens": steps, "ignore_eos": True}, tiny())
        counts.append(calls.count("cpu"))
    assert counts[0] == counts[1] > 0


@given(st.lists(st.tuples(st.integers(1, 3000), st.booleans()), max_size=30))
def test_arena_slots_never_overlap(moves):
    arena, slots = Arena(8192, torch.device("cpu")), []
    for size, release in moves:
        if release and slots:
            arena.release(slots.pop(size % len(slots)))
        if slot := arena.lease(size):
            slots.append(slot)
        assert slots
        cells = [cell for slot in slots for cell in range(slot.start, slot.start + len(slot.block))]
        assert len(cells) == len(set(cells)) and max(cells) < 8192


@settings(max_examples=150)
@given(st.integers(1, 120), st.integers(1, 30), st.integers(0, 4), RATIOS, st.sampled_from([0, 1, 8]), st.booleans())
def test_prefixkv_search_ends_and_meets_its_budget(n, layers, sinks, ratio, sharpness, exact):
    strategy = create("prefixkv", {"sinks": sinks, "exact_budget": exact})
    scores = torch.rand(layers, 1, n, generator=torch.Generator().manual_seed(n)).add(0.01) ** sharpness
    ranking = strategy.rank(scores)
    keep = ranking.keep(strategy.counts(ranking, Budget(ratio)))
    assert keep[..., :sinks].all() and keep[..., -1].all()
    wanted = min(int(ratio * n * layers), max(0, n - sinks - 1) * layers)
    assert wanted - (0 if exact else layers) <= (~keep).sum() <= wanted
    assert min(strategy.anchors(keep)) >= sinks


def test_prefixkv_ends_where_the_authors_search_loops():
    strategy = create("prefixkv", {"sinks": 1})
    assert strategy.counts(strategy.rank(torch.ones(30, 1, 101)), Budget(0.5)).sum() == 1515


def test_prefixkv_decodes_after_a_prefill_that_removed_nothing(tiny):
    lanes = [{"strategy": "prefixkv", "options": {"profile": [0.04, 0, 0.5]}}, {"strategy": "prefixkv", "ratio": 0.5}]
    request = {"context_ids": ids(5), "question_ids": ids(1), "forced_ids": ids(95), "lanes": lanes}
    profiled, searched = kvdemo.run(request, tiny()).lanes
    assert [len(layer[0]) for layer in profiled.final_kept] == [96, 100, 50]
    assert [len(layer[0]) for layer in searched.final_kept] == [50, 50, 50]
    assert all(layer[0][:4] == [0, 1, 2, 3] for layer in profiled.final_kept + searched.final_kept)
