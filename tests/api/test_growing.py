"""Caches that grow: long documents, added texts, long answers, and going past a model's limit."""

import oracle
import pytest
import torch
import transformers as hf
from cases import ROLLING, kivi
from oracle import ids

import kvdemo
from kvdemo import Lane
from kvdemo.engine import growth
from kvdemo.models.load import load_model
from kvdemo.parts import Compaction
from kvdemo.steps import finish
from kvdemo.strategies import auto
from kvdemo.strategies.common.chunk_fit import ChunkFit

FIRST, SECOND = "The bins go out on Friday. " * 4, "The spare key is under the third flowerpot. " * 3
FORCED = {"forced_ids": ids(6, 2)}


@pytest.fixture
def small(monkeypatch):
    """Chunks and blocks that a short text fills."""
    monkeypatch.setattr(auto, "Compaction", lambda: Compaction(whole=100, chunk=60, block=24, newest=8))


def test_texts_and_documents_are_joined_by_a_blank_line(tiny, tmp_path):
    (tmp_path / "second.txt").write_bytes(SECOND.encode("utf-16"))
    whole = kvdemo.compress(tiny(), f"{FIRST}\n\n{SECOND.rstrip()}", "knorm")
    assert kvdemo.compress(tiny(), [FIRST, tmp_path / "second.txt"], "knorm").context_ids == whole.context_ids
    assert kvdemo.Request(context=tmp_path / "second.txt").context == SECOND.rstrip()
    with pytest.raises(kvdemo.RequestError, match=r"absent\.pdf"):
        kvdemo.compress(tiny(), tmp_path / "absent.pdf")


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5", "gpt2"])
def test_a_full_cache_that_is_extended_is_that_of_the_whole_text(family, tiny):
    whole, first = (kvdemo.compress(tiny(family), text, "full") for text in ([FIRST, SECOND], FIRST))
    before, longer = first.ask("Where?", **FORCED), first.extend(SECOND)
    assert (longer.context_ids, longer.size, longer.nbytes) == (
        whole.context_ids,
        1,
        pytest.approx(whole.nbytes, abs=99),
    )
    assert longer.ask("Where?", **FORCED).logprobs == pytest.approx(whole.ask("Where?", **FORCED).logprobs, abs=1e-3)
    assert first.ask("Where?", **FORCED) == before


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in (*ROLLING, "auto", "rkv", "decoding", "q4_0")),
        ("h2o", kivi(4)),
        ("auto", {"keys": "q8_0"}),
    ],
)
def test_an_extended_cache_keeps_its_size_and_saves_whole(name, options, tiny, tmp_path):
    cache = kvdemo.compress(tiny("llama-wide"), FIRST * 2, name, 0.75, **options)
    longer = cache.extend(SECOND).extend([FIRST, SECOND])
    assert 0.8 * cache.size < longer.size < cache.size + 0.01 or options.get("bits")
    longer.save(tmp_path / "longer")
    assert kvdemo.load_cache(tmp_path / "longer", cache.model).ask("Where?", **FORCED) == longer.ask("Where?", **FORCED)


@pytest.mark.parametrize("name", ["kvzip", "snapkv", "deep_thinking", "think_keys"])
def test_a_strategy_that_cannot_grow_says_so_by_name(name, tiny):
    cache = kvdemo.compress(tiny(), FIRST, name)
    with pytest.raises(kvdemo.RequestError, match=f"{name} compresses once"):
        cache.extend(SECOND)
    with pytest.raises(kvdemo.RequestError, match=f"{name} cannot hold a chat"):
        cache.chat(memory_mb=5)


@pytest.mark.parametrize("kernels", ["numba", "plain"])
@pytest.mark.parametrize("family", ["llama-wide", "gemma3", "gpt_oss-dense", "gemma2", "qwen3_5", "gpt2"])
def test_chunks_that_lose_nothing_read_as_one_prefill_does(family, kernels, small, tiny, monkeypatch):
    monkeypatch.setenv("KVDEMO_KERNELS", kernels)
    request = {"context_ids": ids(200), "question_ids": ids(3, 1), "forced_ids": ids(50, 2)}
    [lane] = kvdemo.run(request | {"lanes": [Lane("auto", size=1)]}, tiny(family)).lanes
    assert lane.achieved_ratio == 0 and sorted(lane.kl)[25] < 0.002 and lane.drift < 0.01


