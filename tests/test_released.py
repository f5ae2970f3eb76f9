"""What 0.1.0 promised: a user's program still runs, and the files that it saved still open. See data/README.md."""

import base64
import json
import os
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
from conftest import DATA, ROOT

import kvdemo
from kvdemo import Lane, Report, Request
from kvdemo.api import runs
from kvdemo.cli import main
from kvdemo.eval.output import result_files
from kvdemo.io.budgets import read_budgets

RELEASED = DATA / "released"
PROFILE = RELEASED / "prefixkv_SmolLM2-135M-Instruct_0.5.json"
REAL_REPORTS = ["released/report.json", "released/page-report.json"]
TINY_REPORTS = ["report-format-1.json", "report-format-1-page.json"]
EVAL_FLAGS = "--strategy knorm --strategy streaming_llm --ratios 0.5 --cases 2 --lengths 60 --max-new-tokens 4"


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def losses(saved, now, tolerance=0.0, place=""):
    """The places where a saved value is gone or has changed. New keys are no loss, and nor is a newer format."""
    if place.endswith(".format"):
        yield from [place] * (now < saved)
    elif isinstance(saved, dict) and isinstance(now, dict):
        for key, value in saved.items():
            yield from losses(value, now[key], tolerance, f"{place}.{key}") if key in now else [f"{place}.{key}"]
    elif isinstance(saved, list) and isinstance(now, list) and len(saved) == len(now):
        for index, pair in enumerate(zip(saved, now, strict=True)):
            yield from losses(*pair, tolerance, f"{place}[{index}]")
    elif now != (pytest.approx(saved, abs=tolerance) if tolerance and isinstance(saved, float) else saved):
        yield place


def test_a_missing_or_changed_value_is_a_loss_and_a_new_one_is_not():
    saved = {"gone": None, "lanes": [{"kept": [1, 2], "drift": 0.5, "text": "a"}]}
    now = {"new": 1, "lanes": [{"kept": [1], "drift": 0.6, "text": "a", "size": 1}]}
    assert list(losses(saved, now)) == [".gone", ".lanes[0].kept", ".lanes[0].drift"]


@pytest.mark.slow
@pytest.mark.parametrize("part", ["library", "server"])
def test_a_program_written_for_the_first_release_still_runs(part, folder):
    program = [sys.executable, ROOT / "tests" / "released_program.py", part, folder("llama"), folder("llava")]
    environment = os.environ | {"PYTHONPATH": str(Path(kvdemo.__file__).parent.parent)}
    result = subprocess.run(program, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "ok " in result.stdout, result.stdout + result.stderr


@pytest.mark.parametrize("name", REAL_REPORTS + TINY_REPORTS)
def test_a_saved_report_opens_whole_and_saves_again(name, tmp_path):
    report = Report.load(DATA / name)
    assert list(losses(read(DATA / name), report.to_dict())) == []
    report.save(tmp_path / "again.json")
    assert list(losses(read(DATA / name), Report.load(tmp_path / "again.json").to_dict())) == []


@pytest.mark.parametrize("name", REAL_REPORTS)
def test_a_saved_report_replays_to_the_same_tokens(name, smol):
    saved, replayed = read(DATA / name), kvdemo.run(Request.load(DATA / name), smol)
    assert (replayed.context_ids, replayed.question_ids) == (saved["context_ids"], saved["question_ids"])
    assert [lane.token_ids for lane in replayed.lanes] == [lane["token_ids"] for lane in saved["lanes"]]


def test_a_saved_request_opens_whole():
    path = RELEASED / "request.json"
    assert list(losses(read(path), Request.load(path).to_dict())) == []


def test_a_shared_link_holds_its_request():
    packed = (RELEASED / "link.txt").read_text().strip().removeprefix("#r=")
    shared = json.loads(zlib.decompress(base64.urlsafe_b64decode(packed + "==")))
    request = Request.from_dict(shared)
    assert list(losses(shared, request.to_dict())) == []
    assert request == Request.load(RELEASED / "request.json")


def test_a_budget_profile_and_its_log_give_the_same_masks(smol):
    assert read_budgets(PROFILE) == read(PROFILE)
    lanes = [Lane("prefixkv", options={"profile": str(path)}) for path in (PROFILE, PROFILE.with_suffix(".jsonl"))]
    request = Request.load(RELEASED / "request.json").replace(lanes=lanes, max_new_tokens=1)
    assert [lane.kept for lane in kvdemo.run(request, smol).lanes] == [read(RELEASED / "profile-kept.json")] * 2


def test_saved_evaluation_results_still_draw(tmp_path):
    saved = read(RELEASED / "eval" / "results.json")
    result_files.write_all(read(RELEASED / "eval" / "results.json"), tmp_path)
    assert list(losses(saved, read(tmp_path / "results.json"))) == []
    page = (tmp_path / "results.html").read_text(encoding="utf-8")
    assert all(f"drift {row['drift']:.3f}" in page for row in saved["summary"])


def test_an_evaluation_resumes_in_a_saved_folder_with_the_same_results(smol, tmp_path, monkeypatch):
    monkeypatch.setattr(runs.models, "get", lambda *_, **__: smol)
    out = shutil.copytree(RELEASED / "eval", tmp_path / "eval")
    assert main(["eval", *EVAL_FLAGS.split(), "--out", str(out)]) == 0
    lost = losses(read(RELEASED / "eval" / "results.json"), read(out / "results.json"), tolerance=1e-3)
    assert {place.rpartition(".")[2] for place in lost} == {"rouge_l", "bytes_share"}  # format 2 has neither
    assert (out / "journal.jsonl").read_text().startswith((RELEASED / "eval" / "journal.jsonl").read_text())


@pytest.mark.parametrize("strategy", ["snapkv", "h2o", "attention_matching"])
def test_in_format_1_bits_alone_mean_kivi(strategy, tmp_path):
    old = {"context": "a", "lanes": [{"strategy": strategy, "options": {"bits": 4}}]}
    (tmp_path / "old.json").write_text(json.dumps(old))
    for request in (
        Request.from_dict(old | {"format": 1}),
        Request.from_dict(old),
        Request.load(tmp_path / "old.json"),
    ):
        assert request.lanes == [Lane(strategy, options={"keys": "kivi", "values": "kivi", "bits": 4})]
        assert Request.from_dict(request.to_dict()) == request
    with pytest.raises(kvdemo.RequestError, match="set keys and values to kivi"):
        Request.from_dict(old | {"format": 2})


@pytest.mark.parametrize(("format", "values"), [({}, "f16"), ({"format": 2}, "f16"), ({"format": 1}, "kivi")])
def test_the_same_json_means_the_same_as_a_file_and_as_a_dict(format, values, tmp_path):
    data = format | {"context": "a", "lanes": [{"strategy": "snapkv", "options": {"keys": "turboquant", "bits": 2}}]}
    (tmp_path / "request.json").write_text(json.dumps(data))
    assert (request := Request.load(tmp_path / "request.json")) == Request.from_dict(data)
    assert request.lanes[0].storage.values == values
