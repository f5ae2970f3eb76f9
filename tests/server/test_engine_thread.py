"""The thread that the page's server and the OpenAI route both compute on."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from driver import wait_until
from oracle import ids

import kvdemo
from kvdemo.engine.decode import Run
from kvdemo.engine.plan import resolve
from kvdemo.engine.scheduler import Scheduler
from kvdemo.server.engine_thread import EngineThread

REQUEST = kvdemo.Request(context_ids=ids(30), lanes=[kvdemo.Lane("knorm")], max_new_tokens=6, ignore_eos=True)


def answering(engine, model, heard):
    return engine.answer(Run(model, resolve(model, REQUEST)), heard.append)


def submit_together(engine, jobs):
    """The thread is held until it has them all."""
    all_there = threading.Event()
    engine.submit(iter(all_there.wait, True))
    futures = [engine.submit(job) for job in jobs]
    all_there.set()
    return futures


def test_jobs_take_turns_and_those_beyond_the_slots_get_only_their_first_step():
    engine, taken = EngineThread(slots=2), []

    def job(name):
        for _ in range(3):
            taken.append(name)
            yield

    for ended in submit_together(engine, map(job, "abc")):
        ended.result(30)
    assert "".join(taken) == "abcababcc"


def test_runs_share_their_steps_and_a_failing_job_ends_alone(tiny):
    engine, heard = EngineThread(slots=3), ([], [])
    failing = (1 / 0 for _ in range(1))
    failed, *answered = submit_together(engine, [failing, *(answering(engine, tiny(), events) for events in heard)])
    assert isinstance(failed.exception(30), ZeroDivisionError)
    for ended, events in zip(answered, heard, strict=True):
        ended.result(30)
        assert events[-1].report.timing["shared_with"] == 1
        assert events[-1].report.lanes[0].token_ids == kvdemo.run(REQUEST, tiny()).lanes[0].token_ids


def test_a_broken_scheduler_leaves_nobody_waiting_and_is_replaced(tiny, monkeypatch):
    engine, heard = EngineThread(slots=2), []
    with monkeypatch.context() as patch:
        patch.setattr(Scheduler, "step", lambda self: 1 / 0)
        for ended in submit_together(engine, [answering(engine, tiny(), heard) for _ in range(2)]):
            with pytest.raises(ZeroDivisionError):
                ended.result(30)
    engine.submit(answering(engine, tiny(), heard)).result(30)
    assert sum(isinstance(event, kvdemo.Finished) for event in heard) == 1


@pytest.mark.skipif(not (Path(torch.__file__).parent / "lib/libgomp.so.1").exists(), reason="torch has another OpenMP")
def test_a_thread_that_submits_a_job_keeps_no_team_of_threads_beside_the_engines():
    def threads_after_a_sum():
        torch.ones(1 << 20).sum()
        return set(os.listdir("/proc/self/task"))

    def work():
        torch.set_num_threads(2)
        alone = set(os.listdir("/proc/self/task"))
        assert threads_after_a_sum() - alone
        engine.submit(iter(())).result(30)
        wait_until(lambda: threads_after_a_sum() <= alone, 30)

    engine, before = EngineThread(slots=1), torch.get_num_threads()
    engine.call(int)  # its own thread is there already
    try:
        with ThreadPoolExecutor(1) as visitor:
            visitor.submit(work).result()
    finally:
        torch.set_num_threads(before)
