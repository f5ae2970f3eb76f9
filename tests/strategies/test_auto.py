"""`auto`: its probes, its format and its fit, and what it keeps with real weights."""

import dataclasses

import oracle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import ids

import kvdemo
from kvdemo import Lane, Request
from kvdemo.cache.formats import mixed_bits
from kvdemo.calculator.configs import shape_of
from kvdemo.calculator.deployment import scale_lane
from kvdemo.engine.allocation import Allocation
from kvdemo.engine.growth import compress_context
from kvdemo.engine.plan import resolve
from kvdemo.engine.shared_context import SharedContext
from kvdemo.models.hub import read_config
from kvdemo.parts import attention_logits, head_mask
from kvdemo.parts.probes import ONGOING, QUESTION_WORDS, before_questions, make_probes
from kvdemo.steps import finish
from kvdemo.strategies.common import chunk_fit, head_batches


def run(model, lanes, n=200, **changes):
    request = {"context_ids": ids(n), "question_ids": ids(5, 1), "forced_ids": ids(20, 2), "lanes": lanes}
    return kvdemo.run(request | changes, model)


def analysed(model, lane, n=200):
    plan = resolve(model, Request(context_ids=ids(n), question_ids=[5], lanes=[lane]))
    shared = SharedContext(model, plan, [lane])
    context = finish(shared.read())
    return context, finish(shared.reader.probes()), plan.lanes[0]


@given(st.integers(0, 40), st.integers(1, 3000), st.integers(0, 9))
def test_the_probes_quote_all_of_the_context_and_nothing_else(first, length, seed):
    probes, context = make_probes(first, first + length, seed, ONGOING), set(range(first, first + length))
    assert {at for probe in probes for at in probe.quoted} == context >= {at for one in probes for at in one.asked}


@given(st.integers(0, 9000), st.integers(0, 9))
def test_most_of_a_chunks_probes_stand_where_the_questions_will_and_the_rest_where_the_next_chunk_does(unread, seed):
    delays = [probe.delay for probe in make_probes(0, 1024, seed, before_questions(unread))]
    assert sum(unread <= delay <= unread + 256 for delay in delays) >= 0.75 * len(delays)
    assert sum(delay <= 1024 for delay in delays) >= 0.25 * len(delays)


@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt_oss", "gemma2", "qwen3_5", "gpt2"])
@torch.inference_mode()
def test_a_probe_attends_as_it_would_in_stock_transformers(family, tiny, stock, monkeypatch):
    probe, model = dataclasses.replace(make_probes(0, 60, 0, ONGOING)[0], delay=0), tiny(family)
    monkeypatch.setattr("kvdemo.engine.probe_reader.make_probes", lambda *_: [probe, probe])
    _, probed, _ = analysed(model, Lane("auto", size=0.5), 60)
    closing = resolve(model, Request(context_ids=[5], question_ids=[5])).prompt.closing
    lead, mark = (model.tokenizer.encode(text) for text in (f"\n{QUESTION_WORDS[probe.lead]}", "?"))
    asked, quoted = ([ids(60)[at] for at in places] for places in (probe.asked, probe.quoted))
    tokens = ids(60) + lead + asked + mark + closing + quoted
    attention = stock(family)(torch.tensor([tokens]), output_attentions=True).attentions
    for ours, theirs, spec in zip(probed, filter(torch.is_tensor, attention), model.spec.layers, strict=True):
        squares = theirs[0, :, 60:, spec.first_visible(60) : 60].square().sum(1).unflatten(0, (spec.kv_heads, -1))
        torch.testing.assert_close(ours.squares, 2 * squares.sum(1), atol=2e-3, rtol=0.02)


