"""A cache grows in blocks, and a fork goes its own way."""

import pytest
import torch
from cases import REQUEST, kivi
from oracle import ids

import kvdemo
from kvdemo.cache.memory import Memory
from kvdemo.engine import sequences
from kvdemo.engine.checkpoint import Room
from kvdemo.engine.decode import Run
from kvdemo.engine.model_runner import Feed, Forward
from kvdemo.engine.plan import resolve
from kvdemo.engine.scheduler import stream_run
from kvdemo.engine.sequences import GROWTH
from kvdemo.steps import finish


@pytest.mark.parametrize("family", ["llama", "gemma3"])
@pytest.mark.parametrize("block", [1, 7])
def test_growing_changes_no_result(block, family, tiny, monkeypatch, same_codes):
    request = {**REQUEST, "forced_ids": ids(60, 2)}
    whole = kvdemo.run(request, tiny(family))
    monkeypatch.setattr(sequences, "GROWTH", block)
    for grown, lane in zip(kvdemo.run(request, tiny(family)).lanes, whole.lanes, strict=True):
        assert (grown.final_kept, grown.held_bytes) == (lane.final_kept, lane.held_bytes)
        tolerance = 0.05 if lane.strategy in ("kivi", "window") else 1e-4  # a rounding can move a quantised code
        assert grown.logprobs + grown.kl == pytest.approx(lane.logprobs + lane.kl, abs=tolerance)


def test_room_is_made_one_block_at_a_time(tiny):
    controls, seen = kvdemo.Controls(), set()
    request = {"context_ids": ids(41), "lanes": [{"strategy": "full"}, {"strategy": "knorm"}], "ignore_eos": True}
    for event in kvdemo.stream({**request, "max_new_tokens": 4000}, tiny(), controls):
        if isinstance(event, kvdemo.Step):
            seen.add(tuple(token.cache_bytes // tiny().cache_bytes(1) for token in event.tokens))
            if event.index == GROWTH + 5:
                controls.stop()
    assert seen == {(41 + blocks * GROWTH, 21 + blocks * GROWTH) for blocks in (1, 2)}


@pytest.mark.parametrize("lane", [{"strategy": "h2o", "options": kivi(4)}, {"strategy": "attention_matching"}])
@torch.inference_mode()
def test_a_cache_outlives_its_run_and_its_forks_leave_it_as_it_was(lane, tiny):
    model = tiny()
    run = Run(model, resolve(model, kvdemo.Request(context_ids=ids(60), lanes=[lane], max_new_tokens=2)))
    events = stream_run(run)
    next(event for event in events if isinstance(event, kvdemo.Step))
    original = run.lanes[0].checkpoint
    del run, events

    def continuation(tokens):
        fork, logits = original.fork(Room(0, 60 + len(tokens), Memory(torch.device("cpu")))), []
        for token in tokens:
            feeds = [Feed([fork.cache], [[token]], fork.cache.seen, fork.positioning, [False])]
            logits.append(finish(Forward(model.decoder, feeds).run(feeds))[0].logits)
            fork.cache.commit()
            if fork.eviction:
                fork.eviction.apply(fork.cache)
        return torch.cat(logits)

    first, other, again = (continuation(ids(40, seed)) for seed in (1, 2, 1))
    assert torch.equal(first, again) and not torch.allclose(first, other) and original.cache.seen == 60
