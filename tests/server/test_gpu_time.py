"""The seconds that a call to ZeroGPU asks for."""

import json
from dataclasses import replace
from importlib import resources
from types import SimpleNamespace

import pytest
from oracle import ids
from zerogpu_mock import DAILY_SECONDS

import kvdemo
from kvdemo.engine.plan import resolve
from kvdemo.schema.spec import LayerSpec, ModelSpec
from kvdemo.server.examples import read_examples
from kvdemo.server.hosts import gpu_time
from kvdemo.server.hosts.gpu_time import CostModel, Observed
from kvdemo.server.hosts.local import LocalHost
from kvdemo.server.service import Service
from kvdemo.server.tasks.queue import TaskQueue
from kvdemo.server.tasks.run_task import RunTask
from kvdemo.server.tasks.slider_runs import RATIOS, SliderRuns

FACTOR = max(
    card["duration_factor"] for card in json.loads((resources.files("spaces") / "zero/configs.json").read_text())
)


SHAPES = {"SmolLM2-1.7B": (24, 32, 1, 64), "Qwen2.5-1.5B": (28, 2, 6, 128), "Qwen3-1.7B": (28, 8, 2, 128)}


def shaped(model, name="SmolLM2-1.7B"):
    """With the layers of one of the GPU's models. The estimates read no weights."""
    layers, kv_heads, group, head_dim = SHAPES[name]
    spec = ModelSpec((LayerSpec(kv_heads, group, head_dim, head_dim),) * layers)
    return replace(model, decoder=SimpleNamespace(spec=spec, dtype=SimpleNamespace(itemsize=2), linear_bytes=3.4e9))


def task(model, tokens, *strategies, **fields):
    request = kvdemo.Request(context_ids=ids(tokens), lanes=list(map(kvdemo.Lane, strategies)), **fields)
    return RunTask(resolve(model, request), drawn=True)


def test_the_longest_call_fits_a_day_of_a_visitor_who_is_not_signed_in():
    assert gpu_time.MOST_SECONDS * FACTOR <= DAILY_SECONDS


@pytest.mark.parametrize("shape", [*SHAPES, None])
def test_the_opening_comparison_with_its_slider_runs_runs_five_times_a_day(shape, smol):
    plan, costs = resolve(smol, read_examples([smol.name])[0].request), CostModel()
    model, opening = shaped(smol, shape) if shape else smol, RunTask(plan, True, SliderRuns(plan, frozenset()))
    seconds = costs.seconds(model, opening)
    others = costs.slider_runs_seconds(model, opening, seconds)
    assert others > 0 and 5 * round(FACTOR * (seconds + others)) <= DAILY_SECONDS


@pytest.mark.parametrize("tokens", [300, 2000, 5000, 8000])
def test_time_for_the_slider_is_booked_only_in_whole_runs_that_the_page_lacks(tokens, smol):
    costs, model, plain = CostModel(), shaped(smol), task(smol, tokens, "q4_0", "snapkv", "auto")
    stages, seconds = plain.gpu_seconds(model), costs.seconds(model, plain)

    def booked(answered):
        ordered = replace(plain, slider_runs=SliderRuns(plain.plan, frozenset(answered)))
        return costs.slider_runs_seconds(model, ordered, seconds)

    assert booked(RATIOS) == 0 and (tokens > 300 or booked([]) > 0)
    assert booked([]) % (stages["building"] + stages["decoding"]) < 1


def test_full_and_auto_on_8000_tokens_ask_for_at_most_20_seconds(smol):
    seconds = CostModel().seconds(shaped(smol), task(smol, 8000, "full", "auto", max_new_tokens=64))
    assert CostModel().seconds(shaped(smol), task(smol, 8000, "full", max_new_tokens=64)) + 5 < seconds <= 20


