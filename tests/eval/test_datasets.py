"""Each benchmark's layout, in each kind of file, and each one's metric against its own scorer."""

import json
from dataclasses import replace

import pandas as pd
import pytest
from conftest import DATA

import kvdemo
from kvdemo import RequestError
from kvdemo.eval import metrics
from kvdemo.eval.datasets import longbench
from kvdemo.eval.datasets.layouts import read_cases

SCORES = json.loads((DATA / "benchmark-scores.json").read_text(encoding="utf-8"))
GATE, BINS = "The gate is green.", "The bins go out on Friday."
NESTED = {
    "version": "v2.0",
    "data": [
        {
            "title": "House",
            "paragraphs": [
                {
                    "context": GATE,
                    "qas": [
                        {
                            "id": "a",
                            "question": "Colour?",
                            "answers": [{"text": "green", "answer_start": 12}, {"text": "is green", "answer_start": 9}],
                        }
                    ],
                },
                {"context": BINS, "qas": [{"id": "b", "question": "Who?", "answers": [], "is_impossible": True}]},
            ],
        }
    ],
}
HUB = [
    {
        "id": "a",
        "title": "House",
        "context": GATE,
        "question": "Colour?",
        "answers": {"text": ["green", "is green"], "answer_start": [12, 9]},
    },
    {"id": "b", "title": "House", "context": BINS, "question": "Who?", "answers": {"text": [], "answer_start": []}},
]
LONGBENCH = [
    {
        "input": "Colour?",
        "context": GATE,
        "answers": ["green"],
        "length": 4,
        "dataset": "qasper_e",
        "language": "en",
        "all_classes": None,
        "_id": "x",
    },
    {
        "input": "",
        "context": BINS,
        "answers": ["Bins."],
        "length": 6,
        "dataset": "gov_report",
        "language": "en",
        "all_classes": None,
        "_id": "y",
    },
    {
        "input": "Type:",
        "context": BINS,
        "answers": ["Date"],
        "length": 6,
        "dataset": "trec",
        "language": "en",
        "all_classes": ["Date", "City"],
        "_id": "z",
    },
]
RULER = [
    {
        "context": GATE,
        "question": "Which?",
        "answer_prefix": "They are",
        "answer": ["gate", "green"],
        "task": "niah_multivalue",
        "max_new_tokens": 30,
    },
    {
        "context": BINS,
        "question": "When?",
        "answer_prefix": "Answer:",
        "answer": ["Friday"],
        "task": "qa_1",
        "max_new_tokens": 32,
    },
]
SAVE = {
    "json": lambda rows, path: path.write_text(json.dumps(rows, indent=1)),
    "jsonl": lambda rows, path: path.write_text("\n".join(map(json.dumps, rows))),
    "parquet": lambda rows, path: pd.DataFrame(rows).to_parquet(path),
}


@pytest.mark.parametrize("kind", SAVE)
@pytest.mark.parametrize("rows", [HUB, LONGBENCH, RULER], ids=["squad", "longbench", "ruler"])
def test_every_kind_of_file_reads_alike(rows, kind, tmp_path):
    SAVE[kind](rows, tmp_path / "data")
    assert read_cases(tmp_path / "data") == read_cases(rows) == read_cases(pd.DataFrame(rows))
    if kind == "parquet":  # its lists come back as arrays
        assert read_cases(pd.read_parquet(tmp_path / "data")) == read_cases(rows)


def test_squad(tmp_path):
    SAVE["json"](NESTED, tmp_path / "dev.json")
    first, second = read_cases(tmp_path / "dev.json")
    assert [first, second] == read_cases(HUB)
    assert (first.answers, first.metric, first.id, second.answers) == (("green", "is green"), "f1", "a", ("",))
    assert [metrics.score(reply, second) for reply in ("", "Unanswerable.", "Nobody")] == [1, 1, 0]
    assert "unanswerable" in first.question and "unanswerable" in second.question  # the same hint for every question
    assert read_cases(HUB[:1])[0].question == "Colour?" and metrics.score("unanswerable", first) == 0
    assert {case.context for case in read_cases(NESTED, whole_articles=True)} == {f"{GATE}\n\n{BINS}"}


def test_xquad_as_it_is_published(shared):
    cases = read_cases(shared / "xquad-en-40.json", whole_articles=True)
    assert len({case.context for case in cases}) == 40 and all(case.answers[0] in case.context for case in cases)


def test_longbench_and_ruler():
    asked, summary, typed = read_cases(LONGBENCH)
    assert (asked.metric, asked.max_new_tokens, asked.id) == ("f1", 128, "x") and asked.question.startswith("Colour?\n")
    assert (summary.metric, summary.max_new_tokens) == ("rouge_l", 512) and "Summarise" in summary.question
    assert (typed.question, typed.classes) == ("Type:", ("Date", "City"))
    several, one = read_cases(RULER)
    assert (several.answer_prefix, several.max_new_tokens) == ("They are", 30)
    assert metrics.score("the GATE", several) == 0.5 and not metrics.is_correct("the GATE", several)
    assert metrics.is_correct("On Fridays.", one)


def test_own_rows_may_accept_several_answers():
    [case] = read_cases([{"context": GATE, "question": "Colour?", "answer": ["green", "verdant", 7.0]}])
    assert case.answers == ("green", "verdant", "7") and metrics.score("It is verdant.", case) == 1


