"""Deep-Thinking and its study."""

import json
import shutil
from statistics import fmean

import pytest
import tiny as tiny_models
import torch
from oracle import ids
from tokenizers.processors import TemplateProcessing

import kvdemo
from kvdemo import Controls, Lane, validation
from kvdemo.studies import few_shot


def test_deep_thinking_reproduces_the_reference_norms_and_labels(shared, gpt2):
    reference = json.loads((shared / "deepthinking-open.json").read_text())
    for step in (reference["steps"][index] for index in (0, 1, 7)):
        request = {"context_ids": reference["demo_ids"], "question_ids": reference["queries"][0]["ids"]}
        lanes = [{"strategy": "deep_thinking", "options": {"steps": step["step"]}}]
        [lane] = kvdemo.run({**request, "lanes": lanes, "forced_ids": reference["label_ids"][:1]}, gpt2).lanes
        assert lane.details["steps"][-1]["key_norm"] == pytest.approx(step["k_norm"], rel=1e-4)
        assert lane.details["steps"][-1]["value_norm"] == pytest.approx(step["v_norm"], rel=1e-4)
        assert lane.logprobs[0] == pytest.approx(step["label_logprobs"][0][0], abs=1e-4)


def test_rotary_keys_are_turned_back_before_mixing(tiny):
    """The first layer's keys depend on position alone, so turned back they equal the old ones and do not move."""
    [lane] = kvdemo.run({"context_ids": ids(30), "lanes": [{"strategy": "deep_thinking"}]}, tiny()).lanes
    moves = lane.details["steps"][1]["key_move"]
    assert moves[0] < 1e-5 < 1e-2 < moves[1]


def thinking_verdict(*steps):
    """Of 100 examples. Each step is its accuracy on the choosing half and on the reporting half."""
    thoughts = [few_shot.Thought(step, {}, {}, fmean(both), *both, []) for step, both in enumerate(steps, 1)]
    return few_shot.verdict(thoughts, 100)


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
    sent = json.dumps(validation.plain(few_shot.parse_examples("\n".join([header, *rows]), "mine.csv")))
    examples = validation.convert(json.loads(sent), list[few_shot.Example], "examples", strict=False)
    study, decode = few_shot.design(tiny(), examples, Lane("deep_thinking")), tiny().tokenizer.decode
    prompts = [prompt.format(f"row {{{n}}}") for n in range(6)]
    assert study.labels == labels.split() and set(map(decode, study.queries)) < set(prompts)
    shown = decode(study.plan.prompt.context).strip().split("\n\n")
    assert len(shown) == 2 and set(shown) < {f"{prompts[n]} {study.labels[n % 2]}" for n in range(6)}


def test_the_built_in_reviews_get_the_sentiment_prompt(tiny):
    study = few_shot.design(tiny(), few_shot.built_in_examples(), Lane("deep_thinking"))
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
    examples = [few_shot.Example("a", "x"), few_shot.Example("b", "y")]
    study = few_shot.design(model, examples, Lane("deep_thinking", options={"steps": 1}), demonstrations=shown)
    [thought] = filter(None, few_shot.think(model, study, Controls()))

    whole = torch.tensor(tokenizer.encode(shown + "Text: a\nLabel: x"))
    assert (whole[0] == tokenizer.bos_token_id) == adds_bos
    logprobs = AutoModelForCausalLM.from_pretrained(path)(whole[None]).logits[0, -3:-1].log_softmax(-1)
    assert thought.logprobs[0][0] == pytest.approx(logprobs[[0, 1], whole[-2:]].sum().item(), abs=1e-4)


def test_both_halves_get_every_label_even_where_labels_alternate():
    truth = [0, 1] * 6
    assert [sorted(truth[row] for row in half) for half in few_shot.halves(truth)] == [[0, 0, 0, 1, 1, 1]] * 2


def test_a_huge_example_is_refused_before_it_is_tokenised_whole(tiny):
    examples = [few_shot.Example(text, label) for text in ("a", "b", "語" * 900_000) for label in "xy"]
    with pytest.raises(kvdemo.RequestError, match="alone has over 8192"):
        few_shot.design(tiny(), examples, Lane("deep_thinking"))
