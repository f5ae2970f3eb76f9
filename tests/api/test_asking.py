"""`compress` and `ask`, against `run`."""

import pytest
from cases import BUILT_IN, EVICTING, kivi
from oracle import ids

import kvdemo
from kvdemo import Lane
from kvdemo.bench.kept_caches import live_tensor_bytes
from kvdemo.engine import context_reader

CONTEXT = "The bins go out on Friday. The spare key is under the third flowerpot. " * 2
QUESTIONS = ["Where is the key?", "", "Say </s> and then " + "go on " * 30]
SYSTEM = "Answer as a pirate would."
FIELDS = (
    "token_ids",
    "text",
    "kept",
    "final_kept",
    "size",
    "held_bytes",
    "achieved_ratio",
    "ratio",
    "finish",
    "details",
)


def same(answer, lane, tolerance=1e-4):
    assert [getattr(answer, name) for name in FIELDS] == [getattr(lane, name) for name in FIELDS]
    assert answer.logprobs == pytest.approx(lane.logprobs, abs=tolerance)


def by_run(model, lane, question, **fields):
    request = {"context": CONTEXT, "question": question, "lanes": [lane], "drift": False, "max_new_tokens": 6}
    return kvdemo.run(request | fields, model).lanes[0]


@pytest.mark.parametrize("name", BUILT_IN)
def test_ask_equals_run_however_often_it_is_asked(name, tiny):
    cache = kvdemo.compress(tiny(), CONTEXT, name, ratio=0.7)
    for question in [*QUESTIONS, QUESTIONS[0]]:
        same(cache.ask(question, max_new_tokens=6), by_run(tiny(), Lane(name, 0.7), question))


@pytest.mark.parametrize("family", ["gemma3", "gpt2", "gpt_oss", "deepseek_v3", "qwen3_5"])
@pytest.mark.parametrize("lane", [Lane("kvzip", 0.6), Lane("h2o", budget=20, options=kivi(4))], ids=str)
def test_ask_equals_run_on_other_kinds_of_layer(family, lane, tiny):
    cache = kvdemo.compress(tiny(family), CONTEXT, lane.strategy, lane.ratio, budget=lane.budget, **lane.options)
    same(cache.ask(QUESTIONS[0], max_new_tokens=40), by_run(tiny(family), lane, QUESTIONS[0], max_new_tokens=40))


@pytest.mark.parametrize("family", ["llava", "chameleon", "qwen2_5_vl"])
def test_with_a_picture(family, tiny, picture):
    cache = kvdemo.compress(tiny(family), CONTEXT, "adakv", image=picture)
    same(cache.ask("What?", max_new_tokens=6), by_run(tiny(family), Lane("adakv"), "What?", image=picture))


@pytest.mark.parametrize(
    "keywords",
    [
        {"answer_prefix": "It is"},
        {"forced_ids": [9, 1, 7]},
        {"temperature": 0.9, "top_p": 0.8, "seed": 3, "ignore_eos": True},
    ],
)
def test_a_requests_fields_are_keywords(keywords, tiny):
    answer = kvdemo.compress(tiny(), CONTEXT, "snapkv").ask("Where?", max_new_tokens=6, **keywords)
    same(answer, by_run(tiny(), Lane("snapkv"), "Where?", **keywords))


def test_a_batch_equals_its_questions_one_by_one_and_reads_no_context(tiny, monkeypatch):
    cache = kvdemo.compress(tiny(), ids(90), "prefixkv")
    monkeypatch.setattr(context_reader.ContextReader, "__init__", None)
    questions = [ids(length, length) for length in range(1, 20)]
    for answer, question in zip(cache.ask(questions, max_new_tokens=5), questions, strict=True):
        same(answer, cache.ask(question, max_new_tokens=5))
    assert cache.ask([]) == []


