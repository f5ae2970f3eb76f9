"""Deep-Thinking, evaluation, scores and the calculator."""

import csv
import json
import re
import shutil
from importlib import resources
from statistics import fmean

import pytest
import tiny as tiny_models
import torch
from oracle import ids
from tokenizers.processors import TemplateProcessing

import kvdemo
from kvdemo import Controls, Lane, Request, fields
from kvdemo.cli import main
from kvdemo.engine.prompt import prepare
from kvdemo.strategies import BUILT_IN
from kvdemo.studies import eval_pages, metrics, tasks, thinking
from kvdemo.studies.calculator import SHAPES, scale_lane, shape_of

EVIDENCE = json.loads((resources.files("kvdemo") / "data/evidence.json").read_text("utf-8"))
LLAMA_8B = SHAPES["Llama 3.1 8B"]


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


def thinking_verdict(*steps):
    """Of 100 examples. Each step is its accuracy on the choosing half and on the reporting half."""
    thoughts = [thinking.Thought(step, {}, {}, fmean(both), *both, []) for step, both in enumerate(steps, 1)]
    return thinking.verdict(thoughts, 100)


def test_the_best_step_is_chosen_on_one_half_and_reported_on_the_other():
    verdict = thinking_verdict((0.5, 0.6), (0.9, 0.4), (0.6, 1))
    assert "Step 2 is best" in verdict and "scores 40%" in verdict and "against 60%" in verdict


@pytest.mark.parametrize(
    ("steps", "headline", "detail"),
    [
        ([(0.9, 0.8)], "One step is plain few-shot prompting", "all 100 examples it scores 85%"),
        ([(0.92, 0.94), (0.9, 0.9), (0.8, 0.8)], "Later steps hurt.", "falls from 93% at step 1 to 80%"),
        ([(0.9, 0.9), (0.88, 0.88)], "No gain.", "falls from 90% at step 1 to 88%"),
        ([(1.0, 1.0), (1.0, 1.0)], "No gain.", "is 100% at step 1 and still 100%"),
        ([(0.7, 0.7), (0.7, 0.74)], "No gain.", "rises from 70% at step 1 to 72%"),
        ([(0.7, 0.7), (0.8, 0.76)], "No clear gain", "scores 76% (95% interval 63% to 86%), against 70%"),
        ([(0.6, 0.6), (0.9, 0.9)], "Later steps help", "scores 90% (95% interval 79% to 96%), against 60%"),
        ([(0.6, 0.6), (0.9, 0.9), (0.4, 0.4)], "Later steps help", "Going on hurts. On all 100, accuracy falls"),
        ([(0.9, 1.0), (1.0, 1.0)], "No gain.", "scores 100% (95% interval 93% to 100%), against 100%"),
        ([(0.7, 0.9), (0.8, 0.6)], "Later steps hurt.", "scores 60% (95% interval 46% to 72%), against 90%"),
    ],
)
def test_deep_thinkings_verdict_says_what_happened(steps, headline, detail):
    verdict = thinking_verdict(*steps)
    assert verdict.startswith(headline) and detail in verdict
    assert "Step 1 is best" not in verdict and ("Going on hurts" in verdict) == ("Going on hurts" in detail)


@pytest.mark.parametrize(
    ("header", "given", "labels", "prompt"),
    [
        ("text,label", "0 1", "0 1", "Text: {}\nLabel:"),
        ("text,label", "negative positive", "negative positive", "Text: {}\nLabel:"),
        ("sentence,label", "question statement", "question statement", "Text: {}\nLabel:"),
        ("text,label,sentiment,review", "0 1", "0 1", "Text: {}\nLabel:"),
        ("sentence,label", "0 1", "negative positive", "Review: {}\nSentiment:"),
        ("Review,Label", "0 1", "negative positive", "Review: {}\nSentiment:"),
        ("text,sentiment", "0 1", "negative positive", "Review: {}\nSentiment:"),
        ("text,sentiment", "glad sad", "glad sad", "Review: {}\nSentiment:"),
    ],
)
def test_only_sentiment_data_gets_the_sentiment_prompt_also_through_the_page(header, given, labels, prompt, tiny):
    rows = [f"row {{{n}}},{given.split()[n % 2]}" + ",1" * (header.count(",") - 1) for n in range(6)]
    sent = json.dumps(fields.plain(thinking.parse_examples("\n".join([header, *rows]), "mine.csv")))
    examples = fields.convert(json.loads(sent), list[thinking.Example], "examples")
    study, decode = thinking.design(tiny(), examples, Lane("deep_thinking")), tiny().tokenizer.decode
    prompts = [prompt.format(f"row {{{n}}}") for n in range(6)]
    assert study.labels == labels.split() and set(map(decode, study.queries)) < set(prompts)
    shown = decode(study.job.prompt.context).strip().split("\n\n")
    assert len(shown) == 2 and set(shown) < {f"{prompts[n]} {study.labels[n % 2]}" for n in range(6)}


