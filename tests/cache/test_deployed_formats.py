"""q8_0, q4_0, fp8 and TurboQuant against their own definitions, and in lanes against transformers."""

import sys

import gguf
import numpy as np
import oracle
import pytest
import torch
import transformers as hf
from cases import FORMAT_NAMES
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import ids
from transformers.masking_utils import eager_mask

import kvdemo
from kvdemo import Lane
from kvdemo.cache.encoding import Encoding
from kvdemo.cache.formats.fp8 import E4M3
from kvdemo.cache.formats.ggml import Q4Blocks, Q8Blocks
from kvdemo.schema.storage import Storage

GGUF = {"q8_0": (Q8Blocks(), gguf.GGMLQuantizationType.Q8_0), "q4_0": (Q4Blocks(), gguf.GGMLQuantizationType.Q4_0)}


def encoding(name, bits=None, rotate=None):
    return Encoding.of(Storage(name, name, bits, rotate, frozenset([name] * bool(bits))))


def run(model, lanes, n=100, **changes):
    request = {"context_ids": ids(n), "question_ids": ids(5, 1), "forced_ids": ids(12, 2), "lanes": lanes}
    return kvdemo.run(request | changes, model)


@pytest.mark.parametrize("name", GGUF)
@settings(max_examples=30)
@given(st.integers(0, 2**32 - 1), st.sampled_from([32, 64, 160]), st.integers(-24, 12), st.booleans())
def test_the_blocks_are_bit_for_bit_those_of_gguf(name, seed, width, exponent, with_ties):
    vectors = np.random.default_rng(seed).standard_normal((300, width), np.float32) * 40
    if with_ties:  # halves of a step, and extremes of both signs
        vectors = (2 * vectors).round().clip(-254, 254) / 2
        vectors[:, 3::32], vectors[:, 9::32] = -127, 127
    vectors *= np.float32(2.0**exponent)
    vectors[0] = 0
    ours, kind = GGUF[name]
    theirs, codes = gguf.quantize(vectors, kind), ours.encode(torch.from_numpy(vectors))
    assert np.array_equal(codes.numpy(), theirs)
    assert np.array_equal(ours.decode(codes, width).numpy(), gguf.dequantize(theirs, kind))


def test_fp8_is_torchs_type_and_saturates():
    vectors = torch.randn(500, 64, generator=torch.Generator().manual_seed(0)) * torch.logspace(-4, 2, 64)
    assert torch.equal(E4M3().round_trip(vectors), vectors.to(torch.float8_e4m3fn).float())
    assert E4M3().round_trip(torch.tensor([[1e4, -500.0]])).tolist() == [[448, -448]]


