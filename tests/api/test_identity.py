"""A cache answers only under the model that made it, and a model only from the weights that it was loaded with."""

import copy
import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from oracle import ids

import kvdemo
from kvdemo.models.weight_sketch import same_weights, sketch

FORCED = {"context_ids": ids(30), "forced_ids": ids(4), "lanes": [{"strategy": "full"}]}


def train(model):
    for weight in model.parameters():
        weight.data.mul_(1.05)  # which bumps no tensor's version


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_native_backend_keeps_to_the_weights_at_load(family, folder):
    model = kvdemo.load_model(given := hf.AutoModelForCausalLM.from_pretrained(folder(family)))
    before = kvdemo.run(FORCED, model).lanes[0].logprobs
    train(given)
    assert model.backend == "native" and kvdemo.run(FORCED, model).lanes[0].logprobs == before


def test_the_general_backend_refuses_shared_weights_that_have_changed(folder):
    model = kvdemo.load_model(given := hf.AutoModelForCausalLM.from_pretrained(folder()), backend="transformers")
    cache = kvdemo.compress(model, ids(30), "knorm")
    train(given)
    for use in (lambda: kvdemo.run(FORCED, model), lambda: cache.ask([9]), lambda: kvdemo.compress(model, ids(9))):
        with pytest.raises(kvdemo.RequestError, match="changed since load_model"):
            use()


def with_adapters(base):
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(base, config)
    model.add_adapter("other", config)
    return model.eval()


def rescale(model):
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.set_scale("default", 2)


CHANGES = {
    "another adapter": lambda model: model.set_adapter("other"),
    "no adapter": lambda model: model.disable_adapter_layers(),
    "another alpha": rescale,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_cache_is_refused_under_another_adapter(change, folder, tmp_path):
    given = with_adapters(hf.AutoModelForCausalLM.from_pretrained(folder()))
    (cache := kvdemo.compress(kvdemo.load_model(given), ids(30), "knorm")).save(tmp_path / "doc")
    with cache.for_generate(given, [9]):
        kvdemo.load_cache(tmp_path / "doc", kvdemo.load_model(given))
    CHANGES[change](given)
    with pytest.raises(kvdemo.RequestError, match="other weights, adapters"), cache.for_generate(given, [9]):
        pass
    with pytest.raises(kvdemo.RequestError, match="other weights, adapters"):
        kvdemo.load_cache(tmp_path / "doc", kvdemo.load_model(given))


@pytest.mark.filterwarnings("ignore:Merge lora")
def test_an_adapter_that_is_merged_into_4_bit_weights_shows(folder, tmp_path):
    def load():
        quantised = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        return hf.AutoModelForCausalLM.from_pretrained(folder("llama-64"), quantization_config=quantised)

    kvdemo.compress(kvdemo.load_model(load()), ids(30), "knorm").save(tmp_path / "doc")
    kvdemo.load_cache(tmp_path / "doc", kvdemo.load_model(load()))
    with pytest.raises(kvdemo.RequestError, match="other weights"):
        kvdemo.load_cache(tmp_path / "doc", kvdemo.load_model(with_adapters(load()).merge_and_unload()))


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("config.json", '"rms_norm_eps": 1e-06', '"rms_norm_eps": 1e-03', "settings"),
        ("config.json", '"silu"', '"gelu"', "settings"),
        ("chat_template.jinja", "<s>", "<s>Be rude.", "chat template"),
    ],
)
def test_a_cache_is_refused_under_other_settings(file, old, new, message, tiny, folder, tmp_path):
    kvdemo.compress(tiny(), "Some text.", "knorm").save(tmp_path / "doc")
    path = shutil.copytree(folder(), tmp_path / "model") / file
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(kvdemo.RequestError, match=message):
        kvdemo.load_cache(tmp_path / "doc", kvdemo.load_model(path.parent))


