"""`kvdemo.evaluate` and `kvdemo.sweep`, and what an evaluation writes."""

import csv
import json
from xml.etree import ElementTree

import pandas as pd
import pypdf
import pytest

import kvdemo
from kvdemo import Lane
from kvdemo.engine import growth
from kvdemo.engine.read import Tokens

TEXTS = [f"Text {n}. The gate is green, and the bins go out on Friday." * 2 for n in range(3)]
ROWS = [
    {"context": text, "question": question, "answer": "green"} for question in ("Gate?", "Which day?") for text in TEXTS
]


def with_own_answers(model, rows, steps=3):
    """Every other row takes the full cache's reply as its answer, since a random model knows no other."""
    replies = kvdemo.evaluate(model, rows, [], max_new_tokens=steps).answers
    return [
        row | {"answer": reply["text"]} if at % 2 == 0 and reply["text"].strip() else row
        for at, (row, reply) in enumerate(zip(rows, replies, strict=True))
    ]


def test_each_context_is_compressed_once_and_answers_as_a_run_does(tiny, monkeypatch):
    lanes = [Lane("kvzip", 0.5), Lane("h2o", 0.5), Lane("think_keys", 0.5), Lane("attention_matching", 0.7)]
    calls = []
    feed, build = Tokens.behind, growth.compress
    monkeypatch.setattr(Tokens, "behind", lambda *given: calls.append("pass") or feed(*given))
    monkeypatch.setattr(growth, "compress", lambda *given, **named: calls.append("build") or build(*given, **named))
    answers = kvdemo.evaluate(tiny(), ROWS, lanes, max_new_tokens=4).answers
    assert (calls.count("pass"), calls.count("build")) == (3 * 2, 3 * 4)  # a prefill and a replay for each context
    for number, row in enumerate(ROWS, 1):
        request = {"context": row["context"], "question": row["question"], "max_new_tokens": 4}
        alone, evaluated = (
            kvdemo.run({**request, "lanes": [Lane("full"), *lanes]}, tiny()).lanes,
            [a for a in answers if a["case"] == number],
        )
        assert [(a["text"], a["size"], a["cache_bytes"]) for a in evaluated] == [
            (lane.text, lane.size, lane.cache_bytes) for lane in alone
        ]
        assert [a["drift"] for a in evaluated] == pytest.approx([lane.drift for lane in alone], abs=1e-4)


def test_a_grid_and_what_every_output_records(tiny, tmp_path):
    strategies = [kvdemo.grid("snapkv", window=[4, 8], kernel=3), "knorm:ratio=0.2|0.4", "snapkv:window=4,kernel=3"]
    results = kvdemo.evaluate(
        tiny(), with_own_answers(tiny(), ROWS), strategies, ratios=[0.5], max_new_tokens=3, out=tmp_path
    )
    table = pd.DataFrame(results)
    assert list(table.name) == [
        "Full cache",
        *(f"SnapKV (window={window}, kernel=3) at 50% removed" for window in (4, 8)),
        *(f"Key norm at {percent}% removed" for percent in (20, 40)),
    ]
    assert table.options[2] == {"window": 8, "kernel": 3, "bits": None, "keys": None, "values": None, "rotate": None}
    assert ((table.drift_low <= table.drift) & (table.drift <= table.drift_high)).all() and table.drift[
        1
    ] != table.drift[2]
    assert results.compare(1, table.name[2])["drift_change"] == pytest.approx(table.drift[1] - table.drift[2])
    assert kvdemo.Results.load(tmp_path) == results and len(pd.DataFrame(results.answers)) == 5 * 6

    origin = {
        "model": tiny().name,
        "weights_digest": tiny().weights_digest,
        "dtype": "float32",
        "version": kvdemo.__version__,
    }
    assert origin.items() <= json.loads((tmp_path / "results.json").read_text()).items()
    for name in ("summary", "answers", "comparisons"):
        *_, row = csv.DictReader((tmp_path / f"{name}.csv").read_text("utf-8-sig").splitlines(True))
        assert origin.items() <= row.items() and "revision" in row and "rotate" in json.loads(row["options"])
    page, drawn = (
        (tmp_path / "results.html").read_text("utf-8"),
        pypdf.PdfReader(tmp_path / "chart.pdf").pages[0].extract_text(),
    )
    for text in (page, "".join(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()), drawn):
        assert all(word in text for word in ("float32", tiny().weights_digest[:12], kvdemo.__version__, "window=8"))
    places = [page.index(part) for part in ('class="advice"', "<svg", "The answers that changed", "Every lane")]
    assert places == sorted(places)


