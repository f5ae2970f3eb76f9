"""The command line."""

import csv
import json
import re
import resource
import subprocess
import sys
from unittest import mock

import pytest
from conftest import ROOT
from oracle import ids

import kvdemo
from kvdemo.io.document import Document
from kvdemo.io.journal import Journal


def process(*arguments, **settings):
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True, **settings)


def test_flags_a_file_and_a_saved_report_all_give_the_same_run(command, tmp_path):
    flags = ["--context", "Some text to prune. " * 5, "--question", "Well?", "--max-new-tokens", 6, "--ratio", "75%"]
    status, out, _ = command("run", *flags, "--strategy", "Full", "--strategy", "snap-kv:window=4", "--json")
    report = json.loads(out)
    assert status == 0 and report["lanes"][1]["achieved_ratio"] == pytest.approx(0.75, abs=0.01)
    for saved in (report, report["request"]):
        (tmp_path / "saved.json").write_text(json.dumps(saved))
        assert json.loads(command("run", "saved.json", "--json")[1])["lanes"] == report["lanes"]
    lane = report["lanes"][1]
    cells = f"snapkv {lane['achieved_ratio']:.1%} {lane['held_bytes'] / 1e6:.2f} MB"
    cells += f" {lane['held_bytes'] / report['lanes'][0]['held_bytes']:.1%} {lane['size']:.1%}"
    assert cells in " ".join(command("run", "saved.json")[1].split())


def test_the_table_judges_each_lane_and_ends_with_the_verdict(command):
    flags = ["--context", "Some text to prune. " * 5, "--question", "Well?", "--strategy", "full,knorm", "--ignore-eos"]
    first = json.loads(command("run", *flags, "--json")[1])
    said = max(re.findall("[a-zA-Z]+", first["lanes"][0]["text"]), key=len)
    flags += ["--expected", "a walrus", "--expected", said]
    report = kvdemo.Report.from_dict(json.loads(command("run", *flags, "--json")[1]))
    verdict, lines = kvdemo.verdict(report), command("run", *flags)[1].splitlines()
    assert report.request.expected == ["a walrus", said] and verdict.basis == "expected"
    column = lines[0].index("outcome")
    assert [line[column:].split()[0] for line in lines[2:4]] == [lane.outcome for lane in verdict.lanes]
    assert lines[-1] == verdict.text and all(line.isprintable() for line in lines)


def test_a_context_file_is_read_once_and_its_warnings_go_to_stderr(command, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("Some text.")
    (tmp_path / "two.jsonl").write_text('{"question": "One?"}\n{"question": "Two?"}')
    monkeypatch.setattr(
        "kvdemo.cli.run.read_document", lambda data, name: Document(data.decode(), ["A page is blank."])
    )
    _, out, error = command("run", "two.jsonl", "--context-file", "notes.txt", "--max-new-tokens", 1, "--json")
    assert [json.loads(line)["request"]["context"] for line in out.splitlines()] == ["Some text."] * 2
    assert error.count("kvdemo: A page is blank.\n") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--ratio", "50"], "write 0.5 or 50%"),
        (["--strategy", "snapkb"], "Did you mean 'snapkv'"),
        (["--strategy", "snapkv:windows=3"], "Did you mean 'window'"),
        (["--max-new-tokens", "4096"], "Too many tokens"),
        (["nowhere.json"], "Cannot read nowhere.json"),
        (["--model", "./no such/folder"], "Unknown model"),
    ],
)
def test_a_bad_request_exits_with_2_and_one_line(arguments, message, command):
    status, out, error = command("run", "--context", "abc", *arguments)
    assert (status, out, error.count("\n")) == (2, "", 1) and message in error


def test_20_mb_of_context_are_refused_under_a_memory_cap_too_small_for_torch(tmp_path):
    (tmp_path / "big.json").write_text(json.dumps({"context": "word " * 4_000_000}))
    capped = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_AS, (400 * 2**20,) * 2)}
    result = process("-m", "kvdemo", "run", tmp_path / "big.json", **capped)
    assert result.returncode == 2
    assert result.stderr == "kvdemo: The context has 20,000,000 characters; the limit is 1,000,000.\n"


def test_a_bad_line_loses_no_other_result(command, tmp_path, tiny):
    requests = [{"context_ids": ids(9 + 20 * n, n), "max_new_tokens": 3 + n} for n in range(3)]
    lines = [
        json.dumps(requests[0]),
        "{oops",
        "",
        json.dumps(requests[1]),
        '{"context_ids": [9999]}',
        json.dumps(requests[2]),
    ]
    (tmp_path / "many.jsonl").write_text("\n".join(lines))
    status, out, error = command("run", "many.jsonl", "--json", "--slots", 2)
    results = [json.loads(line) for line in out.splitlines()]
    assert status == 2 and [result["line"] for result in results] == [1, 2, 4, 5, 6]
    assert "line 2: " in error and "line 5: The id 9999" in error
    for request, result in zip(requests, results[::2], strict=True):
        assert [lane["token_ids"] for lane in result["lanes"]] == [
            x.token_ids for x in kvdemo.run(request, tiny()).lanes
        ]