@pytest.mark.parametrize(
    "header", ["expected", "Answer(s)", "correct_answer", "Correct Answer:", "expectedOutput", "ground-truth", "GOLD"]
)
def test_answers_are_found_under_their_usual_headers(header, tmp_path, caplog):
    rows = [{"context": GATE, "question": "Colour?", header: "green", "notes": "easy"}]
    pd.DataFrame(rows).to_csv(tmp_path / "data.csv")
    assert [case.answers for data in (rows, tmp_path / "data.csv") for case in read_cases(data)] == [("green",)] * 2
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("cells", "answers", "warning"),
    [
        ({"Antwort": "green", "id": 3}, (), "has no column of answers, and nothing is scored against 'antwort'."),
        ({"answer 1": "green", "answer 2": "lime"}, (), "against 'answer_1', 'answer_2'."),
        ({"answer": "red", "ground_truth": "green", "notes": "x"}, ("red",), "against 'ground_truth'."),
        ({"answer": "", "expected": "green"}, (), "against 'expected'."),
    ],
)
def test_a_column_that_may_hold_the_answers_is_named(cells, answers, warning, caplog):
    [case] = read_cases([{"context": GATE, "question": "Colour?", **cells}])
    [message] = caplog.messages
    assert case.answers == answers and warning in message


def test_published_data_sets_and_plain_questions_get_no_warning(caplog):
    for rows in (NESTED, HUB, LONGBENCH, RULER, [{"context": GATE, "question": "Colour?"}]):
        assert read_cases(rows) and caplog.messages == []


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "has no rows"),
        (7, "a file's path or a list of rows"),
        ([LONGBENCH[0] | {"dataset": "qaspr"}], "Record 1 .* Did you mean 'qasper'"),
        ([LONGBENCH[2] | {"all_classes": None}], "has no all_classes"),
        ([RULER[0], RULER[0] | {"answer": []}], "Record 2 .* has no answer"),
        ([LONGBENCH[0] | {"answers": []}], "has no answer"),
        ([RULER[0] | {"max_new_tokens": -3}], "max_new_tokens from 1 to 4,096"),
        ([HUB[0] | {"answers": {"start": 1}}], "must give answer as text"),
        (
            {"data": [{"paragraphs": [{"context": "a", "qas": [{"answers": [{"text": "a"}]}]}]}]},
            "Article 1, paragraph 1, question 1 .* no question",
        ),
    ],
)
def test_a_bad_row_is_named(rows, message):
    with pytest.raises(RequestError, match=message):
        read_cases(rows)


@pytest.mark.parametrize("rows", [HUB, LONGBENCH, RULER], ids=["squad", "longbench", "ruler"])
def test_a_benchmark_saved_as_csv_is_not_misread(rows, tmp_path):
    pd.DataFrame(rows).to_csv(tmp_path / "data.csv")
    with pytest.raises(RequestError, match="Save the data set as JSON or Parquet"):
        read_cases(tmp_path / "data.csv")


def test_empty_cells_and_other_columns_do_no_harm():
    row = {"context": GATE, "question": "Colour?", "answer": "green"}
    assert read_cases([row | {"answer_prefix": float("nan"), "data": [1, 2], "task": None}]) == read_cases([row])


def test_a_damaged_parquet_file_is_refused(tmp_path):
    SAVE["parquet"](RULER, path := tmp_path / "data.parquet")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(RequestError, match="is damaged"):
        read_cases(path)


def test_longbench_v2_shows_its_choices_and_scores_a_letter():
    choices = {f"choice_{letter}": f"Colour {letter}" for letter in "ABCD"}
    [case] = read_cases([{"_id": "x", "context": GATE, "question": "Which?", **choices, "answer": "A"}])
    assert all(f"({letter}) Colour {letter}\n" in case.question for letter in "ABCD")
    replies = [
        "It is a story",
        "The correct answer is (B)",
        "The correct answer is **(A)**",
        "The correct answer is A.",
    ]
    assert [metrics.score(reply, case) for reply in replies] == [0, 0, 1, 1]


def test_kvpress_s_prompts_reach_the_model_as_published(tiny):
    rows = [
        {"context": "Read.\n\nText\n\n", "question": "\nWho?\n\n", "answer_prefix": " Answer: ", "task": "qasper"},
        {"context": "    def f():\n", "question": "", "answer_prefix": "Next line of code:\n", "task": "lcc"},
    ]
    for row, case in zip(rows, read_cases([row | {"answers": ["a"]} for row in rows]), strict=True):
        fields = {name: getattr(case, name) for name in ("context", "question", "answer_prefix")}
        prompt = "".join(kvdemo.run(fields | {"max_new_tokens": 1}, tiny()).prompt_pieces)
        assert prompt == f"<s><|user|>{row['context']}{row['question']}</s><|bot|>{row['answer_prefix']}"


def test_ruler_s_own_files():
    needle = "Is it here?\nThe number is 7.\nWhat is the special magic number?"
    rows = [{"index": 0, "input": needle, "outputs": ["7", "8"], "answer_prefix": " It is"}]
    several, one = read_cases([*rows, {"input": f"{GATE}\n\nQuestion: Colour? Answer:", "outputs": ["green", "lime"]}])
    assert (f"{several.context}\n{several.question}", several.answer_prefix) == (needle, " It is")
    assert (one.question, metrics.score("7", several), metrics.score("green", one)) == (
        "Question: Colour? Answer:",
        0.5,
        1,
    )


def test_scores_equal_those_of_the_benchmarks_scorers():
    assert {row[0] for row in SCORES["rows"]} > set(longbench.TASKS)
    for task, reply, answers, percent in SCORES["rows"]:
        [case] = read_cases(
            [{"context": "c", "question": "q", "answers": answers, "task": task, "all_classes": SCORES["classes"]}]
        )
        case = replace(case, metric=task) if task in metrics.METRICS else case  # SQuAD's two
        assert 100 * metrics.score(reply, case) == pytest.approx(percent, abs=0.006), (task, reply, answers)