def test_a_row_that_is_too_long_is_reported_and_the_rest_are_scored(tiny, tmp_path, caplog):
    rows = [ROWS[0], ROWS[0] | {"context": "x" * 20_000, "id": "<b>long</b>"}, ROWS[1]]
    results = kvdemo.evaluate(tiny(), rows, "knorm", ratios=0.5, max_new_tokens=2, out=tmp_path)
    [skipped] = results.skipped
    assert (skipped["case"], results[0]["cases"]) == (2, 2) and "Too many tokens" in skipped["reason"]
    assert "1 of the 3 cases" in caplog.text and "&lt;b&gt;long" in (tmp_path / "results.html").read_text("utf-8")
    with pytest.raises(kvdemo.RequestError, match=r"No case fits.*Too many tokens"):
        kvdemo.evaluate(tiny(), rows[1:2], "knorm")


def test_only_right_asks_the_lanes_what_the_full_cache_got_right(tiny, tmp_path):
    rows = with_own_answers(tiny(), ROWS)
    everything = kvdemo.evaluate(tiny(), rows, "knorm", ratios=0.1, max_new_tokens=3).answers
    right = [answer["case"] for answer in everything[:6] if answer["correct"]]
    results = kvdemo.evaluate(tiny(), rows, "knorm", ratios=0.1, max_new_tokens=3, only_right=True, out=tmp_path)
    assert 0 < len(right) < 6 and len((tmp_path / "journal.jsonl").read_text().splitlines()) == 6 + len(right)
    assert [(a["case"], a["text"]) for a in results.answers] == [
        (a["case"], a["text"]) for a in everything if a["case"] in right
    ]


def test_names_and_replies_stay_text(tiny, tmp_path, own_registry):
    kvdemo.register(
        type("Odd", (kvdemo.Evicting,), {"name": "odd", "title": "<script>$\\x$</script>", "__module__": __name__})
    )
    rows = [row | {"question": "<img src=x> " + row["question"]} for row in ROWS]
    kvdemo.evaluate(tiny(), with_own_answers(tiny(), rows), "odd", ratios=0.9, max_new_tokens=3, out=tmp_path)
    page = (tmp_path / "results.html").read_text("utf-8")
    assert "<script" not in page and "<img" not in page and "&lt;img src=x&gt;" in page
    assert "<script>$\\x$</script>" in ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()


def test_a_strategy_from_a_notebook_is_never_taken_for_unchanged(tiny, tmp_path, own_registry):
    def drift(sign):
        methods = {"name": "cell", "score": lambda _, layer: sign * layer.positions, "__module__": "a notebook"}
        plug_in = kvdemo.register(type("Cell", (kvdemo.Evicting,), methods))
        return kvdemo.evaluate(tiny(), ROWS[:1], plug_in, ratios=0.5, max_new_tokens=2, out=tmp_path)[1]["drift"]

    assert drift(1) != drift(-1)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"max_tokens": 3}, "Did you mean 'max_new_tokens'"),
        ({"contexts": "2-9"}, "within 1-3"),
        ({"metric": "bleu"}, "metric must be one of"),
        ({"whole_articles": True}, "has no title"),
        ({"strategies": "snapkv:kernel=3|4"}, "kernel must be odd"),
        ({"strategies": kvdemo.grid("snapkv", window=range(1, 2000))}, "at most 1,000 lanes"),
    ],
)
def test_bad_settings_are_refused_before_the_model_loads(keywords, message):
    with pytest.raises(kvdemo.RequestError, match=message):
        kvdemo.evaluate("no/such-model", ROWS, **{"strategies": "knorm", **keywords})


def test_a_sweep_gives_the_rows_of_the_command(tiny, command):
    flags = ["--context", TEXTS[0], "--question", "Gate?", "--strategy", "knorm", "--max-new-tokens", 3]
    printed = json.loads(command("sweep", *flags, "--json")[1])
    rows = kvdemo.sweep(
        {"context": TEXTS[0], "question": "Gate?", "lanes": [Lane("knorm")], "max_new_tokens": 3}, tiny()
    )
    table = pd.DataFrame(rows)
    assert list(table.drift) == pytest.approx(
        [point["drift"] for point in [printed["full"], *printed["points"]]], abs=1e-5
    )
    assert rows.recommendation == printed["recommendation"] and set(table.dtype) == {printed["dtype"]} == {"float32"}
