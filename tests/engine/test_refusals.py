"""Refusals that must not mislead, cost much or come too late."""

import re
import subprocess
import sys
import tomllib
from importlib import metadata

import pytest
from conftest import ROOT
from packaging.specifiers import SpecifierSet

import kvdemo
from kvdemo.engine.plan import resolve
from kvdemo.errors import unknown
from kvdemo.models.prompt import encode
from kvdemo.schema.registry import available

MODELS = ["Qwen/Qwen2.5-1.5B-Instruct", "openai-community/gpt2"]


def hint(name):
    found = re.search(
        "Did you mean '(.*?)'",
        str(unknown("name", name, [*kvdemo.Request(context="a").to_dict(), *available(), *MODELS])),
    )
    return found and found[1]


def test_no_hint_offers_a_name_that_means_something_else():
    others = "messages top_k min_new_tokens stop input_ids max_length ids Qwen/Qwen2.5-7B-Instruct"
    assert {name: hint(name) for name in [*others.split(), ""] if hint(name)} == {}


def test_a_slip_or_a_shortened_name_gets_its_hint():
    meant = {"contxt": "context", "snapvk": "snapkv", "h20": "h2o", "topP": "top_p", "max_tokens": "max_new_tokens"}
    meant |= {"max_new_token": "max_new_tokens", "streaming": "streaming_llm", "StreamingLM": "streaming_llm"}
    meant |= {"gpt2": MODELS[1], "qwen/qwen2.5-1.5b-instruct": MODELS[0]}
    assert {name: hint(name) for name in meant} == meant


@pytest.fixture
def tokenised(tiny, monkeypatch):
    """The length of every text that the tokenizer is given."""
    lengths, real = [], tiny().tokenizer.encode
    monkeypatch.setattr(tiny().tokenizer, "encode", lambda text, **how: lengths.append(len(text)) or real(text, **how))
    return lengths


@pytest.mark.parametrize("field", ["context", "question", "answer_prefix"])
@pytest.mark.parametrize("check", [encode, resolve])
def test_a_text_far_past_the_limit_is_refused_without_tokenising_it_all(check, field, tiny, tokenised):
    with pytest.raises(kvdemo.RequestError, match=f"Too many tokens: the {field.replace('_', ' ')} .* 4096"):
        check(tiny(), kvdemo.Request(**{"context": "a", field: "漢" * 200_000}))
    assert sum(tokenised) < 20_000


def test_a_text_that_ids_replace_is_neither_refused_nor_tokenised(tiny, tokenised):
    request = kvdemo.Request(context="漢" * 200_000, question="漢" * 200_000, context_ids=[7, 8], question_ids=[9])
    prompt = resolve(tiny(), request).prompt
    assert (prompt.context, prompt.question) == ([7, 8], [9]) and sum(tokenised) < 1000


def test_a_long_text_of_long_tokens_fits_up_to_the_last_token(folder):
    model, word = kvdemo.load_model(folder()), "abcdefghij" * 5  # a cut through it makes 50 tokens of one
    model.tokenizer.hf_tokenizer.add_tokens([word])
    model.vocabulary += 1
    model.max_positions = 2000
    assert resolve(model, kvdemo.Request(context=word * 1995, max_new_tokens=1)).prompt.length == 1999
    with pytest.raises(kvdemo.RequestError, match="2000 in the prompt"):
        resolve(model, kvdemo.Request(context=word * 1996, max_new_tokens=1))


@pytest.mark.parametrize("minor", [10, 11, 14, 15])
def test_make_and_pip_accept_the_same_pythons_and_spaces_does_too(minor):
    ours = SpecifierSet(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"])
    [check] = re.findall(r'-c "(.*version_info.*)"', (ROOT / "Makefile").read_text())
    made = subprocess.run([sys.executable, "-Sc", f"import sys; sys.version_info = (3, {minor}, 1); {check}"])
    assert (made.returncode == 0) == (f"3.{minor}.1" in ours)
    assert made.returncode or f"3.{minor}.1" in SpecifierSet(metadata.metadata("spaces")["Requires-Python"])
