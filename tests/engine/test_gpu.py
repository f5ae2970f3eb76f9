"""On a CUDA device, with random weights. It uses no fixture of conftest.py, so it needs only pytest besides."""

import copy
import json
import math

import pytest
import tiny
import torch
from cases import FORMATS, NAMES, REQUEST
from oracle import ids, stock
from recorder import FLOAT64_ON_THE_HOST, Watcher

import kvdemo
from kvdemo.attention import gpu_check
from kvdemo.engine.graphs import capture_cuda
from kvdemo.schema.registry import available
from kvdemo.schema.spec import LayerSpec

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")

FORCED = {**REQUEST, "forced_ids": ids(24, 2)}
# bfloat16's rounding reorders near ties and moves quantised codes, so it is compared where neither can happen.
UNPRUNED = [{"strategy": name, "ratio": 0} for name in NAMES if name != "kivi"]
REQUESTS = {"float32": FORCED, "bfloat16": {**FORCED, "lanes": UNPRUNED, "ratio_changes": []}}
TOLERANCES = {"float32": 0.02, "bfloat16": 0.3}
PASSES = ["full", "h2o", "kvzip", "attention_matching", "auto"]  # a strategy for each kind of pass


def assert_close(report, other, tolerance):
    """Every token of every lane."""
    for ours, theirs in zip(report.lanes, other.lanes, strict=True):
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=tolerance), ours.strategy


def test_the_comparison_passes_rounding_and_fails_one_wrong_token(tmp_path):
    tiny.save("llama", tmp_path)
    wide, narrow = (kvdemo.run(REQUESTS["bfloat16"], kvdemo.load_model(tmp_path, "cpu", dtype)) for dtype in REQUESTS)
    assert_close(narrow, wide, TOLERANCES["bfloat16"])
    for error in (0.5, math.nan):
        wrong = copy.deepcopy(wide)
        wrong.lanes[-1].logprobs[-1] -= error
        with pytest.raises(AssertionError):
            assert_close(wrong, wide, TOLERANCES["bfloat16"])


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3", "gpt2"])
@pytest.mark.parametrize("dtype", REQUESTS)
def test_a_cuda_graph_equals_the_eager_step_and_the_cpu(family, dtype, tmp_path, monkeypatch):
    tiny.save(family, tmp_path)
    model, request = kvdemo.load_model(str(tmp_path), "cuda", dtype), REQUESTS[dtype]
    replayed = kvdemo.run(request, model)
    assert (replayed.timing["mode"], replayed.timing["kernel"]) == ("cuda graph", "triton")
    monkeypatch.setenv("KVDEMO_GRAPHS", "0")
    assert_close(replayed, kvdemo.run(request, model), TOLERANCES[dtype])
    assert_close(replayed, kvdemo.run(request, kvdemo.load_model(str(tmp_path), "cpu")), TOLERANCES[dtype])


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("dtype", REQUESTS)
def test_formats_and_refitted_lanes_run_inside_the_graph(dtype, tmp_path, monkeypatch):
    tiny.save("llama-wide", tmp_path)
    model = kvdemo.load_model(tmp_path, "cuda", dtype)
    request = {**FORCED, "lanes": [*FORMATS, {"strategy": "attention_matching"}], "drift": False}
    replayed = kvdemo.run(request, model)
    assert replayed.timing["mode"] == "cuda graph"
    monkeypatch.setenv("KVDEMO_GRAPHS", "0")
    assert_close(replayed, kvdemo.run(request, model), TOLERANCES[dtype])


