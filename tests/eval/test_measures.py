"""The measures that need no luck: agreement, perplexity and the published answer's log-probability."""

import json
import math
import types

import pytest
import torch

import kvdemo
from kvdemo import Lane, Request, RequestError
from kvdemo.engine import decode
from kvdemo.engine.context_reader import ContextReader

TEXT = " ".join(["The bins go out on Friday. The spare key is under the third flowerpot. The cat is Biscuit."] * 3)
ROWS = [
    {"context": TEXT, "question": "When do the bins go out?", "answer": "Friday"},
    {"context": TEXT, "question": "Cat?", "answer": "Biscuit"},
    {"context": TEXT[::-1], "question": "Where is the key?", "answer": "the third flowerpot"},
]
UNANSWERED = [{name: row[name] for name in ("context", "question")} for row in ROWS]
LANES = [Lane("full"), Lane("knorm", 0.02), Lane("knorm", 0.9)]


def stock_logprob(model, before, scored):
    with torch.no_grad():
        logits = model(torch.tensor([before + scored])).logits[0, len(before) - 1 : -1]
    return float(logits.log_softmax(-1)[range(len(scored)), scored].sum())


def test_questions_alone_give_drift_and_agreement(tiny, tmp_path):
    results = kvdemo.evaluate(tiny(), UNANSWERED, LANES, max_new_tokens=3, out=tmp_path)
    reports = [kvdemo.run(Request(**row, lanes=LANES, max_new_tokens=3), tiny()) for row in UNANSWERED]
    for lane, row in enumerate(results):
        agreeing = sum(report.lanes[lane].text == report.lanes[0].text for report in reports)
        assert row["agreement"] == row["score"] == agreeing / 3 and "accuracy" not in row
        assert row["drift"] == pytest.approx(sum(report.lanes[lane].drift for report in reports) / 3, abs=1e-4)
    assert results[2]["agreement"] < 1 and "very reply" in results.verdict
    assert kvdemo.Results.load(tmp_path) == results
    assert kvdemo.evaluate(tiny(), ROWS, LANES, max_new_tokens=3, metric="agreement").verdict == results.verdict


def test_a_row_without_an_answer_is_neither_right_nor_wrong(tiny, tmp_path):
    reply = kvdemo.run(Request(**UNANSWERED[0], lanes=LANES[:1], max_new_tokens=12), tiny()).lanes[0].text
    rows = [UNANSWERED[0] | {"answer": reply}, *UNANSWERED[1:]]
    results = kvdemo.evaluate(tiny(), rows, LANES, metric="exact_match", out=tmp_path)
    assert (results[0]["cases"], results[0]["score"], results.data["cases"]) == (1, 1, 3)
    assert [answer["score"] for answer in results.answers[:3]] == [1, None, None]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_perplexity_is_that_of_transformers_at_any_length(family, tiny, stock, tmp_path):
    model = tiny(family)
    texts = ["Hi there", TEXT, (TEXT * 9)[:1000].strip()]
    results = kvdemo.evaluate(
        model, [{"context": text} for text in texts], LANES, metric="perplexity", max_new_tokens=9
    )
    total, tokens = 0, 0
    for text in texts:
        ids = [*model.tokenizer.bos, *model.tokenizer.encode(text)]
        count = min(9, len(ids) // 2)
        total, tokens = total + stock_logprob(stock(family), ids[:-count], ids[-count:]), tokens + count
    assert results[0]["perplexity"] == pytest.approx(math.exp(-total / tokens), rel=1e-4)
    assert results[2]["perplexity"] != pytest.approx(results[0]["perplexity"], rel=1e-3) and results.skipped == []
    results.save(tmp_path)
    assert f"perplexity {results[2]['perplexity']:.2f}" in (tmp_path / "results.html").read_text("utf-8")


def test_perplexity_from_a_table_of_one_column(command, tmp_path):
    (tmp_path / "texts.csv").write_text(f"context\n{TEXT}, and more\n{TEXT[::-1]}\n")
    status, out, _ = command("eval", "--data", "texts.csv", "--metric", "perplexity", "--strategy", "knorm:ratio=0.5")
    results = kvdemo.Results.load("kvdemo-eval")
    assert status == 0 and results.data["cases"] == 2 and f"{results[1]['perplexity']:.2f}" in out


def test_the_published_answers_log_probability_is_that_of_transformers(tiny, stock):
    rows = [ROWS[0], ROWS[1] | {"answer_prefix": "It is"}, ROWS[2]]
    results = kvdemo.evaluate(tiny(), rows, LANES, max_new_tokens=2)
    for row, answer in zip(rows, results.answers, strict=False):
        asked = {"context": row["context"], "question": row["question"], "lanes": LANES[:1], "max_new_tokens": 1}
        report = kvdemo.run(asked | {"answer_prefix": row.get("answer_prefix", "Answer:")}, tiny())
        before, scored = report.context_ids + report.question_ids, tiny().tokenizer.encode(f" {row['answer']}")
        assert answer["logprob"] == pytest.approx(stock_logprob(stock(), before, scored), abs=1e-3)
    changes = [
        lane["logprob"] - full["logprob"] for lane, full in zip(results.answers[6:], results.answers, strict=False)
    ]
    row = results[2]
    assert row["logprob_change"] == pytest.approx(sum(changes) / 3) == results.compare(2, 0)["logprob_change"]
    assert row["less_likely"] == sum(change < -math.log(2) for change in changes)
    assert row["more_likely"] == sum(change > math.log(2) for change in changes)
    assert row["less_likely"] + row["more_likely"]


def test_lanes_of_one_total_size_hold_equal_bytes(tiny, tmp_path):
    settings = {"strategies": "knorm,h2o,auto,rkv,decoding", "sizes": [0.3], "max_new_tokens": 8}
    plain, equal = (
        kvdemo.evaluate(tiny("llama-wide"), UNANSWERED, **settings, total_bytes=counted) for counted in (False, True)
    )
    assert [row["held_share"] for row in equal[1:]] == pytest.approx([0.3] * 5, abs=0.01)
    assert plain[1]["held_share"] > 0.35 and equal[1]["name"] == "Key norm at total size 30%"
    with pytest.raises(RequestError, match="the question and the reply alone take"):
        kvdemo.evaluate(tiny(), UNANSWERED, "knorm", sizes=[0.02], total_bytes=True)
    plain.save(tmp_path)
    with pytest.raises(RequestError, match="results without total_bytes"):
        kvdemo.evaluate(tiny("llama-wide"), UNANSWERED, **settings, total_bytes=True, out=tmp_path)


@pytest.mark.parametrize("setting", [{"system": "Be brief."}, {"question_visible": True}])
def test_settings_of_the_prompt_reach_it(setting, tiny, tmp_path):
    lanes = [Lane("full"), Lane("snapkv", 0.7, options={"window": 8})]
    results = kvdemo.evaluate(tiny(), ROWS, lanes, max_new_tokens=4, out=tmp_path, **setting)
    for row, answer in zip(UNANSWERED, results.answers[3:], strict=True):
        lane = kvdemo.run(Request(**row, **setting, lanes=lanes, max_new_tokens=4), tiny()).lanes[1]
        assert (answer["text"], answer["drift"]) == (lane.text, pytest.approx(lane.drift, abs=1e-4))
    assert [answer["context"] for answer in results.answers[:3]] == [1, 1, 2]
    with pytest.raises(RequestError, match="would discard"):
        kvdemo.evaluate(tiny(), ROWS, lanes, max_new_tokens=4, out=tmp_path)


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (UNANSWERED, {"only_right": True}, "only_right needs answers"),
        (UNANSWERED, {"metric": "f1"}, "f1 needs answers"),
        (ROWS, {"metric": "agreement", "only_right": True}, "no right answers"),
        (ROWS, {"metric": "perplexity", "system": "Hi"}, "system cannot go with perplexity"),
        (None, {"metric": "perplexity"}, "Give data"),
        (ROWS, {"total_bytes": True}, "Give sizes"),
        ([{"context": TEXT}], {}, "unless the metric is perplexity"),
    ],
)
def test_a_setting_that_could_do_nothing_is_refused(rows, settings, message):
    with pytest.raises(RequestError, match=message):
        kvdemo.evaluate("never loaded", rows, "knorm", **settings)