def test_replays_and_refits_count(smol):
    plain, replayed, refitted = (
        task(smol, 4000, name).gpu_seconds(shaped(smol)) for name in ("knorm", "kvzip", "attention_matching")
    )
    assert replayed["prefill"] == refitted["prefill"] > 3 * plain["prefill"]
    assert refitted["building"] > replayed["building"] + 3
    assert task(smol, 8000, "attention_matching").gpu_seconds(shaped(smol))["building"] > 2.1 * refitted["building"]


@pytest.mark.parametrize("slowness", [0.3, 3])
def test_the_estimate_follows_what_calls_took_stage_by_stage(slowness, smol):
    costs, seen, unseen = (
        CostModel(),
        task(smol, 6000, "auto").gpu_seconds(shaped(smol)),
        task(smol, 8000, "auto").gpu_seconds(shaped(smol)),
    )
    for _ in range(8):
        costs.learn(smol, Observed(seen, {"building": slowness * seen["building"]}))
    corrected = costs.corrected(smol, unseen)
    assert slowness < corrected["building"] / unseen["building"] < 1.4 * slowness
    assert corrected["prefill"] == unseen["prefill"]
    assert costs.corrected(replace(smol, name="another"), unseen) == unseen


def test_one_odd_call_neither_shuts_requests_out_nor_is_remembered_for_good(smol):
    costs, ordered = CostModel(), task(smol, 300, "snapkv")
    guessed, usual = ordered.gpu_seconds(smol), costs.seconds(smol, ordered)
    costs.learn(smol, Observed(guessed, {"decoding": 1e4}))
    assert usual < costs.seconds(smol, ordered) < 4 * usual
    for _ in range(gpu_time.REMEMBERED):
        costs.learn(smol, Observed(guessed, {"decoding": guessed["decoding"] / gpu_time.MARGIN}))
    assert costs.seconds(smol, ordered) == usual


def test_an_answer_that_ends_early_is_not_taken_for_speed(tiny):
    model = tiny()
    ordered = task(model, 30, "full", max_new_tokens=40, ignore_eos=True)
    report, guessed = kvdemo.run(ordered.plan.request, model), ordered.gpu_seconds(model)
    del report.lanes[0].token_ids[11:]
    observed = Observed.of_run(guessed, report)
    assert observed.guessed["decoding"] == pytest.approx(guessed["decoding"] / 4)
    assert sum(observed.took.values()) == pytest.approx(report.timing["first_token_s"] + report.timing["decode_s"])


@pytest.mark.parametrize(
    ("tokens", "strategies", "steps", "remedy"),
    [(4000, ["knorm"] * 8, 2000, "fewer new tokens"), (7000, ["attention_matching"] * 6, 8, "fewer lanes of auto")],
)
def test_a_request_that_can_never_be_admitted_says_what_to_shorten(tokens, strategies, steps, remedy, smol):
    with pytest.raises(kvdemo.RequestError, match=f"at most 80.*{remedy}"):
        CostModel().seconds(shaped(smol), task(smol, tokens, *strategies, max_new_tokens=steps))


def test_it_is_refused_before_it_queues(folder, monkeypatch):
    host, request = LocalHost(), {"context_ids": ids(30), "max_new_tokens": 2}
    monkeypatch.setattr(gpu_time, "MOST_SECONDS", 1)
    host.check, host.queue.seat = lambda model, task, session: CostModel().seconds(model, task), None
    with pytest.raises(kvdemo.KVDemoError, match="at most 1"):
        Service(host, [folder()]).run(request, None, SimpleNamespace(add_done_callback=lambda callback: None))


def test_a_renewed_order_keeps_its_turn():
    queue, places = TaskQueue(1, 10), []

    def leave(place):
        places.append(place)
        raise InterruptedError

    def others_arrive(place):
        for first in (False, True):
            with pytest.raises(InterruptedError), queue.seat(None, 1, leave, first):
                pass
        raise InterruptedError

    with queue.seat(None, 1, leave), pytest.raises(InterruptedError), queue.seat(None, 1, others_arrive):
        pass
    assert places == [2, 1]