def test_the_built_in_reviews_get_the_sentiment_prompt(tiny):
    study = thinking.design(tiny(), thinking.built_in_examples(), Lane("deep_thinking"))
    assert tiny().tokenizer.decode(study.queries[0]).endswith("\nSentiment:")


@pytest.mark.parametrize("chat_template", [None, tiny_models.CHAT], ids=["base", "chat"])
@pytest.mark.parametrize("adds_bos", [True, False])
def test_the_first_step_scores_labels_as_transformers_does_with_its_bos(adds_bos, chat_template, folder, tmp_path):
    from transformers import AutoModelForCausalLM

    path = shutil.copytree(folder(), tmp_path / "model", ignore=shutil.ignore_patterns("chat_template*"))
    tokenizer = tiny_models.byte_tokenizer(chat_template=chat_template)
    if adds_bos:
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save_pretrained(path)
    model, shown = kvdemo.load_model(str(path), "cpu"), "Text: c\nLabel: y\n\n"
    examples = [thinking.Example("a", "x"), thinking.Example("b", "y")]
    study = thinking.design(model, examples, Lane("deep_thinking", options={"steps": 1}), demonstrations=shown)
    [thought] = thinking.think(model, study, Controls())

    whole = torch.tensor(tokenizer.encode(shown + "Text: a\nLabel: x"))
    assert (whole[0] == tokenizer.bos_token_id) == adds_bos
    logprobs = AutoModelForCausalLM.from_pretrained(path)(whole[None]).logits[0, -3:-1].log_softmax(-1)
    assert thought.logprobs[0][0] == pytest.approx(logprobs[[0, 1], whole[-2:]].sum().item(), abs=1e-4)


def test_both_halves_get_every_label_even_where_labels_alternate():
    truth = [0, 1] * 6
    assert [sorted(truth[row] for row in half) for half in thinking.halves(truth)] == [[0, 0, 0, 1, 1, 1]] * 2


def test_an_evaluation_shows_the_reports_sizes_everywhere(folder, tiny, tmp_path, capsys):
    case = {"context": " ".join(["The code is 7294, and more besides."] * 4), "question": "Code?"}
    (tmp_path / "own.jsonl").write_text(json.dumps(case | {"answer": "7294"}))
    flags = ["--data", tmp_path / "own.jsonl", "--strategy", "knorm,kivi", "--ratios", 0.75, "--out", tmp_path]
    assert main(["eval", "--model", folder(), *map(str, flags)]) == 0
    lanes = [Lane("full"), Lane("knorm", 0.75), Lane("kivi")]
    report = kvdemo.run(Request(**case, lanes=lanes, max_new_tokens=12), tiny())
    sizes = [(lane.size, lane.held_bytes) for lane in report.lanes]

    results = json.loads((tmp_path / "results.json").read_text())
    for name in ("summary", "answers"):
        assert [(row["size"], row["held_bytes"]) for row in results[name]] == sizes
        rows = csv.DictReader((tmp_path / f"{name}.csv").read_text("utf-8-sig").splitlines())
        assert [(float(row["size"]), float(row["held_bytes"])) for row in rows] == sizes
    table, page = capsys.readouterr().out, (tmp_path / "results.html").read_text("utf-8")
    for lane in report.lanes:
        assert re.search(rf"^{lane.strategy} .* {lane.size:.1%} +{lane.held_bytes / 1e6:.2f} MB$", table, re.MULTILINE)
        assert f"size {lane.size:.0%}" in page and f"held {lane.held_bytes / 1e6:.2f} MB" in page


def test_the_shipped_evidence_has_the_sizes_of_its_cases(smol):
    cases = tasks.generate(EVIDENCE["cases"], 0, lambda text: len(smol.tokenizer.encode(text)))
    requests = [Request(context=case.context, question=case.question) for case in cases]
    lengths = [len(prepare(smol, request).prompt.context) for request in requests]
    for row in EVIDENCE["summary"]:
        lane = Lane(row["strategy"], row["ratio"] or None)
        deployments = [scale_lane(lane, SHAPES["SmolLM2 135M"], length, 1) for length in lengths]
        size = fmean(deployment.lane_bytes / deployment.full_bytes for deployment in deployments)
        assert row["size"] == pytest.approx(size, abs=1 / min(lengths)), row["strategy"]


def test_every_result_of_the_evidence_is_in_view_on_a_phone(browser):
    with browser.new_context(viewport={"width": 320, "height": 640}) as phone:
        page = phone.new_page()
        style = f"body {{ margin: 16px; font-family: system-ui }} {eval_pages.STYLE}"
        page.set_content(f"<!doctype html><style>{style}</style>{eval_pages.fragment(EVIDENCE)}")
        edges = page.locator("td:has(b)").evaluate_all("all => all.map((cell) => cell.getBoundingClientRect().right)")
        assert len(edges) == len(EVIDENCE["summary"]) and max(edges) <= 320 - 16
        assert page.evaluate("document.documentElement.scrollWidth") == 320
        assert "full cache" in page.locator("dt:text('Drift') + dd").inner_text()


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


