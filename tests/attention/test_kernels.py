"""The packed and compiled CPU kernels against plain torch."""

import os
import subprocess
import sys

import oracle
import pytest
import torch
import torch.nn.functional as F
from cases import REQUEST
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st
from oracle import ids, same

import kvdemo
from kvdemo import kernels
from kvdemo.attention import fused
from kvdemo.attention.buffers import Buffers
from kvdemo.attention.decode import bind
from kvdemo.attention.fused import FusedAttention
from kvdemo.cache.allocator import Memory
from kvdemo.cache.encoding import Encoding
from kvdemo.cache.entries import KV
from kvdemo.cache.group import CacheGroup
from kvdemo.cache.layout import Layout
from kvdemo.cache.shared_prefix import Prefix, PrefixGroup
from kvdemo.models.native import linear
from kvdemo.models.native.pointwise import Gate, RMSNorm
from kvdemo.schema.spec import LayerGroup, LayerSpec

compiled = pytest.mark.skipif(not kernels.allowed("numba"), reason="the compiled kernels are for x86")
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@compiled
@given(st.integers(0, 40) | st.just(300), st.integers(1, 300), st.integers(1, 200), st.booleans(), st.booleans())
def test_products_of_any_shape(rows, depth, count, half, biased):
    torch.manual_seed(rows)
    weight, x, bias = torch.randn(count, depth).half().float(), torch.randn(depth, rows).T, torch.randn(count)
    product = linear.KERNELS["numba"](
        weight, bias if biased else None, torch.float16 if half else torch.float32
    ).product
    expected = F.linear(x.double(), weight.double()) + biased * bias
    torch.testing.assert_close(product(x), expected.float(), atol=1e-4, rtol=0)
    assert torch.equal(product(x[-1:]), product(x)[-1:])  # a row's result does not depend on its company


@compiled
@given(st.integers(0, 20) | st.just(700), st.integers(1, 300), st.sampled_from([0, 1e-4, 1, 200]), st.booleans())
def test_a_norm_or_gate_before_a_product_of_any_shape(rows, depth, size, gated):
    torch.manual_seed(depth)
    module, gain = torch.nn.Linear(depth, 70).requires_grad_(False), torch.randn(depth)
    x = size * torch.randn(rows, 2 * depth if gated else depth)
    ready = F.silu(x[:, :depth]) * x[:, depth:] if gated else F.rms_norm(x, (depth,), gain, 1e-6)
    fused = linear.Linear([module], CPU, Gate(F.silu) if gated else RMSNorm(gain, 1e-6))
    assert fused._unfused is None
    torch.testing.assert_close(fused(x), module(ready), atol=1e-5 * max(1, gated * size**2), rtol=1e-5)
    assert torch.equal(fused(x[-1:]), fused(x)[-1:])


def caches(layers, n, rows, seed):
    """A full cache of several rows and a lane with ragged heads and biases, with room for three steps."""
    torch.manual_seed(seed)
    prefix = Prefix.empty(layers, n, torch.float32, Memory(CPU))
    prefix.keys.normal_(), prefix.values.normal_()
    shape = prefix.keys.shape[:3]
    held, bias = torch.rand(shape) < torch.rand(*shape[:2], 1), torch.randn(shape)
    layout = Layout(held.sum(2) + 3, n + 3, held.sum(2), n)
    lane = CacheGroup(layers, Encoding(biased=True), layout, torch.float32, Memory(CPU))
    for index in range(2):
        lane.load(index, held[index], KV(prefix.keys[index], prefix.values[index], bias[index]))
    return [(PrefixGroup(prefix, rows, 3, Memory(CPU)), rows), (lane, 1)]


@compiled
@given(st.integers(0, 70), st.integers(1, 4), st.integers(1, 9), st.sampled_from([8, 24]), st.integers(0, 99))
def test_attention_of_any_shape(n, rows, group, dim, seed):
    spec = LayerSpec(2, group, dim, dim, window=20 if seed % 3 else None, slopes=(0.5, 0.1) if group == 1 else None)
    layers, results = LayerGroup(spec, (0, 1), (0.3, 0.2)), {True: [], False: []}
    for fusing, found in results.items():
        for cache, own_rows in caches(layers, n, rows, seed):
            buffers = Buffers.new(layers, own_rows, 1, torch.float32, CPU)
            attention = bind(cache, buffers, record=True)
            assert fused.serves(attention)
            attender = FusedAttention([attention]) if fusing else attention
            for position in range(n, n + 3):
                buffers.projected.normal_()
                buffers.views()[0].mul_(30 if seed % 2 else 1)
                attention.begin(torch.tensor([position]))
                for layer in range(2):
                    attender.attend(layer)
                    found += [buffers.out.clone(), cache.latest[layer].clone()]
    torch.testing.assert_close(results[True], results[False], atol=1e-4, rtol=0)


@compiled
def test_decoding_is_fused_except_for_quantised_lanes(tiny, monkeypatch):
    model, sizes, build = tiny(), set(), FusedAttention.__init__
    monkeypatch.setattr(FusedAttention, "__init__", lambda self, parts: sizes.add(len(parts)) or build(self, parts))
    report = kvdemo.run(REQUEST, model)
    assert sizes == {len(REQUEST["lanes"]) - 2}
    monkeypatch.setenv("KVDEMO_KERNELS", "plain")
    sizes.clear()
    same(report, kvdemo.run(REQUEST, model))
    assert not sizes


@compiled
@pytest.mark.slow
def test_the_kernels_for_processors_without_avx_512(tmp_path):
    older = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "of_any_shape"]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | older, capture_output=True, text=True)
    assert "3 passed" in result.stdout, result.stdout


def test_every_kernel_gives_the_same_result(folder, tmp_path, monkeypatch):
    oracle.stock(folder()).bfloat16().save_pretrained(tmp_path)
    request, reports = {"context_ids": ids(30), "max_new_tokens": 6}, {}
    for kernel in dict.fromkeys(["plain", *(choice[0] for choice in linear.CHOICES if linear.works(*choice))]):
        monkeypatch.setenv("KVDEMO_KERNELS", kernel)
        reports[kernel] = kvdemo.run(request, kvdemo.load_model(tmp_path, "cpu"))
        assert reports[kernel].timing["kernel"] == kernel
        assert reports[kernel].lanes[0].logprobs == pytest.approx(reports["plain"].lanes[0].logprobs, abs=1e-4)


def test_weights_that_need_float32_are_never_halved():
    module = torch.nn.Linear(8, 8)
    assert linear.Linear([module], CPU).nbytes == module.weight.nbytes


def test_without_numba_or_torchs_private_kernels_the_result_is_the_same(folder, tiny, monkeypatch, caplog):
    def missing(*given):
        raise AttributeError("no such operator")

    expected = kvdemo.run(REQUEST, tiny())
    monkeypatch.setenv("KVDEMO_KERNELS", "numba,fbgemm,onednn")
    monkeypatch.setitem(sys.modules, "kvdemo.kernels.product", None)
    monkeypatch.setattr(kernels, "_compile", kernels._compile.__wrapped__)
    monkeypatch.setattr(linear, "KERNELS", linear.KERNELS | {"fbgemm": missing, "onednn": missing})
    monkeypatch.setattr(linear, "works", linear.works.__wrapped__)
    report = kvdemo.run(REQUEST, kvdemo.load_model(folder(), "cpu"))
    assert report.timing["kernel"] == "plain" and "torch does their work" in caplog.text
    same(report, expected)
