"""Long work goes in small steps: Stop ends it, and other runs get their turn. The benchmark times them."""

import itertools

import pytest
from oracle import ids, same

import kvdemo
from kvdemo import Controls, Finished, Progress, Request, Step
from kvdemo.attention import sdpa, tiled
from kvdemo.engine import scheduler
from kvdemo.engine.decode import Run
from kvdemo.engine.peak_bytes import cache_bytes, peak_bytes, working_bytes
from kvdemo.engine.plan import resolve
from kvdemo.engine.scheduler import Scheduler
from kvdemo.models.native import native_decoder

LONG = {"context_ids": ids(600), "lanes": [{"strategy": "attention_matching"}], "forced_ids": ids(6, 2)}
STAGES = ["Prefill", "Replaying the context", "Attention matching: refitting"]


@pytest.fixture
def ticking(monkeypatch):
    """A clock by which every step takes 10 ms."""
    ticks = itertools.count()
    clock = type("Clock", (), {"perf_counter": staticmethod(lambda: next(ticks) / 100)})
    monkeypatch.setattr(scheduler, "time", clock)


def open_run(model, request, controls=None):
    return Run(model, resolve(model, Request.from_dict(request)), controls)


def outcomes(scheduler):
    while scheduler:
        yield from scheduler.step()


@pytest.mark.parametrize("stage", STAGES)
def test_a_short_run_ends_inside_another_runs_stage(stage, tiny, ticking):
    model, order = tiny(), []
    scheduler, long = Scheduler(model, slots=2, patience=0.01), open_run(model, {**LONG, "context_ids": ids(2000)})
    short = open_run(model, {"context_ids": ids(3), "lanes": [{"strategy": "full"}], "forced_ids": [5, 6]})
    scheduler.add(long)
    for run, event in outcomes(scheduler):
        if isinstance(event, Progress) and run is long and event.stage == stage:
            if not order:
                scheduler.add(short)
            order.append(event.fraction)
        elif isinstance(event, Finished):
            order.append("short" if run is short else "long")
    assert order.index("short") < order.index(1) < order.index("long")


@pytest.mark.parametrize("stage", STAGES)
def test_stop_ends_a_stage_before_its_next_layer(stage, tiny):
    controls = Controls()
    events = kvdemo.stream(LONG, tiny(), controls)
    next(event for event in events if event.stage == stage)
    controls.stop()
    with pytest.raises(kvdemo.KVDemoError, match="Stopped"):
        next(events)


def test_stop_in_the_middle_of_a_change_of_ratio_reports_the_run_as_it_was(tiny):
    request, controls = {**LONG, "lanes": [{"strategy": "knorm"}, *LONG["lanes"]]}, Controls()
    for event in kvdemo.stream(request, tiny(), controls):
        if isinstance(event, Step) and event.index == 2:
            controls.ratio = 0.9
        if isinstance(event, Progress) and controls.ratio:
            controls.stop()
    assert event.report.request.ratio_changes == []
    for stopped, lane in zip(
        event.report.lanes, kvdemo.run({**request, "forced_ids": ids(3, 2)}, tiny()).lanes, strict=True
    ):
        assert (stopped.finish, stopped.final_kept, stopped.held_bytes) == ("stopped", lane.final_kept, lane.held_bytes)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_the_size_of_the_steps_changes_no_result(family, tiny, monkeypatch):
    request = {**LONG, "lanes": [{"strategy": "full"}, {"strategy": "keydiff"}]}
    whole = kvdemo.run(request, tiny(family))
    monkeypatch.setattr(tiled, "STEP_WORK", 1)
    monkeypatch.setattr(native_decoder, "ROWS_AT_ONCE", 16)
    monkeypatch.setattr(native_decoder, "FEWEST_ROWS", 16)
    same(kvdemo.run(request, tiny(family)), whole)


def test_a_window_that_is_not_reached_keeps_the_causal_kernel(tiny, monkeypatch):
    model, masks, fused = tiny("phi3"), [], sdpa.fused
    monkeypatch.setenv("KVDEMO_KERNELS", "plain")
    monkeypatch.setattr(sdpa, "fused", lambda *given: masks.append(given[3]) or fused(*given))
    kvdemo.run({"context_ids": ids(14), "lanes": [{"strategy": "full"}], "max_new_tokens": 1}, model)
    assert masks == [None, None]


def test_working_memory_limits_how_many_runs_prepare_at_once(tiny, ticking):
    model = tiny()
    plan = open_run(model, LONG).plan
    assert peak_bytes(model, plan) > working_bytes(model, plan) > 2 * cache_bytes(model, plan)
    for memory, interleaved in ((working_bytes(model, plan), False), (2 * working_bytes(model, plan), True)):
        scheduler, runs = Scheduler(model, 2, memory, patience=0.01), [open_run(model, LONG) for _ in range(2)]
        for run in runs:
            scheduler.add(run)
        order = [runs.index(run) for run, event in outcomes(scheduler) if isinstance(event, Progress)]
        assert (order != sorted(order)) == interleaved
