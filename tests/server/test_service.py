"""The server's budgets and its queue, and failures of the Hub, without a server."""

import ast
import json
import re
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import httpx2
import huggingface_hub
import pytest
from driver import wait_until
from huggingface_hub import errors
from hypothesis import given
from hypothesis import strategies as st
from oracle import ids

import kvdemo
from kvdemo.api.runs import final_report
from kvdemo.engine.context_reader import ContextReader
from kvdemo.engine.plan import resolve
from kvdemo.engine.scheduler import stream_run
from kvdemo.models import hub
from kvdemo.models.loaded_models import ModelRegistry
from kvdemo.server.hosts.local import LocalHost
from kvdemo.server.page.calls import Calls
from kvdemo.server.page.snippet import snippet
from kvdemo.server.service import Service
from kvdemo.server.tasks import slider_runs
from kvdemo.server.tasks.queue import TaskQueue
from kvdemo.server.tasks.run_task import RunTask
from kvdemo.strategies import attention_matching

REQUEST = {"context_ids": ids(1000), "max_new_tokens": 3, "ignore_eos": True}


def call(service, name, **arguments):
    return json.loads(Calls(service).answer(name, arguments))


def work(service, secret, request=REQUEST, number=1, kind="run", **order):
    task = {"secret": secret, "kind": kind, "number": number}
    service.work({"task": task, "request": request, **order}, f"session {secret}")
    return call(service, "pull", task=task, received=0)["result"]


def test_kept_contexts_stay_in_their_budget_and_leave_with_the_visitor(folder, monkeypatch):
    monkeypatch.setenv("KVDEMO_VISITOR_MB", "2")
    service, contexts = Service(LocalHost(), [folder()]), []
    for secret in "abcde":
        assert work(service, secret)[-1]["type"] == "done"
        contexts.append(weakref.ref(service.sessions.session(secret).context))
    assert sum(service.sessions.session(secret).nbytes for secret in "abcde") <= 2e6
    assert service.sessions.session("a").context is None and service.sessions.session("e").context
    for secret in "abcde":
        service.leave(f"session {secret}")
    assert len(service.sessions) == 0
    wait_until(lambda: not any(context() for context in contexts), 10)  # with no help from the cycle collector


def test_a_follow_up_whose_context_was_dropped_compresses_again_and_says_so(folder, monkeypatch):
    monkeypatch.setenv("KVDEMO_VISITOR_MB", "4")
    first, follow_up = ({**REQUEST, "question_ids": ids(3, seed)} for seed in (1, 2))
    service = Service(LocalHost(), [folder()])
    work(service, "a", first)
    kept = {message["type"]: message for message in work(service, "a", follow_up, 2, "ask")}
    for secret in "bcdef":
        work(service, secret)
    dropped = {message["type"]: message for message in work(service, "a", follow_up, 3, "ask")}
    assert "recompressed" not in kept and "no longer had the caches" in dropped["recompressed"]["text"]
    assert dropped["finished"]["results"]["lanes"] == kept["finished"]["results"]["lanes"]


@pytest.mark.parametrize(
    ("family", "strategy"), [("lfm2", "attention_matching"), ("deepseek_v3", "kivi"), ("gpt_oss", "deep_thinking")]
)
def test_a_kept_context_answers_as_a_new_one_and_serves_only_the_plans_that_it_can(family, strategy, tiny):
    lanes = [kvdemo.Lane(strategy), kvdemo.Lane("adakv")]
    model, request = tiny(family), kvdemo.Request(context_ids=ids(60), question_ids=[7], lanes=lanes, max_new_tokens=4)
    first = RunTask(resolve(model, request), drawn=True).open_run(model, kvdemo.Controls())
    final_report(stream_run(first))
    follow_up = request.replace(question_ids=ids(3, 1))
    run = RunTask(resolve(model, follow_up), drawn=True).open_run(model, kvdemo.Controls(), first.context)
    report = final_report(stream_run(run))
    assert report.timing["prefill_reused"]
    assert [lane.logprobs for lane in report.lanes] == [lane.logprobs for lane in kvdemo.run(follow_up, model).lanes]
    others = [follow_up, request.replace(context_ids=ids(61)), request.replace(lanes=[kvdemo.Lane("knorm")])]
    plans = [resolve(model, other) for other in others]
    assert [first.context.serves(model, plan) for plan in plans] == [True, False, False]


def test_a_run_that_cannot_fit_is_refused_with_both_sizes(folder, monkeypatch):
    monkeypatch.setenv("KVDEMO_RUN_MB", "1")
    assert "MB of memory, and this server allows 1." in work(Service(LocalHost(), [folder()]), "a")[-1]["text"]


def test_the_queue_is_first_come_first_served_and_tells_each_their_place():
    queue, places, order, threads = TaskQueue(seats=1, memory=10), {}, [], []

    def wait(name):
        with queue.seat(None, 1, lambda place: places.setdefault(name, place)):
            order.append(name)

    with queue.seat(None, 1, print):
        for name in "abc":
            threads.append(threading.Thread(target=wait, args=[name]))
            threads[-1].start()
            wait_until(lambda name=name: name in places)
    for thread in threads:
        thread.join()
    assert (places, order, len(queue)) == ({"a": 1, "b": 2, "c": 3}, list("abc"), 0)


