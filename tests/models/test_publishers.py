"""Baichuan and Mi:dm, from checkpoints in their publishers' layouts."""

import json
import shutil

import oracle
import pytest
import sentencepiece
import torch
from conftest import DATA
from oracle import ids
from safetensors.torch import load_file, save_file
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

import kvdemo
from kvdemo.models.converters import baichuan, midm


def copy(source, target, **changes):
    shutil.copytree(source, target, dirs_exist_ok=True, copy_function=shutil.copyfile)
    config = json.loads((target / "config.json").read_text()) | changes
    (target / "config.json").write_text(json.dumps(config))
    return config


def check_expected(folder):
    expected = json.loads((folder / "expected.json").read_text())
    logprobs = expected.pop("logprobs")
    lanes = [{"strategy": "full"}, {"strategy": "h2o", "ratio": 0}]
    for lane in kvdemo.run({**expected, "lanes": lanes}, kvdemo.load_model(folder, "cpu")).lanes:
        assert lane.logprobs == pytest.approx(logprobs, abs=1e-4)


@pytest.mark.parametrize("size", ["7b", "13b"])
def test_baichuan_reference(size, shared):
    check_expected(shared / f"tiny-baichuan-{size}")


def test_midm_reference():
    check_expected(DATA / "tiny-midm")


@pytest.mark.parametrize(("name", "write"), [("pytorch_model.bin", torch.save), ("model.safetensors", save_file)])
def test_sharded_checkpoints(name, write, tmp_path):
    copy(DATA / "tiny-midm", tmp_path)
    weights = {key: value.clone() for key, value in load_file(tmp_path / "model.safetensors").items()}
    (tmp_path / "model.safetensors").unlink()
    where = {key: name.replace(".", f"-{index % 3}.") for index, key in enumerate(weights)}
    for file in set(where.values()):
        write({key: weights[key] for key in weights if where[key] == file}, tmp_path / file)
    (tmp_path / f"{name}.index.json").write_text(json.dumps({"weight_map": where}))
    check_expected(tmp_path)


def test_a_bin_file_with_more_than_weights_is_refused(tmp_path):
    copy(DATA / "tiny-midm", tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save({"x": json.JSONDecoder}, tmp_path / "pytorch_model.bin")
    with pytest.raises(kvdemo.RequestError, match="more than weights"):
        kvdemo.load_model(tmp_path)


def write_baichuan(folder, vocabulary=300, heads=40, **settings):
    width, generator = 2 * heads, torch.Generator().manual_seed(0)
    shapes = {"model.embed_tokens": (vocabulary, width), "lm_head": (vocabulary, width), "model.norm": (width,)}
    for layer in range(2):
        parts = {"self_attn.W_pack": (3 * width, width), "self_attn.o_proj": (width, width)}
        parts |= {"mlp.gate_proj": (16, width), "mlp.up_proj": (16, width), "mlp.down_proj": (width, 16)}
        parts |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in parts.items()}
    weights = {f"{name}.weight": torch.randn(shape, generator=generator) * 0.4 for name, shape in shapes.items()}
    torch.save(weights, folder / "pytorch_model.bin")
    config = {"model_type": "baichuan", "vocab_size": vocabulary, "hidden_size": width, "intermediate_size": 16}
    config |= {"num_hidden_layers": 2, "num_attention_heads": heads, "model_max_length": 512, **settings}
    (folder / "config.json").write_text(json.dumps(config))
    return config, weights


def test_alibi_with_40_heads_is_right_after_eviction(tmp_path):
    config, _ = write_baichuan(tmp_path)
    lanes = [{"strategy": "full"}, {"strategy": "adakv", "ratio": 0.6, "options": {"window": 4}}]
    request = {"context_ids": ids(30), "question_ids": ids(4, 1), "forced_ids": ids(5, 2), "lanes": lanes}
    report = kvdemo.run(request, kvdemo.load_model(tmp_path, "cpu"))
    stock = baichuan.load_hf_model(config, tmp_path, torch.float32)
    stock.set_attn_implementation("eager")
    bias = build_alibi_tensor(torch.ones(1, 38), 40, torch.float32).view(1, 40, 1, 38)
    mask = torch.where(torch.ones(38, 38).tril().bool(), bias, -torch.inf)
    for lane in report.lanes:
        unturned = {"position_ids": torch.zeros(1, 38, dtype=torch.long), "attention_mask": mask}
        expected, _ = oracle.masked_run(stock, oracle.fed(report, lane), oracle.pruned_once(report, lane), **unturned)
        assert lane.logprobs == pytest.approx(oracle.chosen(expected, lane), abs=1e-4)


