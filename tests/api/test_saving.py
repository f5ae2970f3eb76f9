"""Saved caches."""

import json
import shutil

import pytest
import torch
import transformers as hf
from cases import BUILT_IN, kivi
from conftest import DATA
from hypothesis import given
from hypothesis import strategies as st
from oracle import ids
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import kvdemo
from kvdemo.api import cache_file
from kvdemo.schema import registry

CONTEXT = "The bins go out on Friday. The spare key is under the third flowerpot. " * 2
FIXTURES = DATA / "caches"


def conversation(cache):
    chat = cache.chat()
    return [chat.ask(question, max_new_tokens=20, ignore_eos=True) for question in ("Where?", "When?")]


@pytest.mark.parametrize(
    ("family", "name", "options"),
    [
        *(("llama", name, {"system": "Be brief."}) for name in BUILT_IN),
        ("gemma3", "h2o", kivi(2)),
        ("deepseek_v3", "kvzip", kivi(4)),
        ("qwen3_5", "tova", {}),
        ("qwen2_5_vl", "prefixkv", {"image": True}),
    ],
)
def test_a_loaded_cache_answers_as_the_saved_one(family, name, options, tiny, stock, picture, tmp_path):
    options = {"image": picture} if "image" in options else options
    cache = kvdemo.compress(tiny(family), CONTEXT, name, 0.6, **options)
    cache.save(path := tmp_path / "doc.safetensors")
    loaded = kvdemo.load_cache(path, tiny(family))
    assert conversation(loaded) == conversation(cache)
    assert (loaded.size, loaded.nbytes) == (cache.size, cache.nbytes)
    sketch = 100 * len(list(stock(family).parameters()))  # the header has a record for each weight
    assert cache.nbytes < path.stat().st_size - sketch < cache.nbytes + 6000 and list(tmp_path.iterdir()) == [path]


ANSWERS = {
    name: own for path in sorted(FIXTURES.glob("answers*.json")) for name, own in json.loads(path.read_text()).items()
}


@pytest.mark.parametrize("name", ANSWERS)
def test_the_first_saved_caches_still_open(name):
    cache, expected = kvdemo.load_cache(FIXTURES / f"{name}.safetensors", FIXTURES / "model"), ANSWERS[name]
    answer = cache.ask("Where?", forced_ids=expected["token_ids"])
    assert answer.logprobs == pytest.approx(expected["logprobs"], abs=0.02)
    held = expected["held_bytes"]
    if name == "auto":  # its new tokens had 16 bits, and now have 8 and a header
        later = sum(at >= len(cache.context_ids) for layer in answer.final_kept for head in layer for at in head)
        held -= later * 2 * (cache.model.spec.layers[0].key_width - 2)
    assert (answer.kept, answer.held_bytes, cache.size) == (expected["kept"], held, expected["size"])


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "doc.safetensors"
    kvdemo.compress(tiny(), CONTEXT, "h2o").save(path)
    return path


def test_the_same_weights_open_it_under_any_name_backend_or_precision(saved, tiny, folder, stock, tmp_path):
    expected = kvdemo.load_cache(saved, tiny()).ask("Where?", forced_ids=ids(5)).logprobs
    moved = shutil.copytree(folder(), tmp_path / "moved")
    given = kvdemo.load_model(stock(), tokenizer=hf.AutoTokenizer.from_pretrained(moved), backend="transformers")
    for model, tolerance in ((moved, 0), (given, 1e-4), (kvdemo.load_model(moved, dtype="bfloat16"), 0.3)):
        answer = kvdemo.load_cache(saved, model).ask("Where?", forced_ids=ids(5))
        assert answer.logprobs == pytest.approx(expected, abs=tolerance)


