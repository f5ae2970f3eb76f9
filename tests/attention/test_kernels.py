"""The packed and compiled CPU kernels against plain torch."""

import sys
from dataclasses import replace

import oracle
import pytest
import torch
import torch.nn.functional as F
from cases import REQUEST
from hypothesis import given
from hypothesis import strategies as st
from oracle import ids, same

import kvdemo
from kvdemo import kernels
from kvdemo.attention import fused
from kvdemo.attention.buffers import Buffers
from kvdemo.attention.cached import bind
from kvdemo.attention.fused import FusedAttention
from kvdemo.cache.encoding import MIXED_BITS, Encoding
from kvdemo.cache.entries import KV
from kvdemo.cache.formats.ggml import Q8Blocks
from kvdemo.cache.formats.mixed_bits import KEYS, VALUES, Grid
from kvdemo.cache.group import CacheGroup
from kvdemo.cache.layout import Layout
from kvdemo.cache.memory import Memory
from kvdemo.cache.shared_prefix import Prefix, PrefixGroup
from kvdemo.models.native import linear
from kvdemo.models.native.pointwise import Gate, RMSNorm, apply_rope_compiled
from kvdemo.models.rope import apply_rope
from kvdemo.schema.spec import LayerGroup, LayerSpec
from kvdemo.schema.storage import Storage

CPU = torch.device("cpu")
STORED = torch.float32, torch.float16, torch.bfloat16, torch.int8
STEPS = 4
# Each with a head's width.
ENCODINGS = {
    "q8_0": (64, Encoding.of(Storage("q8_0", "q8_0"))),
    "q4_0": (64, Encoding.of(Storage("q4_0", "q4_0"))),
    "q4_0, not rotated": (96, Encoding.of(Storage("q4_0", "q4_0"))),
    "q8_0 keys": (32, Encoding.of(Storage("q8_0", "f16"))),
    "q4_0 values": (128, Encoding.of(Storage("f16", "q4_0"))),
    "kivi": (64, Encoding.of(Storage("kivi", "kivi", 4))),
    "kivi, 96 wide": (96, Encoding.of(Storage("kivi", "kivi", 4))),
    "kivi, 2 bits, rotated": (64, Encoding.of(Storage("kivi", "kivi", 2, rotate=True))),
    "kivi, 8 bits": (32, Encoding.of(Storage("kivi", "kivi", 8))),
    "fp8": (96, Encoding.of(Storage("fp8", "fp8"))),
    "turboquant": (64, Encoding.of(Storage("turboquant", "turboquant", 4))),
    **{f"turboquant, {bits}": (128, Encoding.of(Storage("turboquant", "turboquant", bits))) for bits in (1, 2, 3)},
    "mixed bits": (64, MIXED_BITS),
    "mixed bits, 96 wide": (96, Encoding(*(replace(own, rotation=None) for own in (KEYS, VALUES)))),
    "mixed bits, 192 wide": (192, MIXED_BITS),
}


@pytest.fixture(autouse=True)
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.mark.kernels
@given(
    st.integers(0, 40) | st.just(300), st.integers(1, 300), st.integers(1, 200), st.sampled_from(STORED), st.booleans()
)
def test_products_of_any_shape(rows, depth, count, stored, biased):
    torch.manual_seed(rows)
    dtype = torch.bfloat16 if stored == torch.bfloat16 else torch.float32
    weight, x, bias = (
        torch.randn(count, depth).half().to(dtype),
        torch.randn(depth, rows).T.to(dtype),
        torch.randn(count),
    )
    product, unpack = linear._numba(weight, bias if biased else None, stored)
    assert torch.equal(unpack(), Q8Blocks().round_trip(weight) if stored == torch.int8 else weight)
    expected = F.linear(x.double(), unpack().double()) + biased * bias
    torch.testing.assert_close(product(x).double(), expected, atol=1e-4, rtol=2**-8 * (dtype == torch.bfloat16))
    residual = torch.randn(count, rows).T.to(dtype)
    torch.testing.assert_close(
        product(x, residual).double(), expected + residual, atol=1e-4, rtol=2**-8 * (dtype == torch.bfloat16)
    )
    assert torch.equal(product(x[-1:]), product(x)[-1:])  # a row's result does not depend on its company