def test_profile_writes_a_budget_file_that_a_lane_loads(command, tmp_path):
    (tmp_path / "prompts.txt").write_text(
        "A first prompt, long enough to prune.\n\nAnd a second, of other words.\n" * 2
    )
    status, out, _ = command("profile", "prompts.txt", "--ratio", 0.5)
    assert status == 0 and re.fullmatch(r"prefixkv_llama\d*_0\.5\.json\n", out)
    budgets = json.loads((tmp_path / out.strip()).read_text())
    log = Journal(tmp_path / (out.strip() + "l"), list).records
    assert len(log) == 4 and budgets == pytest.approx([sum(layer) / 4 for layer in zip(*log, strict=True)])
    run = command(
        "run", "--context", "x" * 98, "--question", "y", "--strategy", f"prefixkv:profile={out.strip()}", "--json"
    )
    assert [len(layer[0]) for layer in json.loads(run[1])["lanes"][0]["kept"]] == [
        100 - round(100 * b) for b in budgets
    ]


def test_eval_resumes_and_keeps_text_as_text(command, tmp_path, monkeypatch):
    monkeypatch.setattr("kvdemo.engine.stopwatch.time", mock.Mock(perf_counter=float))  # so that no time differs
    rows = [
        {"context": f"Row {n} says =1+1 and more besides.", "question": "What?", "answer": "=1+1"} for n in range(3)
    ]
    (tmp_path / "own.jsonl").write_text("\n".join(map(json.dumps, rows)))
    arguments = ["eval", "--data", "own.jsonl", "--strategy", "knorm,kivi", "--max-new-tokens", 3, "--out"]
    assert command(*arguments, "whole")[0] == 0
    append, calls = Journal.append, []

    def interrupted(journal, records):
        calls.append(records)
        if len(calls) == 2:
            journal._write('{"key": "half a li')
            raise KeyboardInterrupt
        append(journal, records)

    monkeypatch.setattr(Journal, "append", interrupted)
    assert [command(*arguments, "resumed")[0] for _ in range(2)] == [130, 0]
    assert len(calls) == 3 * 2 + 1  # each case's reply and forced answer, and only the interrupted one again
    for name in ("results.json", "summary.csv", "answers.csv", "results.html"):
        assert (tmp_path / "resumed" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    answers = list(csv.DictReader((tmp_path / "whole/answers.csv").open(encoding="utf-8-sig")))
    assert len(answers) == 3 * 5 and {row["answer"] for row in answers} == {"'=1+1"}
    page = (tmp_path / "whole/results.html").read_text()
    assert "how far into the context" in page and not re.search(r'(src|href)="(?!#)', page)


def test_the_sweeps_table_shows_what_its_json_holds(command):
    flags = ["--context", "Some text to prune. " * 5, "--question", "Well?", "--strategy", "knorm"]
    flags += ["--max-new-tokens", 3, "--ignore-eos", "--expected", "a walrus"]
    result, lines = json.loads(command("sweep", *flags, "--json")[1]), command("sweep", *flags)[1].splitlines()
    assert [point["lane"]["ratio"] for point in result["points"]] == [0.25, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95]
    for point, line in zip(result["points"], lines[3:10], strict=True):
        assert point["size"] == pytest.approx(1 - point["lane"]["ratio"], abs=0.02)
        assert " ".join(line.split()).startswith(
            f"Key norm at {point['lane']['ratio']:.0%} removed {point['held_bytes'] / 1e6:.2f} MB "
            f"{point['held_share']:.1%} {point['size']:.1%} {point['drift']:.3f} {point['perplexity']:.2f} "
            f"{point['outcome']}"
        )
    assert result["full"]["outcome"] == "lost" and lines[-1] == result["recommendation"]


def test_a_sweep_of_no_strategy_is_refused_before_the_model_is_loaded(command):
    status, out, error = command("sweep", "--context", "abc", "--strategy", "full", "--model", "./no such/folder")
    assert (status, out) == (2, "") and "no strategy to sweep" in error


def test_think_and_size(command):
    assert len(json.loads(command("think", "--steps", 2, "--json")[1])["steps"]) == 2
    assert command("size", "--model", "Llama 3.1 8B", "--tokens", 8192, "--strategy", "window")[1].startswith(
        "553.6 MB against 1.11 GB"
    )


def test_the_benchmarks_targets_follow_from_its_measures(command):
    bench = json.loads(command("bench", "--contexts", 16, "--repeats", 1, "--steps", 3, "--json")[1])
    step_ms = {row["contender"]: row["median"] for row in bench["measures"] if row["measure"] == "step_ms"}
    targets = {row["name"].removesuffix(", 16 tokens"): row for row in bench["targets"]}
    assert len(step_ms) == 5
    for name, first, second in [
        ("Four-lane step / transformers' step", "4 lanes with drift", "transformers"),
        ("One-lane step / transformers' step", "1 lane, full", "transformers"),
        ("Full-cache step / step with 90% removed", "1 lane, full", "1 lane, 90% removed"),
    ]:
        assert targets[name]["median"] == pytest.approx(step_ms[first] / step_ms[second])
    for row in targets.values():
        sign, goal = row["goal"].split()
        assert row["met"] == (row["median"] <= float(goal) if sign == "≤" else row["median"] >= float(goal))
