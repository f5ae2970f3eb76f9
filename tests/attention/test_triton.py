"""The GPU's kernel with no GPU: under Triton's interpreter, and compiled for three generations."""

import logging
from pathlib import Path

import pytest
import torch
from cases import REQUEST
from interpreted_session import SHAPES
from oracle import printed_json, same

import kvdemo
from kvdemo.attention import gpu_check, gpu_step

triton = pytest.importorskip("triton")


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    script = Path(__file__).with_name("interpreted_session.py")
    return printed_json(script, tmp_path_factory.mktemp("model"), TRITON_INTERPRET="1", KVDEMO_KERNELS="triton")


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_its_outputs_and_weights_equal_torchs_in_every_format(shape, found):
    assert found[shape] <= {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}[SHAPES[shape][1]]


@pytest.mark.slow
def test_it_stores_the_bytes_that_torch_does(found):
    assert found["bytes"] == 0


@pytest.mark.slow
def test_a_run_through_it_equals_one_in_torch_and_says_what_ran(found):
    """The lane in KIVI's format attends in torch, beside the others."""
    ours, theirs = map(kvdemo.Report.from_dict, found["runs"])
    assert (ours.timing["kernel"], theirs.timing["kernel"]) == ("triton", "plain")
    same(ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "dtype", "group", "head_dim"),
    [(75, torch.float16, 3, 64), (90, torch.bfloat16, 7, 128), (120, torch.bfloat16, 1, 64)],
)
def test_it_compiles_to_machine_code(capability, dtype, group, head_dim):
    from kvdemo.kernels.gpu.step_attention import compile_for

    for kernel in compile_for(capability, dtype, group, head_dim):
        assert kernel.asm["cubin"] and f".target sm_{capability}" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= 48 * 1024  # what every GPU allows


@pytest.mark.slow
def test_what_is_compiled_ahead_is_what_a_launch_asks_for(monkeypatch):
    """Otherwise a Space's first visitor would pay for compiling it again."""
    from triton.backends.compiler import GPUTarget

    from kvdemo.kernels.gpu import step_attention

    class Driver:
        get_current_device = get_current_stream = staticmethod(lambda *given: 0)
        get_current_target = staticmethod(lambda: GPUTarget("cuda", 120, 32))

    asked = []
    monkeypatch.setattr(triton.runtime.driver, "_active", Driver())
    for kernel in (step_attention.attend, step_attention.merge):

        def only_compile(*given, run=kernel.run, **named):
            asked.append(run(*given, **named | {"warmup": True}).hash)

        monkeypatch.setattr(kernel, "run", only_compile)
    step_attention.launch(torch.zeros((4, 60), dtype=torch.long)[1:], torch.zeros((3, 2, 1, 66)), torch.bfloat16)
    assert asked == [kernel.hash for kernel in step_attention.compile_for(120, torch.bfloat16, 1, 64)]


def _breaks(table, partials, dtype):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(("launch", "reason"), [(_breaks, "C compiler"), (lambda *given: None, "differs from torch")])
def test_a_kernel_that_fails_its_first_use_is_left_out(launch, reason, tiny, monkeypatch, caplog):
    expected = kvdemo.run(REQUEST, tiny())
    monkeypatch.setattr(gpu_check, "DEVICES", ("cpu",))
    monkeypatch.setattr(gpu_step, "launch", launch)
    gpu_check._works.cache_clear()
    with caplog.at_level(logging.WARNING):
        report = kvdemo.run(REQUEST, tiny())
    gpu_check._works.cache_clear()
    assert report.timing["kernel"] != "triton" and caplog.text.count(reason) == 1
    same(report, expected)