@pytest.mark.kernels
def test_a_row_times_an_unpacked_matrix_is_the_same_among_any_number_of_rows():
    torch.manual_seed(0)
    weight, x = torch.randn(4096, 576).bfloat16(), torch.randn(64, 576).bfloat16()
    product, _ = linear._numba(weight, torch.randn(4096), torch.bfloat16, unpacked=True)
    alone = torch.cat([product(row) for row in x.split(1)])
    for rows in range(2, 20):
        assert torch.equal(torch.cat([product(part) for part in x.split(rows)]), alone)


@pytest.mark.kernels
@given(st.integers(0, 40) | st.just(300), st.sampled_from([16, 48, 576, 2064]), st.integers(1, 200))
def test_products_with_an_unpacked_matrix_of_any_shape(rows, depth, count):
    torch.manual_seed(rows)
    weight, x, residual = (torch.randn(shape).bfloat16() for shape in ((count, depth), (rows, depth), (rows, count)))
    product, held = linear._numba(weight, bias := torch.randn(count), torch.bfloat16, unpacked=True)
    assert torch.equal(held(), weight) and held().is_contiguous()
    expected = F.linear(x.double(), weight.double(), bias.double())
    torch.testing.assert_close(product(x).double(), expected, atol=1e-4, rtol=2**-8)
    torch.testing.assert_close(product(x, residual).double(), expected + residual, atol=1e-4, rtol=2**-8)
    assert torch.equal(product(x[-1:]), product(x)[-1:])


@pytest.mark.kernels
def test_with_instructions_for_bfloat16_torch_multiplies_by_the_only_copy_of_each_matrix(folder, monkeypatch):
    request = {"context_ids": ids(1100), "forced_ids": ids(4, 1), "lanes": [{"strategy": "full"}]}
    packed = kvdemo.load_model(folder("llama-64"), "cpu", "bfloat16")
    monkeypatch.setattr(kernels, "multiplies_bfloat16", lambda: True)
    model, multiplied, torch_linear = kvdemo.load_model(folder("llama-64"), "cpu", "bfloat16"), [], F.linear

    def watched(x, weight, bias):
        multiplied.append(weight)  # which keeps a copy alive, so that no other could get its address
        return torch_linear(x, weight, bias)

    held = [one.weight() for one in model.decoder._linears]
    monkeypatch.setattr(F, "linear", watched)
    ours = kvdemo.run(request, model).lanes[0].logprobs
    assert len(multiplied) > len(held)
    assert {weight.data_ptr() for weight in multiplied} <= {weight.data_ptr() for weight in held}
    assert all(weight.is_contiguous() for weight in multiplied) and model.weight_bytes == packed.weight_bytes
    assert ours == pytest.approx(kvdemo.run(request, packed).lanes[0].logprobs, abs=0.1)


@pytest.mark.kernels
@pytest.mark.parametrize("threads", [1, 2, 3, 5, 8])
def test_threads_with_unequal_shares_cover_a_whole_product_of_any_shape(threads):
    torch.set_num_threads(threads)
    torch.manual_seed(threads)
    for count in (70, 150, 330):
        weight = torch.randn(count, 8)
        product = linear._numba(weight, None, torch.float32).matmul
        for rows in range(20, 700, 17):
            x = torch.randn(rows, 8)
            torch.testing.assert_close(product(x), F.linear(x, weight), atol=1e-4, rtol=0)


@pytest.mark.kernels
@pytest.mark.parametrize("instructions", [False, True])
@pytest.mark.parametrize("gated", [False, True])
def test_bfloat16_products_with_and_without_instructions_for_them(gated, instructions, monkeypatch):
    monkeypatch.setattr(kernels, "multiplies_bfloat16", lambda: instructions)
    torch.manual_seed(0)
    module, gain = torch.nn.Linear(96, 70).requires_grad_(False).bfloat16(), torch.randn(96).bfloat16()
    product = linear.Linear([module], CPU, Gate(F.silu) if gated else RMSNorm(gain, 1e-6))
    for rows in (1, linear.MANY_ROWS, 200):
        x = torch.randn(rows, 192 if gated else 96).bfloat16()
        wide = x.float()
        ready = F.silu(wide[:, :96]) * wide[:, 96:] if gated else F.rms_norm(wide, (96,), gain.float(), 1e-6)
        expected = F.linear(ready, module.weight.float(), module.bias.float())
        torch.testing.assert_close(product(x), expected.bfloat16(), atol=0.02, rtol=0.01)


