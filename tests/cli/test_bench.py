"""The benchmark's rows, on a tiny model. No test judges a time."""

import json
import re
import sys

import pytest

from kvdemo.bench import parts, suite

SMALL = ("--contexts", 16, 24, 32, "--repeats", 1, "--steps", 3)


def test_every_part_has_a_measure():
    assert {*suite.MEASURES, *parts.GROUPS, "speed"} == set(parts.PARTS)


def test_rows_print_as_they_finish_and_run_alone(command, monkeypatch):
    def interrupted(bench):
        raise KeyboardInterrupt

    monkeypatch.setitem(suite.MEASURES, "auto", interrupted)
    status, out, _ = command("bench", *SMALL, "--parts", "kvzip", "auto")
    assert status and out.count("First token under") == out.count("First token under kvzip / plain prefill, 24") == 1


def test_the_rows_for_steps_and_first_tokens(command):
    rows = json.loads(command("bench", *SMALL, "--parts", "steps", "first-token", "--json")[1])["targets"]
    goals = [1.0] * 6 + [0.75] * 3 + [1.0, 1.0, 0.75] + [1.0, 1.0, 0.5, 3, 5, 4, 1.0, 0.45]
    assert [row["goal"] for row in rows] == [f"≤ {goal}" for goal in goals]
    assert [row["met"] for row in rows] == [row["median"] <= goal for row, goal in zip(rows, goals, strict=True)]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
@pytest.mark.kernels
def test_the_peak_of_loading_is_measured_in_a_process_for_each_precision(command):
    _, out, notes = command("bench", *SMALL, "--parts", "load-memory", "--json")
    [row], peaks = json.loads(out)["targets"], dict(re.findall(r"Loading in (\w+): a peak of ([\d,]+) MB", notes))
    float32, int8 = (int(peaks[name].replace(",", "")) for name in ("float32", "int8"))
    assert row["median"] == pytest.approx(int8 / float32, rel=0.01) and float32 > 100


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in is a shell script")
@pytest.mark.kernels
def test_llama_cpp_gets_its_fastest_settings(command, tmp_path):
    program = tmp_path / "batched-bench"
    program.write_text(
        '#!/bin/sh\ncase "$*" in *"-fa off -ctk f16"*) t=1000;; *) t=2000;; esac\n'
        """echo '{"n_kv_max": 0, "t_pp": 0, "t_tg": 0, "t": '$t'}'\n"""
    )
    program.chmod(0o700)
    [row] = json.loads(command("bench", *SMALL, "--parts", "llama.cpp", "--llama-cpp", program, "m", "--json")[1])[
        "targets"
    ]
    assert "-fa off -ctk f16" in row["name"] and row["met"]
    program.write_text("#!/bin/sh\necho failed to load model >&2\n")
    for given, cause in ((program, "failed to load model"), (tmp_path / "absent", "absent")):
        status, _, err = command("bench", *SMALL, "--parts", "llama.cpp", "--llama-cpp", given, "m")
        assert status and cause in err and "Traceback" not in err
    assert "needs --llama-cpp" in command("bench", "--parts", "llama.cpp")[2]
