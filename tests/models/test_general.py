"""The general backend against transformers, on tiny random weights and two real models."""

import copy
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import oracle
import pytest
import tiny as tiny_models
import torch
import transformers as hf
from cases import EVICTING, REQUEST
from conftest import SMOL
from oracle import ids
from PIL import Image

import kvdemo
from kvdemo import Lane, Report
from kvdemo.models.native import families
from kvdemo.models.vision import load_processor

FAMILIES = [*tiny_models.GENERAL, "qwen2_5_vl"]
PROMPT = {"context_ids": ids(50), "question_ids": ids(4, 1), "max_new_tokens": 8, "ignore_eos": True}
PRUNED_ONCE = [Lane(name, 0.6) for name in ("snapkv", "adakv", "kvzip", "observed_attention")]


def matches_masked_attention(report, stock, tolerance=2e-4, **inputs):
    for lane in report.lanes:
        assert lane.logprobs == pytest.approx(oracle.pruned_logprobs(stock, report, lane, **inputs), abs=tolerance)
    assert all(lane.achieved_ratio > 0.5 and lane.drift > 1e-4 for lane in report.lanes[1:])


@pytest.mark.parametrize("family", FAMILIES)
def test_unpruned_equals_stock_and_pruned_equals_masked_attention(family, tiny, stock):
    model = tiny(family)
    report = kvdemo.run({**PROMPT, "lanes": [Lane("full"), *PRUNED_ONCE]}, model)
    prompt = torch.tensor([report.context_ids + report.question_ids])
    written = stock(family).generate(prompt, max_new_tokens=8, do_sample=False, eos_token_id=None)
    assert model.backend == "transformers" and report.lanes[0].token_ids == written[0, -8:].tolist()
    matches_masked_attention(report, stock(family))
    assert Report.from_dict(report.to_dict()) == report


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "qwen3_5", "lfm2"])
@torch.no_grad()
def test_sizes_count_what_stock_caches(family, tiny, stock):
    report = kvdemo.run({**PROMPT, "lanes": [Lane("full"), Lane("knorm", 0), Lane("knorm", 0.5)]}, tiny(family))
    full, whole, half = report.lanes
    layers = stock(family)(torch.tensor([oracle.fed(report, full)])).cache.layers
    entries = sum(layer.keys.numel() + layer.values.numel() for layer in layers if hasattr(layer, "keys"))
    states = [getattr(layer, name, {}) for layer in layers for name in ("conv_states", "recurrent_states")]
    fixed = sum(tensor.numel() for state in states for tensor in state.values() if tensor is not None)
    assert full.held_bytes == whole.held_bytes == 2 * (entries + fixed)
    context = tiny(family).spec.cache_bytes(50, 1)
    assert half.size == pytest.approx((fixed + (context - fixed) / 2) / context)
    if family != "gpt_oss":  # a sliding layer has spare slots
        assert full.cache_bytes == whole.cache_bytes == 4 * (entries + fixed)


@pytest.mark.parametrize(
    ("family", "heads"), [("lfm2", [0, 2, 0, 2]), ("deepseek_v3", [1, 1, 1]), ("gemma4", [2, 1, 2, 1])]
)
def test_a_report_lists_the_heads_that_each_layer_has(family, heads, tiny):
    report = kvdemo.run({**PROMPT, "lanes": [Lane("full"), Lane("h2o")]}, tiny(family))
    assert all(list(map(len, table)) == heads for lane in report.lanes for table in (lane.kept, lane.final_kept))
    assert str(kvdemo.verdict(report))


@pytest.mark.parametrize("family", ["llama", "gemma3", "phi3-longrope", "gpt2", "opt"])
def test_both_backends_give_one_result(family, tiny, folder):
    general = kvdemo.load_model(folder(family), backend="transformers")
    exact = [lane for lane in REQUEST["lanes"] if lane["strategy"] not in ("kivi", "window")]
    request = {**REQUEST, "lanes": [*exact, Lane("expected_attention"), Lane("deep_thinking")]}
    assert (tiny(family).backend, general.backend) == ("native", "transformers")
    for ours, native in zip(kvdemo.run(request, general).lanes, kvdemo.run(request, tiny(family)).lanes, strict=True):
        assert (ours.token_ids, ours.final_kept, ours.size) == (native.token_ids, native.final_kept, native.size)
        assert ours.logprobs + ours.kl == pytest.approx(native.logprobs + native.kl, abs=2e-3)