def test_the_registry_drops_the_least_recently_used_model(folder, tiny):
    models = ModelRegistry(tiny("llama").weight_bytes + tiny("qwen3").weight_bytes)
    for name in ("llama", "mistral", "llama", "qwen3"):
        models.get(folder(name))
    assert [bool(models.loaded(folder(name))) for name in ("llama", "mistral", "qwen3")] == [True, False, True]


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
    service = Service(LocalHost(), ["some/model", folder()])
    assert message in work(service, "a")[-1]["text"]
    assert work(service, "a", {**REQUEST, "model": folder()}, 2)[-1]["type"] == "done"


def test_a_model_loads_only_for_a_run_which_shows_it_and_can_stop_waiting(folder, monkeypatch):
    begun, may_end, fetch = threading.Event(), threading.Event(), hub.fetch

    def slow_fetch(name, notify, revision):
        notify(f"Downloading {name}", 0.0)
        begun.set()
        may_end.wait(60)
        return fetch(name, notify)

    monkeypatch.setattr(hub, "fetch", slow_fetch)
    service, task = Service(LocalHost(), [folder()]), {"secret": "a", "kind": "run", "number": 1}
    assert call(service, "count", request=REQUEST) == {"result": None} and not begun.is_set()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(work, service, "a")
        wait_until(lambda: "Downloading" in str(call(service, "pull", task=task, received=0)))
        call(service, "stop", task=task)
        assert waiting.result(30)[-1] == {"type": "done", "stopped": True}  # while the download still hangs
    may_end.set()
    assert wait_until(lambda: call(service, "count", request=REQUEST)["result"])["new"] == 3


@pytest.mark.parametrize(
    ("owner", "stage"), [(ContextReader, "prefill"), (attention_matching, "fit")], ids=["prefill", "refit"]
)
def test_a_long_stage_lets_a_short_run_through_and_ends_on_stop(owner, stage, folder, monkeypatch):
    begun, given_up = threading.Event(), threading.Event()

    def endless(*arguments):
        monkeypatch.undo()  # the next visitor gets the real one
        begun.set()
        while not given_up.wait(0.001):
            yield

    monkeypatch.setattr(owner, stage, endless)
    service = Service(LocalHost(), [folder()])
    with ThreadPoolExecutor() as pool:
        try:
            long = pool.submit(work, service, "a", {**REQUEST, "lanes": [{"strategy": "attention_matching"}]})
            assert begun.wait(60)
            short = pool.submit(work, service, "b", {**REQUEST, "context_ids": ids(20)}).result(60)
            assert "finished" in [message["type"] for message in short] and not long.done()
            call(service, "stop", task={"secret": "a", "kind": "run", "number": 1})
            assert long.result(60)[-1] == {"type": "done", "stopped": True}
        finally:
            given_up.set()


def test_a_refitting_lane_sits_out_the_slow_ratios_and_the_page_says_so(folder, monkeypatch):
    monkeypatch.setattr(slider_runs, "MOST_REFITTED", 21)
    lanes = [{"strategy": name} for name in ("attention_matching", "full", "knorm")]
    messages = work(
        Service(LocalHost(), [folder()]), "a", {**REQUEST, "context_ids": ids(100), "lanes": lanes}, answered=[]
    )
    [plan] = (message for message in messages if message["type"] == "slider_ratios")
    assert plan["note"].startswith("Attention matching answers at fewer ratios")
    starts = [message["messages"][0] for message in messages if message["type"] == "slider_run"]
    runs = {start["ratio"]: start["columns"] for start in starts}
    assert runs == {ratio: [0, 1, 2] if ratio >= 0.8 else [1, 2] for ratio in slider_runs.RATIOS if ratio != 0.5}


def test_slider_runs_need_a_lane_that_moves_and_stay_within_what_a_browser_can_hold(tiny):
    def plan(**fields):
        return slider_runs.SliderRuns(resolve(tiny(), kvdemo.Request.from_dict(REQUEST | fields)), frozenset())

    assert plan(lanes=[{"strategy": "kivi"}, {"strategy": "knorm", "pinned": True}]).ratios == []
    long = plan(max_new_tokens=3000)
    assert long.ratios == [0.95, 0.5] and "fewer ratios" in long.note and plan().note == ""


def test_threads_do_not_share_how_special_tokens_are_read(tiny):
    tokenizer = tiny().tokenizer
    assert len(tokenizer.encode("</s>", literal=True)) == 4
    assert not tokenizer.hf_tokenizer.backend_tokenizer.encode_special_tokens
    assert tokenizer.encode("</s>") == [tokenizer.eos]


@given(st.text("ab \n\r'\\😀", min_size=1, max_size=40), st.integers(1, 40))
def test_the_snippet_holds_the_prompt_exactly(text, times):
    request = kvdemo.Request(context=text * times)
    literal = ast.parse(snippet(request)).body[1].value.args[0]
    assert kvdemo.Request.from_dict(ast.literal_eval(literal)) == request


def test_the_public_names_are_those_in_the_docs():
    from conftest import ROOT

    listed = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    assert [name for name in kvdemo.__all__ if not re.search(rf"(`|kvdemo\.){name}\b", listed)] == []
