"""`size` and `held_bytes`: against 16 bits, with no reserved room."""

import pytest
from cases import kivi
from oracle import ids

import kvdemo
from kvdemo import Lane


def run(model, lanes, tokens=200, **fields):
    return kvdemo.run({"context_ids": ids(tokens), "question_ids": ids(4, 1), "lanes": lanes, **fields}, model)


def test_a_size_is_the_share_kept_and_quantising_is_counted_against_16_bits(tiny):
    lanes = [Lane("full"), Lane("snapkv", 0.75), Lane("attention_matching", 0.75), Lane("kivi")]
    full, snapkv, matching, kivi = run(tiny("llama-wide"), lanes, 256, max_new_tokens=1).lanes
    assert (full.size, snapkv.size) == (1, 0.25)
    assert matching.size == pytest.approx(0.25 * 129 / 128)  # a bias beside each key and value of 64 numbers
    # 4 bits, and a 16-bit scale and minimum for every 32 numbers. The newest 32 values are whole.
    assert kivi.size == (5 / 16 + (224 * 5 / 16 + 32) / 256) / 2
    assert full.held_bytes == 3 * 2 * 260 * 128 * 2


def test_neither_room_for_unwritten_tokens_nor_the_machines_precision_counts(tiny, folder):
    lanes = [Lane("full"), Lane("knorm", 0.5, options=kivi(4)), Lane("streaming_llm", 0.75)]
    short = run(tiny(), lanes, max_new_tokens=1)
    controls, request = kvdemo.Controls(), short.request.replace(max_new_tokens=1000)
    for event in kvdemo.stream(request, tiny(), controls):
        if isinstance(event, kvdemo.Step):
            controls.stop()
    halved = kvdemo.run(short.request, kvdemo.load_model(folder(), "cpu", "bfloat16"))
    assert event.report.lanes[1].cache_bytes > 1.5 * short.lanes[1].cache_bytes
    for other in (event.report, halved):
        assert [lane.size for lane in other.lanes] == pytest.approx([lane.size for lane in short.lanes], rel=0.02)
        assert [lane.held_bytes for lane in other.lanes[::2]] == [lane.held_bytes for lane in short.lanes[::2]]
    assert event.report.lanes[1].held_bytes == short.lanes[1].held_bytes


@pytest.mark.parametrize("bits", [None, 2, 4, 8])
def test_held_bytes_equal_the_tensors_of_a_16_bit_cache_that_is_full(bits, folder):
    model = kvdemo.load_model(folder("llama-wide"), "cpu", "bfloat16")
    [lane] = run(model, [Lane("adakv", 0.5, options=kivi(bits))], 256, forced_ids=ids(29)).lanes
    # Quantised keys have a waiting group for each head, now empty. The newest 32 values are stored twice, and each
    # table has a spare row.
    key_row, value_row = 8 * (bits or 0), 8 * (bits or 0) + 2 * 4
    extra = 6 * 32 * (64 * 2 + value_row) + key_row + value_row + 64 * 4
    assert lane.held_bytes == lane.cache_bytes - (extra if bits else 0)
