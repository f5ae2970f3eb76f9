"""Continuous batching."""

import random
from pathlib import Path

import pytest
import torch
from cases import BUILT_IN, SIZED
from oracle import ids, same, stock

import kvdemo
from kvdemo.engine.peak_bytes import cache_bytes
from kvdemo.engine.plan import resolve
from kvdemo.strategies.knorm import KeyNorm

STRATEGIES = ("full", "h2o", "adakv", "kivi", "attention_matching", "prefixkv", "deep_thinking", "snapkv")


def mixed():
    for index, name in enumerate(STRATEGIES):
        request = {"context_ids": ids(3 + 17 * index, index), "max_new_tokens": 4 + 5 * (index % 3), "seed": index}
        request |= {"lanes": [{"strategy": name}, {"strategy": "window"}], "temperature": index % 2}
        yield request | {"ratio_changes": [{"step": 2, "ratio": 0}] * (index % 2), "ignore_eos": True}


@pytest.mark.parametrize("family", ["llama", "gpt2", "phi3-longrope"])
def test_each_result_equals_running_alone(family, tiny):
    batcher = kvdemo.Batcher(tiny(family), slots=3, memory_mb=8)
    requests = {batcher.submit(request): request for request in mixed()}
    results = dict(batcher.results())
    assert max(report.timing["shared_with"] for report in results.values()) == 2
    for ticket, request in requests.items():
        same(results[ticket], kvdemo.run(request, tiny(family)))


def test_a_finished_slot_is_reused_while_others_decode(tiny):
    batcher = kvdemo.Batcher(tiny(), slots=2)
    for steps in (30, 3, 3, 3):
        batcher.submit({"context_ids": ids(20), "max_new_tokens": steps, "ignore_eos": True})
    assert [ticket for ticket, _ in batcher.results()] == [1, 2, 3, 0]


def test_the_memory_budget_bounds_the_batch(tiny):
    request = kvdemo.Request(context_ids=ids(60), max_new_tokens=5)
    batcher = kvdemo.Batcher(tiny(), memory_mb=2.5 * cache_bytes(tiny(), resolve(tiny(), request)) / 1e6)
    for _ in range(5):
        batcher.submit(request)
    assert max(report.timing["shared_with"] for _, report in batcher.results()) == 1
    with pytest.raises(kvdemo.RequestError, match="the budget is"):
        batcher.submit(request.replace(context_ids=ids(900)))


@pytest.mark.parametrize("side", ["left", "right", "lists"])
def test_padded_prompts(side, tiny):
    prompts = [ids(count, count) for count in (4, 19, 11)]
    padded = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, prompts)), True, 0, side.replace("lists", "left"))
    inputs = (prompts,) if side == "lists" else (padded, padded != 0)
    for prompt, report in zip(prompts, kvdemo.Batcher(tiny()).generate(*inputs, max_new_tokens=6), strict=True):
        same(
            report,
            kvdemo.run(
                {"context_ids": prompt, "max_new_tokens": 6, "lanes": [{"strategy": "full"}], "drift": False}, tiny()
            ),
        )


def test_one_failing_request_loses_no_other(tiny, monkeypatch):
    def exhausted(self, layer):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(KeyNorm, "score", exhausted)
    batcher = kvdemo.Batcher(tiny())
    for name in ("h2o", "knorm", "tova"):
        batcher.submit({"context_ids": ids(20), "lanes": [{"strategy": name}], "max_new_tokens": 3})
    results = dict(batcher.results())
    assert "ran out of memory" in str(results[1])
    assert [results[ticket].lanes[0].strategy for ticket in (0, 2)] == ["h2o", "tova"]


SHORT = {"context_ids": ids(20), "max_new_tokens": 3, "ignore_eos": True}


def test_a_result_outlives_the_iterator_that_did_not_reach_it(tiny):
    batcher = kvdemo.Batcher(tiny())
    tickets = [batcher.submit(SHORT) for _ in range(2)]
    first, _ = next(batcher.results())
    with pytest.raises(kvdemo.RequestError, match="Read the results"):
        batcher.generate([ids(5)])
    assert [first, *dict(batcher.results())] == tickets
    assert len(batcher.generate([ids(5)], max_new_tokens=2)) == 1


def test_an_interrupted_generate_leaves_nothing_behind(tiny, monkeypatch):
    def interrupt(self, layer):
        raise KeyboardInterrupt

    monkeypatch.setattr(KeyNorm, "score", interrupt)
    batcher = kvdemo.Batcher(tiny(), slots=2)
    with pytest.raises(KeyboardInterrupt):
        batcher.generate([ids(20)] * 3, lanes=[{"strategy": "knorm"}])
    [report] = batcher.generate([ids(5)], max_new_tokens=2)
    assert report.timing["shared_with"] == 0 and list(batcher.results()) == []


def batched(request, model):
    batcher = kvdemo.Batcher(model)
    ticket = batcher.submit(request)
    return dict(batcher.results())[ticket]


def streamed(request, model):
    return list(kvdemo.stream(request, model))[-1].report


@pytest.mark.parametrize("run", [kvdemo.run, streamed, batched])
def test_a_model_is_a_loaded_one_a_name_or_a_path(run, tiny, folder):
    for name in (folder(), Path(folder())):
        same(run(SHORT, name), kvdemo.run(SHORT, tiny()))
    for wrong, kind in ((stock(folder()), "LlamaForCausalLM"), (0, "int")):
        with pytest.raises(kvdemo.RequestError, match=f"load_model.*{kind}"):
            run(SHORT, wrong)


def test_with_nine_tenths_removed_five_requests_fit_where_one_did(tiny):
    def request(ratio):
        lanes = [{"strategy": "snapkv", "ratio": ratio}]
        return kvdemo.Request.from_dict({"context_ids": ids(900), "max_new_tokens": 8, "lanes": lanes, "drift": False})

    megabytes = 1.01 * cache_bytes(tiny(), resolve(tiny(), request(0))) / 1e6
    for ratio, together in ((0, 1), (0.9, 5)):
        batcher = kvdemo.Batcher(tiny(), slots=5, memory_mb=megabytes)
        for _ in range(5):
            batcher.submit(request(ratio).replace(ignore_eos=True))
        assert max(report.timing["shared_with"] for _, report in batcher.results()) == together - 1


@pytest.mark.parametrize("strategy", BUILT_IN)
def test_what_a_lane_reserves_holds_it(strategy, tiny):
    """A lane that outgrew its share of the block would fail."""
    model, draw = tiny("llama-wide"), random.Random(strategy)
    batcher, sized = kvdemo.Batcher(model, memory_mb=64), strategy in SIZED
    for seed, target in enumerate([{"ratio": draw.uniform(0, 0.95)}, {"size": draw.uniform(0.3, 0.9)}]):
        lane = {"strategy": strategy} | (target if sized else {})
        request = {"context_ids": ids(draw.randrange(60, 300), seed), "lanes": [lane], "drift": False}
        batcher.submit(request | {"max_new_tokens": draw.randrange(1, 5)})
    assert [type(result) for _, result in batcher.results()] == [kvdemo.Report] * 2
