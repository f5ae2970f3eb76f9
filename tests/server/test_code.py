"""The lines behind "Use this in code" for one lane. They are run, and must give that lane's tokens."""

import shlex
import shutil

import pytest
import torch
import transformers as hf
from cases import kivi
from oracle import ids
from PIL import Image

import kvdemo
from kvdemo.cli import build_parser, main
from kvdemo.io.image import data_uri
from kvdemo.server.page.lane_snippet import Setup, differences, lane_commands, lane_snippet

TEXTS = {"context": "The 'key' is under\nthe \"third\" pot.\\ 😀 " * 4, "question": "Where?\n'''", "max_new_tokens": 8}


def executed(request, setup=None):
    names = {}
    exec(lane_snippet(request, request.lanes[0], setup or Setup.of(request, [request.model], None)), names)
    return names


@pytest.mark.parametrize(
    ("family", "lane", "fields"),
    [
        ("llama", {"strategy": "full"}, {"question": ""}),
        ("llama", {"strategy": "h2o", "budget": 30}, {"system": "Be a 'pirate'.\n", "answer_prefix": "It is"}),
        ("llama", {"strategy": "random", "ratio": 0.8}, {"seed": 7, "system": ""}),
        ("llama", {"strategy": "snapkv", "ratio": 0.7, "options": {"window": 4, **kivi(8)}}, {"ignore_eos": True}),
        ("llama", {"strategy": "prefixkv", "options": {"profile": [0.2, 0.9, 0.4]}}, {}),
        ("gpt2", {"strategy": "knorm", "ratio": 0}, {"context_ids": ids(30), "question_ids": ids(3, 1)}),
        ("lfm2", {"strategy": "kvzip", "ratio": 0.75}, {}),
        ("llava", {"strategy": "adakv"}, {"image": data_uri(Image.effect_mandelbrot((40, 30), (-2, -1, 1, 1), 20))}),
        ("llava", {"strategy": "knorm"}, {"image": data_uri(Image.new("RGB", (40, 30), "red")), "context": ""}),
    ],
)
def test_the_lines_give_the_lanes_tokens(family, lane, fields, folder, tiny):
    request = kvdemo.Request.from_dict({"model": folder(family), **TEXTS, "lanes": [lane], **fields})
    names, [ran] = executed(request), kvdemo.run(request, tiny(family)).lanes
    assert names["new_tokens"].tolist() == ran.token_ids
    assert names["cache"].size == ran.size


def test_a_publishers_sampling_penalty_and_precision_do_not_enter(folder, tiny, tmp_path):
    published = shutil.copytree(folder(), tmp_path / "model")
    settings = {"do_sample": True, "temperature": 5.0, "repetition_penalty": 9.0, "no_repeat_ngram_size": 1}
    hf.GenerationConfig(**settings, eos_token_id=1).save_pretrained(published)
    hf.AutoConfig.from_pretrained(published, dtype="bfloat16").save_pretrained(published)
    request = kvdemo.Request(model=str(published), **TEXTS | {"max_new_tokens": 30}, lanes=[kvdemo.Lane("kvzip")])
    names, [ran] = executed(request), kvdemo.run(request, tiny()).lanes
    assert len(set(ran.token_ids)) < len(ran.token_ids)  # so that a penalty would show
    assert names["new_tokens"].tolist() == ran.token_ids and names["hf_model"].dtype == torch.float32
    on_gpu = Setup.of(request, [], {"dtype": "bfloat16", "device": "cuda"})
    assert executed(request, on_gpu)["hf_model"].dtype == torch.bfloat16


@pytest.mark.parametrize("loader", ["text", "kvdemo"])
def test_a_sampled_lane_gets_its_own_draws_from_ask(loader, folder, tiny):
    sampling = {"temperature": 0.9, "top_p": 0.8, "seed": 3}
    request = kvdemo.Request(model=folder(), **TEXTS, **sampling, lanes=[kvdemo.Lane("knorm")])
    answer = executed(request, Setup(loader, "float32", on_gpu=False))["answer"]
    assert answer.token_ids == kvdemo.run(request, tiny()).lanes[0].token_ids


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"question_visible": True}, "never sees a question"),
        ({"ratio_changes": [{"step": 2, "ratio": 0.9}]}, "has one ratio"),
        ({"forced_ids": [5, 6]}, "chooses its own"),
    ],
)
def test_what_compress_cannot_express_is_said(fields, words):
    plain, setup = {**TEXTS, "lanes": [{"strategy": "knorm"}]}, Setup("text", "float32", on_gpu=False)
    usual, request = kvdemo.Request.from_dict(plain), kvdemo.Request.from_dict(plain | fields)
    assert differences(usual, usual.lanes[0], setup) == []
    comment = lane_snippet(request, request.lanes[0], setup).partition("\n\n")[0]
    assert words in comment.replace("\n# ", " ")


@pytest.mark.parametrize(
    "lane", [kvdemo.Lane("snapkv", budget=9, options={"window": 4}), kvdemo.Lane("auto", size=0.5)]
)
def test_the_commands_compress_as_the_lane_does_and_keep_text_as_text(lane, folder, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KVDEMO_DTYPE", "")
    request = kvdemo.Request(
        model=folder(),
        context="The bins go out on Friday.",
        system="-$(x) 'y'",
        question="When?",
        lanes=[lane],
        max_new_tokens=4,
    )
    (tmp_path / "document.txt").write_text(request.context)
    compress, serve = (
        shlex.split(line)[1:] for line in lane_commands(request, lane, Setup("text", "float32", False)).split("\n")
    )
    assert main(compress) == 0 and build_parser().parse_args(serve).port == 8080
    answer = kvdemo.load_cache(serve[1], tiny()).ask("When?", max_new_tokens=4)
    assert answer.logprobs == pytest.approx(kvdemo.run(request, tiny()).lanes[0].logprobs, abs=1e-3)


def test_the_commands_for_a_picture_with_no_text_need_no_document(folder, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KVDEMO_DTYPE", "")
    picture = Image.new("RGB", (40, 30), "red")
    picture.save("picture.png")
    request = kvdemo.Request(model=folder("llava"), image=data_uri(picture), lanes=[kvdemo.Lane("knorm")])
    compress = lane_commands(request, request.lanes[0], Setup("vision", "float32", False)).split("\n")[0]
    assert main(shlex.split(compress)[1:]) == 0
    assert kvdemo.load_cache("document.safetensors", tiny("llava")).size == pytest.approx(0.5, abs=0.05)