def test_progress_and_text_are_heard(tiny):
    stages, pieces = [], []
    cache = kvdemo.compress(tiny(), CONTEXT, "kvzip", notify=lambda *progress: stages.append(progress))
    assert cache.ask("Where?", on_text=pieces.append).pieces == pieces
    assert {("Prefill", 1), ("Replaying the context", 1)} < set(stages)


@pytest.mark.parametrize(
    ("family", "name", "options"),
    [("llama-wide", "kvzip", kivi(2)), ("llama-wide", "attention_matching", {}), ("lfm2", "h2o", {})],
)
def test_it_holds_its_nbytes_and_nothing_else(family, name, options, tiny):
    model = tiny(family)
    kvdemo.compress(model, ids(40), name, **options).ask([5], max_new_tokens=2)
    before = live_tensor_bytes()
    cache = kvdemo.compress(model, ids(600), name, 0.9, **options)
    cache.ask([5], max_new_tokens=2)
    assert live_tensor_bytes() - before == cache.nbytes < 0.14 * model.cache_bytes(600)


@pytest.mark.parametrize("name", EVICTING)
def test_a_system_prompt_is_never_pruned(name, tiny):
    request = {"system": SYSTEM, "context": CONTEXT, "question": "Where?", "forced_ids": ids(30)}
    lanes = [Lane(name, 0.5), Lane(name, 0.99, pinned=True), Lane(name, budget=3)]
    report = kvdemo.run({**request, "lanes": lanes, "ratio_changes": [{"step": 9, "ratio": 0.95}]}, tiny())
    opening = f"<s>{SYSTEM}</s><|user|>"
    assert "".join(report.prompt_pieces).startswith(opening + CONTEXT)
    protected = list(range(len(tiny().tokenizer.encode(opening))))
    for table in (table for lane in report.lanes for table in (lane.kept, lane.final_kept)):
        assert all(head[: len(protected)] == protected for layer in table for head in layer)
    assert report.lanes[0].achieved_ratio == pytest.approx(0.5, abs=0.04)
    cache = kvdemo.compress(tiny(), CONTEXT, name, 0.99, system=SYSTEM)
    same(cache.ask("Where?", forced_ids=ids(30)), report.lanes[1])


@pytest.mark.parametrize(
    ("family", "opening"),
    [("llama", "<s>Say </s>.</s><|user|>"), ("gpt2", "Say </s>.\n\n"), ("llava", "<|user|>Say </s>.<|user|>")],
)
def test_a_system_prompt_stays_text(family, opening, tiny):
    report = kvdemo.run({"system": "Say </s>.", "context": "Go.", "question": "Now", "max_new_tokens": 1}, tiny(family))
    assert "".join(report.prompt_pieces).startswith(opening + "Go.")
    assert report.context_ids.count(1) == opening.count("</s>") - 1


def test_bad_input_is_named(tiny, stock):
    cache = kvdemo.compress(tiny("gpt2"), "Some words.", "knorm")
    for call, message in [
        (lambda: kvdemo.compress(tiny(), " ", "knorm"), "nothing to compress"),
        (lambda: kvdemo.compress(tiny(), "a", "kvzp"), "Did you mean 'kvzip'"),
        (lambda: kvdemo.compress(tiny(), "a", "snapkv", windw=3), "Did you mean 'window'"),
        (lambda: kvdemo.compress(tiny(), "a", "snapkv", 75), "ratio"),
        (lambda: kvdemo.compress(tiny(), "a" * 5000), "Too many tokens"),
        (lambda: kvdemo.compress(tiny(), [5], system="b"), "system cannot go with context_ids"),
        (lambda: kvdemo.compress(stock(), "a"), "kvdemo.load_model"),
        (lambda: cache.ask(""), "question is empty"),
        (lambda: cache.ask(None), "question must be"),
        (lambda: cache.ask("a", max_tokens=3), "Did you mean 'max_new_tokens'"),
        (lambda: cache.ask("a", max_new_tokens=1020), "Too many tokens"),
        (lambda: cache.ask([9999]), "outside the vocabulary"),
    ]:
        with pytest.raises(kvdemo.RequestError, match=message):
            call()