@pytest.mark.parametrize("family", ["llama-wide", "mistral", "qwen3_5"])
def test_a_long_context_is_never_prefilled_whole_and_run_gives_the_same_tokens(family, small, tiny, monkeypatch):
    model, lane, asked = tiny(family), Lane("auto", size=0.5), {"max_new_tokens": 60, "ignore_eos": True}
    request = {"context": FIRST * 2, "system": "Be brief.", "question": "When?", **asked}
    report = kvdemo.run(request | {"lanes": [lane]}, model)
    monkeypatch.delattr("kvdemo.engine.context_reader.ContextReader.prefill")
    cache = kvdemo.compress(model, FIRST * 2, "auto", size=0.5, system="Be brief.")
    for answer in (cache.ask("When?", **asked), *kvdemo.run(request | {"lanes": [lane], "drift": False}, model).lanes):
        assert (answer.token_ids, answer.final_kept) == (report.lanes[0].token_ids, report.lanes[0].final_kept)
    assert cache.size <= 0.5 and cache.details["kept_share"] == pytest.approx(1 - answer.achieved_ratio)
    assert family == "mistral" or all(head[:12] == list(range(12)) for layer in answer.final_kept for head in layer)


@torch.inference_mode()
def test_compacting_one_stretch_leaves_every_other_entry_as_it_was(tiny):
    model = tiny("llama-wide")
    checkpoint = kvdemo.compress(model, ids(200), "auto", size=0.3).checkpoint.unpacked()
    before = [checkpoint.cache.entries(layer) for layer in range(3)]
    checkpoint = finish(growth.compact(model.decoder, checkpoint, (80, 140), 0.1))
    for layer, old in enumerate(before):
        new = checkpoint.cache.entries(layer)
        ours, theirs = ((one.positions < 80) | (one.positions >= 140) & (one.positions < 200) for one in (new, old))
        assert (new.positions < 200).sum() < (old.positions < 200).sum()
        for name in ("positions", "keys", "values", "bias"):
            assert torch.equal(getattr(new, name)[ours], getattr(old, name)[theirs])


def test_a_long_answer_is_compacted_in_blocks_and_the_page_is_shown_that(small, tiny):
    lanes = [{"strategy": "auto", "size": 0.1}, {"strategy": "q4_0"}]
    request = {"context_ids": ids(90), "question_ids": ids(3, 1), "forced_ids": ids(150, 2), "lanes": lanes}
    _, report, (frames, _) = oracle.traced(tiny("llama-wide"), request)
    held = [frame.held_bytes for frame in frames]
    drops = [step for step in range(1, 150) if held[step] < held[step - 1]]
    assert drops == [30, 54, 78, 102, 126] == [step for step, frame in enumerate(frames) if len(frame.flips)]
    assert report.lanes[0].held_bytes < 0.6 * report.lanes[1].held_bytes
    assert all(head[-8:] == list(range(234, 242)) for layer in report.lanes[0].final_kept for head in layer)


@pytest.mark.parametrize("tokens", [90, 150])
def test_it_grows_alike_in_static_memory_and_after_a_change_of_size(tokens, small, tiny):
    model, changes = tiny("llama-wide"), [{"step": 40, "ratio": 0.9}]
    request = {"context_ids": ids(tokens), "forced_ids": ids(70, 2), "lanes": [Lane("auto", size=0.4)]}
    [batched] = kvdemo.Batcher(model).generate([ids(tokens)], **{**request, "ratio_changes": changes})
    moved, still = (
        kvdemo.run(request | {"ratio_changes": own, "drift": False}, model).lanes[0] for own in (changes, [])
    )
    assert batched.lanes[0].final_kept == moved.final_kept and moved.held_bytes < 0.6 * still.held_bytes
    assert moved.logprobs[:40] == still.logprobs[:40]


