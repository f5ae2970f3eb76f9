"""Deep-Thinking, the sweep, scores and the calculator."""

import json
import math

import pytest
import torch
from oracle import ids

import kvdemo
from kvdemo import Controls, Lane, Request
from kvdemo.engine.prompt import prepare
from kvdemo.studies import metrics, shared_context, tasks, thinking
from kvdemo.studies.calculator import Deployment, shape_of
from kvdemo.studies.sweep import sweep


def test_deep_thinking_reproduces_the_reference_norms_and_labels(shared, gpt2):
    reference = json.loads((shared / "deepthinking-open.json").read_text())
    for step in (reference["steps"][index] for index in (0, 1, 7)):
        request = {"context_ids": reference["demo_ids"], "question_ids": reference["queries"][0]["ids"]}
        lanes = [{"strategy": "deep_thinking", "options": {"steps": step["step"]}}]
        [lane] = kvdemo.run({**request, "lanes": lanes, "forced_ids": reference["label_ids"][:1]}, gpt2).lanes
        assert lane.details["steps"][-1]["key_norm"] == pytest.approx(step["k_norm"], rel=1e-4)
        assert lane.details["steps"][-1]["value_norm"] == pytest.approx(step["v_norm"], rel=1e-4)
        assert lane.logprobs[0] == pytest.approx(step["label_logprobs"][0][0], abs=1e-4)


def test_deep_thinking_reproduces_the_sst2_curve(shared, gpt2):
    reference = json.loads((shared / "deepthinking-open.json").read_text())
    examples = thinking.parse_examples((shared / "sst2-validation.jsonl").read_text(), "SST-2")[:100]
    lane = Lane("deep_thinking", options={"steps": 9})
    study = thinking.design(gpt2, examples, lane, demonstrations=reference["demo_text"])
    thoughts = list(thinking.think(gpt2, study, Controls()))
    expected = [step["accuracy"] for step in reference["curve"]["steps"][:9]]
    assert (expected[0], expected[8]) == (0.63, 0.77)
    assert [thought.accuracy for thought in thoughts] == pytest.approx(expected, abs=0.0101)
    for thought, step in zip(thoughts, reference["steps"], strict=False):
        assert torch.allclose(torch.tensor(thought.logprobs[:3]), torch.tensor(step["label_logprobs"]), atol=2e-4)


def test_rotary_keys_are_turned_back_before_mixing(tiny):
    """The first layer's keys depend on position alone, so turned back they equal the old ones and do not move."""
    [lane] = kvdemo.run({"context_ids": ids(30), "lanes": [{"strategy": "deep_thinking"}]}, tiny()).lanes
    moves = lane.details["steps"][1]["key_move"]
    assert moves[0] < 1e-5 < 1e-2 < moves[1]


def test_the_best_step_is_chosen_on_one_half_and_reported_on_the_other():
    thoughts = [
        thinking.Thought(step, {}, {}, 0, a, b, []) for step, a, b in [(1, 0.5, 0.6), (2, 0.9, 0.4), (3, 0.6, 1)]
    ]
    verdict = thinking.verdict(thoughts, 20)
    assert verdict.startswith("Step 2 is best") and "scores 40%" in verdict and "against 60%" in verdict


def test_both_halves_get_every_label_even_where_labels_alternate():
    truth = [0, 1] * 6
    assert [sorted(truth[row] for row in half) for half in thinking.halves(truth)] == [[0, 0, 0, 1, 1, 1]] * 2


def test_a_sweep_prefills_once_and_its_points_hold_in_real_runs(tiny, monkeypatch):
    prefills, prefill = [], shared_context.prefill
    monkeypatch.setattr(shared_context, "prefill", lambda *given: prefills.append(1) or prefill(*given))
    lanes = [Lane("full"), Lane("keydiff"), Lane("h2o"), Lane("kivi")]
    request = Request(context_ids=ids(200), lanes=lanes, max_new_tokens=3, ignore_eos=True)
    *_, result = sweep(tiny(), prepare(tiny(), request), Controls())
    assert len(prefills) == 1 and len(result.points) == 7 + 7 + 3
    full = kvdemo.run(request, tiny()).lanes[0]
    assert result.full.perplexity == pytest.approx(math.exp(-sum(full.logprobs) / 3), rel=1e-4)
    for point in result.points:
        [lane] = kvdemo.run(request.replace(lanes=[point.lane]), tiny()).lanes
        assert (point.same_answer, point.cache_bytes) == (lane.token_ids == full.token_ids, lane.cache_bytes)
    assert {point.same_answer for point in result.points} == {True, False}
    assert f"{min(p.cache_bytes for p in result.points if p.same_answer) / 1e6:.1f} MB" in result.recommendation


def test_generated_cases_hold_their_answer_once_at_the_stated_depth():
    cases = tasks.generate(16, 3, lambda text: len(text.split()))
    assert cases == tasks.generate(16, 3, lambda text: len(text.split())) != tasks.generate(16, 4, len)
    assert len({(case.kind, case.depth, case.length) for case in cases}) == 16
    for case in cases:
        assert case.context.count(case.answer) == 1
        assert case.context.index(case.answer) / len(case.context) == pytest.approx(case.depth, abs=0.06)


def test_scores():
    assert metrics.contains_answer("It is 7294.", "7294") and not metrics.contains_answer("It is 72945.", "7294")
    assert metrics.rouge_l("the cat sat down", "The cat lay down here") == pytest.approx(2 / 3)
    assert metrics.wilson(8, 10) == pytest.approx((0.4902, 0.9433), abs=1e-4)


@pytest.mark.parametrize("bits", [None, 4])
def test_the_calculator_agrees_with_measured_bytes(bits, folder):
    model = kvdemo.load_model(folder("llama-wide"), "cpu", "bfloat16")
    request = {"context_ids": ids(4000), "lanes": [Lane("knorm", 0.5, options={"bits": bits})], "max_new_tokens": 1}
    with open(f"{folder('llama-wide')}/config.json") as config:
        computed = Deployment(*shape_of(json.load(config)), tokens=4000, ratio=0.5, bits=bits)
    report = kvdemo.run(request, model)
    assert computed.full_bytes == report.full_cache_bytes
    assert computed.lane_bytes == pytest.approx(report.lanes[0].cache_bytes, rel=0.06)


SHAPE = {"num_hidden_layers": 32, "num_attention_heads": 64, "hidden_size": 4096}


@pytest.mark.parametrize(
    ("config", "shape"),
    [
        ({"n_layer": 12, "n_head": 12, "n_embd": 768}, (12, 12, 64)),
        ({"text_config": SHAPE | {"num_key_value_heads": 8.0, "head_dim": None}}, (32, 8, 64)),
        (SHAPE | {"multi_query": True, "num_kv_heads": 64}, (32, 1, 64)),
        (SHAPE | {"multi_query": True, "new_decoder_architecture": True, "num_kv_heads": 8}, (32, 8, 64)),
        (SHAPE | {"multi_query_group_num": 2, "kv_channels": 128}, (32, 2, 128)),
    ],
)
def test_the_calculator_reads_each_way_of_stating_a_shape(config, shape):
    assert shape_of(config) == shape


@pytest.mark.parametrize(
    "change", [{"hidden_size": "4096"}, {"num_key_value_heads": -8}, {"text_config": [1]}, {"kv_lora_rank": 512}]
)
def test_the_calculator_names_the_field_that_it_cannot_use(change):
    with pytest.raises(kvdemo.RequestError, match=next(iter(change))):
        shape_of(SHAPE | change)