def test_another_model_or_shape_is_refused_by_name(saved, tiny, folder, tmp_path):
    tuned = hf.AutoModelForCausalLM.from_pretrained(folder())
    tuned.model.layers[1].mlp.up_proj.weight.data += 0.01
    for model, message in [
        (tiny("qwen3"), f"made with {folder()}, and {folder('qwen3')} has another shape: .* 16 and 16 wide"),
        (tiny("mistral"), "another shape: .* window of 11"),
        (tiny("llama-yarn"), f"{folder('llama-yarn')} is another model"),
        (kvdemo.load_model(tuned), "has changed since"),
    ]:
        with pytest.raises(kvdemo.RequestError, match=message):
            kvdemo.load_cache(saved, model)
    model = kvdemo.load_model(folder())
    model.revision = "abc"
    kvdemo.compress(model, CONTEXT, "knorm").save(tmp_path / "old")
    model.revision = "def"  # as after a commit to the model card
    kvdemo.load_cache(tmp_path / "old", model)
    with pytest.raises(kvdemo.RequestError, match="load the model with revision='abc'"):
        kvdemo.load_cache(tmp_path / "old", kvdemo.load_model(tuned))


def test_a_hub_model_has_a_revision_and_is_the_same_model_from_memory(gpt2):
    given = kvdemo.load_model(hf.AutoModelForCausalLM.from_pretrained(gpt2.name), backend="transformers")
    assert len(gpt2.revision) == 40 and given.fingerprint.matches(gpt2.fingerprint)
    assert kvdemo.load_model(gpt2.name, dtype="float16", revision=gpt2.revision).fingerprint.matches(gpt2.fingerprint)


@given(share=st.floats(0, 1, exclude_max=True), in_header=st.booleans(), cut=st.booleans())
def test_any_cut_or_altered_byte_is_refused(saved, tiny, share, in_header, cut):
    data = bytearray(saved.read_bytes())
    place = int(share * (8 + int.from_bytes(data[:8], "little") if in_header else len(data)))
    data[place] ^= 1
    (broken := saved.with_name("broken")).write_bytes(data[:place] if cut else data)
    with pytest.raises(kvdemo.RequestError, match=r"damaged|not a cache|has format"):
        kvdemo.load_cache(broken, tiny())


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: tensors["0.counts"].add_(1),
        lambda tensors: tensors["0.counts"].fill_(2**30),
        lambda tensors: tensors["0.positions"].fill_(-1),
        lambda tensors: tensors["context_ids"].fill_(10**6),
        lambda tensors: tensors.pop("0.keys.data"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_whatever_the_checksum(change, saved, tiny, tmp_path):
    header, tensors, _ = cache_file.read(saved)
    change(tensors)
    cache_file.write(tmp_path / "forged", header, tensors)
    with pytest.raises(kvdemo.RequestError, match="damaged or was altered"):
        kvdemo.load_cache(tmp_path / "forged", tiny())


def test_other_files_are_named_for_what_they_are(saved, tiny, folder, tmp_path):
    with safe_open(saved, "pt") as file:
        save_file(load_file(saved), tmp_path / "newer", file.metadata() | {cache_file.VERSION_KEY: "3"})
    torch.save({"a": 1}, tmp_path / "pickle")
    for path, message in [
        (tmp_path / "newer", "has format '3'"),
        (tmp_path / "pickle", "not a saved cache"),
        (f"{folder()}/model.safetensors", "not a cache that kvdemo saved"),
        (tmp_path / "absent", "no file"),
        (tmp_path, "no file"),
    ]:
        with pytest.raises(kvdemo.RequestError, match=message):
            kvdemo.load_cache(path, tiny())


def test_a_plugins_cache_opens_without_the_plugin(tiny, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(registry, "_registry", dict(registry._registry))

        @kvdemo.register
        class Oldest(kvdemo.Evicting):
            name = "oldest"

            def score(self, layer):
                return -layer.positions

        cache = kvdemo.compress(tiny(), CONTEXT, "oldest", **kivi(4))
        cache.save(tmp_path / "doc")
        expected = conversation(cache)
    assert conversation(kvdemo.load_cache(tmp_path / "doc", tiny())) == expected
