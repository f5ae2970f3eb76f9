"""The real server, on this machine and through the real `spaces` code under the ZeroGPU mock."""

import re
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import gradio_client
import httpx2
import psutil
import pytest
from caller import Caller
from conftest import ROOT
from driver import GATED, PROMPT, Gate, serve, wait_until
from gradio_client.exceptions import AppError
from oracle import ids
from zerogpu_mock import DAILY_SECONDS, token

import kvdemo
from kvdemo.server.tasks.slider_runs import RATIOS

pytestmark = pytest.mark.slow

PLAIN = {**GATED, "lanes": GATED["lanes"][:2]}


@pytest.fixture(scope="module", params=["local", "cold"])
def app(request, folder, tmp_path_factory):
    """On a cold ZeroGPU, no worker serves two calls. The tests of the quota have warm ones."""
    gate, mock = Gate(tmp_path_factory.mktemp("gate")), {"local": None, "cold": ["--cold"]}[request.param]
    with serve([folder("llama"), folder("gpt2"), folder("llava")], mock, **gate.environment) as running:
        running.gate, running.zero = gate, mock is not None
        yield running


@pytest.fixture
def call(app):
    callers = []
    yield lambda: callers.append(Caller(app.url)) or callers[-1]
    app.gate.set("open")
    for caller in callers:
        caller.close()


def held_at(app, caller, tokens, request=GATED):
    """Let a run write exactly so many tokens, and hold it inside the next step."""
    app.gate.set(PROMPT + tokens)
    if request:
        caller.start(request)
    caller.until(lambda: len(caller.of("step")) == tokens)
    wait_until(lambda: app.gate.seen == PROMPT + tokens)
    return caller


def assert_as_alone(report, model):
    request = {**report["request"], "lanes": report["request"]["lanes"][:2]}
    for ours, alone in zip(report["lanes"], kvdemo.run(request, model).lanes, strict=False):
        assert ours["token_ids"] == alone.token_ids
        assert ours["logprobs"] == pytest.approx(alone.logprobs, abs=1e-4)
        assert ours["cache_bytes"] == alone.cache_bytes


def test_the_ratio_moves_both_ways_within_two_tokens_and_the_run_replays(app, call, tiny):
    caller = held_at(app, call(), 5)
    caller.tell("ratio", ratio=0.9)
    held_at(app, caller, 12, None).tell("ratio", ratio=0.1)
    app.gate.set("open")
    report = caller.finish()
    assert report["request"]["ratio_changes"] == [{"step": 6, "ratio": 0.9}, {"step": 13, "ratio": 0.1}]
    assert [at for at, step in enumerate(caller.of("step")) if step["tokens"][0]["flips"]] == [6, 13]
    assert_as_alone(report, tiny())
    assert ("/schedule" in app.log) == app.zero


def test_stop_ends_the_work_within_two_steps_and_keeps_the_text(app, call):
    caller = held_at(app, call(), 5)
    caller.tell("stop")
    app.gate.set("open")
    lane = caller.finish()["lanes"][0]
    assert (len(lane["token_ids"]), lane["finish"], app.gate.seen) == (6, "stopped", PROMPT + 5)
    if app.zero:
        wait_until(lambda: app.log.count("/release") == app.log.count("/schedule"))


def test_a_local_task_holds_no_gradio_event_open(app, call):
    """If the connection of one dropped, Gradio would reload the page, and the results would go."""
    if app.zero:
        pytest.skip("ZeroGPU finds the visitor's token in the event")
    caller = held_at(app, call(), 3)
    caller.wait_for_gradio()
    assert not caller.of("finished")


def test_closing_the_tab_stops_the_run(app, call):
    caller, watcher = held_at(app, call(), 5), call()
    wanted = {"secret": caller.secret, "run": caller.of("start")[0]["id"], "lane": 0, "layer": 0, "head": 0, "have": 0}
    assert watcher.call("attention", **wanted)["result"]
    caller.close()
    wait_until(lambda: watcher.call("attention", **wanted)["result"] is None)  # the session is freed
    app.gate.set("open")
    assert call().start(PLAIN).finish()
    assert app.gate.seen == PROMPT + 5


def test_a_visitors_next_run_needs_no_prefill_unless_a_gpu_reads_it_sooner_than_it_moves(app, call):
    caller = call()
    assert not caller.start(PLAIN).finish()["timing"]["prefill_reused"]
    again = {**PLAIN, "lanes": [{**lane, "ratio": 0.8} for lane in PLAIN["lanes"]]}
    assert caller.start(again).finish()["timing"]["prefill_reused"] != app.zero


