"""The captured decoding step. Without a GPU, a recorder of operations stands in for a CUDA graph."""

import contextlib

import pytest
import torch
from cases import FORMATS, REQUEST
from oracle import same
from recorder import record

import kvdemo
from kvdemo.engine import graphs


@pytest.fixture
def plain(folder, monkeypatch):
    """Loads a tiny model that computes with torch's operations alone, as on a GPU. The recorder sees no others."""
    monkeypatch.setenv("KVDEMO_KERNELS", "plain")
    return lambda family="llama": kvdemo.load_model(folder(family), "cpu")


@pytest.mark.parametrize(
    ("family", "lanes"), [*((name, REQUEST["lanes"]) for name in ("llama", "gemma3", "gpt2")), ("llama-wide", FORMATS)]
)
def test_the_replayed_step_equals_the_eager_one(family, lanes, plain, monkeypatch):
    model, request = plain(family), REQUEST | {"lanes": lanes}
    eager, captures = kvdemo.run(request, model), []
    monkeypatch.setattr(graphs, "capturer", lambda device: lambda work: captures.append(work) or record(work))
    replayed = kvdemo.run(request, model)
    assert replayed.timing["mode"] == "cuda graph"
    assert len(captures) == 3  # once, and again after each change of ratio
    same(replayed, eager)


def test_lanes_that_end_early_keep_the_captured_shapes(plain, monkeypatch):
    model, request = plain(), {**REQUEST, "ratio_changes": [], "ignore_eos": False}
    model.eos = frozenset(kvdemo.run(REQUEST, model).lanes[0].token_ids[3:5])
    eager, captures = kvdemo.run(request, model), []
    monkeypatch.setattr(graphs, "capturer", lambda device: lambda work: captures.append(work) or record(work))
    same(kvdemo.run(request, model), eager)
    assert len(captures) == 1 and len({len(lane.token_ids) for lane in eager.lanes}) > 1


def test_the_recorder_notices_a_synchronising_call():
    with pytest.raises(AssertionError, match="_local_scalar_dense"):
        record(lambda: torch.ones(1).item())


def test_a_failed_capture_runs_eagerly_and_says_so(tiny, monkeypatch):
    def fail(work):
        raise RuntimeError("operation not permitted when stream is capturing")

    eager = kvdemo.run(REQUEST, tiny())
    monkeypatch.setattr(graphs, "capturer", lambda device: fail)
    report = kvdemo.run(REQUEST, tiny())
    assert report.timing["mode"].startswith("eager, because graph capture failed: operation not permitted")
    same(report, eager)


def test_a_capture_is_on_the_models_device_and_a_failed_one_leaves_the_stream_that_was_current(monkeypatch):
    current, selected = ["the caller's"], []

    @contextlib.contextmanager
    def device(index):
        selected.append(index)
        yield
        selected.pop()

    @contextlib.contextmanager
    def graph(*given, **named):
        """As torch's, which ends the capture before it leaves its stream, and so never leaves it if that fails."""
        assert selected == [named["stream"]] == [torch.device("cuda", 1)]
        current[0] = "the capture's"
        yield
        raise RuntimeError("operation failed due to a previous error during capture")

    cuda = {
        "graph": graph,
        "CUDAGraph": object,
        "current_stream": current.copy,
        "device": device,
        "Stream": lambda on: on,
    }
    for name, stand_in in (cuda | {"set_stream": lambda stream: current.__setitem__(0, *stream)}).items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(graphs, "_capture_stream", graphs._capture_stream.__wrapped__)
    with pytest.raises(RuntimeError):
        graphs.capturer(torch.device("cuda", 1))(lambda: None)
    assert current == ["the caller's"]