def test_each_lane_is_charged_for_the_work_that_it_uses_and_no_other(tiny, monkeypatch):
    """On a clock that only these pieces of work move."""
    clock = [0.0]
    monkeypatch.setattr("kvdemo.engine.stopwatch.time", types.SimpleNamespace(perf_counter=lambda: clock[0]))

    def taking(seconds, steps):
        def slow(*given, **more):
            clock[0] += seconds
            return (yield from steps(*given, **more))

        return slow

    monkeypatch.setattr(ContextReader, "prefill", taking(1, ContextReader.prefill))
    monkeypatch.setattr(ContextReader, "_replay", taking(10, ContextReader._replay))
    monkeypatch.setattr(ContextReader, "_probe", taking(100, ContextReader._probe))
    monkeypatch.setattr(ContextReader, "read_through", taking(1000, ContextReader.read_through))
    monkeypatch.setattr(decode, "compress_context", taking(0.5, decode.compress_context))
    strategies = ["knorm", "kvzip", "kvzip_plus", "auto", "q4_0"]
    results = kvdemo.evaluate(tiny("llama-64"), ROWS, strategies, ratios=[0.5], max_new_tokens=2)
    assert [row["compress_s"] for row in results] == [1, 1.5, 11.5, 11.5, 101.5, 1000.5]


def test_a_reply_can_be_given_its_start_and_a_context_only_its_first_questions(tiny, command, tmp_path):
    rows = [{"context": f"Text {text}.", "question": f"Why {number}?"} for number in range(3) for text in "ab"]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    flags = "--strategy", "knorm", "--ratios", 0.5, "--max-questions", 2, "--answer-prefix", "Since"
    status, out, _ = command("eval", "--data", "rows.json", *flags, "--out", "out")
    given = kvdemo.evaluate(tiny(), [row | {"answer_prefix": "Since"} for row in rows[:4]], "knorm", ratios=[0.5])
    found, expected = (
        [(one["question"], one["prompt_digest"], one["text"]) for one in results.answers]
        for results in (kvdemo.Results.load(tmp_path / "out"), given)
    )
    assert status == 0 and found == expected and "compress, s" in out
