"""On a CUDA device, with random weights. It uses no fixture of conftest.py, so it needs only pytest besides."""

import pytest
import tiny
import torch
from oracle import ids
from test_graph import REQUEST

import kvdemo
from kvdemo.strategies import available

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]


def assert_close(report, other, tolerance):
    for ours, theirs in zip(report.lanes, other.lanes, strict=True):
        assert torch.tensor(ours.logprobs).sub(torch.tensor(theirs.logprobs)).abs().median() < tolerance, ours.strategy


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3", "gpt2"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_cuda_graph_equals_the_eager_step_and_the_cpu(family, dtype, tmp_path, monkeypatch):
    tiny.save(family, tmp_path)
    model, request = kvdemo.load_model(str(tmp_path), "cuda", dtype), {**REQUEST, "forced_ids": ids(24, 2)}
    replayed = kvdemo.run(request, model)
    assert replayed.timing["mode"] == "cuda graph"
    monkeypatch.setenv("KVDEMO_GRAPHS", "0")
    assert_close(replayed, kvdemo.run(request, model), 1e-3)
    on_cpu = kvdemo.run(request, kvdemo.load_model(str(tmp_path), "cpu"))
    assert_close(replayed, on_cpu, 0.02 if dtype == "float32" else 0.5)


@pytest.mark.parametrize("strategy", available())
def test_every_strategy_runs_on_the_device(strategy, tmp_path):
    tiny.save("llama", tmp_path)
    request = {**REQUEST, "lanes": [{"strategy": strategy}], "forced_ids": ids(24, 2)}
    reports = [kvdemo.run(request, kvdemo.load_model(str(tmp_path), where, "float32")) for where in ("cuda", "cpu")]
    assert_close(*reports, 0.02)
