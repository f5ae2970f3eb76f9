"""The server's budgets and its queue, and failures of the Hub, without a server."""

import ast
import json
import threading
import weakref

import httpx2
import huggingface_hub
import pytest
from driver import wait_until
from huggingface_hub import errors
from hypothesis import given
from hypothesis import strategies as st
from oracle import ids

import kvdemo
from kvdemo.engine.shelf import Shelf
from kvdemo.ui.lab import Lab
from kvdemo.ui.line import Line
from kvdemo.ui.local import LocalHost
from kvdemo.ui.snippet import snippet

REQUEST = {"context_ids": ids(1000), "max_new_tokens": 3, "ignore_eos": True}


def work(lab, secret, request=REQUEST, number=1):
    lab.work({"secret": secret, "number": number, "kind": "run", "request": request}, f"session {secret}")
    return json.loads(lab.call("pull", {"secret": secret, "number": number, "received": 0}))["result"]


def test_kept_contexts_stay_in_their_budget_and_leave_with_the_visitor(folder, monkeypatch):
    monkeypatch.setenv("KVDEMO_VISITOR_MB", "2")
    lab, contexts = Lab(LocalHost(), [folder()]), []
    for secret in "abcde":
        assert work(lab, secret)[-1]["type"] == "done"
        contexts.append(weakref.ref(lab.visitors.visit(secret).context))
    assert sum(lab.visitors.visit(secret).nbytes for secret in "abcde") <= 2e6
    assert lab.visitors.visit("a").context is None and lab.visitors.visit("e").context
    for secret in "abcde":
        lab.leave(f"session {secret}")
    assert len(lab.visitors) == 0
    wait_until(lambda: not any(context() for context in contexts), 10)  # with no help from the cycle collector


def test_a_run_that_cannot_fit_is_refused_with_both_sizes(folder, monkeypatch):
    monkeypatch.setenv("KVDEMO_RUN_MB", "1")
    assert "MB of cache, and this server allows 1." in work(Lab(LocalHost(), [folder()]), "a")[-1]["text"]


def test_the_line_is_first_come_first_served_and_tells_each_their_place():
    line, places, order, threads = Line(seats=1, memory=10), {}, [], []

    def wait(name):
        with line.seat(None, 1, lambda place: places.setdefault(name, place)):
            order.append(name)

    with line.seat(None, 1, print):
        for name in "abc":
            threads.append(threading.Thread(target=wait, args=[name]))
            threads[-1].start()
            wait_until(lambda name=name: name in places)
    for thread in threads:
        thread.join()
    assert (places, order, len(line)) == ({"a": 1, "b": 2, "c": 3}, list("abc"), 0)


def test_the_shelf_drops_the_least_recently_used_model(folder, tiny):
    shelf = Shelf(tiny("llama").weight_bytes + tiny("qwen3").weight_bytes)
    for name in ("llama", "mistral", "llama", "qwen3"):
        shelf.get(folder(name))
    assert [bool(shelf.loaded(folder(name))) for name in ("llama", "mistral", "qwen3")] == [True, False, True]


RESPONSE = httpx2.Response(403, request=httpx2.Request("GET", "http://127.0.0.1/"))


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (errors.GatedRepoError("gated", response=RESPONSE), "is gated. Accept its terms"),
        (errors.RepositoryNotFoundError("missing", response=RESPONSE), "Unknown model 'some/model'"),
        (httpx2.ConnectError("down"), "could not be downloaded"),
        (OSError(28, "No space left on device"), "free disk space"),
    ],
)
def test_a_failed_download_says_what_to_do_and_the_next_run_works(error, message, folder, monkeypatch):
    def fail(*arguments, **keywords):
        raise error

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    lab = Lab(LocalHost(), ["some/model", folder()])
    assert message in work(lab, "a")[-1]["text"]
    assert work(lab, "a", {**REQUEST, "model": folder()}, 2)[-1]["type"] == "done"


def test_threads_do_not_share_how_special_tokens_are_read(tiny):
    tokenizer = tiny().tokenizer
    assert len(tokenizer.encode("</s>", literal=True)) == 4
    assert not tokenizer.stock.backend_tokenizer.encode_special_tokens
    assert tokenizer.encode("</s>") == [tokenizer.eos]


@given(st.text("ab \n\r'\\😀", min_size=1, max_size=40), st.integers(1, 40))
def test_the_snippet_holds_the_prompt_exactly(text, times):
    request = kvdemo.Request(context=text * times)
    literal = ast.parse(snippet(request)).body[1].value.args[0]
    assert kvdemo.Request.from_dict(ast.literal_eval(literal)) == request


def test_the_public_names_are_those_in_the_docs():
    from conftest import ROOT

    listed = (ROOT / "docs/api.md").read_text()
    assert [name for name in kvdemo.__all__ if f"`{name}" not in listed] == []
