"""Studies of quality on real weights, which take minutes. `make quality`."""

import json

import pytest
import torch
from conftest import DATA

import kvdemo
from kvdemo import Controls, Lane
from kvdemo.studies import few_shot

NEEDLES = [json.loads(line) for line in (DATA / "needles.jsonl").read_text().splitlines()]


def test_auto_finds_every_needle_in_a_thirty_second_of_the_memory(smol):
    for case in NEEDLES:
        cache = kvdemo.compress(smol, case["context"], "auto", size=1 / 32)
        answer = cache.ask(case["question"], answer_prefix=case["answer_prefix"], max_new_tokens=8)
        assert cache.size <= 1 / 32 and case["answer"].lower() in answer.text.lower()


def test_attention_matching_finds_needles_with_nine_tenths_removed(smol):
    found = 0
    for case in NEEDLES:
        request = {name: case[name] for name in ("context", "question", "answer_prefix")}
        lanes = [{"strategy": "attention_matching", "ratio": 0.9}]
        report = kvdemo.run({**request, "lanes": lanes, "max_new_tokens": 12, "drift": False}, smol)
        assert len(report.context_ids) == case["context_tokens"]
        found += case["answer"].lower() in report.lanes[0].text.split(".")[0].lower()
    assert found >= 7


def test_deep_thinking_reproduces_the_sst2_curve(shared, gpt2):
    reference = json.loads((shared / "deepthinking-open.json").read_text())
    examples = few_shot.parse_examples((shared / "sst2-validation.jsonl").read_text(), "SST-2")[:100]
    lane = Lane("deep_thinking", options={"steps": 9})
    study = few_shot.design(gpt2, examples, lane, demonstrations=reference["demo_text"])
    thoughts = list(filter(None, few_shot.think(gpt2, study, Controls())))
    expected = [step["accuracy"] for step in reference["curve"]["steps"][:9]]
    assert (expected[0], expected[8]) == (0.63, 0.77)
    assert [thought.accuracy for thought in thoughts] == pytest.approx(expected, abs=0.0101)
    for thought, step in zip(thoughts, reference["steps"], strict=False):
        assert torch.allclose(torch.tensor(thought.logprobs[:3]), torch.tensor(step["label_logprobs"]), atol=2e-4)
