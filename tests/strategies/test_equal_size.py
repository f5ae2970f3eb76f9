"""Lanes that take a size in place of a ratio."""

import json
import re

import oracle
import pytest
from cases import EVICTING, SIZED
from hypothesis import given
from hypothesis import strategies as st
from oracle import ids

import kvdemo
from kvdemo import Lane, Request
from kvdemo.engine.context_reader import ContextReader
from kvdemo.engine.sizes import budget_within
from kvdemo.parts.ranking import Size
from kvdemo.parts.recipes import Recipe

N = 300
REQUEST = {"context_ids": ids(N), "question_ids": ids(3, 1), "max_new_tokens": 6, "ignore_eos": True}


def run(model, lanes, **changes):
    return kvdemo.run(REQUEST | {"lanes": lanes} | changes, model).lanes


@pytest.mark.parametrize("family", ["llama-wide", "gpt_oss", "lfm2"])
@pytest.mark.parametrize("name", [*EVICTING, "auto"])  # chunks and channels go in coarser steps
def test_a_lane_keeps_as_much_as_fits_its_size(name, family, tiny):
    family = "gemma3" if (name, family) == ("kvgrad", "lfm2") else family  # no gradient passes its convolutions
    formats = [{}, {"keys": "q8_0", "values": "fp8"}]
    for lane in run(tiny(family), [Lane(name, size=0.2, options=options) for options in formats], drift=False):
        assert 0.185 < lane.size <= 0.2 + 1e-9 and lane.ratio is None


@given(st.lists(st.integers(0, 50), min_size=1, max_size=200), st.floats(0.001, 1))
def test_the_search_finds_the_largest_budget_that_fits_any_rising_curve(rises, share):
    n = len(rises)

    def size_of(budget):
        return sum(rises[: round(n * (1 - budget.ratio))]) / 2000

    found = budget_within(Size(share), Recipe(), n, size_of)
    assert round(n * (1 - found.ratio)) == max(k for k in range(n + 1) if sum(rises[:k]) / 2000 <= share + 1e-9)


def test_without_formats_a_size_is_the_ratio_that_leaves_it(tiny):
    for name in ("snapkv", "h2o", "kvzip"):
        sized, plain = run(tiny(), [Lane(name, size="1/4"), Lane(name, 0.75)])
        assert (sized.final_kept, sized.token_ids, sized.size) == (plain.final_kept, plain.token_ids, 0.25)


def test_a_size_larger_than_all_that_there_is_keeps_everything(tiny):
    lanes = [Lane("snapkv", size=0.5, options={"keys": "q4_0", "values": "q4_0"}), Lane("q4_0", size=0.281)]
    assert [(lane.achieved_ratio, lane.size) for lane in run(tiny("llama-wide"), lanes)] == [(0, 0.28125)] * 2


@pytest.mark.parametrize("system", [None, "Be brief, and be right."])
@pytest.mark.parametrize("name", [*SIZED, "q4_0", "kivi", "full"])
def test_a_size_out_of_reach_is_refused_before_any_work_with_one_that_works(name, system, tiny, monkeypatch):
    request = {"context": "go go stop " * 12, "system": system, "question": "Go?", "max_new_tokens": 1}
    with monkeypatch.context() as patched, pytest.raises(kvdemo.RequestError, match="cannot reach size") as info:
        patched.delattr(ContextReader, "prefill")
        kvdemo.run(request | {"lanes": [Lane(name, size=0.0001)]}, tiny("llama-wide"))
    nearest = round(float(re.search(r"reach is ([\d.]+)%", str(info.value))[1]) / 100, 6)
    [lane] = kvdemo.run(request | {"lanes": [Lane(name, size=nearest)]}, tiny("llama-wide")).lanes
    # ChunkKV's last chunk can be short.
    assert 0 < lane.size <= nearest if name == "chunkkv" else lane.size == pytest.approx(nearest, abs=5e-4)


def test_the_slider_gives_a_lane_with_a_size_the_memory_that_it_leaves(tiny):
    lane = Lane("adakv", size=0.25, options={"keys": "q8_0", "values": "q8_0"})
    request = Request.from_dict(REQUEST | {"lanes": [lane]})
    events, _, _ = oracle.traced(tiny("llama-wide"), request.to_dict())
    preview = next(event for event in events if hasattr(event, "lanes")).lanes[0].preview
    [moved] = run(tiny("llama-wide"), [lane], ratio_changes=[{"step": 2, "ratio": 0.9}])
    [direct] = kvdemo.run(request.at_ratio(0.9), tiny("llama-wide")).lanes
    assert request.at_ratio(0.9).lanes[0].size == 0.1 and 0.097 < direct.size == preview.sizes[90] <= 0.1
    assert moved.final_kept == direct.final_kept


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"size": 0}, "above 0 and at most 1"),
        ({"size": 25}, "write 0.25 or 25%"),
        ({"size": "1/0"}, "such as 0.25, 25% or 1/4"),
        ({"size": float("nan")}, "size must be a number"),
        ({"size": 0.25, "ratio": 0.5}, "either a ratio or a size"),
    ],
)
def test_a_size_that_is_none_is_refused(fields, message):
    with pytest.raises(kvdemo.RequestError, match=message):
        Lane("snapkv", **fields)


def test_every_command_takes_a_size(command, tiny):
    text = ["--context", "go go stop " * 20]
    asked = [*text, "--question", "Go?", "--max-new-tokens", 2, "--json"]
    report = json.loads(
        command("run", *asked, "--size", "1/8", "--strategy", "full,fp8,knorm", "--strategy", "h2o:size=0.5")[1]
    )
    assert [lane["size"] for lane in report["lanes"]] == pytest.approx([1, 0.5, 0.125, 0.5], abs=0.005)
    points = json.loads(command("sweep", *asked, "--strategy", "knorm:keys=fp8", "--size", "12.5%")[1])["points"]
    assert [point["lane"]["size"] for point in points] == [0.75, 0.5, 0.4, 0.3, 0.2, 0.125, 0.1, 0.05]
    assert all(0 <= point["lane"]["size"] - point["size"] < 0.005 for point in points)
    assert (
        command("eval", "--cases", 1, "--lengths", 200, "--strategy", "knorm,fp8", "--sizes", "1/4", "--out", "e")[0]
        == 0
    )
    with open("e/results.json") as file:
        summary = json.load(file)["summary"]
    assert [(row["target_size"], round(row["size"], 2)) for row in summary] == [(None, 1), (0.25, 0.25), (None, 0.5)]
    saved = json.loads(command("compress", *text, "--size", "0.2", "--out", "cache", "--json")[1])
    assert 0.195 < saved["size"] == kvdemo.compress(tiny(), text[1], size=0.2).size <= 0.2