@pytest.mark.parametrize("family", ["gpt_neox", "smollm3", "cohere", "gpt_oss"])
@torch.no_grad()
def test_keys_are_turned_as_the_model_turns_them(family, tiny, stock):
    """In part, not at all in one layer, in neighbouring pairs, and with a gain."""
    tokens, rope = torch.tensor([ids(6)]), tiny(family).decoder.rope(6)
    early, late = (stock(family)(tokens, position_ids=torch.arange(6)[None] + first).cache.layers for first in (0, 40))
    for index, (before, after) in enumerate(zip(early, late, strict=True)):
        turned = rope.rotate(index, before.keys, torch.full((6,), 40), gain_power=0)
        torch.testing.assert_close(turned, after.keys, atol=1e-3, rtol=0)


LACKING = {
    "deepseek_v3": {
        "attention_matching": "latent",
        "expected_attention": "positions",
        "deep_thinking": "positions",
        "merging": "latent",
        "think_keys": "latent",
        "compactor": "positions",
    },
    "qwen3_5": {"deep_thinking": "recurrent", "kvgrad": "recurrent"},
    "lfm2": {"deep_thinking": "recurrent", "kvgrad": "recurrent"},
}


@pytest.mark.parametrize("family", ["smollm3", "gpt_oss", "gemma2", "cohere", *LACKING])
def test_every_strategy_runs_or_is_refused_with_the_reason(family, tiny):
    refused = LACKING.get(family, {})
    for name, reason in refused.items():
        with pytest.raises(kvdemo.RequestError, match=reason):
            kvdemo.run({**PROMPT, "lanes": [Lane(name)]}, tiny(family))
    lanes = [Lane(name) for name in (*EVICTING, "chunkkv", "think_keys") if name not in refused]
    changes = [{"step": 2, "ratio": 0.7}, {"step": 5, "ratio": 0}]
    for half in (lanes[::2], lanes[1::2]):
        request = {**PROMPT, "lanes": [Lane("full"), *half], "forced_ids": ids(8, 2), "ratio_changes": changes}
        full, *others = kvdemo.run(request, tiny(family)).lanes
        assert all(lane.kl[3] > 0 and lane.final_kept == full.final_kept for lane in others)
    eight_bits = [Lane("kivi", options={"bits": 8}), Lane("q8_0"), *[Lane("auto", 0)] * (family != "deepseek_v3")]
    assert all(lane.drift < 2e-2 for lane in kvdemo.run({**PROMPT, "lanes": eight_bits}, tiny(family)).lanes)


@pytest.mark.parametrize("family", ["qwen3_5", "lfm2", "deepseek_v3"])
def test_lanes_and_requests_that_share_a_step_keep_their_own_state(family, tiny):
    lanes = [Lane("full"), Lane("window", 0.8), Lane("knorm", 0.8)]
    requests = [{**PROMPT, "context_ids": ids(n, n), "lanes": lanes} for n in (20, 41)]
    batcher = kvdemo.Batcher(tiny(family))
    tickets = [batcher.submit(request) for request in requests]
    results = dict(batcher.results())
    for ticket, request in zip(tickets, requests, strict=True):
        assert results[ticket].timing["shared_with"] == 1
        for lane, together in zip(lanes, results[ticket].lanes, strict=True):
            [alone] = kvdemo.run({**request, "lanes": [lane]}, tiny(family)).lanes
            assert together.logprobs + together.kl == pytest.approx(alone.logprobs + alone.kl, abs=2e-4)


def test_a_picture_with_positions_of_its_own(tiny, stock, folder, picture):
    model, processor = tiny("qwen2_5_vl"), load_processor(Path(folder("qwen2_5_vl")))
    request = {"context": "A picture, and some words about it.", "question": "What?", "image": picture}
    report = kvdemo.run({**request, "lanes": [Lane("full"), *PRUNED_ONCE], "forced_ids": ids(5)}, model)
    content = [{"type": "image"}, {"type": "text", "text": f"{request['context']}\nWhat?"}]
    text = processor.apply_chat_template([{"role": "user", "content": content}])
    inputs = processor(text=[text], images=[Image.open(picture)], return_tensors="pt")
    assert inputs["input_ids"][0].tolist() == report.context_ids + report.question_ids
    marks = torch.nn.functional.pad(inputs["mm_token_type_ids"], (0, 4))
    pixels = {name: inputs[name] for name in ("pixel_values", "image_grid_thw")}
    matches_masked_attention(report, stock("qwen2_5_vl"), **pixels, mm_token_type_ids=marks)
    with pytest.raises(kvdemo.RequestError, match="positions of this context"):
        kvdemo.run({**request, "lanes": [Lane("expected_attention")]}, model)


