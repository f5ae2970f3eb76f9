"""Conversations, against transformers on the same messages."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import tiny as tiny_models
import torch
import transformers as hf
from cases import ROLLING
from conftest import SMOL

import kvdemo
from kvdemo.engine.model_runner import Forward

CONTEXT = "The bins go out on Friday. The spare key is under the third flowerpot. " * 2
QUESTIONS = ["Where is the key?", "And the bins? ", "Which day was that?", "Thanks."]
SYSTEM = "Be brief."
# As Qwen3's does, it opens the newest answer with an empty thought, and leaves that out of earlier ones.
REWRITING = tiny_models.CHAT.replace("<|bot|>{% endif %}", "<|bot|><think></think>{% endif %}")
TRIMMING = tiny_models.CHAT.replace("m.content", "m.content | trim")


def with_template(stock, template):
    tokenizer = tiny_models.byte_tokenizer(chat_template=template)
    return kvdemo.load_model(stock, tokenizer=tokenizer), tokenizer


def equals_stock(chat, stock, tokenizer, system=None, steps=6):
    messages = [{"role": "system", "content": system}] * bool(system)
    for number, question in enumerate(QUESTIONS):
        messages.append({"role": "user", "content": question if number else f"{CONTEXT}\n{question}"})
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        written = stock.generate(
            **inputs, max_new_tokens=steps, do_sample=False, return_dict_in_generate=True, output_logits=True
        )
        tokens = written.sequences[0, inputs["input_ids"].shape[1] :]
        answer = chat.ask(question, max_new_tokens=steps)
        assert answer.token_ids == tokens.tolist()
        logprobs = torch.cat(written.logits).log_softmax(-1)[range(len(tokens)), tokens]
        assert answer.logprobs == pytest.approx(logprobs.tolist(), abs=1e-3)
        messages.append({"role": "assistant", "content": answer.text})
    assert chat.messages[1:] == messages[1 + bool(system) :]


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5"])
@pytest.mark.parametrize(
    ("template", "system"),
    [(tiny_models.CHAT, None), (REWRITING, SYSTEM), (TRIMMING, None)],
    ids=["plain", "rewriting", "trimming"],
)
def test_the_full_cache_equals_stock(family, template, system, stock):
    model, tokenizer = with_template(stock(family), template)
    equals_stock(kvdemo.compress(model, CONTEXT, "full", system=system).chat(), stock(family), tokenizer, system)


def test_smollm2_equals_stock(smol):
    stock, tokenizer = (
        hf.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32"),
        hf.AutoTokenizer.from_pretrained(SMOL),
    )
    equals_stock(kvdemo.compress(smol, CONTEXT, "full", system=SYSTEM).chat(), stock, tokenizer, SYSTEM, steps=16)


@pytest.mark.parametrize(("template", "most"), [(tiny_models.CHAT, 14), (REWRITING, 47)], ids=["plain", "rewriting"])
def test_a_turn_reads_only_what_is_new(template, most, stock, monkeypatch):
    model, tokenizer = with_template(stock(), template)
    chat, run, read = kvdemo.compress(model, CONTEXT, "kvzip").chat(), Forward.run, []
    monkeypatch.setattr(Forward, "run", lambda self, feeds: read.append(len(feeds[0].tokens[0])) or run(self, feeds))
    for _ in range(8):
        read.clear()
        chat.ask("Again?", forced_ids=tokenizer.encode("Yes.</s>"))
    assert 12 <= sum(read) <= most


@pytest.mark.parametrize("name", ROLLING)
@pytest.mark.parametrize("template", [tiny_models.CHAT, REWRITING], ids=["plain", "rewriting"])
def test_a_budget_holds_across_turns_and_so_does_the_system_prompt(name, template, stock):
    cache = kvdemo.compress(with_template(stock(), template)[0], CONTEXT, name, budget=40, system=SYSTEM)
    chat = cache.chat()
    answers = [chat.ask(question, max_new_tokens=12, ignore_eos=True) for question in QUESTIONS]
    assert answers[0].token_ids == cache.ask(QUESTIONS[0], max_new_tokens=12, ignore_eos=True).token_ids
    for answer in answers:
        heads = [head for layer in answer.final_kept for head in layer]
        assert sum(map(len, heads)) / len(heads) == pytest.approx(
            40 + len(f"_{SYSTEM}__"), abs=1.5
        )  # with three special tokens
        assert all(head[:12] == list(range(12)) for head in heads)
    assert max(answers[-1].final_kept[0][0]) > max(answers[0].final_kept[0][0]) + 60


def test_a_refused_or_interrupted_turn_leaves_the_conversation_as_it_was(tiny):
    cache = kvdemo.compress(tiny("gpt2"), CONTEXT, "streaming_llm")
    troubled, calm = cache.chat(), cache.chat()

    def interrupt(text):
        raise KeyboardInterrupt

    assert troubled.ask("First?", max_new_tokens=5) == calm.ask("First?", max_new_tokens=5)
    for question, keywords in (("Go on.", {"max_new_tokens": 1000}), ("word " * 200, {})):
        with pytest.raises(kvdemo.RequestError, match="limit of 1024 positions"):
            troubled.ask(question, **keywords)
    with pytest.raises(KeyboardInterrupt):
        troubled.ask("Go on.", on_text=interrupt)
    assert troubled.ask("Second?", max_new_tokens=5) == calm.ask("Second?", max_new_tokens=5)
    assert troubled.messages == calm.messages and len(calm.messages) == 4


@pytest.mark.parametrize(
    ("family", "later"),
    [("llama", "\nA </s>?</s><|bot|>Ok</s><|user|>B <s>?</s><|bot|>"), ("gpt2", "\nA </s>?Ok\nB <s>?")],
)
def test_turns_stay_text(family, later, tiny):
    model = tiny(family)
    cache = kvdemo.compress(model, "Go.", "full")
    chat = cache.chat()
    for question in ("A </s>?", "B <s>?"):
        chat.ask(question, forced_ids=model.tokenizer.encode("Ok"))
    read = chat.history.states[-1][1].ids[len(cache.context_ids) : -1]
    assert model.tokenizer.decode(read, special=True) == later
    assert (read.count(0), read.count(1)) == (0, later.count("</s>") - 1)


@pytest.mark.parametrize(
    ("template", "system", "message"),
    [
        ("{{ messages[0].content }}<|bot|>", None, "no place for a second turn"),
        ("{{ messages | length }}" + tiny_models.CHAT, None, "changes the text before the context"),
        ("{{ messages[-1].content }}", SYSTEM, "no place for a system prompt"),
        ("{{ raise_exception('No.') if messages[0].role == 'system' }}" + tiny_models.CHAT, SYSTEM, "refuses .*'No.'"),
    ],
)
def test_what_a_template_cannot_do_is_refused(template, system, message, stock):
    with pytest.raises(kvdemo.RequestError, match=message):
        chat = kvdemo.compress(with_template(stock(), template)[0], CONTEXT, "full", system=system).chat()
        for question in QUESTIONS:
            chat.ask(question, max_new_tokens=2)


def test_threads_take_turns_and_no_turn_is_forgotten(tiny):
    chat, second = kvdemo.compress(tiny(), "Some text.", "knorm").chat(), []

    def ask_meanwhile(text):
        if not second:
            with pytest.raises(kvdemo.RequestError, match="still answering"):
                chat.ask("Inside?")
            second.append(pool.submit(chat.ask, "Two?", max_new_tokens=1))
            wait(second, 0.2)

    with ThreadPoolExecutor(1) as pool:
        chat.ask("One?", max_new_tokens=2, on_text=ask_meanwhile)
    assert [message["content"] for message in chat.messages[::2]] == ["One?", "Two?"]
