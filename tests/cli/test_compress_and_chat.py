"""`kvdemo compress` and `kvdemo chat`."""

import io
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import kvdemo
from kvdemo.api import runs
from kvdemo.cli import main
from kvdemo.io.files import writing_alone
from kvdemo.studies import made_up_questions

CONTEXT = "The bins go out on Friday. The spare key is under the third flowerpot."
HOW = ["--context-file", "doc.txt", "--strategy", "snapkv:window=4", "--ratio", "60%", "--system", "Be brief."]


def piped(data):
    return io.TextIOWrapper(io.BytesIO(data))


@pytest.fixture
def cache(command, tiny, tmp_path):
    (tmp_path / "doc.txt").write_text(CONTEXT)
    return kvdemo.compress(tiny(), CONTEXT, "snapkv", 0.6, window=4, system="Be brief.")


def test_compress_saves_what_python_does_and_shows_progress(command, cache, tiny):
    status, out, err = command("compress", *HOW, "--out", "doc.safetensors", "--json")
    expected = {"path": "doc.safetensors", "tokens": len(cache.context_ids), "size": cache.size, "nbytes": cache.nbytes}
    printed = json.loads(out)
    assert printed.pop("drift") > 0 and printed.pop("held_bytes") == cache.held_bytes
    assert (status, printed) == (0, expected) and err.count("Prefill") == 1
    assert kvdemo.load_cache("doc.safetensors", tiny()).ask("Where?") == cache.ask("Where?")


def test_chat_finds_the_saved_caches_model_and_goes_on_after_a_refusal(cache, capsys, monkeypatch):
    cache.save("doc.safetensors")
    monkeypatch.setattr("sys.stdin", piped(f"\ufeffWhere?\r\n\n{'word ' * 900}\nWhen?".encode()))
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


@pytest.mark.parametrize("strategy", ["snapkv", "auto", "q4_0"])
def test_compress_gives_one_account_of_the_bytes_and_the_drift(strategy, command, folder, tiny, monkeypatch):
    monkeypatch.setattr(made_up_questions, "make_up", lambda *given: ["Where?", "When?"])
    flags = (
        "--model",
        folder("llama-wide"),
        "--context",
        CONTEXT * 20,
        "--system",
        "Be brief. " * 9,
        "--strategy",
        strategy,
    )
    out = command("compress", *flags, "-o", "doc")[1]
    (document, full, system, held), size = map(float, re.findall(r"([\d.]+) MB", out)), re.search(r"([\d.]+)%", out)[1]
    cache = kvdemo.load_cache("doc", tiny("llama-wide"))
    assert (document / full, document + system) == pytest.approx((float(size) / 100, held), abs=0.011)
    assert f"{held:.2f} MB" in repr(cache) and held == round(cache.held_bytes / 1e6, 2)
    request = {
        "context": CONTEXT * 20,
        "system": "Be brief. " * 9,
        "lanes": [{"strategy": strategy}],
        "max_new_tokens": 16,
    }
    drifts = [kvdemo.run(request | {"question": text}, cache.model).lanes[0].drift for text in ("Where?", "When?")]
    assert float(re.search(r"2 made-up questions: ([\d.]+)", out)[1]) == pytest.approx(sum(drifts) / 2, abs=2e-3)


def test_no_command_and_no_other_chat_replaces_saved_turns(command, cache, tiny):
    talk = ["--save", "talk", "--question", "A?", "--max-new-tokens", 2]
    with writing_alone("talk"), ThreadPoolExecutor(1) as elsewhere:  # a thread has its own lock, as a process has
        assert "Another chat is writing" in elsewhere.submit(command, "chat", *talk).result()[2]
    assert command("chat", *talk)[0] == 0
    for arguments in (["compress", *HOW, "--out", "talk"], ["run", "--context", "a", "--html", "talk"]):
        assert "is a saved chat" in command(*arguments)[2]
    with pytest.raises(kvdemo.RequestError, match="is a saved chat"):
        cache.save("talk")
    first, second = (kvdemo.load_chat("talk", tiny()) for _ in range(2))
    first.ask("B?", max_new_tokens=2), second.ask("C?", max_new_tokens=2), first.save("talk"), first.save("talk")
    with pytest.raises(kvdemo.RequestError, match="Another chat has saved"):
        second.save("talk")
    assert kvdemo.load_chat("talk", tiny()).messages == first.messages


def test_an_answer_is_printed_though_the_disk_is_full_and_is_saved_with_the_next(command, tiny, monkeypatch):
    faults = [OSError(28, "No space left on device")]

    def fsync(file):
        if faults:
            raise faults.pop()

    monkeypatch.setattr(os, "fsync", fsync)
    status, out, error = command(
        "chat", "--save", "talk", "--question=A?", "--question=B?", "--max-new-tokens=2", "--json"
    )
    answers = [json.loads(line)["text"] for line in out.splitlines()]
    assert status == 2 and "No space left" in error
    assert [message["content"] for message in kvdemo.load_chat("talk", tiny()).messages[1::2]] == answers


def test_piped_questions_are_read_in_their_own_encoding(command, monkeypatch):
    monkeypatch.setattr("sys.stdin", piped("Where is the café’s key?\n".encode("cp1252") + b"\0\0\0\1\nWhen?"))
    first, refused, last = map(json.loads, command("chat", "--max-new-tokens", 2, "--json")[1].splitlines())
    assert (first["question"], last["question"]) == ("Where is the café’s key?", "When?") and "error" in refused