def test_a_picture_gives_one_result_on_both_backends(tiny, folder, picture):
    request = {"context": "Words.", "question": "What?", "image": picture, "max_new_tokens": 4}
    oracle.same(
        kvdemo.run(request, kvdemo.load_model(folder("llava"), backend="transformers")),
        kvdemo.run(request, tiny("llava")),
    )


def test_a_vision_model_without_its_processor_reads_text(folder, stock, picture, tmp_path):
    shutil.copytree(folder("qwen2_5_vl"), tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*processor*"))
    given = kvdemo.load_model(stock("qwen2_5_vl"), tokenizer=hf.AutoTokenizer.from_pretrained(tmp_path))
    for model in (kvdemo.load_model(tmp_path), given):
        report = kvdemo.run({"context": "Words.", "max_new_tokens": 1}, model)
        assert "".join(report.prompt_pieces) == "<|user|>Words.<|bot|>"
        with pytest.raises(kvdemo.RequestError, match=r"no pictures: .*its processor"):
            kvdemo.run({"context": "Words.", "image": picture}, model)


def test_quantised_weights(folder, tmp_path):
    settings = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    quantised = hf.AutoModelForCausalLM.from_pretrained(
        folder("llama-64"), quantization_config=settings, device_map="cpu"
    )
    quantised.save_pretrained(tmp_path)
    assert quantised.model.layers[0].self_attn.q_proj.weight.dtype == torch.uint8
    for model in (kvdemo.load_model(tmp_path), kvdemo.load_model(quantised)):
        report = kvdemo.run({**PROMPT, "lanes": [Lane("full"), *PRUNED_ONCE]}, model)
        assert model.backend == "transformers"
        matches_masked_attention(report, quantised, tolerance=0.05)


@pytest.mark.parametrize("family", ["llama", "gpt2", "lfm2", "phi3-longrope"])
@pytest.mark.parametrize("backend", ["auto", "transformers"])
@torch.no_grad()
def test_a_loaded_model_is_left_as_it_was(family, backend, folder, tiny):
    given = hf.AutoModelForCausalLM.from_pretrained(folder(family))
    tokens, config, names = torch.tensor([ids(12)]), copy.deepcopy(given.config), list(given.state_dict())
    before = given(tokens).logits
    model = kvdemo.load_model(
        given.train(), tokenizer=hf.AutoTokenizer.from_pretrained(folder(family)), backend=backend
    )
    request = {"context": "go go go stop " * 4, "question": "Stop?", "max_new_tokens": 5}
    oracle.same(kvdemo.run(request, model), kvdemo.run(request, tiny(family)))
    assert given.training and all(weight.requires_grad for weight in given.parameters())
    assert (given.config, given.config._attn_implementation, list(given.state_dict())) == (config, "sdpa", names)
    assert torch.equal(given.eval()(tokens).logits, before)


def test_what_cannot_be_a_model_is_refused(stock):
    for given, keywords, message in [
        (stock().model, {}, "causal language model is needed.* LlamaModel"),
        (3, {}, "causal language model is needed.* int"),
        (stock(), {"tokenizer": "gpt2"}, "tokenizer must be"),
        (stock(), {"dtype": "bfloat16"}, "runs as it is"),
        (stock(), {"backend": "nativ"}, "Did you mean 'native'"),
        (stock("lfm2"), {"backend": "native"}, "does not know"),
        (stock("bloom"), {}, "family 'bloom', cannot be run"),
    ]:
        with pytest.raises(kvdemo.RequestError, match=message):
            kvdemo.load_model(given, **keywords)


def test_a_mask_that_differs_only_past_a_long_window_is_refused():
    """Llama 4 attends within chunks, which look like a sliding window until one ends."""
    config = hf.Llama4TextConfig(
        **tiny_models.SHAPE, head_dim=8, intermediate_size_mlp=32, num_local_experts=2, attention_chunk_size=2048
    )
    with pytest.raises(kvdemo.RequestError, match="differ from transformers' on later tokens"):
        kvdemo.load_model(tiny_models.scramble(hf.AutoModelForCausalLM.from_config(config)))


def test_a_hook_or_an_adapter_is_never_dropped_however_small(folder):
    class Adapted(torch.nn.Linear):
        pass

    hooked, adapted = (oracle.stock(folder()) for _ in range(2))
    hooked.model.layers[1].mlp.register_forward_hook(lambda module, args, output: output * 1.0001)
    adapted.model.layers[1].mlp.up_proj.__class__ = Adapted
    assert [kvdemo.load_model(model).backend for model in (hooked, adapted)] == ["transformers"] * 2


def test_a_model_that_keeps_state_on_a_module_is_refused(folder):
    """Lanes and requests would share it."""
    model, carried = oracle.stock(folder("granite")), [0]

    def add_all_earlier_tokens(module, args, kwargs):
        sums = args[0].cumsum(1) + (carried[0] if kwargs["position_ids"][0, 0] else 0)
        carried[0] = sums[:, -1:]
        return (sums, *args[1:]), kwargs

    model.model.layers[0].register_forward_pre_hook(add_all_earlier_tokens, with_kwargs=True)
    with pytest.raises(kvdemo.RequestError, match="on tokens that follow a cache"):
        kvdemo.load_model(model)


def test_gemma_3_reads_text_and_refuses_pictures_whose_tokens_see_later_ones(picture):
    tower = hf.SiglipVisionConfig(**tiny_models.TOWER, image_size=32, patch_size=4)
    marks = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<image>"}
    tokenizer = tiny_models.byte_tokenizer(["<boi>", "<eoi>"], extra_special_tokens=marks)
    text = tiny_models.CONFIGS["gemma3"]().to_dict() | {"vocab_size": len(tokenizer), "final_logit_softcapping": None}
    config = hf.Gemma3Config(text_config=text, vision_config=tower, mm_tokens_per_image=16, image_token_index=2)
    pictures = hf.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    template = tiny_models.VISION_CHAT.replace("<image>", "<boi>")
    processor = hf.Gemma3Processor(pictures, tokenizer, chat_template=template, image_seq_length=16)
    torch.manual_seed(0)
    model = kvdemo.load_model(tiny_models.scramble(hf.Gemma3ForConditionalGeneration(config)), tokenizer=processor)
    assert kvdemo.run({"context": "Words.", "max_new_tokens": 1}, model).windows == [9, None, 9]
    with pytest.raises(kvdemo.RequestError, match=r"no pictures: .* on a picture's tokens"):
        kvdemo.run({"context": "Words.", "image": picture}, model)


def test_a_model_that_the_native_decoder_gets_wrong_falls_back(folder, tiny, monkeypatch, caplog):
    convert = families.convert

    def forgetting_a_layer(stock, device):
        decoder = convert(stock, device)
        decoder.blocks[1] = decoder.blocks[0]
        return decoder

    native = kvdemo.run(PROMPT, tiny())
    monkeypatch.setattr(families, "convert", forgetting_a_layer)
    model = kvdemo.load_model(folder())
    assert model.backend == "transformers" and "runs on the general backend" in caplog.text
    oracle.same(kvdemo.run(PROMPT, model), native)
    with pytest.raises(kvdemo.RequestError, match="differ from transformers"):
        kvdemo.load_model(folder(), backend="native")


def test_a_prefill_pauses_moves_between_threads_and_leaves_none_behind(tiny):
    before, controls = set(threading.enumerate()), kvdemo.Controls()
    events = kvdemo.stream(PROMPT, tiny("granite"), controls)
    with ThreadPoolExecutor(1) as other:
        assert other.submit(next, events).result().fraction == pytest.approx(1 / 3)
    assert next(events).fraction == pytest.approx(2 / 3)
    [paused] = set(threading.enumerate()) - before
    controls.stop()
    with pytest.raises(kvdemo.KVDemoError, match="Stopped"):
        next(events)
    paused.join(10)
    assert not paused.is_alive()


TEXT = {"context": "The bins go out on Friday. The spare key is under the third flowerpot. " * 6, "max_new_tokens": 12}


def test_smollm2_writes_the_same_tokens_on_both_backends(smol):
    request = {**TEXT, "question": "Where is the key?"}
    reports = [kvdemo.run(request, model) for model in (smol, kvdemo.load_model(SMOL, backend="transformers"))]
    assert [report.timing["kernel"] == "transformers" for report in reports] == [False, True]
    assert len({tuple(tuple(lane.token_ids) for lane in report.lanes) for report in reports}) == 1


@pytest.mark.slow
def test_pythia():
    name = "EleutherAI/pythia-160m"
    request = {**TEXT, "question": "The spare key is under the", "lanes": [Lane("full"), *PRUNED_ONCE[:2]]}
    report = kvdemo.run(request, kvdemo.load_model(name))
    assert report.lanes[0].text.startswith(" third flowerpot")
    matches_masked_attention(report, oracle.stock(name), tolerance=0.03)  # its logits reach tens of thousands
