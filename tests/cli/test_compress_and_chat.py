"""`kvdemo compress` and `kvdemo chat`."""

import io
import json
from pathlib import Path

import pytest

import kvdemo
from kvdemo.api import runs
from kvdemo.cli import main

CONTEXT = "The bins go out on Friday. The spare key is under the third flowerpot."
HOW = ["--context-file", "doc.txt", "--strategy", "snapkv:window=4", "--ratio", "60%", "--system", "Be brief."]


@pytest.fixture
def cache(command, tiny, tmp_path):
    (tmp_path / "doc.txt").write_text(CONTEXT)
    return kvdemo.compress(tiny(), CONTEXT, "snapkv", 0.6, window=4, system="Be brief.")


def test_compress_saves_what_python_does_and_shows_progress(command, cache, tiny):
    status, out, err = command("compress", *HOW, "--out", "doc.safetensors", "--json")
    expected = {"path": "doc.safetensors", "tokens": len(cache.context_ids), "size": cache.size, "nbytes": cache.nbytes}
    assert (status, json.loads(out)) == (0, expected) and err.count("Prefill") == 1
    assert kvdemo.load_cache("doc.safetensors", tiny()).ask("Where?") == cache.ask("Where?")


def test_chat_finds_the_saved_caches_model_and_goes_on_after_a_refusal(cache, capsys, monkeypatch):
    cache.save("doc.safetensors")
    monkeypatch.setattr("sys.stdin", io.StringIO(f"\ufeffWhere?\r\n\n{'word ' * 900}\nWhen?"))
    assert main(["chat", "doc.safetensors", "--max-new-tokens", "6", "--json"]) == 2
    first, refused, second = map(json.loads, capsys.readouterr().out.splitlines())
    chat = cache.chat()
    expected = [chat.ask(question, max_new_tokens=6).token_ids for question in ("Where?", "When?")]
    assert [first["token_ids"], second["token_ids"]] == expected and "Too many tokens" in refused["error"]


def test_chat_compresses_a_text_first_and_can_forget(command, cache):
    flags = [*HOW, "--question", "Where?", "--question", "When?", "--forget"]
    answers = [json.loads(line)["text"] for line in command("chat", *flags, "--json")[1].splitlines()]
    assert answers == [answer.text for answer in cache.ask(["Where?", "When?"])]
    shown = command("chat", *flags)[1]
    assert not all(text.isprintable() for text in answers) and shown.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compress", "-o", "x"], "nothing to compress"),
        (["compress", *HOW, "-o", "absent/x"], "a folder that exists"),
        (["compress", *HOW, "-o", "doc.txt"], "would overwrite the input"),
        (["compress", "--context", "a", "--strategy", "h2o,tova", "-o", "x"], "one strategy"),
        (["chat", "--context", " "], "nothing to compress"),
        (["chat", "doc.txt"], "not a saved cache"),
        (["chat", "x", "--ratio", "0.5"], "--ratio cannot go with a saved cache"),
        (["chat", *HOW, "--max-new-tokens", "0"], "max_new_tokens"),
    ],
)
def test_bad_input_is_refused_before_any_work(arguments, message, command, cache):
    status, out, err = command(*arguments)
    assert (status, out) == (2, "") and message in err and "Reading" not in err


def test_a_saved_cache_is_extended_into_another_file(command, tiny):
    Path("more.txt").write_text("The gate is green.")
    assert command("compress", "--context", "The bins go out.", "--strategy", "h2o", "-o", "doc")[0] == 0
    assert "would overwrite" in command("compress", "doc", "--context-file", "more.txt", "-o", "doc")[2]
    assert "--ratio cannot" in command("compress", "doc", "--context", "a", "--ratio", "0.1", "-o", "longer")[2]
    assert command("compress", "doc", *["--context-file", "more.txt"] * 2, "-o", "longer")[0] == 0
    expected = kvdemo.compress(tiny(), ["The bins go out.", *["The gate is green."] * 2], "full").context_ids
    assert kvdemo.load_cache("longer", tiny()).context_ids == expected


def test_a_chat_is_saved_after_every_turn_and_replaces_only_its_own_file(command, tiny):
    def ask(*flags):
        return command("chat", *flags, "--max-new-tokens", 4, "--json")

    assert command("compress", "--context", "The bins go out.", "--strategy", "h2o", "-o", "doc")[0] == 0
    assert "would overwrite" in ask("doc", "--save", "doc", "--question", "A?")[2]
    assert ask("doc", "--save", "talk", "--memory-mb", 0.01, "--question", "A?", "--question", "")[0] == 2
    assert "is not this chat" in ask("doc", "--save", "talk", "--question", "A?")[2]
    assert ask("talk", "--save", "talk", *(f"--question={text}" for text in ("B?", "/undo", "C?")))[0] == 0
    chat, saved = kvdemo.load_cache("doc", tiny()).chat(0.01), kvdemo.load_chat("talk", tiny())
    for question in ("A?", "C?"):
        chat.ask(question, max_new_tokens=4)
    assert saved.messages == chat.messages
    assert "cannot go with --port" in command("chat", "talk", "--port", 0, "--temperature", 0)[2]


def test_a_chat_needs_no_document_and_takes_a_precision(command, folder):
    flags = "--system", "Be brief.", "--question", "Hi?", "--max-new-tokens", 3, "--stop", "zzz", "--save", "talk"
    assert command("chat", *flags, "--dtype", "bfloat16")[0] == 0
    assert runs.models.loaded(folder(), "bfloat16") and len(kvdemo.load_chat("talk", folder()).messages) == 2
