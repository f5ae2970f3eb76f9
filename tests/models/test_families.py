"""Every family against transformers, on tiny random weights."""

import copy
import json
import shutil

import oracle
import pytest
import tiny as tiny_models
import torch
import transformers as hf
from oracle import ids
from PIL import Image

import kvdemo
from kvdemo.bench.baseline import token_times
from kvdemo.models.prompt import encode

RAGGED = {"strategy": "kvzip", "ratio": 0.5}
REQUEST = {"context_ids": ids(40), "question_ids": ids(5, 1), "max_new_tokens": 6, "ignore_eos": True}


@pytest.mark.parametrize("name", tiny_models.NATIVE)
def test_lanes_equal_a_masked_stock_run(name, tiny, folder):
    uneven = {"strategy": "prefixkv", "ratio": 0.5, "options": {"while_decoding": False}}
    report = kvdemo.run({**REQUEST, "lanes": [{"strategy": "full"}, RAGGED, uneven]}, tiny(name))
    stock = oracle.stock(folder(name))
    assert tiny(name).backend == "native"
    assert len({len(head) for layer in report.lanes[1].kept for head in layer}) > 1
    for lane in report.lanes:
        pruned, _ = oracle.masked_run(stock, oracle.fed(report, lane), oracle.pruned_once(report, lane))
        full, attention = oracle.masked_run(stock, oracle.fed(report, lane))
        assert lane.token_ids == pruned[-6:].argmax(-1).tolist()
        assert lane.logprobs == pytest.approx(oracle.chosen(pruned, lane), abs=1e-4)
        assert lane.kl == pytest.approx((full.exp() * (full - pruned)).sum(-1)[-6:].tolist(), abs=1e-4)
        kept = oracle.as_mask(lane.kept, 40)
        dropped = ~kept.repeat_interleave(attention.shape[1] // kept.shape[1], 1)
        lost = (attention[:, :, -6:, :40] * dropped[:, :, None]).sum(-1).mean((0, 1))
        assert lane.attention_lost == pytest.approx(lost.tolist(), abs=1e-5)


@pytest.mark.parametrize("name", ["llava", "chameleon"])
@pytest.mark.parametrize("with_picture", [False, True])
def test_vision_families_equal_stock(name, with_picture, tiny, folder, picture):
    request = {"context": "Look here.", "question": "What?", "image": picture if with_picture else None}
    report = kvdemo.run(
        {**request, "lanes": [{"strategy": "full"}], "max_new_tokens": 5, "ignore_eos": True}, tiny(name)
    )
    processor = hf.AutoProcessor.from_pretrained(folder(name))
    text = "<image>" * with_picture + "Look here.\nWhat?"
    images = [Image.open(picture)] if with_picture else None
    inputs = processor(text=f"<|user|>{text}<|bot|>" if name == "llava" else text, images=images, return_tensors="pt")
    assert report.context_ids + report.question_ids == inputs["input_ids"][0].tolist()
    lane, pixels = report.lanes[0], inputs.get("pixel_values")
    stock = oracle.stock(folder(name), hf.AutoModelForImageTextToText)
    expected = stock(torch.tensor([oracle.fed(report, lane)]), pixel_values=pixels).logits[0].log_softmax(-1).detach()
    assert lane.token_ids == expected[-5:].argmax(-1).tolist()
    assert lane.logprobs == pytest.approx(oracle.chosen(expected, lane), abs=1e-4)


def test_a_picture_is_refused_by_a_text_model(tiny, picture):
    with pytest.raises(kvdemo.RequestError, match="text model and cannot read a picture"):
        kvdemo.run({"context": "a", "image": picture}, tiny())


@pytest.mark.parametrize("family", ["t5", "vit", "internlm2", None])
def test_what_transformers_cannot_run_as_a_language_model_is_refused_from_its_config(family, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    with pytest.raises(kvdemo.RequestError, match=f"family {family!r}, and is not a causal"):
        kvdemo.load_model(tmp_path)


def test_remote_code_never_runs(folder, tmp_path):
    shutil.copytree(folder(), tmp_path, dirs_exist_ok=True)
    (tmp_path / "custom.py").write_text("raise SystemExit('remote code ran')")
    config = json.loads((tmp_path / "config.json").read_text())
    config["auto_map"] = {"AutoModelForCausalLM": "custom.Model", "AutoConfig": "custom.Config"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert len(kvdemo.load_model(tmp_path).spec.layers) == 3


def test_missing_weights_are_refused(folder, tmp_path):
    shutil.copytree(folder(), tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 4}))
    with pytest.raises(kvdemo.RequestError, match=r"lacks the weight model\.layers\.3"):
        kvdemo.load_model(tmp_path)


@pytest.mark.parametrize("name", ["llama", "gemma3", "gpt2"])
def test_bfloat16_stays_near_float32_in_half_the_bytes(name, tiny, folder):
    lanes = [{"strategy": s, "ratio": 0} for s in ("full", "h2o", "attention_matching", "expected_attention")]
    request = {**REQUEST, "lanes": [*lanes, {"strategy": "kivi", "options": {"bits": 8}}], "forced_ids": ids(4)}
    wide, narrow = (
        kvdemo.run(request, tiny(name)),
        kvdemo.run(request, kvdemo.load_model(folder(name), "cpu", "bfloat16")),
    )
    assert narrow.lanes[0].cache_bytes * 2 == wide.lanes[0].cache_bytes
    for lane in narrow.lanes:
        assert lane.logprobs == pytest.approx(wide.lanes[0].logprobs, abs=0.3)


def test_the_device_and_dtype_may_be_torch_objects(folder):
    decoder = kvdemo.load_model(folder("llama-wide"), torch.device("cpu"), torch.bfloat16).decoder
    assert (decoder.device.type, decoder.dtype) == ("cpu", torch.bfloat16)
    with pytest.raises(kvdemo.RequestError, match="not 'int16'"):
        kvdemo.load_model(folder("llama-wide"), dtype=torch.int16)


@pytest.mark.parametrize("name", ["llama", "llava"])
def test_a_chat_template_that_asks_for_the_date_always_gets_the_same(name, folder, tmp_path):
    shutil.copytree(folder(name), tmp_path, dirs_exist_ok=True)
    template = tmp_path / "chat_template.jinja"
    dated = """{% if strftime_now is defined %}{{ strftime_now("%d %b %Y") }}, {{ strftime_now('%F') }}{% endif %}"""
    template.write_text(dated + template.read_text())
    model = kvdemo.load_model(tmp_path)
    prompt = encode(model, kvdemo.Request(context="a", question="b"))
    assert model.tokenizer.decode(prompt.context).startswith("26 Jul 2024, 2024-07-26")


def test_the_benchmarks_baseline_is_plain_greedy_whatever_the_publisher_set(folder, monkeypatch):
    stock, used = copy.deepcopy(oracle.stock(folder())), []
    stock.generation_config.update(repetition_penalty=1.1, no_repeat_ngram_size=2, eos_token_id=list(range(200)))
    monkeypatch.setattr(hf.LogitsProcessorList, "__call__", lambda self, _, scores: used.extend(self) or scores)
    assert len(token_times(stock, ids(8), 5, static=False)) == 5
    assert used == []