@pytest.mark.parametrize(("vocabulary", "normalised"), [(125_696, True), (64_000, False)])
def test_only_baichuan_2_normalises_its_head(vocabulary, normalised, tmp_path):
    config, weights = write_baichuan(tmp_path, vocabulary, heads=2)
    head = weights["lm_head.weight"]
    expected = head / head.norm(dim=1, keepdim=True) if normalised else head
    assert torch.allclose(baichuan.load_hf_model(config, tmp_path, torch.float32).lm_head.weight, expected, atol=1e-6)


def test_midm_can_scale_by_inverse_layer_index(tmp_path):
    config = copy(DATA / "tiny-midm", tmp_path, scale_attn_by_inverse_layer_idx=True)
    request = {"context_ids": list(range(3, 23)), "forced_ids": [5, 6, 7], "lanes": [{"strategy": "full"}]}
    report = kvdemo.run(request, kvdemo.load_model(tmp_path, "cpu"))
    stock = midm.load_hf_model(config, tmp_path, torch.float32)
    for index, layer in enumerate(stock.model.layers):
        layer.self_attn.q_proj.weight.data /= index + 1
    lane = report.lanes[0]
    expected = stock(torch.tensor([oracle.fed(report, lane)])).logits[0].log_softmax(-1).detach()
    assert lane.logprobs == pytest.approx(oracle.chosen(expected, lane), abs=1e-4)
    assert lane.logprobs != pytest.approx(
        kvdemo.run({**request, "model": DATA / "tiny-midm"}).lanes[0].logprobs, abs=1e-3
    )


@pytest.mark.parametrize("change", [{"use_absolute_position_embedding": True}, {"activation_function": "gelu"}])
def test_midm_variants_that_cannot_map_are_refused(change, tmp_path):
    copy(DATA / "tiny-midm", tmp_path, **change)
    with pytest.raises(kvdemo.RequestError, match=r"absolute_position|'gelu'"):
        kvdemo.load_model(tmp_path)


def train_pieces(path, **settings):
    lines = ["###User;the cat sat on the mat###Midm;", "who sat there? a dog ran off", "你是谁 안녕"] * 20
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines), model_writer=file, model_type="bpe", minloglevel=2, **settings
        )
    return sentencepiece.SentencePieceProcessor(model_file=str(path))


def test_baichuan_chat_is_built_from_ids(tmp_path):
    write_baichuan(tmp_path, 320)
    settings = {"vocab_size": 320, "byte_fallback": True, "normalization_rule_name": "identity"}
    pieces = train_pieces(tmp_path / "tokenizer.model", **settings)
    (tmp_path / "generation_config.json").write_text('{"user_token_id": 195, "assistant_token_id": 196}')
    answer = pieces.encode("a dog 🦜")
    request = {"context": "the cat sat", "question": "who sat there?", "forced_ids": answer}
    report = kvdemo.run(request, kvdemo.load_model(tmp_path, "cpu"))
    assert report.context_ids + report.question_ids == [195, *pieces.encode("the cat sat\nwho sat there?"), 196]
    assert report.lanes[0].text.endswith("a dog 🦜")
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 2}')
    assert kvdemo.run(request, kvdemo.load_model(tmp_path, "cpu")).context_ids == pieces.encode("the cat sat")


def test_midm_prompt_and_spelt_out_newlines(tmp_path):
    copy(DATA / "tiny-midm", tmp_path)
    symbols = ["<[!newline]>", "<[!tab]>"]
    pieces = train_pieces(tmp_path / "midm_bitext_tokenizer.model", vocab_size=50, user_defined_symbols=symbols)
    request = {"context": "the\tcat", "question": "who?", "forced_ids": pieces.encode("a<[!newline]>dog")}
    report = kvdemo.run(request, kvdemo.load_model(tmp_path, "cpu"))
    expected = pieces.encode("###User;the<[!tab]>cat<[!newline]>who?<[!newline]>###Midm;")
    assert report.context_ids + report.question_ids == expected
    assert report.lanes[0].text.strip() == "a\ndog"