def test_generate_compacts_as_ask_does(small, tiny, stock):
    cache = kvdemo.compress(tiny(), FIRST[:80], "auto", size=0.5)
    with cache.for_generate(stock(), "When?") as inputs:
        output = stock().generate(**inputs, max_new_tokens=50, min_new_tokens=50, do_sample=False)
        held = inputs["cache"]._sequences.checkpoints[0].cache.held_bytes
    assert held == pytest.approx(cache.ask("When?", forced_ids=output[0, -50:].tolist()).held_bytes, rel=0.01)


def test_an_interrupted_extension_or_compaction_changes_nothing(small, tiny, monkeypatch):
    cache = kvdemo.compress(tiny(), FIRST[:80], "auto", size=0.3)
    chat, calm, before = cache.chat(0.02), cache.chat(0.02), cache.ask("When?", **FORCED)

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr(ChunkFit, "round_values", interrupt)
        for work in (lambda: cache.extend(SECOND), lambda: chat.ask(SECOND, max_new_tokens=1)):
            with pytest.raises(KeyboardInterrupt):
                work()
    assert cache.ask("When?", **FORCED) == before and chat.ask("When?", **FORCED) == calm.ask("When?", **FORCED)


def test_a_default_size_out_of_reach_becomes_the_nearest(tiny):
    report = kvdemo.run({"context": "Go.", "question": "Go?", "lanes": [Lane("auto")], "max_new_tokens": 1}, tiny())
    assert report.request.lanes[0].size == pytest.approx(report.lanes[0].size, abs=1e-4) and report.lanes[0].size > 0.07
    assert kvdemo.compress(tiny(), "Go.", "auto").size == report.lanes[0].size
    with pytest.raises(kvdemo.RequestError, match="cannot reach size"):
        kvdemo.compress(tiny(), "Go.", "auto", size=1 / 16)


@pytest.fixture(scope="module")
def one_layer():
    """Its keys depend on the token and its position alone, so a fresh read of what a cache holds is the oracle."""
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "initializer_range": 0.2}
    stock = hf.LlamaForCausalLM(
        hf.LlamaConfig(**shape, num_hidden_layers=1, vocab_size=300, max_position_embeddings=400)
    )
    return load_model(stock.eval()), stock


@torch.inference_mode()
def test_streaming_llm_passes_the_limit_with_its_sinks_beside_the_window(one_layer, tmp_path):
    (model, stock), tokens = one_layer, ids(1500)
    below = kvdemo.compress(model, tokens[:399], "streaming_llm", budget=40)
    answer = below.ask([7], forced_ids=[8, 9])  # its second token is the first past the limit
    held = below.ask([7], forced_ids=[8]).final_kept[0][0]
    expected = stock(torch.tensor([[[*tokens[:399], 7][at] for at in held] + [8]])).logits[0, -1].log_softmax(0)[9]
    assert answer.logprobs[1] == pytest.approx(float(expected), abs=1e-3)

    longer = below.extend(tokens[399:])
    longer.save(tmp_path / "long")
    for cache in (
        longer,
        kvdemo.load_cache(tmp_path / "long", model),
        kvdemo.compress(model, tokens, "streaming_llm", budget=40),
    ):
        places = torch.tensor([[*range(4), *range(1464, 1501)]])
        places[0, :4] += cache.checkpoint.eviction.shift
        logits = stock(
            torch.tensor([tokens[:4] + tokens[-36:] + [7]]), position_ids=places, attention_mask=torch.ones_like(places)
        ).logits
        assert cache.ask([7], forced_ids=[8]).logprobs == pytest.approx(
            [float(logits[0, -1].log_softmax(0)[8])], abs=1e-3
        )
        assert places.max() - places.min() < 400 and cache.nbytes < below.nbytes + 4 * 1101 + 99


def test_what_cannot_pass_the_limit_is_refused_before_any_work(one_layer, tiny):
    for name, amount, message in [
        ("h2o", {"budget": 40}, "limit of 400"),
        ("auto", {}, "limit of 400"),
        ("streaming_llm", {}, "at once"),
    ]:
        with pytest.raises(kvdemo.RequestError, match=message):
            kvdemo.compress(one_layer[0], ids(100), name, **amount).extend(ids(900))
    with pytest.raises(kvdemo.RequestError, match="limit of 1024"):
        kvdemo.compress(tiny("gpt2"), ids(100), "streaming_llm", budget=40).extend(ids(1000))
