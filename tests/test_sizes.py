"""`size` and `held_bytes`: against 16 bits, with no reserved room."""

import json

import pytest
from conftest import DATA
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import ids

import kvdemo
from kvdemo import Lane, Report
from kvdemo.strategies import available


def run(model, lanes, tokens=200, **fields):
    return kvdemo.run({"context_ids": ids(tokens), "question_ids": ids(4, 1), "lanes": lanes, **fields}, model)


def test_a_size_is_the_share_kept_and_quantising_is_counted_against_16_bits(tiny):
    lanes = [Lane("full"), Lane("snapkv", 0.75), Lane("attention_matching", 0.75), Lane("kivi")]
    full, snapkv, matching, kivi = run(tiny("llama-wide"), lanes, 256, max_new_tokens=1).lanes
    assert (full.size, snapkv.size) == (1, 0.25)
    assert matching.size == pytest.approx(0.25 * 129 / 128)  # a bias beside each key and value of 64 numbers
    assert kivi.size == 5 / 16  # 4 bits, and a 16-bit scale and minimum for every 32 numbers
    assert full.held_bytes == 3 * 2 * 260 * 128 * 2


def test_neither_room_for_unwritten_tokens_nor_the_machines_precision_counts(tiny, folder):
    lanes = [Lane("full"), Lane("knorm", 0.5, options={"bits": 4}), Lane("streaming_llm", 0.75)]
    short = run(tiny(), lanes, max_new_tokens=1)
    controls, request = kvdemo.Controls(), short.request.replace(max_new_tokens=1000)
    for event in kvdemo.stream(request, tiny(), controls):
        if isinstance(event, kvdemo.Step):
            controls.stop()
    halved = kvdemo.run(short.request, kvdemo.load_model(folder(), "cpu", "bfloat16"))
    assert event.report.lanes[1].cache_bytes > 2 * short.lanes[1].cache_bytes
    for other in (event.report, halved):
        assert [lane.size for lane in other.lanes] == pytest.approx([lane.size for lane in short.lanes], rel=0.02)
        assert [lane.held_bytes for lane in other.lanes[::2]] == [lane.held_bytes for lane in short.lanes[::2]]
    assert event.report.lanes[1].held_bytes == short.lanes[1].held_bytes


@pytest.mark.parametrize("bits", [None, 2, 4, 8])
def test_held_bytes_equal_the_tensors_of_a_16_bit_cache_that_is_full(bits, folder):
    model = kvdemo.load_model(folder("llama-wide"), "cpu", "bfloat16")
    [lane] = run(model, [Lane("adakv", 0.5, options={"bits": bits})], 256, forced_ids=ids(29)).lanes
    # A quantised store also has a waiting group for each head, now empty, and one spare row in each table.
    waiting, spare = 6 * 32 * 128 * 2, (2 * 8 * (bits or 0) + 2 * 4) + 64 * 4
    assert lane.held_bytes == lane.cache_bytes - (waiting + spare if bits else 0)


@settings(max_examples=25)
@given(st.sampled_from(sorted(available())), st.floats(0, 0.95), st.integers(1, 90), st.sampled_from([None, 2, 8]))
def test_sizes_can_be_recovered_from_a_report_that_lacks_them(tiny, strategy, ratio, tokens, bits):
    options = {"bits": bits} if issubclass(available()[strategy], kvdemo.Evicting) else {}
    report = run(tiny(), [Lane(strategy, ratio, options=options)], tokens, max_new_tokens=35)
    saved = report.to_dict()
    del saved["lanes"][0]["size"], saved["lanes"][0]["held_bytes"]
    assert Report.from_dict(saved).lanes == report.lanes


def test_a_released_report_gains_its_sizes():
    saved = json.loads((DATA / "released/report.json").read_text())
    assert "size" not in saved["lanes"][0]
    full, h2o, kivi, _ = Report.from_dict(saved).lanes
    assert full.size == 1 and h2o.size == pytest.approx(0.5, abs=0.01) and 5 / 16 < kivi.size < 1
