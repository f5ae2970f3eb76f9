"""A T4, a Mac, Windows and a bare CUDA image, each through a stand-in. None of this has run on the real one."""

import subprocess
import sys

import pytest
import torch
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st
from oracle import ids
from torch.overrides import TorchFunctionMode

import kvdemo
from kvdemo.attention.logits import attention_logits
from kvdemo.cache.formats.fp8 import E4M3, LARGEST
from kvdemo.models.general import general_decoder
from kvdemo.models.load import precision_of

T4, A100 = (7, 5), (8, 0)


class Calls(TorchFunctionMode):
    def __init__(self):
        self.arguments = []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        self.arguments.append((function, [getattr(argument, "dtype", argument) for argument in arguments]))
        return function(*arguments, **keywords or {})


@pytest.mark.parametrize(("card", "usual"), [(T4, "float32"), (A100, "bfloat16")])
def test_the_default_precision_is_one_that_the_card_has(card, usual, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: card)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert precision_of() == usual


@pytest.mark.parametrize(
    ("card", "keys", "multiplied"),
    [
        (A100, torch.bfloat16, [torch.bfloat16, torch.bfloat16, torch.float32]),
        (A100, torch.float32, [torch.float32, torch.float32]),
        (T4, torch.bfloat16, [torch.float32, torch.float32]),
    ],
)
@pytest.mark.skipif(torch.__version__ < "2.9", reason="its fake tensors lack this product")
def test_a_card_is_asked_only_for_products_that_it_has(card, keys, multiplied, monkeypatch):
    """Fake tensors check the call against torch's own rules for CUDA, with no device."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: card)
    with torch._subclasses.FakeTensorMode():
        given = (
            torch.empty((2, 3, 8), dtype=torch.bfloat16, device="cuda"),
            torch.empty((2, 8, 5), dtype=keys, device="cuda"),
        )
        for out in (None, torch.empty((2, 3, 5), device="cuda")):
            with Calls() as calls:
                logits = attention_logits(*given, 0.5, out=out)
            assert (logits.dtype, logits.shape) == (torch.float32, (2, 3, 5)) and (
                torch.bmm,
                multiplied,
            ) in calls.arguments


def test_kvgrad_never_pauses_on_a_device_s_autograd_thread(tiny, monkeypatch):
    in_backward, pause = [], general_decoder.pause

    def watched():
        if not torch.is_grad_enabled():
            in_backward.append(torch.autograd.is_multithreading_enabled())
        return pause()

    monkeypatch.setattr(general_decoder, "pause", watched)
    kvdemo.compress(tiny("granite"), ids(20), "kvgrad")
    assert set(in_backward) == {False}


@given(st.lists(st.floats(width=32, allow_nan=False) | st.floats(-500, 500, width=16), min_size=1))
def test_fp8_gives_torch_s_bytes_without_its_type(numbers):
    vectors = torch.cat([torch.tensor(numbers), torch.arange(-600, 600) / 2**11, torch.arange(500.0)])[None]
    with Calls() as calls:
        codes = E4M3().encode(vectors)
    assert torch.equal(codes, vectors.clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn).view(torch.uint8))
    assert not any(argument is torch.float8_e4m3fn for _, arguments in calls.arguments for argument in arguments)


def test_numba_is_installed_on_every_processor():
    assert [line for line in (ROOT / "requirements.txt").read_text().splitlines() if "platform" in line] == []


@pytest.mark.slow
def test_a_run_needs_no_reader_no_web_client_and_nothing_of_unix(folder):
    """Also in an old code page, and in bfloat16 on a torch that cannot name the processor's instructions."""
    program = f"""
import os, sys, torch, transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM
sys.modules.update(dict.fromkeys("chardet anydoc pypdfium2 httpx2 gradio fcntl resource pwd grp termios".split()))
del os.fork, os.register_at_fork
vars(torch.cpu).pop("get_capabilities", None)
from kvdemo.cli import main
sys.exit(main(["run", "--model", {folder()!r}, "--context", "Zo\\xeb \\u9375", "--dtype", "bfloat16"]))"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, env={"PYTHONIOENCODING": "cp1252"})
    assert ran.returncode == 0 and b"bfloat16" in ran.stdout, ran.stderr
