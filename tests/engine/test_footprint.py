"""What a traced run says of a lane's memory: its entries' bits, and the text's part of its bytes."""

import base64

import numpy as np
import oracle
import pytest
from cases import BUILT_IN, kivi
from oracle import ids

import kvdemo
from kvdemo.schema.events import Started
from kvdemo.viz.opening import page_of

CONTEXT, QUESTION, STEPS = 80, 4, 20
REQUEST = {"context_ids": ids(CONTEXT), "question_ids": ids(QUESTION, 1), "forced_ids": ids(STEPS, 2)}


def traced(model, lane, **fields):
    """One lane's start, frames and report."""
    events, report, [frames] = oracle.traced(model, REQUEST | {"lanes": [lane]} | fields)
    return next(event for event in events if isinstance(event, Started)).lanes[0], frames, report.lanes[0]


@pytest.mark.parametrize("strategy", BUILT_IN)
def test_the_texts_bytes_are_the_lanes_size_and_never_more_than_it_holds(strategy, tiny):
    short = {"question_ids": ids(1, 1), "forced_ids": ids(2, 2), "drift": False}
    events, report, [frames] = oracle.traced(
        tiny("llama-wide"), REQUEST | short | {"lanes": [{"strategy": strategy}]}, previews=False
    )
    [start] = next(event for event in events if isinstance(event, Started)).lanes
    # The question's one token may already have pushed an entry out, or into being rounded.
    assert frames[0].text_bytes / start.full_text_bytes == pytest.approx(report.lanes[0].size, abs=1.01 / CONTEXT)
    assert all(0 < frame.text_bytes < frame.held_bytes for frame in frames)


@pytest.mark.parametrize("strategy", ["full", "snapkv", "streaming_llm", "h2o"])
def test_the_rest_is_the_entries_after_the_text(strategy, tiny):
    spec = tiny().spec
    _, frames, lane = traced(tiny(), {"strategy": strategy}, ratio_changes=[{"step": 5, "ratio": 0.8}])
    later = sum(position >= CONTEXT for heads in lane.final_kept for head in heads for position in head)
    entry = spec.token_bytes(2) // (len(spec.layers) * spec.kv_heads)
    assert later and frames[-1].held_bytes - frames[-1].text_bytes == later * entry


def test_a_system_prompt_is_no_part_of_the_text(tiny):
    request = {"context": "The keeper lit the lamp. " * 8, "question": "Who?", "system": "Answer in French."}
    events, report, [frames] = oracle.traced(tiny(), request | {"lanes": [{"strategy": "knorm"}], "max_new_tokens": 1})
    [start] = next(event for event in events if isinstance(event, Started)).lanes
    assert start.full_text_bytes < tiny().spec.cache_bytes(len(report.context_ids), 2)
    assert frames[0].text_bytes / start.full_text_bytes == pytest.approx(report.lanes[0].size)


@pytest.mark.parametrize(
    ("lane", "bits"),
    [
        ({"strategy": "q8_0"}, (8, 8)),
        ({"strategy": "fp8"}, (8, 8)),
        ({"strategy": "turboquant", "options": {"bits": 3}}, (3, 3)),
        ({"strategy": "knorm", "options": {"values": "q4_0"}}, (16, 4)),
        ({"strategy": "knorm"}, None),
    ],
)
def test_a_format_says_its_bits_once(lane, bits, tiny):
    start, frames, _ = traced(tiny("llama-wide"), lane)
    assert (start.bits and (start.bits.keys, start.bits.values)) == bits
    assert not any(frame.bits for frame in frames)


def test_kivis_newest_entries_wait_unrounded(tiny):
    start, frames, _ = traced(tiny("llama-wide"), {"strategy": "window", "options": kivi(2)})
    assert (start.bits.keys, start.bits.values, start.bits.unrounded_keys, start.bits.unrounded_values) == (
        2,
        2,
        64,
        48,
    )
    last = frames[-1].bits
    assert (last.unrounded_keys, last.unrounded_values) == (96, CONTEXT + QUESTION + STEPS - 1 - 32)


def test_autos_entries_have_their_own_bits_which_follow_a_change_of_ratio(tiny):
    model = tiny("llama-wide")
    start, frames, lane = traced(model, {"strategy": "auto", "ratio": 0.8}, ratio_changes=[{"step": 3, "ratio": 0.9}])
    own = start.bits.own
    assert len(own) == start.kept.sum() and 2 <= own.min() < own.max() <= 8
    assert own.mean() == pytest.approx(lane.details["mean_bits"]) == start.preview.mean_bits[80]
    assert [step for step, frame in enumerate(frames) if frame.bits] == [3]
    smaller = traced(model, {"strategy": "auto", "ratio": 0.9})[0]
    later = len(model.spec.layers) * model.spec.kv_heads * (QUESTION + 3)
    assert frames[3].bits.own.sum() == smaller.bits.own.sum() + 8 * later
    assert frames[3].text_bytes / start.full_text_bytes == pytest.approx(smaller.size)


def test_a_saved_report_keeps_the_bits(tiny):
    lane = {"strategy": "auto", "ratio": 0.8}
    report = kvdemo.run(REQUEST | {"lanes": [lane]}, tiny("llama-wide"), attention=True)
    start = page_of(kvdemo.Report.from_dict(report.to_dict()))["questions"][0]["messages"][1]
    pairs = np.frombuffer(base64.b64decode(start["lanes"][0]["entry_bits"]["own"]), np.uint8)
    own = traced(tiny("llama-wide"), lane)[0].bits.own
    assert np.stack([pairs >> 4, pairs & 15], 1).flatten()[: len(own)].tolist() == own.tolist()