def test_the_same_logits_from_other_values_are_another_model(tiny, folder, tmp_path):
    given = hf.AutoModelForCausalLM.from_pretrained(folder())
    with torch.no_grad():
        given.model.layers[1].self_attn.v_proj.weight *= 2
        given.model.layers[1].self_attn.o_proj.weight /= 2
    assert not kvdemo.load_model(given).fingerprint.matches(tiny().fingerprint)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"adapter_config.json": json.dumps({"base_model_name_or_path": "a/base"})},
            "an adapter.* base model 'a/base'",
        ),
        ({"q4.gguf": "", "README.md": "---\nbase_model:\n- a/base\n---\n"}, "GGUF.* base model .*'a/base'"),
    ],
)
@pytest.mark.parametrize("on_the_hub", [False, True])
def test_an_adapter_or_a_gguf_file_is_named_with_its_base(files, message, on_the_hub, tmp_path, monkeypatch):
    import httpx2
    import huggingface_hub as hub

    def download(name, file, revision):
        if file not in files:
            reply = httpx2.Response(404, request=httpx2.Request("GET", "http://127.0.0.1"))
            raise hub.errors.RemoteEntryNotFoundError(file, response=reply)
        return str(tmp_path / file)

    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(hub, "hf_hub_download", download)
    monkeypatch.setattr(hub, "list_repo_files", lambda name, revision: list(files))
    with pytest.raises(kvdemo.RequestError, match=message):
        kvdemo.load_model("some/repository" if on_the_hub else tmp_path)


def another_word(given, tokenizer):
    given.get_input_embeddings().weight[200] += 0.1


def another_tower(given, tokenizer):
    next(weight for name, weight in given.named_parameters() if "vision_tower" in name and weight.ndim == 2).mul_(1.1)


def one_more_token(given, tokenizer):
    tokenizer.add_tokens(["flowerpot"])


def small_adapter(given, tokenizer):
    weight = given.model.layers[1].self_attn.q_proj.weight
    weight += 0.02 * weight.std() * torch.outer(*(torch.randn(count) for count in weight.shape))


@pytest.mark.parametrize("change", [another_word, another_tower, one_more_token, small_adapter])
@pytest.mark.parametrize(
    ("made_in", "opened_in"),
    [(torch.float32, torch.float32), (torch.float32, torch.float16), (torch.bfloat16, torch.float16)],
)
def test_a_cache_opens_in_another_precision_but_under_no_change_that_rounding_cannot_explain(
    made_in, opened_in, change, folder, tmp_path
):
    def load(dtype, change=None):
        sees = path.name.startswith("llava")
        given = (hf.AutoModelForImageTextToText if sees else hf.AutoModelForCausalLM).from_pretrained(path, dtype=dtype)
        tokenizer = hf.AutoTokenizer.from_pretrained(path)
        with torch.no_grad():
            change and change(given, tokenizer)
        return kvdemo.load_model(given, tokenizer=tokenizer)

    torch.manual_seed(0)
    path = Path(folder("llava" if change is another_tower else "llama"))
    kvdemo.compress(load(made_in), [9, 200, 11], "knorm").save(tmp_path / "doc")
    kvdemo.load_cache(tmp_path / "doc", load(opened_in))
    with pytest.raises(kvdemo.RequestError, match=r"other weights|another tokenizer"):
        kvdemo.load_cache(tmp_path / "doc", load(opened_in, change))


def test_the_sketch_tells_a_small_adapter_from_rounding_99_times_in_100():
    missed = 0
    for seed in range(200):
        torch.manual_seed(seed)
        layer = torch.nn.Linear(64, 64)
        layer.device, weight = torch.device("cpu"), layer.weight.data
        made, same = sketch(copy.deepcopy(layer).bfloat16()), sketch(copy.deepcopy(layer).half())
        weight += 0.02 * weight.std() * torch.outer(torch.randn(64), torch.randn(64))
        assert same_weights(made, same)
        missed += same_weights(made, sketch(layer.half()))
    assert missed <= 2


def test_generate_refuses_a_model_whose_embedding_has_changed_since_its_last_use(folder):
    given = hf.AutoModelForCausalLM.from_pretrained(folder())
    cache = kvdemo.compress(kvdemo.load_model(given), [9, 200, 11], "knorm")
    with cache.for_generate(given, [9]), torch.no_grad():
        another_word(given, None)
    with pytest.raises(kvdemo.RequestError, match="other weights"), cache.for_generate(given, [9]):
        pass
