"""Nothing is lost: no output replaces an input, files appear whole, and no flag or row is dropped."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from conftest import DATA

import kvdemo
from kvdemo.eval.datasets.layouts import read_cases
from kvdemo.io.files import write_file

ROWS = "context,question,answer\nSome text to prune.,What?,text\nOther words to prune.,Which?,words\n"
RUN = ["--max-new-tokens", 1]
EVAL = ["eval", "--max-new-tokens", 2, "--ratios", 0.5, "--out", "study"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "arguments",
    [
        ["run", *RUN, "--context-file", "lease.html", "--html", "lease.html"],
        ["run", *RUN, "--context-file", "lease.html", "--html", "link.html"],
        ["run", *RUN, "--context-file", "lease.html", "--html", "study/../hard.html"],
        ["run", *RUN, "request.json", "--html", "request.json"],
        ["run", *RUN, "request.json", "--image", "lease.html", "--html", "lease.html"],
        ["run", *RUN, "request.json", "--strategy", "prefixkv:profile=budgets.json", "--html", "budgets.json"],
        ["compress", "--context-file", "lease.html", "--out", "link.html"],
        ["compress", "--context", "Text.", "--model", "model", "--out", "model/model.safetensors"],
        [*EVAL, "--data", "study/answers.csv"],
        ["profile", "prefixkv_model_0.5.jsonl", "--model", "model"],
    ],
    ids=lambda arguments: " ".join(map(str, arguments[-3:])),
)
def test_no_output_replaces_an_input(arguments, command, folder, tmp_path):
    shutil.copytree(folder(), tmp_path / "model")
    (tmp_path / "study").mkdir()
    files = {"lease.html": "<p>The lease ends.", "request.json": '{"context": "Text."}', "study/answers.csv": ROWS}
    files |= {"budgets.json": "[0.5, 0.5, 0.5]", "prefixkv_model_0.5.jsonl": '{"context": "A prompt to prune."}'}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "link.html").symlink_to("lease.html")
    (tmp_path / "hard.html").hardlink_to(tmp_path / "lease.html")
    before = contents(tmp_path)
    status, out, error = command(*arguments)
    assert (status, out, contents(tmp_path)) == (2, "", before) and "would overwrite the input" in error


@pytest.mark.parametrize("kind", ["report", "page", "results", "cache"])
def test_a_failed_write_leaves_the_earlier_file(kind, tiny, tmp_path, monkeypatch):
    report, path = kvdemo.Report.load(DATA / "report-format-1.json"), tmp_path / "results.json"
    save = {
        "report": report.save,
        "page": lambda path: kvdemo.export_html(report, path),
        "results": lambda path: kvdemo.Results.load(DATA / "released/eval").save(path.parent),
        "cache": kvdemo.compress(tiny(), "Some text.", "knorm").save,
    }[kind]
    path.write_text("earlier")

    def fill_the_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fill_the_disk)
    with pytest.raises(kvdemo.RequestError, match="No space left"):
        save(path)
    assert contents(tmp_path) == {path: b"earlier"} and list(tmp_path.iterdir()) == [path]


def test_a_killed_write_leaves_the_earlier_file_whole_and_its_draft_in_a_hidden_private_folder(tmp_path):
    program = (
        "import os, sys; from kvdemo.io.files import write_file;"
        "os.fsync = lambda file: os.kill(os.getpid(), 9); write_file(sys.argv[1], b'new')"
    )
    (path := tmp_path / "file").write_text("earlier")
    assert subprocess.run([sys.executable, "-c", program, path]).returncode == -signal.SIGKILL
    [left] = set(tmp_path.iterdir()) - {path}
    assert path.read_text() == "earlier" and left.name.startswith(".kvdemo-") and left.stat().st_mode & 0o777 == 0o700
    write_file(path, b"later")
    assert path.read_text() == "later" and set(tmp_path.iterdir()) == {path, left}


def test_a_write_keeps_permissions_follows_links_and_leaves_nothing_else(tmp_path):
    private, link, usual, new = (tmp_path / name for name in ("private", "link", "usual", "new"))
    private.touch(0o600)
    usual.touch()
    link.symlink_to(private)
    for path in (link, new):
        write_file(path, b"written")
    assert link.is_symlink() and private.read_bytes() == new.read_bytes() == b"written"
    assert private.stat().st_mode & 0o777 == 0o600 and new.stat().st_mode == usual.stat().st_mode
    assert set(tmp_path.iterdir()) == {private, link, usual, new}


def test_an_evaluation_adds_to_its_folder_and_discards_nothing(command, folder, tmp_path):
    (tmp_path / "two.csv").write_text(ROWS)
    (tmp_path / "edited.csv").write_text(ROWS.replace("Some", "More"))
    assert command(*EVAL, "--data", "two.csv", "--contexts", "1-1", "--strategy", "knorm")[0] == 0
    assert command(*EVAL, "--data", "two.csv", "--strategy", "knorm,window")[0] == 0
    before = contents(tmp_path)
    assert len(kvdemo.Results.load(tmp_path / "study").answers) == 6 and not list(tmp_path.glob("study/results-*"))
    for flags, what in [
        (["--data", "two.csv", "--strategy", "knorm,tova"], "Sliding window"),
        (["--data", "two.csv", "--strategy", "knorm,window", "--contexts", "2-2"], "other questions"),
        (["--data", "edited.csv", "--strategy", "knorm,window"], "other questions"),
        (["--data", "two.csv", "--strategy", "knorm,window", "--model", folder("qwen3")], folder()),
    ]:
        status, _, error = command(*EVAL, *flags)
        assert (status, contents(tmp_path)) == (2, before) and what in error and "would discard" in error


@pytest.mark.parametrize("line", ['{"text": "a"}', "[1]", '{"key": 1, "text": "a", "drift": 0, "bytes": 1}', "{oops"])
def test_a_damaged_line_of_the_journal_is_named(line, command, tmp_path):
    (tmp_path / "study").mkdir()
    (tmp_path / "study/journal.jsonl").write_text(f"\n{line}\n")
    status, _, error = command(*EVAL, "--cases", 1, "--lengths", 40, "--strategy", "knorm")
    assert status == 2 and "Line 2 of study/journal.jsonl is damaged" in error


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize("last", ["d", '"d'])
def test_an_unclosed_quote_swallows_no_row(delimiter, last, tmp_path):
    (tmp_path / "cases").write_text(
        f'context,question,answer\na,q,a\nb,q,"b\nc,q,c\n{last},q,d\n'.replace(",", delimiter)
    )
    with pytest.raises(kvdemo.RequestError, match=r"Line 3 .* opens with a quote"):
        read_cases(tmp_path / "cases")


def test_context_files_are_joined_and_a_text_replaces_a_file_s_ids(command, tmp_path):
    for name, text in {"a": "One.", "b": "Two.", "ids.json": '{"context_ids": [9], "question_ids": [9]}'}.items():
        (tmp_path / name).write_text(text)
    out = command("run", "ids.json", *RUN, "--context-file", "a", "--context-file", "b", "--question", "Why?", "--json")
    assert "One.\n\nTwo.\nWhy?" in "".join(json.loads(out[1])["prompt_pieces"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--question", "One?", "--question", "Two?"], "--question is given twice"),
        (["eval", "--data", "a", "--data", "b"], "--data is given twice"),
        (["run", "--context", "a", "--context-file", "b"], "not both"),
        (["run", "--context", "a", "--strategy", "snapkv:window=4,window=8"], "'window' is given twice"),
        (["compress", "--context", "a", "-o", "x", "--ratio", 0.5, "--strategy", "h2o:budget=4"], "amount of its own"),
        (["eval", "--data", "a", "--cases", 3], "cases is for generated tasks"),
    ],
)
def test_no_flag_is_dropped(arguments, message, command, capsys):
    try:
        status, _, error = command(*arguments)
    except SystemExit as stop:
        status, error = stop.code, capsys.readouterr().err
    assert status == 2 and message in error