@pytest.mark.gpu
@needs_cuda
def test_the_device_works_on_after_a_failed_capture():
    ones, stream = torch.ones(3, device="cuda"), torch.cuda.current_stream()
    with pytest.raises(RuntimeError):
        capture_cuda(ones.device, lambda: ones.sum().item())
    assert torch.cuda.current_stream() == stream and ones.sum().item() == 3


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_cuda])])
@pytest.mark.parametrize("strategy", available())
def test_nothing_computes_in_float64(strategy, device, tmp_path, monkeypatch):
    """With plain kernels, a CPU takes the paths that a GPU does."""
    monkeypatch.setenv("KVDEMO_KERNELS", "plain")
    tiny.save("llama-wide", tmp_path)
    model = kvdemo.load_model(tmp_path, device, "float32")
    with Watcher(device) as seen:
        kvdemo.run({**REQUEST, "lanes": [{"strategy": strategy}], "max_new_tokens": 3, "ratio_changes": []}, model)
    assert seen.float64 <= (FLOAT64_ON_THE_HOST if device == "cpu" else set())


@pytest.mark.slow
@pytest.mark.parametrize("strategy", PASSES)
def test_torchs_own_paths_make_no_matrix_of_all_weights(strategy, tmp_path, monkeypatch):
    monkeypatch.setenv("KVDEMO_KERNELS", "plain")
    tiny.save("llama", tmp_path)
    model, n = kvdemo.load_model(tmp_path, "cpu"), 3000
    with Watcher("cpu") as seen:
        kvdemo.run({"context_ids": ids(n), "lanes": [{"strategy": strategy}], "max_new_tokens": 2}, model)
    assert n < seen.most < n * n


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("strategy", PASSES)
def test_nor_does_a_kernel_on_the_device(strategy, dtype, tmp_path):
    tiny.save("llama", tmp_path)
    config, n = json.loads((tmp_path / "config.json").read_text()), 24_000
    (tmp_path / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2 * n}))
    model = kvdemo.load_model(tmp_path, "cuda", dtype)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    kvdemo.run({"context_ids": ids(n), "lanes": [{"strategy": strategy}], "max_new_tokens": 2}, model)
    assert torch.cuda.max_memory_allocated() - before < 2 * n * n  # one head's weights in 16 bits


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("strategy", available())
def test_every_strategy_runs_on_the_device(strategy, tmp_path):
    tiny.save("llama", tmp_path)
    request = {**FORCED, "lanes": [{"strategy": strategy}]}
    reports = [kvdemo.run(request, kvdemo.load_model(str(tmp_path), where, "float32")) for where in ("cuda", "cpu")]
    if strategy == "auto":  # its fit turns the last bit of a sum into other codes, which must be as good
        assert sum(reports[0].lanes[0].kl) == pytest.approx(sum(reports[1].lanes[0].kl), rel=0.15)
    else:
        assert_close(*reports, TOLERANCES["float32"])


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize(("dtype", "group", "head_dim"), [("bfloat16", 1, 64), ("float32", 3, 96), ("float16", 7, 128)])
def test_the_triton_kernel_equals_torch_on_the_device(dtype, group, head_dim):
    spec, dtype = LayerSpec(4, group, head_dim, head_dim, head_dim**-0.5, window=200), getattr(torch, dtype)
    assert gpu_check.largest_error(spec, dtype, torch.device("cuda")) <= gpu_check.TOLERANCES[dtype]


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("family", ["llama", "gpt_oss", "deepseek_v3", "qwen3_5"])
def test_a_cache_from_the_cpu_answers_on_the_device_and_through_generate(family, tmp_path):
    tiny.save(family, tmp_path)
    cache = kvdemo.compress(kvdemo.load_model(tmp_path, "cpu"), ids(80), "kvzip")
    cache.save(tmp_path / "cache")
    moved = kvdemo.load_cache(tmp_path / "cache", kvdemo.load_model(tmp_path, "cuda", "float32"))
    expected, answer = (own.ask(ids(4, 1), max_new_tokens=8, ignore_eos=True) for own in (cache, moved))
    assert answer.logprobs == pytest.approx(expected.logprobs, abs=TOLERANCES["float32"])
    hf_model = stock(tmp_path).cuda()
    with moved.for_generate(hf_model, ids(4, 1)) as inputs:
        assert hf_model.generate(**inputs, max_new_tokens=8, eos_token_id=None)[0, -8:].tolist() == answer.token_ids
