"""Chats in a fixed memory and in files, and ordinary generation against transformers'."""

import copy
import json
import re

import pytest
import tiny as tiny_models
import torch
from cases import kivi
from conftest import DATA
from hypothesis import given
from hypothesis import strategies as st

import kvdemo
from kvdemo.bench.kept_caches import live_tensor_bytes
from kvdemo.engine import growth
from kvdemo.engine.model_runner import Forward
from kvdemo.models.text_stream import StoppingStream

CONTEXT, SYSTEM = "The bins go out on Friday. The spare key is under the third flowerpot. " * 2, "Be brief."
SHORT = {"max_new_tokens": 8, "ignore_eos": True}
REWRITING = tiny_models.CHAT.replace("<|bot|>{% endif %}", "<|bot|><think></think>{% endif %}")
# As Qwen3's, it has tools in the opening and a switch at the end.
RICH = (
    "{% if tools %}<|system|>{{ tools | tojson }}</s>{% endif %}"
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content or m.tool_calls | tojson }}</s>{% endfor %}"
    "<|assistant|>{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "day", "parameters": {}}}]
CALL = {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": {"name": "day"}}]}


def with_template(stock, template):
    tokenizer = tiny_models.byte_tokenizer(chat_template=template)
    return kvdemo.load_model(stock, tokenizer=tokenizer), tokenizer


def generated(stock, tokenizer, messages, template=None, **settings):
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", **template or {})
    return stock.generate(**inputs, **{"max_new_tokens": 12} | settings)[0, inputs["input_ids"].shape[1] :].tolist()


@pytest.mark.parametrize("template", [tiny_models.CHAT, REWRITING], ids=["plain", "rewriting"])
@pytest.mark.parametrize("name", ["auto", "streaming_llm", "h2o", "rkv"])
def test_a_chat_ten_times_as_long_as_its_memory_stays_within_it(name, template, stock, monkeypatch):
    model, stretches, compact = with_template(stock("llama-wide"), template)[0], [], growth.compact
    monkeypatch.setattr(growth, "compact", lambda *given: stretches.append(given[2]) or compact(*given))
    memory, before = model.spec.cache_bytes(40, 2), live_tensor_bytes()
    chat = kvdemo.start_chat(model, name, system=SYSTEM, memory_mb=memory / 1e6)
    for turn in range(8):
        stretches.clear()
        answer = chat.ask(f"Turn {turn}: what goes out on Friday, and why?", **SHORT)
        assert answer.held_bytes == chat.held_bytes <= memory and len(stretches) <= 4
    assert answer.full_held_bytes > 10 * memory and live_tensor_bytes() - before < 6 * memory
    assert all(head[:12] == list(range(12)) for layer in answer.final_kept for head in layer)


@pytest.mark.parametrize("name", ["auto", "tova", "rkv"])
def test_too_little_memory_is_refused_with_the_least_that_works(name, tiny):
    cache = kvdemo.compress(tiny("llama-wide"), CONTEXT, name, 0.5)
    with pytest.raises(kvdemo.RequestError, match="too small to hold anything") as refusal:
        cache.chat(memory_mb=1e-4)
    least = float(re.search(r"works is ([\d.]*\d)", str(refusal.value))[1])
    chat = cache.chat(memory_mb=least)
    assert max(chat.held_bytes, *(chat.ask("And?", **SHORT).held_bytes for _ in range(3))) <= least * 1e6
    for wrong in (0, -1, "5", True, float("nan")):
        with pytest.raises(kvdemo.RequestError, match="memory_mb must be a number above 0"):
            cache.chat(wrong)


@pytest.mark.parametrize(
    ("family", "name", "options", "memory"),
    [
        ("llama-wide", "auto", {}, 0.04),
        ("llama", "h2o", {}, 0.02),
        ("llama", "rkv", {}, 0.03),
        ("gemma3", "tova", kivi(2), None),
        ("qwen3_5", "full", {}, None),
        ("llama-wide", "think_keys", {"keys": "q8_0"}, None),
        ("deepseek_v3", "kivi", {}, None),
    ],
)
def test_a_saved_chat_goes_on_as_if_it_had_never_stopped(family, name, options, memory, tiny, tmp_path, monkeypatch):
    chat = kvdemo.compress(tiny(family), CONTEXT, name, 0.7, **options).chat(memory)
    forced = {"forced_ids": tiny(family).tokenizer.encode("On Friday.")}
    for question in ("When do the bins go out?", "And where is the spare key?", "Which of the pots?"):
        chat.ask(question, **forced)
    chat.save(tmp_path / "talk")
    resumed, run, read = kvdemo.load_chat(tmp_path / "talk", tiny(family)), Forward.run, []
    assert (resumed.messages, resumed.held_bytes) == (chat.messages, chat.held_bytes)
    monkeypatch.setattr(Forward, "run", lambda self, feeds: read.append(len(feeds[0].tokens[0])) or run(self, feeds))
    answer = resumed.ask("Sure?", **SHORT)
    assert sum(read) < 25 and answer == chat.ask("Sure?", **SHORT)


def test_the_first_saved_chat_still_opens():
    chat = kvdemo.load_chat(DATA / "caches/chat.safetensors", DATA / "caches/model")
    assert [message["content"] for message in chat.messages[::2]] == ["When do the bins go out?", "And the key?"]
    assert chat.ask("Sure?", forced_ids=[70, 71, 72]).logprobs == pytest.approx([-5.7, -7.178, -6.208], abs=0.02)


def test_a_chat_and_a_cache_are_told_apart_and_a_changed_file_is_refused(tiny, tmp_path):
    cache = kvdemo.compress(tiny(), CONTEXT, "knorm")
    cache.save(tmp_path / "cache"), cache.chat().save(tmp_path / "chat")
    (tmp_path / "cut").write_bytes((tmp_path / "chat").read_bytes()[:-1] + b"?")
    for load, name, model, message in [
        (kvdemo.load_chat, "cache", "llama", "load_cache"),
        (kvdemo.load_cache, "chat", "llama", "load_chat"),
        (kvdemo.load_chat, "cut", "llama", "checksum"),
        (kvdemo.load_chat, "chat", "llama-yarn", "another model"),
    ]:
        with pytest.raises(kvdemo.RequestError, match=message):
            load(tmp_path / name, tiny(model))


@pytest.mark.parametrize("template", [tiny_models.CHAT, REWRITING], ids=["plain", "rewriting"])
@pytest.mark.parametrize(("name", "memory"), [("full", None), ("auto", 0.03), ("h2o", 0.02)])
def test_undo_forgets_a_turn_whole(name, memory, template, stock, tmp_path):
    model = with_template(stock(), template)[0]
    chat, calm = (kvdemo.compress(model, CONTEXT, name, 0.7).chat(memory) for _ in range(2))
    assert chat.ask("One?", **SHORT) == calm.ask("One?", **SHORT)
    chat.ask("A secret that is long enough to be compacted, or to push others out.", **SHORT)
    chat.undo()
    assert all("secret" not in model.tokenizer.decode(state.ids) for _, state in chat.history.states)
    assert chat.ask("Two?", **SHORT) == calm.ask("Two?", **SHORT) and chat.messages == calm.messages
    chat.undo(), chat.undo()
    assert chat.messages == [] and chat.ask("One?", **SHORT).text == calm.messages[1]["content"]
    chat.undo()
    with pytest.raises(kvdemo.RequestError, match="no turn to undo"):
        chat.undo()


@pytest.mark.parametrize("document", ["", CONTEXT])
@pytest.mark.parametrize("thinking", [False, True])
def test_messages_tools_and_the_templates_settings_give_transformers_tokens(document, thinking, stock):
    model, tokenizer = with_template(stock(), RICH)
    chat = kvdemo.compress(model, document, "full").chat() if document else kvdemo.start_chat(model, "full")
    first = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "Which day?"}]
    keywords = {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": thinking}, "max_new_tokens": 12}
    for new in (first, [{"role": "user", "content": "Look."}, CALL, {"role": "tool", "content": "Friday"}]):
        messages = chat.messages + copy.deepcopy(new)
        if document:  # what the template would put before it follows it
            content = f"{document}\n\n{SYSTEM}\n\n<|system|>{json.dumps(TOOLS)}\n\nWhich day?"
            messages[:2] = [{"role": "user", "content": content}]
        expected = generated(
            stock(), tokenizer, messages, {"tools": None if document else TOOLS, "enable_thinking": thinking}
        )
        if document:
            assert kvdemo.compress(model, document, "full").ask(chat.messages + new, **keywords).token_ids == expected
        assert chat.ask(new, **keywords).token_ids == expected
    request = {"context": CONTEXT, "question": "Day?", "thinking": thinking, "lanes": [{"strategy": "full"}]}
    asked = [{"role": "user", "content": f"{CONTEXT}\nDay?"}]
    [lane] = kvdemo.run(request | {"max_new_tokens": 12}, model).lanes
    assert lane.token_ids == generated(stock(), tokenizer, asked, {"enable_thinking": thinking})


@pytest.mark.parametrize(
    ("question", "keywords", "message"),
    [
        ("Go?", {"tools": TOOLS}, "no place for tools"),
        ("Go?", {"chat_template_kwargs": {"chat_template": "x"}}, "cannot set chat_template"),
        ("Go?", {"stop": [""]}, "stop takes"),
        ("Go?", {"top_k": -1}, "top_k"),
        ([{"role": "user", "content": 3}], {}, "must be text"),
        ([{"role": "system", "content": "Hi"}], {}, "no message from the user"),
        (" ", {}, "empty"),
    ],
)
def test_what_cannot_be_done_is_refused(question, keywords, message, tiny):
    with pytest.raises(kvdemo.RequestError, match=message):
        kvdemo.start_chat(tiny(), "full").ask(question, **keywords)


def test_a_model_with_no_template_chats_with_no_document(tiny, tmp_path):
    chat = kvdemo.start_chat(tiny("gpt2"), memory_mb=1)
    chat.save(tmp_path / "new")
    assert kvdemo.load_chat(tmp_path / "new", tiny("gpt2")).ask("Go on", **SHORT) == chat.ask("Go on", **SHORT)


def test_a_chat_takes_the_models_settings_but_stays_greedy(stock):
    publisher = copy.deepcopy(stock())
    publisher.generation_config.update(do_sample=True, temperature=5.0, top_k=1, repetition_penalty=1.8)
    model, tokenizer = with_template(publisher, tiny_models.CHAT)
    messages = [{"role": "user", "content": "aaa bbb"}]
    penalised, plain = (
        generated(stock(), tokenizer, messages, repetition_penalty=own, max_new_tokens=40) for own in (1.8, 1.0)
    )

    def ask(**keywords):
        return kvdemo.start_chat(model, "full").ask(messages, max_new_tokens=40, **keywords).token_ids

    assert ask() == ask(temperature=5) == penalised != plain == ask(repetition_penalty=1)
    assert ask(temperature=5, top_k=0) != penalised


def test_top_k_samples_only_from_the_best(tiny, stock):
    cache = kvdemo.compress(tiny(), [5, 6, 7], "full")
    with torch.inference_mode():
        best = stock()(torch.tensor([[5, 6, 7, 8]])).logits[0, -1].topk(3).indices.tolist()
    drawn = {cache.ask([8], max_new_tokens=1, temperature=50, top_k=3, seed=seed).token_ids[0] for seed in range(25)}
    assert drawn == set(best)


def test_a_stop_string_ends_the_answer_and_is_no_part_of_it(tiny):
    chat, pieces = kvdemo.start_chat(tiny(), "full"), []
    answer = chat.ask(
        "Go?", forced_ids=tiny().tokenizer.encode("an end, the END more"), stop=["END", "eh"], on_text=pieces.append
    )
    assert (answer.text, answer.finish, len(answer.token_ids)) == ("an end, the ", "stop", 15)
    assert "".join(pieces) == answer.text == chat.messages[-1]["content"]


@given(
    st.lists(st.text("ab", max_size=3), min_size=1, max_size=8),
    st.lists(st.text("ab", min_size=1, max_size=4), max_size=2),
)
def test_no_piece_shows_the_start_of_a_stop_string(pieces, stops):
    class Pieces:
        push = pieces.__getitem__

    stream, shown = StoppingStream(Pieces(), stops), ""
    for at in range(len(pieces)):
        shown += stream.push(at, at + 1 == len(pieces))
        if stream.stopped:
            break
    written = "".join(pieces[: at + 1])
    assert shown == written[: min((written.index(stop) for stop in stops if stop in written), default=None)]


def test_dir_lists_the_api():
    assert {"compress", "start_chat", "load_chat", "Lane", "parts"} <= set(dir(kvdemo)) and "os" not in dir(kvdemo)