def stages(caller):
    """The long work that its last task reported."""
    return set(re.findall(r"Replaying the context|Prefill|refitting", str(caller.of("status"))))


def test_a_follow_up_equals_ask_and_on_a_cpu_repeats_no_work(app, call, tiny):
    context, strategies = "The bins go out on Friday. " * 3, ["full", "kvzip", "attention_matching", "h2o", "logged"]
    request = {"context": context, "system": "Be brief.", "question": "When?", "max_new_tokens": 5}
    request["lanes"], caller = [{"strategy": name} for name in strategies], call()
    caller.start(request, answered=[ratio for ratio in RATIOS if ratio != 0.9]).finish()
    assert len(stages(caller)) == 3 and caller.slider_ratios == [0.9]
    scored = app.gate.scored

    def ask(question, ratio):
        lanes = [{"strategy": name, "ratio": ratio} for name in strategies]
        report = caller.start({**request, "question": question, "lanes": lanes}, "ask").finish()
        kept = [report["timing"]["prefill_reused"], app.gate.scored == scored]
        assert kept == [not app.zero] * 2 and not caller.of("recompressed")
        for name, lane in zip(strategies[:-1], report["lanes"], strict=False):
            answer = kvdemo.compress(tiny(), context, name, ratio, system="Be brief.").ask(question, max_new_tokens=5)
            assert lane["token_ids"] == answer.token_ids
            assert lane["logprobs"] == pytest.approx(answer.logprobs, abs=1e-4)
        return stages(caller)

    repeated = [ask("What goes out?", 0.5), ask("Why?", 0.8), ask("Who?", 0.8)]
    assert app.zero or repeated == [set(), {"refitting"}, set()]


def test_each_slider_run_equals_a_run_of_its_own_and_costs_no_second_call(app, call, tiny):
    before, caller = app.log.count("/schedule"), call()
    caller.start({**PLAIN, "max_new_tokens": 6}, answered=[0.1]).finish()
    assert sorted(caller.slider_ratios) == [0.2, 0.3, 0.4, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95, 0.98]
    assert caller.slider_ratios[:2] == [0.95, 0.75] if app.zero else sorted(caller.slider_ratios[:2]) == [0.4, 0.6]
    assert app.log.count("/schedule") - before == app.zero
    request = kvdemo.Request.from_dict(caller.report["request"])
    for ratio, run in zip(caller.slider_ratios, caller.of("slider_run"), strict=True):
        alone, finished = kvdemo.run(request.at_ratio(ratio), tiny()), run["messages"][-1]
        assert finished["results"]["timing"]["prefill_reused"]
        assert finished["verdict"]["text"] == kvdemo.verdict(alone).text
        for ours, theirs in zip(finished["results"]["lanes"], alone.lanes, strict=True):
            assert (ours["token_ids"], ours["size"]) == (theirs.token_ids, theirs.size)


def test_the_ratio_that_a_move_ends_on_is_answered_first(app, call):
    caller = call()
    app.gate.set(PROMPT + 2)
    held_at(app, caller.start({**GATED, "max_new_tokens": 5}, answered=[]), 2, None).tell("ratio", ratio=0.23)
    app.gate.set("open")
    caller.until(lambda: caller.slider_ratios).tell("stop")
    caller.finish()
    assert caller.slider_ratios[0] == 0.23


def test_a_slider_run_gives_way_to_anyones_real_request(app, call):
    if app.zero:
        pytest.skip("on ZeroGPU slider runs are part of their own visitor's call")
    owner = call().start(GATED, answered=[])
    owner.until(lambda: owner.of("finished"))
    app.gate.set(PROMPT + 5)
    wait_until(lambda: app.gate.seen == PROMPT + 5)  # a slider run is under way
    other = call().start(PLAIN)
    other.until(lambda: other.messages)
    time.sleep(0.5)  # from its first message to its place in the queue
    app.gate.set(PROMPT + 7)  # a slider run that went on would hold the engine here for good
    assert other.finish()
    app.gate.set("open")
    owner.finish()
    assert len(owner.slider_ratios) == len(set(owner.slider_ratios)) == 12


