"""Real weights against the results of the methods' own code."""

import gzip
import json

import oracle
import pytest
import torch
from conftest import DATA

import kvdemo
from kvdemo.engine.allocation import Allocation
from kvdemo.schema.request import with_profiles_read

KVPRESS = json.loads(gzip.decompress((DATA / "kvpress-open.json.gz").read_bytes()))
PREFIXKV = json.loads(gzip.decompress((DATA / "prefixkv-open.json.gz").read_bytes()))


def lane_of(run):
    name, _, window = run["method"].replace("adakv_snapkv", "adakv").partition("_w")
    options = {"window": int(window)} if window else {}
    if name in ("streaming_llm", "tova"):
        options["while_decoding"] = False
    return {"strategy": name, "ratio": run["compression_ratio"], "options": options}


def compare_answer(run, lane):
    sure = next((step for step, margin in enumerate(run["answer_margins"]) if margin < 1e-3), 12)
    assert lane.token_ids[:sure] == run["answer_ids"][:sure], run["method"]
    assert lane.logprobs[0] == pytest.approx(run["top5_logprobs"][0], abs=1e-4), run["method"]


@pytest.mark.parametrize("case", KVPRESS["cases"], ids=lambda case: case["name"])
def test_every_kvpress_run(case, smol, monkeypatch):
    request = {"context": case["context"], "question": case["question"], "max_new_tokens": 12}
    request |= {"ignore_eos": True, "drift": False}
    n, tied = len(case["context_ids"]), []
    for first in range(0, len(case["runs"]), 16):
        runs = case["runs"][first : first + 16]
        report = kvdemo.run({**request, "lanes": list(map(lane_of, runs))}, smol)
        assert (report.context_ids, report.question_ids) == (case["context_ids"], case["question_ids"])
        for run, lane in zip(runs, report.lanes, strict=True):
            if run["kept"] in (None, lane.kept):
                compare_answer(run, lane)
                continue
            ours, theirs = oracle.as_mask(lane.kept, n), oracle.as_mask(run["kept"], n)
            differs = ours != theirs
            for layer, head, positions in run["ties"]:
                differs[layer, head, positions] = False
            assert not differs.any() and ours.sum() == theirs.sum(), run["method"]
            tied.append((run, theirs))

    # Where ties fell the other way, the answer is compared under their mask.
    masks = {(index + 1) / 100: mask for index, (_, mask) in enumerate(tied)}
    monkeypatch.setattr(Allocation, "keep", lambda self, first=0: masks[self._budget.ratio][..., first:])
    if tied:
        report = kvdemo.run({**request, "lanes": [{"strategy": "knorm", "ratio": key} for key in masks]}, smol)
        for (run, _), lane in zip(tied, report.lanes, strict=True):
            compare_answer(run, lane)


@pytest.mark.parametrize("context", PREFIXKV["contexts"], ids=lambda context: context["name"])
def test_prefixkv_search_on_the_authors_importance(context):
    n = len(context["context_ids"])
    for case in context["cases"] + context["cases_start4"]:
        scores = torch.tensor(context["importance"])[:, None]
        recipe, keep = oracle.prefixkv_mask(scores, case["ratio"], sinks=case["start_size"])
        assert torch.equal(keep, oracle.as_mask([[kept] for kept in case["kept"]], n))
        spared = [max(index, case["start_size"]) for index in case["evict_index"]]  # the authors' index can hit a sink
        assert recipe.policy.anchors(keep) == [kept[index] for kept, index in zip(case["kept"], spared, strict=True)]


@pytest.mark.parametrize("context", PREFIXKV["contexts"], ids=lambda context: context["name"])
def test_prefixkv_masks(context, smol):
    cases = context["cases"] + context["cases_start4"]
    lanes = [{"strategy": "prefixkv", "ratio": c["ratio"], "options": {"sinks": c["start_size"]}} for c in cases]
    request = {"context_ids": context["context_ids"], "question_ids": [1], "lanes": lanes, "max_new_tokens": 1}
    for case, lane in zip(cases, kvdemo.run(request, smol).lanes, strict=True):
        assert [len(layer[0]) for layer in lane.kept] == list(map(len, case["kept"]))
        swaps = sum(len(set(layer[0]) - set(kept)) for layer, kept in zip(lane.kept, case["kept"], strict=True))
        assert swaps <= (case["min_relative_gap"] < 1e-5)


def test_prefixkv_decoding_trace(smol):
    trace = PREFIXKV["decode"]
    request = {
        "context_ids": PREFIXKV["contexts"][0]["context_ids"],
        "question_ids": trace["continuation_ids"][:1],
        "forced_ids": trace["continuation_ids"][1:],
        "lanes": [{"strategy": "full"}, {"strategy": "prefixkv", "ratio": 0.5, "options": {"sinks": 1}}],
    }
    full, lane = kvdemo.run(request, smol).lanes
    assert full.logprobs == pytest.approx(trace["logprobs_full_cache"][1:], abs=2e-4)
    assert lane.logprobs == pytest.approx(trace["logprobs_true_positions"][1:], abs=2e-4)
    assert lane.final_kept == [[kept] * 3 for kept in trace["final_kept"]]


def test_the_authors_budget_file(shared, tiny):
    lane = kvdemo.Lane("prefixkv", options={"profile": shared / "prefixkv_llava-v1.5-7b_0.5.json"})
    assert with_profiles_read([lane])[0].options["profile"][0] == 0.11433945133085736
    with pytest.raises(kvdemo.RequestError, match="for 32 layers; this model has 3"):
        kvdemo.run({"context": "abc", "lanes": [lane]}, tiny())


def test_sinks_keep_the_model_sane_where_a_plain_window_does_not(smol):
    lanes = [{"strategy": name, "ratio": 0.5} for name in ("window", "streaming_llm")]
    request = {"context_ids": PREFIXKV["contexts"][1]["context_ids"], "lanes": lanes, "max_new_tokens": 24}
    window, streaming = kvdemo.run(request, smol).lanes
    assert window.drift > 3 * streaming.drift
    assert len(set(streaming.token_ids)) > 12


def test_drift_shows_what_few_bits_cost(smol):
    lanes = [{"strategy": "kivi", "options": {"bits": bits}} for bits in (8, 4, 2)]
    tokens = PREFIXKV["contexts"][0]["context_ids"]
    eight, four, two = kvdemo.run({"context_ids": tokens[:-12], "forced_ids": tokens[-12:], "lanes": lanes}, smol).lanes
    assert eight.drift < 1e-3 < four.drift < two.drift / 5


def test_gpt2_equals_stock_generate(gpt2):
    request = {"context": "The keeper lit the lamp, and", "lanes": [{"strategy": "full"}], "max_new_tokens": 8}
    report = kvdemo.run(request, gpt2)
    prompt = torch.tensor([report.context_ids + report.question_ids])
    expected = oracle.stock(gpt2.name).generate(prompt, max_new_tokens=8, do_sample=False)
    assert report.lanes[0].token_ids == expected[0, -8:].tolist()