@settings(max_examples=40)
@given(st.integers(1, 130), st.integers(0, 999))
def test_planes_give_back_every_code(width, seed):
    generator = torch.Generator().manual_seed(seed)
    bits = torch.randint(2, 9, (9,), generator=generator)
    codes = (torch.rand((9, width), generator=generator) * 2 ** bits[:, None]).to(torch.uint8)
    planes = mixed_bits.all_planes(codes)
    assert not planes[torch.arange(8) >= bits[:, None]].any() and planes.shape[2] == -(-width // 8)
    assert torch.equal(mixed_bits.from_planes(planes, width), codes)


@pytest.mark.parametrize("family", ["llama-wide", "gemma4"])
@torch.inference_mode()
def test_the_cache_holds_exactly_what_was_fitted_in_the_bytes_that_it_states(family, tiny):
    model = tiny(family)
    context, _, lane = analysed(model, Lane("auto", size=0.15))
    allocation = Allocation(model.spec, context, lane.recipe, lane.target)
    cache = finish(compress_context(model.decoder, context, lane)).cache
    assert cache.held_bytes == pytest.approx(allocation.size() * model.spec.cache_bytes(200, 2))
    assert 0 < cache.nbytes - cache.held_bytes - 2 * int(allocation.counts.sum()) < 100  # a bias takes 32 bits here
    rewriter = finish(context.rewriters[lane.recipe.rewrite].for_mask(allocation.keep(), allocation.bits()))
    for layer, spec in enumerate(model.spec.layers):
        own, (number, index) = (
            (layer, slice(spec.kv_heads), slice(spec.first_visible(200), None)),
            model.spec.places[layer],
        )
        keep, group = allocation.keep()[own], cache.groups[number]
        fitted = finish(rewriter.entries(layer, keep, allocation.bits()[own]))
        group.expect(1)
        for store, vectors in zip(group.stores, (fitted.keys, fitted.values), strict=True):
            read = torch.cat([span.flatten(0, 1) for span in store.read(index)])
            torch.testing.assert_close(read, vectors[keep], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt_oss"])
def test_later_tokens_stay_through_growth_windows_and_a_change_of_size(family, tiny, monkeypatch):
    changes = {"forced_ids": ids(40, 2), "drift": False}
    [whole] = run(tiny(family), [Lane("auto", size=0.4)], **changes).lanes
    monkeypatch.setattr("kvdemo.engine.sequences.GROWTH", 7)
    [grown] = run(tiny(family), [Lane("auto", size=0.4)], **changes).lanes
    [moved] = run(tiny(family), [Lane("auto", size=0.6)], **changes, ratio_changes=[{"step": 0, "ratio": 0.6}]).lanes
    there_and_back = [{"step": 3, "ratio": 0.2}, {"step": 4, "ratio": 0.6}]
    [back] = run(tiny(family), [Lane("auto", size=0.4)], **changes, ratio_changes=there_and_back).lanes
    assert grown.logprobs == pytest.approx(whole.logprobs, abs=1e-3) == moved.logprobs
    assert (back.final_kept, back.held_bytes) == (whole.final_kept, whole.held_bytes)
    assert back.logprobs[3] != whole.logprobs[3] and back.logprobs[-5:] == pytest.approx(whole.logprobs[-5:], abs=0.3)


def test_a_ratio_is_of_the_memory_and_the_report_says_what_was_chosen(tiny):
    report = run(tiny("llama-wide"), [Lane("auto"), Lane("auto", 0.75), Lane("auto", size=1)])
    for lane, size in zip(report.lanes[:2], (1 / 16, 0.25), strict=True):
        assert 0.99 * size < lane.size <= size and lane.details["kept_share"] == pytest.approx(1 - lane.achieved_ratio)
        assert f"{lane.details['mean_bits']:.1f} on average" in lane.details["choice"]
    small, medium, large = report.lanes
    assert large.achieved_ratio == 0 and "in 8 bits" in large.details["choice"]
    assert large.drift < medium.drift < small.drift and large.drift < 0.01
    computed = scale_lane(Lane("auto"), shape_of(read_config(tiny("llama-wide").name)), 200, 1)
    assert computed.budget.ratio == pytest.approx(small.achieved_ratio, abs=0.02)


@pytest.mark.parametrize("probes", [28, 4])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
@torch.inference_mode()
def test_the_fit_brings_the_probes_outputs_closer_than_dropping_does(family, probes, tiny, monkeypatch):
    monkeypatch.setattr("kvdemo.engine.probe_reader.CHUNK_PROBES", probes)
    model = tiny(family)
    context, probed, lane = analysed(model, Lane("auto", 0.8, options={"keys": "f16"}))
    spec, full, found = model.spec.layers[1], context.layers[1], probed[1]
    keep = Allocation(model.spec, context, lane.recipe, lane.target).keep()[1, :, spec.first_visible(200) :]
    fitted = finish(context.rewriters[lane.recipe.rewrite].entries(1, keep))
    positions = torch.arange(200)[-keep.shape[1] :]

    def weights(entries):
        logits = attention_logits(found.queries.float(), entries.keys.mT, spec.scale, spec.softcap)
        logits += head_mask(spec, 0, found.positions, positions) - found.normalisers[..., None]
        return (logits if entries.bias is None else logits + entries.bias[:, None]).exp()

    targets = found.outputs.float()
    rest, rest_share = targets - weights(full) @ full.values, 1 - weights(full).sum(2, keepdim=True)

    def error(entries):
        kept = weights(entries) * keep[:, None]
        return ((rest + kept @ entries.values) / (rest_share + kept.sum(2, keepdim=True)) - targets).square().mean()

    assert len(found.chunks) == (1 if probes == 28 else 3) and error(fitted) < 0.5 * error(full)


@torch.inference_mode()
def test_a_heads_fit_does_not_depend_on_its_batch(tiny, monkeypatch):
    context, _, lane = analysed(tiny(), Lane("auto", 0.8, options={"keys": "f16"}))
    keep, rewriter = (
        Allocation(tiny().spec, context, lane.recipe, lane.target).keep(),
        context.rewriters[lane.recipe.rewrite],
    )
    monkeypatch.setattr(head_batches, "CPU_FILL", 0)
    together = finish(finish(rewriter.for_mask(keep, None)).entries(1, keep[1]))
    monkeypatch.setitem(chunk_fit.WEIGHTS, "cpu", 1)
    alone = finish(rewriter.entries(1, keep[1]))
    for name in ("keys", "values", "bias"):
        torch.testing.assert_close(getattr(together, name)[keep[1]], getattr(alone, name)[keep[1]], atol=5e-3, rtol=0)


def test_the_cache_is_the_same_whatever_the_question_and_can_be_previewed(tiny):
    request = {"context_ids": ids(150), "question_ids": ids(3), "max_new_tokens": 2, "lanes": [Lane("auto", 0.5)]}
    events, _, _ = oracle.traced(tiny(), request)
    preview = next(event for event in events if hasattr(event, "lanes")).lanes[0].preview
    [lane] = kvdemo.run(request | {"question_ids": ids(9, 4), "lanes": [Lane("auto", size=0.2)]}, tiny()).lanes
    assert (oracle.as_mask(lane.kept, 150).numpy() == (preview.rank < preview.counts[80][..., None])).all()
    assert lane.size == preview.sizes[80]


def test_it_compresses_a_picture_and_refuses_latent_attention(tiny, picture):
    request = {"image": picture, "question": "What is it?", "lanes": [Lane("auto", size=0.4)], "max_new_tokens": 2}
    for family in ("llava", "qwen2_5_vl"):
        assert 0.35 < kvdemo.run(request, tiny(family)).lanes[0].size <= 0.4
    with pytest.raises(kvdemo.RequestError, match="latent attention"):
        run(tiny("deepseek_v3"), [Lane("auto")])


@torch.inference_mode()
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_it_and_the_formats_run_in_a_batchers_fixed_memory(dtype, folder):
    model, changes = kvdemo.load_model(folder("llama-wide"), "cpu", dtype), [{"step": 2, "ratio": 0}]
    lanes = [Lane("auto", 0.8), Lane("q4_0"), Lane("turboquant")]
    request = {"context_ids": ids(90), "lanes": lanes, "forced_ids": ids(5), "ratio_changes": changes}
    batcher = kvdemo.Batcher(model)
    batcher.submit(request)
    [(_, report)] = batcher.results()
    oracle.same(report, kvdemo.run(request, model))