@pytest.mark.kernels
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


@pytest.mark.kernels
@given(st.integers(1, 5), st.integers(1, 40), st.integers(0, 9), st.sampled_from([torch.float32, torch.bfloat16]))
def test_rotary_positions_of_any_shape(rows, half, unturned, dtype):
    torch.manual_seed(half)
    x, (cos, sin) = torch.randn(rows, 5, 2 * half + unturned).to(dtype), torch.randn(2, rows, 1, 2 * half).to(dtype)
    expected = x.to(torch.float32, copy=True)
    apply_rope(expected[:, :4], cos.float(), sin.float())
    apply_rope_compiled(x.flatten(1), 4, x.shape[2], cos, sin)
    torch.testing.assert_close(x, expected.to(dtype))


def caches(layers, n, rows, encoding, dtype):
    """A full cache of several rows and a lane with ragged heads and biases, with room for STEPS."""
    prefix = Prefix.empty(layers, n, dtype, Memory(CPU))
    prefix.keys.normal_(), prefix.values.normal_()
    shape = prefix.keys.shape[:3]
    held, bias, bits = torch.rand(shape) < torch.rand(*shape[:2], 1), torch.randn(shape), torch.randint(2, 9, shape)
    layout = Layout(
        held.sum(2) + STEPS, n + STEPS, held.sum(2), n, n, int(bits[held].sum()) + encoding.fresh_planes(4 * STEPS)
    )
    lane = CacheGroup(layers, replace(encoding, biased=True), layout, dtype, Memory(CPU))
    for index in range(2):
        centres = torch.randn(shape[1], layers.spec.key_width).half().float()
        grids = tuple(Grid(bits[index], 4 / 2.0 ** bits[index], own) for own in (centres, 0 * centres))
        lane.load(index, held[index], KV(prefix.keys[index], prefix.values[index], bias[index], grids * bool(n)))
    return [(PrefixGroup(prefix, rows, STEPS, Memory(CPU)), rows), (lane, 1)]


def steps_in_both_ways(n, rows, group, dim, seed, encoding=None, dtype=torch.float32, record=True):
    """Every output, attention and stored tensor, from the kernel and from torch."""
    spec = LayerSpec(2, group, dim, dim, window=20 if seed % 3 else None, slopes=(0.5, 0.1) if group == 1 else None)
    layers, results = LayerGroup(spec, (0, 1), (0.3, 0.2)), {True: [], False: []}
    for fusing, found in results.items():
        torch.manual_seed(seed)
        for cache, own_rows in caches(layers, n, rows, encoding or Encoding(), dtype):
            buffers = Buffers.new(layers, own_rows, 1, dtype, CPU)
            attention = bind(cache, buffers, record)
            assert fused.serves(attention)
            attender = FusedAttention([attention]) if fusing else attention
            for position in range(n, n + STEPS):
                # Few digits, so that a rotation's sums are exact and no code hangs on their order.
                buffers.projected.normal_().mul_(64).round_().div_(64).add_(0.0)  # 0 and -0 are one number
                buffers.views()[0].mul_(32 if seed % 2 else 1)
                attention.begin(torch.tensor([position]))
                for layer in range(2):
                    attender.attend(layer)
                    found += [buffers.out.clone(), *[cache.latest[layer].clone()] * record]
                if isinstance(cache, CacheGroup):
                    cache.commit()
                    if seed % 5 == 0:
                        cache.evict(torch.rand(cache.positions.shape), torch.full((2, 1), 9))
                    for name, tensor in (item for store in cache.stores for item in store.tensors.items()):
                        found.append((tensor[:-1] if name == "codes" else tensor).clone())  # the last row is spare
    return results[True], results[False]


@pytest.mark.kernels
@given(st.integers(0, 70), st.integers(1, 4), st.integers(1, 9), st.sampled_from([8, 24]), st.integers(0, 99))
def test_attention_of_any_shape(n, rows, group, dim, seed):
    torch.testing.assert_close(*steps_in_both_ways(n, rows, group, dim, seed), atol=1e-4, rtol=0)


