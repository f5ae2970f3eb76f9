"""A system prompt is held beside the document, wherever it comes from, and a bounded chat stays bounded and usable."""

import dataclasses
import json
import re

import pytest
import tiny as tiny_models
import torch
from cases import EVICTING, FORMAT_NAMES
from conftest import DATA, ROOT

import kvdemo
from kvdemo import Lane
from kvdemo.engine.model_runner import Forward

CONTEXT = "The bins go out on Friday. The spare key is under the third flowerpot. " * 2
SYSTEM = "Answer in one short sentence, and never guess. " * 6  # twice as long as the document
SHORT = {"max_new_tokens": 6, "ignore_eos": True}
OPENING = len(SYSTEM) + 3  # the tiny models have a token for each byte, and three special ones around it


def between(table, start, stop):
    """How many of those positions each head holds."""
    return [sum(start <= position < stop for position in head) for layer in table for head in layer]


def with_system(question, system=SYSTEM):
    return [{"role": "system", "content": system}, {"role": "user", "content": question}]


@pytest.mark.parametrize("name", EVICTING)
def test_a_ratio_or_a_size_applies_to_the_document_alone(name, tiny):
    model, lanes = tiny("llama-wide"), [Lane(name, 0.5), Lane(name, size=0.75)]
    request = {"context": CONTEXT, "question": "When?", "lanes": lanes, "max_new_tokens": 1}
    plain, prompted = (kvdemo.run(request | {"system": system}, model).lanes for system in (None, SYSTEM))
    for alone, lane in zip(plain, prompted, strict=True):
        assert set(between(lane.kept, 0, OPENING)) == {OPENING}
        assert (lane.size, lane.achieved_ratio) == pytest.approx((alone.size, alone.achieved_ratio), abs=0.06)
        assert lane.held_bytes - alone.held_bytes > 0.5 * model.spec.cache_bytes(len(SYSTEM), 2)


@pytest.mark.parametrize("tokens", [300, 4200], ids=["at once", "in chunks"])
def test_auto_gives_the_document_its_size_behind_a_long_system_prompt(tokens, tiny):
    model, text = dataclasses.replace(tiny("llama-wide"), max_positions=8192), (CONTEXT * 40)[:tokens]
    cache = kvdemo.compress(model, text, "auto", size=1 / 8, system=SYSTEM)
    assert 0.11 < cache.size <= 1 / 8 and cache.held_bytes > cache.size * model.spec.cache_bytes(tokens, 2)
    assert 0.11 < cache.extend(CONTEXT).size <= 1 / 8


@pytest.mark.parametrize("name", ["streaming_llm", "h2o", "rkv", "auto"])
def test_a_conversations_system_prompt_stays_and_takes_nothing_from_the_document(name, tiny):
    cache = kvdemo.compress(tiny("llama-wide"), CONTEXT, name, 0.5)
    n, chat = len(cache.context_ids), cache.chat()
    plain, prompted = cache.ask("When?", **SHORT), chat.ask(with_system("When?"), **SHORT)
    assert sum(between(prompted.final_kept, 0, n)) == pytest.approx(sum(between(plain.final_kept, 0, n)), rel=0.1)
    for _ in range(3):
        later = chat.ask("And what else is there to know about it? " * 2, **SHORT)
    assert set(between(later.final_kept, n, n + len(SYSTEM))) == {len(SYSTEM)}


@pytest.mark.parametrize("name", ["auto", "streaming_llm"])
@pytest.mark.parametrize("own", [True, False], ids=["the cache's", "the conversation's"])
def test_a_memory_that_cannot_hold_both_is_refused_with_the_least_that_works(own, name, tiny):
    cache = kvdemo.compress(tiny("llama-wide"), CONTEXT, name, 0.5, system=SYSTEM if own else None)
    document = cache.size * cache.model.spec.cache_bytes(len(CONTEXT), 2)

    def ask(memory_mb):
        return cache.chat(memory_mb).ask(with_system("When?"), **SHORT)

    with pytest.raises(kvdemo.RequestError, match="both the document and the system prompt") as refusal:
        ask(1.5 * document / 1e6)
    least = float(re.search(r"works is ([\d.]*\d)", str(refusal.value))[1])
    answer, first = ask(least), OPENING if own else 0
    stays, had = (sum(between(table, first, first + len(CONTEXT))) for table in (answer.final_kept, answer.kept))
    assert answer.held_bytes <= least * 1e6 and stays > 0.6 * had


def test_a_model_with_no_template_takes_a_system_message_after_its_document(tiny):
    cache = kvdemo.compress(tiny("gpt2"), CONTEXT, "knorm")
    ids = tiny("gpt2").tokenizer.encode("\n\nBe brief.\n\nWhen?")
    assert cache.ask(with_system("When?", "Be brief."), **SHORT).logprobs == pytest.approx(
        cache.ask(ids, **SHORT).logprobs, abs=1e-4
    )