@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize(("bits", "error"), [(1, 0.36), (2, 0.117), (3, 0.034), (4, 0.0094)])
def test_turboquant_has_its_codebooks_error_on_any_unit_vectors(bits, error, width):
    random = torch.randn(4000, width, generator=torch.Generator().manual_seed(0))
    format = encoding("turboquant", bits).keys
    for units, within in ((random / random.norm(dim=1, keepdim=True), 0.04), (torch.eye(width), 0.1)):
        assert (format.round_trip(7 * units) / 7 - units).square().sum(1).mean() == pytest.approx(error, rel=within)
    assert format.encode(random).shape == (4000, 2 + width * bits // 8)


@pytest.mark.parametrize(("width", "keys", "values"), [(64, 64, 64), (128, 128, 64), (192, 64, 64), (96, 1, 1)])
def test_llama_cpp_rotates_keys_whole_and_values_by_64_and_other_widths_not_at_all(width, keys, values):
    both = encoding("q4_0")
    for format, block in ((both.keys, keys), (both.values, values)):
        signs = [[(-1) ** (row & column).bit_count() for column in range(block)] for row in range(block)]
        expected = torch.block_diag(*[torch.tensor(signs) / block**0.5] * (width // block))
        torch.testing.assert_close(format.rotated(torch.eye(width)), expected)


def quantising_stock(model, tokens, formats, first):
    """Log-probabilities, when the tokens from `first` on attend to quantised entries and earlier ones do not."""

    def attention(module, query, key, value, attention_mask, **options):
        eager = sys.modules[type(module).__module__].eager_attention_forward
        stored = formats.keys.round_trip(key), formats.values.round_trip(value)
        plain, quantised = (eager(module, query, *kv, attention_mask, **options)[0] for kv in ((key, value), stored))
        return torch.cat([plain[:, :first], quantised[:, first:]], 1), None

    hf.AttentionInterface.register("quantising", attention)
    hf.AttentionMaskInterface.register("quantising", eager_mask)
    model.config._attn_implementation = "quantising"
    try:
        with torch.no_grad():
            return model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)
    finally:
        model.config._attn_implementation = "eager"


@pytest.mark.parametrize("family", ["llama-wide", "gemma3", "lfm2"])
@pytest.mark.parametrize(("name", "bits"), [("q4_0", None), ("fp8", None), ("turboquant", 3)])
def test_a_lane_quantises_while_it_reads_unless_told_otherwise(name, bits, family, tiny, stock, same_codes):
    options = {"bits": bits} if bits else {}
    lanes = [Lane(name, options=options), Lane(name, options=options | {"while_reading": False})]
    report = run(tiny(family), lanes, 20)
    for lane, first in zip(report.lanes, (0, 20), strict=True):
        expected = quantising_stock(stock(family), oracle.fed(report, lane), encoding(name, bits), first)
        assert lane.logprobs == pytest.approx(oracle.chosen(expected, lane), abs=2e-4)
    assert report.lanes[0].logprobs != pytest.approx(report.lanes[1].logprobs, abs=4e-3)


@pytest.mark.parametrize(
    ("lane", "entry_bytes"),
    [
        (Lane("q8_0"), 136),
        (Lane("q4_0"), 72),
        (Lane("fp8"), 128),
        (Lane("turboquant", options={"bits": 3}), 52),
        (Lane("full", options={"keys": "q8_0", "values": "q4_0"}), 104),
        (Lane("snapkv", 0.5, options={"keys": "fp8", "values": "turboquant", "bits": 1}), 74),
    ],
)
def test_entries_are_really_stored_packed(lane, entry_bytes, tiny):
    [result] = run(tiny("llama-wide"), [lane]).lanes
    kept = 100 * (1 - result.achieved_ratio)
    assert result.size == pytest.approx(kept / 100 * entry_bytes / 256)
    assert result.held_bytes == 6 * (kept + 16) * entry_bytes == result.cache_bytes - entry_bytes  # one spare row


@pytest.mark.parametrize("format", FORMAT_NAMES[1:])
@pytest.mark.parametrize("name", ["h2o", "adakv", "attention_matching", "deep_thinking"])
def test_any_strategy_takes_any_format_and_its_cache_saves(name, format, tiny, tmp_path, same_codes):
    model, options = tiny("llama-wide"), {"keys": format, "values": format, "rotate": True}
    plain, packed = run(model, [Lane(name), Lane(name, options=options)]).lanes
    assert packed.kept == plain.kept and packed.size < 0.75 * plain.size and packed.logprobs != plain.logprobs
    cache = kvdemo.compress(model, ids(100), name, **options)
    cache.save(tmp_path / "cache")
    fresh, loaded = (
        one.ask(ids(5, 1), forced_ids=ids(12, 2)) for one in (cache, kvdemo.load_cache(tmp_path / "cache", model))
    )
    assert fresh == loaded and (loaded.kept, loaded.size) == (packed.kept, packed.size)
    assert loaded.logprobs == pytest.approx(packed.logprobs, abs=2e-4)


@pytest.mark.parametrize("family", ["llama-wide", "deepseek_v3", "qwen3_5"])
def test_compress_skips_the_plain_prefill_and_gives_the_runs_lane(family, tiny):
    stages = set()
    cache = kvdemo.compress(tiny(family), ids(100), "q4_0", notify=lambda stage, _: stages.add(stage))
    [lane] = run(tiny(family), [Lane("q4_0")], drift=False).lanes
    assert cache.ask(ids(5, 1), forced_ids=ids(12, 2)).logprobs == pytest.approx(lane.logprobs, abs=1e-4)
    assert stages == {"Prefill into a quantised cache"}


@pytest.mark.parametrize(
    ("strategy", "options", "message"),
    [
        ("snapkv", {"keys": "q5_1"}, "keys must be one of f16, .*q8_0"),
        ("snapkv", {"bits": 4}, "set keys and values to kivi"),
        ("snapkv", {"keys": "kivi", "bits": 3}, "bits must be one of 2, 4, 8, not 3"),
        ("snapkv", {"keys": "turboquant", "bits": 8}, "bits must be one of 1, 2, 3, 4, not 8"),
        ("snapkv", {"keys": "fp8", "values": "fp8", "bits": 4}, "bits has no effect"),
        ("snapkv", {"rotate": True}, "rotate has no effect"),
    ],
)
def test_formats_and_bits_that_do_not_go_together_are_refused(strategy, options, message):
    with pytest.raises(kvdemo.RequestError, match=message):
        Lane(strategy, options=options)


LLAMA_CPP = "--cache-type-k {} --cache-type-v {}"


@pytest.mark.parametrize(
    ("lane", "family", "flags", "words"),
    [
        (Lane("q4_0"), "llama-wide", LLAMA_CPP.format("q4_0", "q4_0") + " --flash-attn on", "Start llama.cpp"),
        (Lane("full", options={"keys": "q8_0"}), "llama-wide", LLAMA_CPP.format("q8_0", "f16"), "Start llama.cpp"),
        (
            Lane("q8_0", options={"values": "f16", "rotate": False}),
            "llama-wide",
            LLAMA_CPP.format("q8_0", "f16"),
            "ROT_DISABLE=1",
        ),
        (Lane("fp8", options={"while_reading": False}), "llama", "--kv-cache-dtype fp8", "Unlike this lane, vLLM"),
        (Lane("q4_0"), "llama", None, "cannot quantise heads of width 8"),
        (Lane("fp8", options={"values": "q4_0"}), "llama-wide", None, "for_generate"),
        (Lane("turboquant"), "llama-wide", None, "for_generate"),
        (Lane("snapkv", options={"keys": "q8_0", "values": "q8_0"}), "llama-wide", None, "for_generate"),
    ],
)
def test_the_verdict_gives_an_engines_flags_only_for_what_it_can_run(lane, family, flags, words, tiny):
    report = kvdemo.Report.from_dict(run(tiny(family), [Lane("full"), lane], 20).to_dict())
    full, judged = kvdemo.verdict(report).lanes
    assert full.serving is None and judged.serving.flags == flags and words in judged.serving.text


def test_the_verdict_ends_with_how_to_serve_the_best_lane_and_the_best_that_an_engine_runs(tiny):
    lanes = [Lane("full"), Lane("q8_0"), Lane("q4_0"), Lane("knorm", 0.9)]
    report = run(tiny("llama-wide"), lanes, forced_ids=None, max_new_tokens=2, expected="Biscuit")
    for lane in report.lanes:
        lane.text, lane.finish = "It is Biscuit.", "eos"
    _, rest = kvdemo.verdict(report).text.split(" Key norm: ")
    assert "for_generate. q4_0: Start llama.cpp with --cache-type-k q4_0" in rest and "q8_0" not in rest
