"""`find_answer` with its real model, and the commands that use it."""

import json

import pytest
from conftest import ROOT

import kvdemo
from kvdemo import KVDemoError, Lane, Request, RequestError
from kvdemo.api import reader

pytestmark = pytest.mark.slow

LEASE = (
    "Maria Lopez signed the lease on 3 March. The monthly rent is 950 euros. The deposit is 1900 euros. "
    "Pets are not allowed. The landlord is Peter Hahn, who lives next door."
)
RENT = "What is the monthly rent?"


@pytest.fixture(autouse=True)
def real_reader(monkeypatch):
    monkeypatch.setenv("KVDEMO_READER", reader.READER)


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        (RENT, "950 euros"),
        ("Who is the landlord?", "Peter Hahn"),
        ("What colour is the kitchen?", None),
        ("Are pets allowed?", None),
        ("Summarise the lease.", None),
        ("", None),
    ],
)
def test_it_finds_the_words_of_the_answer_or_abstains(question, answer):
    assert kvdemo.find_answer(LEASE, question) == answer


def test_the_question_may_close_the_text_or_be_very_long():
    assert kvdemo.find_answer(f"{LEASE} {RENT}\n", "") == "950 euros"
    assert kvdemo.find_answer(LEASE, "I am moving soon. " * 200 + RENT) == "950 euros"
    assert kvdemo.find_answer(" \n", RENT) is None


def test_of_a_long_text_it_reads_only_the_windows_that_bear_on_the_question(monkeypatch):
    read, best_span = [], reader.Reader._best_span
    monkeypatch.setattr(reader.Reader, "_best_span", lambda *given: read.append(1) or best_span(*given))
    filler = (ROOT / "examples/lighthouse.txt").read_text()
    assert kvdemo.find_answer(f"{filler * 30}{LEASE}\n{filler * 10}", RENT) == "950 euros"
    assert len(read) == reader.MOST_WINDOWS


def test_it_refuses_what_is_no_text_and_a_model_that_cannot_point(folder, monkeypatch):
    with pytest.raises(RequestError, match="question must be a text"):
        kvdemo.find_answer(LEASE, None)
    monkeypatch.setenv("KVDEMO_READER", folder())
    with pytest.raises(KVDemoError, match="not trained to point at answers"):
        kvdemo.find_answer(LEASE, RENT)


def test_run_and_verdict_never_ask_it(tiny, monkeypatch):
    monkeypatch.setattr(reader, "_remembered_answer", lambda *given: pytest.fail("the reader was asked"))
    report = kvdemo.run({"context": LEASE, "question": RENT, "max_new_tokens": 2}, tiny())
    assert (report.suggested, kvdemo.verdict(report).caveat) == (None, "no answer")


def test_the_command_names_its_suggestion_and_a_report_keeps_it(command, tmp_path):
    flags = "--context", LEASE, "--question", RENT, "--max-new-tokens", 2
    status, out, _ = command("run", *flags)
    assert status == 0 and "so “950 euros” was found in the text" in out
    saved = kvdemo.Report.from_dict(json.loads(command("run", *flags, "--json")[1]))
    assert (saved.request.expected, kvdemo.verdict(saved).answers) == (None, ["950 euros"])
    assert json.loads(command("run", *flags, "--json", "--expected", "950")[1])["suggested"] is None
    (tmp_path / "many.jsonl").write_text("{}\n{}\n")
    assert command("run", "many.jsonl", *flags)[1].count("“950 euros” was found") == 2


def test_without_the_model_the_command_says_so_and_compares_the_replies(command, monkeypatch, tmp_path):
    monkeypatch.setenv("KVDEMO_READER", str(tmp_path))  # a folder with no model in it
    flags = "--context", LEASE, "--question", RENT, "--max-new-tokens", 2, "--strategy", "full", "--strategy", "q8_0"
    status, out, err = command("run", *flags)
    assert status == 0 and "There is no answer to check" in out and "No answer was looked for" in err
    assert "No answer was looked for" in command("sweep", *flags)[1]


def test_the_sweep_judges_by_it_and_leaves_out_what_the_full_cache_misses(smol, tiny):
    request = Request(context=LEASE, question=RENT, lanes=[Lane("knorm")], max_new_tokens=32)
    rows = kvdemo.sweep(request, smol, ratios=(0.01, 0.95))
    assert [row["outcome"] for row in rows] == ["kept", "kept", "lost"] and "“950 euros”" in rows.recommendation
    rows = kvdemo.sweep(request, tiny(), ratios=(0.01,), questions=["Who is the landlord?", "Summarise it."])
    assert rows.recommendation.startswith("Even the full cache misses 2 of the 3 answers")