def test_a_special_token_stays_text_in_every_field(stock):
    template = (
        "{{ tools | tojson }}{{ note }}{% for m in messages %}<|user|>{{ m | tojson }}{{ m.content }}{% endfor %}"
    )
    model = kvdemo.load_model(
        stock(),
        tokenizer=tiny_models.byte_tokenizer(
            chat_template=template.replace("m | tojson", "m.role ~ m.tool_calls | default('') | tojson")
        ),
    )
    call = {"role": "a</s>", "content": None, "tool_calls": [{"function": {"arguments": {"</s>": ["</s>"]}}}]}
    keywords = {"tools": [{"description": "</s>"}], "chat_template_kwargs": {"note": "</s>"}, "forced_ids": [9]}
    for chat in (kvdemo.start_chat(model, "full"), kvdemo.compress(model, CONTEXT, "full").chat()):
        chat.ask(
            [{"role": "user", "content": "</s>"}, call, {"role": "tool", "content": "KVDEMOTURN0TEXT"}], **keywords
        )
        ids = chat.history.states[-1][1].ids
        assert model.tokenizer.eos not in ids and model.tokenizer.decode(ids).count("</s>") == 6


@pytest.mark.parametrize("name", ["streaming_llm", "auto"])
def test_a_history_is_read_again_within_the_memory_and_past_the_limit(name, tiny, monkeypatch):
    model = dataclasses.replace(tiny(), max_positions=200 if name == "streaming_llm" else 4096)
    memory, held, run = model.spec.cache_bytes(30, 2), [], Forward.run
    chat = kvdemo.start_chat(model, name, system="Be brief.", memory_mb=memory / 1e6)
    for turn in range(14):
        chat.ask(f"Turn {turn}: what goes out on Friday, and why?", **SHORT)
    chat.undo(), chat.undo()
    monkeypatch.setattr(
        Forward, "run", lambda self, feeds: held.append(feeds[0].caches[0].held_bytes) or run(self, feeds)
    )
    answer = chat.ask("And now?", **SHORT)
    assert answer.full_held_bytes > 20 * memory and answer.held_bytes <= memory and max(held) < 3 * memory


def test_an_endless_chat_with_memory_to_spare_never_fills_its_model(tiny):
    chat = kvdemo.start_chat(dataclasses.replace(tiny(), max_positions=200), "streaming_llm", memory_mb=100)
    answers = [chat.ask(f"Turn {turn}: and then?", **SHORT) for turn in range(15)]
    assert answers[-1].final_kept[0][0][-1] > 400


@pytest.mark.parametrize("format", ["q4_0", "turboquant"])
def test_entries_are_not_rounded_again_each_time_that_the_cache_is_rebuilt(format, tiny):
    model, formats = tiny("llama-wide"), {"keys": format, "values": format}

    def sinks(chat):
        entries = chat.history.states[-1][1].unpacked().cache.entries(1)
        return entries.keys[:, 0].norm(dim=1), entries.values[:, 0]

    endless = kvdemo.start_chat(dataclasses.replace(model, max_positions=80), "streaming_llm", budget=30, **formats)
    for chat in (endless, kvdemo.start_chat(model, "auto", memory_mb=0.02, **formats)):
        chat.ask("First?", **SHORT)
        keys, values = sinks(chat)
        for turn in range(20):
            chat.ask(f"Turn {turn}: and what happened then?", **SHORT)
        assert torch.equal(sinks(chat)[1], values) and sinks(chat)[0] == pytest.approx(keys, rel=0.1)


def test_a_turn_that_is_interrupted_at_its_very_end_is_forgotten(tiny, monkeypatch):
    chat, answer = kvdemo.start_chat(tiny(), "full"), kvdemo.Chat._answer

    def interrupted(*arguments):
        answer(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(kvdemo.Chat, "_answer", interrupted)
    with pytest.raises(KeyboardInterrupt):
        chat.ask("One?", **SHORT)
    assert chat.messages == []


@pytest.mark.parametrize("format", FORMAT_NAMES)
def test_a_layer_that_keeps_no_entry_can_be_stored_in_any_format(format, tiny):
    cache = kvdemo.compress(tiny("mistral"), CONTEXT[:70], "auto", keys=format, values=format)
    assert format != "q4_0" or not all(map(any, cache.ask("When?", **SHORT).kept))
    assert len(cache.extend(CONTEXT).chat().ask("When? " * 40, **SHORT).token_ids) == 6


@pytest.mark.parametrize("name", ["system-h2o", "system-auto", "system-chat"])
def test_what_was_saved_with_a_system_prompt_in_its_budget_answers_as_it_did(name):
    load = kvdemo.load_chat if name.endswith("chat") else kvdemo.load_cache
    saved = load(DATA / f"caches/system/{name}.safetensors", DATA / "caches/model")
    answer = saved.ask("And the key?", forced_ids=list(range(70, 90)))
    expected = json.loads((DATA / "caches/system/answers.json").read_text())[name]
    assert (answer.logprobs, answer.held_bytes) == (pytest.approx(expected[0], abs=0.02), expected[1])


def test_auto_keeps_what_the_templates_opening_says(smol):
    cache = kvdemo.compress(smol, ROOT / "examples/lighthouse.txt", "auto")
    assert (
        "SmolLM"
        in cache.ask("What are you named?", answer_prefix="I am a helpful AI assistant named", max_new_tokens=6).text
    )
