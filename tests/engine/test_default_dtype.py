"""Torch's default dtype is the whole process's. A user may set it, and transformers does while it loads a model."""

import contextlib
import functools

import pytest
import torch
from cases import BUILT_IN, REQUEST
from oracle import ids
from recorder import FLOAT64_ON_THE_HOST, Watcher

import kvdemo
from kvdemo.attention import fused


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@functools.cache
def loaded_under(dtype, folder, kernels):
    """The kernels that are allowed decide how a model's weights are laid out."""
    with default_dtype(dtype):
        return kvdemo.load_model(folder, "cpu", "float32")


def lanes_under(dtype, request, folder, kernels=None):
    with default_dtype(dtype):
        return kvdemo.run(request, loaded_under(dtype, folder, kernels)).to_dict()["lanes"]


@pytest.mark.parametrize("kernels", ["numba", "plain"])
@pytest.mark.parametrize("strategy", BUILT_IN)
def test_no_strategy_depends_on_it(strategy, kernels, folder, monkeypatch):
    monkeypatch.setenv("KVDEMO_KERNELS", kernels)
    monkeypatch.setattr(fused, "PIECE", 32)
    request = {**REQUEST, "lanes": [{"strategy": strategy}], "max_new_tokens": 9, "temperature": 0.7}
    request |= {"context_ids": ids(300), "ratio_changes": REQUEST["ratio_changes"][:1]}  # bfloat16 counts only to 256
    wide = folder("llama-wide")
    assert lanes_under(torch.bfloat16, request, wide, kernels) == lanes_under(torch.float32, request, wide, kernels)

    model = loaded_under(torch.float32, wide, kernels)
    with default_dtype(torch.float64), Watcher("cpu") as seen:  # even where it would not show in the result
        kvdemo.run(request, model)
    assert seen.float64 <= FLOAT64_ON_THE_HOST


@pytest.mark.parametrize("family", ["gpt2", "gemma3", "phi3", "gpt_oss", "deepseek_v3", "qwen3_5"])
def test_no_kind_of_layer_depends_on_it(family, folder):
    request = {**REQUEST, "lanes": [{"strategy": name} for name in ("full", "h2o", "kvzip", "q8_0")]}
    assert lanes_under(torch.bfloat16, request, folder(family)) == lanes_under(torch.float32, request, folder(family))