def test_eight_visitors_each_get_their_own_result(app, call, tiny):
    first, others = held_at(app, call(), 3), [call() for _ in range(7)]
    for index, caller in enumerate(others):
        lanes = [{**lane, "ratio": index / 8} for lane in PLAIN["lanes"]]
        caller.start({**GATED, "context_ids": ids(40, index + 5), "lanes": [*lanes, Gate.LANE]})
    if app.zero:  # four at a time, so four wait
        places = set()

        def all_seen():
            for caller in others:
                caller.messages += caller.tell("pull", received=len(caller.messages))
                places.update(re.findall(r"number (\d) in the queue", str(caller.of("status"))))
            return len(places) == 4

        wait_until(all_seen)
        assert places == set("1234")
    first.tell("ratio", ratio=0.95)
    first.tell("stop")
    app.gate.set("open")
    assert first.finish()["lanes"][0]["finish"] == "stopped"
    reports = [caller.finish() for caller in others]
    for index, report in enumerate(reports):
        assert report["context_ids"] == ids(40, index + 5)
        assert (report["request"]["ratio_changes"], report["lanes"][0]["finish"]) == ([], "length")
        assert_as_alone(report, tiny())
    assert app.zero or max(report["timing"]["shared_with"] for report in reports) > 0


@pytest.mark.parametrize(("order", "message"), [("out of memory", "ran out of memory"), ("die", "worker was stopped")])
def test_a_failure_is_worded_and_the_next_run_works(order, message, app, call):
    if order == "die" and not app.zero:
        pytest.skip("a local server has no worker")
    caller = held_at(app, call(), 5)
    app.gate.set(order)
    assert caller.finish() is None
    assert message in caller.of("error")[0]["text"] and len(caller.of("step")) == 5
    app.gate.set("open")
    assert len(caller.start(GATED).finish()["lanes"][0]["token_ids"]) == 40


def test_too_many_tokens_are_refused_before_any_gpu_time(app, call, folder):
    before, caller = app.log.count("/schedule"), call()
    caller.start({"model": folder("gpt2"), "context_ids": ids(1000), "max_new_tokens": 100}).finish()
    assert re.search("1000 .* 100 .* 1024", caller.of("error")[0]["text"])
    assert app.log.count("/schedule") == before


@pytest.mark.parametrize(("kind", "result"), [("sweep", "sweep"), ("think", "thought")])
def test_studies_run_on_every_host(kind, result, call):
    lanes = [{"strategy": "deep_thinking", "options": {"steps": 2}}] if kind == "think" else PLAIN["lanes"]
    caller = call().start({**PLAIN, "lanes": lanes, "max_new_tokens": 4}, kind)
    caller.finish()
    assert len(caller.of(result)) >= 2 and caller.of("done")