@pytest.mark.kernels
@pytest.mark.parametrize("name", ENCODINGS)
@pytest.mark.parametrize(("n", "group", "seed"), [(0, 1, 3), (30, 3, 1), (63, 7, 15), (94, 2, 6), (200, 5, 10)])
def test_quantised_attention_of_any_shape(name, n, group, seed):
    dim, encoding = ENCODINGS[name]
    torch.testing.assert_close(*steps_in_both_ways(n, 1, group, dim, seed, encoding), atol=3e-4, rtol=0)


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["q8_0", "q4_0", "fp8", "turboquant", "kivi", "kivi, 2 bits, rotated", "mixed bits"])
@pytest.mark.parametrize(("n", "group", "seed"), [(63, 7, 15), (94, 1, 6), (200, 3, 10), (400, 2, 1)])
def test_heads_in_pieces_of_any_shape(name, n, group, seed, monkeypatch):
    """With a window, most pieces see nothing. With ragged heads, some have no slots."""
    monkeypatch.setattr(fused, "PIECE", 16)
    made, split = [], FusedAttention._in_pieces
    monkeypatch.setattr(FusedAttention, "_in_pieces", lambda *given: made.append(split(*given)) or made[-1])
    dim, encoding = ENCODINGS[name]
    torch.testing.assert_close(*steps_in_both_ways(n, 1, group, dim, seed, encoding, record=False), atol=3e-4, rtol=0)
    assert made[0]["pieces"].min() > 1


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["plain", "q4_0", "kivi", "mixed bits"])
def test_bfloat16_attention_of_any_shape(name):
    dim, encoding = ENCODINGS.get(name, (24, None))
    torch.testing.assert_close(*steps_in_both_ways(62, 3, 3, dim, 6, encoding, torch.bfloat16), atol=0.05, rtol=0.02)


@pytest.mark.kernels
def test_which_lanes_the_steps_kernel_serves(tiny, monkeypatch):
    served = ("full", "h2o", "adakv", "attention_matching", "q8_0", "q4_0", "kivi", "auto")
    lanes = [{"strategy": name} for name in (*served, "fp8", "turboquant", "think_keys")]
    sizes, build = set(), FusedAttention.__init__
    monkeypatch.setattr(FusedAttention, "__init__", lambda self, parts: sizes.add(len(parts)) or build(self, parts))
    for own in (lanes[:8], [*lanes[:5], *lanes[8:]]):
        kvdemo.run({"context_ids": ids(80), "lanes": own, "max_new_tokens": 2, "ignore_eos": True}, tiny("llama-wide"))
    assert sizes == {8, 7}


@pytest.mark.kernels
def test_fused_lanes_equal_those_in_torch(tiny, monkeypatch):
    report = kvdemo.run(REQUEST, tiny())
    monkeypatch.setenv("KVDEMO_KERNELS", "plain")
    monkeypatch.delattr(FusedAttention, "attend")
    same(report, kvdemo.run(REQUEST, tiny()))


@pytest.mark.kernels
def test_every_kernel_gives_the_same_result(folder, tmp_path, monkeypatch):
    oracle.stock(folder()).bfloat16().save_pretrained(tmp_path)
    request, reports = {"context_ids": ids(30), "max_new_tokens": 6}, {}
    for kernel in ("plain", "numba"):
        monkeypatch.setenv("KVDEMO_KERNELS", kernel)
        reports[kernel] = kvdemo.run(request, kvdemo.load_model(tmp_path, "cpu"))
        assert reports[kernel].timing["kernel"] == kernel
        assert reports[kernel].lanes[0].logprobs == pytest.approx(reports["plain"].lanes[0].logprobs, abs=1e-4)


def test_weights_that_need_float32_are_never_halved():
    module = torch.nn.Linear(8, 8)
    assert linear.Linear([module], CPU).nbytes == module.weight.nbytes


def test_without_numba_the_result_is_the_same(folder, tiny, monkeypatch, caplog):
    expected = kvdemo.run(REQUEST, tiny())
    monkeypatch.setenv("KVDEMO_KERNELS", "numba")
    monkeypatch.setitem(sys.modules, "kvdemo.kernels.matmul", None)
    monkeypatch.setattr(kernels, "_compile", kernels._compile.__wrapped__)
    report = kvdemo.run(REQUEST, kvdemo.load_model(folder(), "cpu"))
    assert report.timing["kernel"] == "plain" and "torch does their work" in caplog.text
    same(report, expected)
