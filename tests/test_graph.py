"""The captured decoding step. Without a GPU, a recorder of operations stands in for a CUDA graph."""

import pytest
import torch
from oracle import ids
from test_batch import same
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import kvdemo
from kvdemo.engine import forward

NAMES = ("full", "streaming_llm", "h2o", "prefixkv", "adakv", "attention_matching", "kivi")
REQUEST = {
    "context_ids": ids(80),
    "question_ids": ids(4, 1),
    "lanes": [*({"strategy": name} for name in NAMES), {"strategy": "window", "options": {"bits": 4}}],
    "max_new_tokens": 24,
    "ignore_eos": True,
    "ratio_changes": [{"step": 7, "ratio": 0.8}, {"step": 15, "ratio": 0.2}],
}
# They wait for the device, or bring in data from the host.
SYNCHRONISING = ("_local_scalar_dense", "item", "nonzero", "masked_select", "equal", "is_nonzero", "lift_fresh")


class Recorder(TorchDispatchMode):
    """Like a graph, it replays the same operations on the same tensors, and runs no Python of the model's."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function.overloadpacket.__name__ not in SYNCHRONISING, function
        result = function(*args, **kwargs or {})
        self.calls.append((function, args, kwargs or {}, result))
        return result

    def replay(self, output):
        made = {}
        for function, args, kwargs, result in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, lambda x: made.get(id(x), x), (args, kwargs))
            fresh = function(*args, **kwargs)
            made.update(zip(map(id, tree_leaves(result)), tree_leaves(fresh), strict=True))
        return made[id(output)]


def record(function):
    with Recorder() as recorder:
        output = function()
    return lambda: recorder.replay(output)


@pytest.fixture
def plain(folder, monkeypatch):
    """Loads a tiny model that computes with torch's operations alone, as on a GPU. The recorder sees no others."""
    monkeypatch.setenv("KVDEMO_KERNELS", "plain")
    return lambda family="llama": kvdemo.load_model(folder(family), "cpu")


@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt2"])
def test_the_replayed_step_equals_the_eager_one(family, plain, monkeypatch):
    model = plain(family)
    eager, captures = kvdemo.run(REQUEST, model), []
    monkeypatch.setattr(forward, "capturer", lambda device: lambda step: captures.append(step) or record(step))
    replayed = kvdemo.run(REQUEST, model)
    assert replayed.timing["mode"] == "cuda graph"
    assert len(captures) == 3  # once, and again after each change of ratio
    same(replayed, eager)


def test_lanes_that_end_early_keep_the_captured_shapes(plain, monkeypatch):
    model, request = plain(), {**REQUEST, "ratio_changes": [], "ignore_eos": False}
    model.eos = frozenset(kvdemo.run(REQUEST, model).lanes[0].token_ids[3:5])
    eager, captures = kvdemo.run(request, model), []
    monkeypatch.setattr(forward, "capturer", lambda device: lambda step: captures.append(step) or record(step))
    same(kvdemo.run(request, model), eager)
    assert len(captures) == 1 and len({len(lane.token_ids) for lane in eager.lanes}) > 1


def test_the_recorder_notices_a_synchronising_call():
    with pytest.raises(AssertionError, match="_local_scalar_dense"):
        record(lambda: torch.ones(1).item())


def test_a_failed_capture_runs_eagerly_and_says_so(tiny, monkeypatch):
    def fail(step):
        raise RuntimeError("operation not permitted when stream is capturing")

    eager = kvdemo.run(REQUEST, tiny())
    monkeypatch.setattr(forward, "capturer", lambda device: fail)
    report = kvdemo.run(REQUEST, tiny())
    assert report.timing["mode"].startswith("eager, because graph capture failed: operation not permitted")
    same(report, eager)