def test_the_api_reaches_no_path_and_fetches_no_url(app, folder, picture, tmp_path):
    fetched = []

    class Bait(BaseHTTPRequestHandler):
        def do_GET(self):
            fetched.append(self.path)
            self.send_error(404)

    (tmp_path / "budgets.json").write_text("[0.5, 0.5, 0.5]")
    profiled = [{"strategy": "prefixkv", "options": {"profile": str(tmp_path / "budgets.json")}}]
    client = gradio_client.Client(app.url, verbose=False)
    with HTTPServer(("127.0.0.1", 0), Bait) as bait:
        threading.Thread(target=bait.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{bait.server_port}/picture.png"
        for request, message in [
            ({"model": folder("qwen3")}, "Unknown model"),
            ({"model": folder("llava"), "image": picture}, "cannot be a path or a URL"),
            ({"model": folder("llava"), "image": url}, "cannot be a path or a URL"),
            ({"lanes": profiled}, "cannot name a file"),
            ({"image": gradio_client.handle_file(url)}, "fetches no files|image must be text"),
        ]:
            with pytest.raises(AppError, match=message):
                client.predict({"context": "abc", "question": "d", **request}, api_name="/run")
        bait.shutdown()
    client.close()
    assert fetched == []
    assert httpx2.get(f"{app.url}gradio_api/file={picture}", trust_env=False).status_code == 403


def test_the_documented_client_call(app):
    [code] = re.findall(r"```python\n(from gradio_client.*?)```", (ROOT / "docs/hosting.md").read_text(), re.DOTALL)
    names = {}
    exec(code.replace("http://127.0.0.1:7860", app.url), names)
    names["client"].close()
    assert kvdemo.Report.from_dict(names["report"]).lanes[1].achieved_ratio > 0.4


def test_it_listens_on_loopback_only(app):
    family = [psutil.Process(app.process.pid), *psutil.Process(app.process.pid).children(recursive=True)]
    listening = {link.laddr.ip for one in family for link in one.net_connections() if link.laddr.port == app.port}
    assert listening == {"127.0.0.1"}


def asked(caller):
    return [int(seconds) for seconds in re.findall(r"Asking for (\d+) s", str(caller.of("status")))]


@pytest.fixture(scope="module")
def warm(folder):
    with serve([folder()], []) as running:
        yield running


@pytest.fixture
def caller(warm):
    with closing(Caller(warm.url)) as one:
        yield one


def test_the_quota_and_the_token_of_a_visitor_who_is_not_signed_in(warm, caller):
    # The 13 s that are left hold a run, but not its slider runs.
    caller.new_token = lambda: token("a visitor", spent=DAILY_SECONDS - 13)
    assert caller.start({**PLAIN, "max_new_tokens": 900}, answered=[]).finish()
    with_slider, alone = asked(caller)
    assert 1.5 * alone <= 13 < 1.5 * with_slider <= 24 and caller.slider_ratios == []
    refused, admitted = (f"durationSeconds={round(1.5 * seconds)}" for seconds in (with_slider, alone))
    assert re.search(rf"{refused}\b[^\n]* 429 .*{admitted}\b[^\n]* 200 ", warm.log, re.DOTALL)
    while caller.start({**PLAIN, "max_new_tokens": 2}).finish():
        assert caller.number < 12
    assert re.search("quota is spent.*Sign in", caller.of("error")[0]["text"])

    caller.new_token = iter([token("another", -1), token("another")]).__next__
    assert caller.start(PLAIN).finish() and len(caller.of("renew")) == 1
    caller.new_token = lambda: token("another", -1)
    assert not caller.start(PLAIN).finish() and "expired" in caller.of("error")[0]["text"]

    before = warm.log.count("/schedule")
    caller.start({**PLAIN, "dtype": "int8"}).finish()
    assert "in float32 only" in caller.of("error")[0]["text"] and warm.log.count("/schedule") == before


def test_a_duration_that_the_scheduler_never_allows_says_what_to_shorten(caller):
    caller.new_token = lambda: token("with a tiny quota", quota=1)
    caller.start(PLAIN, answered=[]).finish()
    assert re.search("more GPU time than you can get.*Shorten the context", caller.of("error")[0]["text"])


def test_spent_quota_says_what_to_do(caller):
    caller.new_token = lambda: token("with nothing left", spent=DAILY_SECONDS)
    caller.start(PLAIN).finish()
    assert re.search("quota is spent.*Sign in", caller.of("error")[0]["text"])
    assert caller.call("count", request=PLAIN)["result"]["context"] == 40


@pytest.mark.parametrize(
    ("message", "words"),
    [
        ("No GPU was available after 60s. Try re-running outside of examples", "GPUs are busy"),
        ("You have exceeded your ZeroGPU runs limit. ", "number of runs"),
    ],
)
def test_not_all_that_zerogpu_titles_so_is_a_spent_quota(message, words):
    import gradio as gr

    from kvdemo.server.hosts import zerogpu

    error = gr.Error(message, title="ZeroGPU quota exceeded")
    assert words in str(zerogpu._reworded(error)) and not zerogpu._is_about_quota(error)


def test_zerogpu_runs_auto_and_q4_0_in_bfloat16(folder):
    lanes = [{"strategy": name} for name in ("full", "q4_0", "auto")]
    with serve([folder("llama-wide")], [], KVDEMO_DTYPE="bfloat16") as app, closing(Caller(app.url)) as caller:
        request = PLAIN | {"lanes": lanes, "context_ids": ids(200)}
        first, second = (caller.start(request).finish() for _ in range(2))  # on one worker
        assert first["timing"]["dtype"] == "bfloat16"
        assert [lane["token_ids"] for lane in first["lanes"]] == [lane["token_ids"] for lane in second["lanes"]]


def test_a_worker_holds_none_of_the_servers_sockets(app, call):
    """A browser would not see such a connection close, and would send its next order into it."""
    assert call().start(PLAIN).finish()
    started = psutil.Process(app.process.pid)

    def holders():
        processes = [started, *started.children(recursive=True)]
        assert len(processes) >= 1 + 2 * app.zero
        return [one for one in processes if any(held.laddr.port == app.port for held in one.net_connections())]

    # A fork has every socket until it has let go of them.
    assert wait_until(lambda: len(holders()) == 1)