WIDE = (3, 2, 64)  # the shape of llama-wide
ENTRY_BYTES = 2 * 64 * 2


def computed_and_measured(lane, tokens, model):
    """The bytes per head of the calculator, and of a real run's `size`."""
    request = Request(context_ids=ids(tokens), question_ids=[9], lanes=[lane], max_new_tokens=1, drift=False)
    [real], deployment = kvdemo.run(request, model).lanes, scale_lane(lane, WIDE, tokens, 5)
    heads = 5 * WIDE[0] * WIDE[1]
    assert deployment.full_bytes == heads * tokens * ENTRY_BYTES
    return deployment.lane_bytes / heads, real.size * tokens * ENTRY_BYTES


@pytest.mark.parametrize("amount", [{"ratio": 0.7}, {"budget": 20}, {"budget": 1}, {"budget": 999}], ids=str)
@pytest.mark.parametrize("name", BUILT_IN)
def test_the_calculator_gives_a_real_runs_size(name, amount, tiny):
    computed, measured = computed_and_measured(Lane(name, **amount), 203, tiny("llama-wide"))
    rounds_its_own_way = name in ("prefixkv", "pyramidkv", "kvzip", "attention_matching") and amount != {"budget": 1}
    assert computed == pytest.approx(measured, abs=2 * ENTRY_BYTES if rounds_its_own_way else 1e-6)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(
    ("name", "amount", "tokens"),
    [
        ("kivi", {}, 203),
        ("kivi", {}, 20),
        ("snapkv", {"ratio": 0.5}, 203),
        ("streaming_llm", {"budget": 20}, 203),
        ("knorm", {"ratio": 0.5}, 192),
    ],
)
def test_the_calculator_counts_scales_and_the_unquantised_residual(name, amount, tokens, bits, tiny):
    computed, measured = computed_and_measured(Lane(name, **amount, options={"bits": bits}), tokens, tiny("llama-wide"))
    assert computed == pytest.approx(measured)


@pytest.mark.parametrize("name", ["knorm", "adakv", "attention_matching"])
def test_where_the_scores_decide_what_is_quantised_the_calculator_is_close(name, tiny):
    computed, measured = computed_and_measured(Lane(name, 0.5, options={"bits": 4}), 1000, tiny("llama-wide"))
    assert computed == pytest.approx(measured, rel=0.03)


def test_a_profile_sets_the_size_in_place_of_the_ratio_on_any_shape(tiny):
    lane = Lane("prefixkv", 0.1, options={"profile": [0.9, 0.5, 0.85]})
    computed, measured = computed_and_measured(lane, 200, tiny("llama-wide"))
    assert computed == pytest.approx(measured, abs=ENTRY_BYTES)
    deployment = scale_lane(lane, LLAMA_8B, 32_768, 1)
    assert deployment.lane_bytes / deployment.full_bytes == pytest.approx(0.25, abs=1e-4)


@pytest.mark.parametrize("tokens", [8192, 1_000_000_000])
def test_a_budget_does_not_grow_with_the_context(tokens):
    text = str(scale_lane(Lane("snapkv", budget=20), LLAMA_8B, tokens, 1))
    assert text.startswith("2.6 MB against") and "20 kept per head" in text and "removed" not in text


@pytest.mark.parametrize("number", [1e308, 10**400, float("inf"), float("nan"), 0, -1, 1.5, "", None, "many", True, []])
def test_the_calculator_refuses_an_absurd_number_in_words_with_its_limit(number):
    for name, limit, arguments in [
        ("tokens", "1,000,000,000", (LLAMA_8B, number, 1)),
        ("batch", "1,000,000", (LLAMA_8B, 1, number)),
        ("head_dim", "1,000,000", ((32, 8, number), 1, 1)),
    ]:
        with pytest.raises(
            kvdemo.RequestError, match=rf"^{name} must be a whole number from 1 to {limit}, not .{{1,61}}$"
        ):
            scale_lane(Lane("kivi"), *arguments)


def test_the_size_command_prints_json_and_states_its_limit(capsys):
    flags = ["size", "--model", "Llama 3.1 8B", "--ratio", "75%", "--json", "--tokens"]
    assert main([*flags, "8192"]) == 0
    assert json.loads(capsys.readouterr().out) == {"full_bytes": 2**30, "lane_bytes": 2**28}
    assert main([*flags, "1e308"]) == 2 and "1 to 1,000,000,000, not 1e+308" in capsys.readouterr().err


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
    "change",
    [
        {"hidden_size": "4096"},
        {"num_hidden_layers": 1e308},
        {"num_key_value_heads": -8},
        {"text_config": [1]},
        {"kv_lora_rank": 512},
    ],
)
def test_the_calculator_names_the_field_that_it_cannot_use(change):
    with pytest.raises(kvdemo.RequestError, match=next(iter(change))):
        shape_of(SHAPE | change)
