"""An evaluation under `accelerate launch`, with two processes on the CPU."""

import json
import os
import subprocess
import sys
import time

import psutil
import pytest
from driver import free_port

import kvdemo

pytestmark = pytest.mark.slow

# It holds each process at its third context, for as long as the file `hold` exists.
PLUGIN = """
import itertools, pathlib, time
import kvdemo

contexts = itertools.count(1)

@kvdemo.register
class Held(kvdemo.Evicting):
    name = "held"

    def score(self, layer):
        if layer.index == 0 and next(contexts) == 3:
            while pathlib.Path("hold").exists():
                time.sleep(0.05)
        return layer.keys.norm(dim=-1)
"""
ROWS = [
    {"context": f"Text {n}: the gate is green. " * 3, "question": asked, "answer": "e"}
    for n in range(7)
    for asked in "AB"
]
RECORDS = 3 * 2  # of each question: every lane's reply, and its log-probability of the answer


def keys(folder):
    return [
        json.loads(line)["key"] for path in folder.glob("journal*.jsonl") for line in path.read_text().split("\n")[:-1]
    ]


def test_two_processes_that_are_killed_and_resumed_give_the_results_of_one(
    folder, command, tmp_path, own_registry, monkeypatch
):
    (tmp_path / "held.py").write_text(PLUGIN)
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    monkeypatch.setenv("KVDEMO_PLUGINS", "held.py")
    flags = ["--data", "rows.json", "--strategy", "held,kvzip", "--ratios", "0.5", "--max-new-tokens", "3", "--out"]

    def launch():
        words = [
            "-m",
            "accelerate.commands.launch",
            "--multi_gpu",
            "--num_processes",
            "2",
            "--main_process_port",
            str(free_port()),
        ]
        words += ["-m", "kvdemo", "eval", "--model", folder(), *flags, "two"]
        return psutil.Popen(
            [sys.executable, *words], env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, stdout=subprocess.PIPE, text=True
        )

    (tmp_path / "hold").touch()
    first, deadline = launch(), time.monotonic() + 300
    try:
        while len(keys(tmp_path / "two")) < 2 * 2 * 2 * RECORDS:  # processes × contexts × questions
            assert first.poll() is None and time.monotonic() < deadline
            time.sleep(0.1)
    finally:
        for process in [*first.children(recursive=True), first]:
            process.kill()
        first.communicate()
    before = keys(tmp_path / "two")
    with (tmp_path / "two/journal-1.jsonl").open("a") as journal:
        journal.write('{"key": "half a li')
    (tmp_path / "hold").unlink()
    second = launch()
    printed = second.communicate(timeout=300)[0]
    assert second.returncode == 0 and printed.count("p against full") == 1

    after = keys(tmp_path / "two")
    assert len(after) == len(set(after)) == len(ROWS) * RECORDS and set(before) < set(after)
    assert command("eval", *flags, "one")[0] == 0
    one, two = (kvdemo.Results.load(tmp_path / name) for name in ("one", "two"))
    assert all(row.pop("compress_s") > 0 for row in (*one, *two))  # a time, so no two are equal
    for row, other in zip([*one, *one.answers], [*two, *two.answers], strict=True):
        assert row == {
            key: pytest.approx(cell, abs=1e-5) if isinstance(cell, float) else cell for key, cell in other.items()
        }
    assert command("eval", *flags, "two")[0] == 0 and keys(tmp_path / "two") == after  # one process reads both journals
