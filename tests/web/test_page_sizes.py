"""Comparing at equal size on the page, with formats beside the lanes that follow the slider."""

import pytest
from driver import GATED, PROMPT, expect

import kvdemo

LANES = [
    {"strategy": "full"},
    {"strategy": "fp8"},
    {"strategy": "knorm", "options": {"keys": "fp8", "values": "fp8"}},
    {"strategy": "auto", "ratio": 0.5},
]


def test_the_slider_switches_to_sizes_and_every_lane_gets_the_same_memory(visitor, page_request, tiny, tmp_path):
    visitor.load(page_request | {"lanes": LANES, "max_new_tokens": 4})
    visitor.slide(60)
    visitor.generate()
    for lane, (size, words) in enumerate([("50%", "--kv-cache-dtype fp8"), ("20%", "for_generate"), ("40%", "bits")]):
        assert visitor.figures(lane + 1)["Size of the text"] == size
        expect(visitor["#lane-dialog"]).to_contain_text(words)

    visitor["#ratio-mode"].select_option("size")
    box = visitor["#ratio input[type=number]"]
    visitor.wait_for_answers_at(40)
    assert [visitor.figures(lane)["Size of the text"] for lane in (2, 3)] == ["40%"] * 2
    visitor.wait_for_slider_runs()
    box.fill("0")
    expect(visitor["#ratio .kv-status"]).to_contain_text("The size must be a number from 1 to 100%")
    box.fill("25")
    box.press("Enter")
    visitor.wait_for_answers_at(25)
    saved = visitor.report()
    assert [(lane["ratio"], lane["size"]) for lane in saved["request"]["lanes"][2:]] == [(None, 0.25)] * 2
    for shown, lane in zip(saved["lanes"], kvdemo.run(saved["request"], tiny()).lanes, strict=True):
        assert (shown["size"], shown["kept"]) == (pytest.approx(lane.size), lane.kept)
    assert "'auto', size=0.25" in visitor.code(3)

    visitor["#strips .kv-fixed i"].click()
    expect(box).to_have_value("50")
    box.fill("1")  # beyond the reach of one lane, which stops where it can
    visitor.generate()
    assert visitor.states() == ["real"] * 4
    visitor.reload()
    expect(visitor["#ratio-mode"]).to_have_value("size")
    visitor.unfold("more")
    visitor["#own-size-2"].fill("0.1")
    visitor.start()
    assert "the nearest that it can reach is" in visitor.finish()[1]


def test_a_sizes_error_goes_with_a_switch_to_removed(visitor, page_request):
    visitor.load(page_request | {"lanes": [{"strategy": "knorm", "size": 0.5}]})
    visitor["#ratio input[type=number]"].fill("0")
    visitor.start()
    assert "The size must be" in visitor.finish()[1]
    visitor["#ratio-mode"].select_option("ratio")
    expect(visitor["#compare [data-state=error]:visible"]).to_have_count(0)


def test_switching_to_sizes_during_a_run_ends_in_real_answers(visitor, gate, folder):
    visitor.load({**GATED, "model": folder(), "max_new_tokens": 6})
    gate.set(PROMPT + 2)
    visitor.start()
    visitor.wait_for_tokens(2)
    visitor["#ratio-mode"].select_option("size")
    gate.set("open")
    visitor.wait_for_answers_at(50)
    assert visitor.report()["request"]["lanes"][0]["size"] == 0.5


def test_the_calculator_shows_each_kind_of_layer_and_what_fits(visitor, page_request):
    visitor.load(page_request | {"lanes": [{"strategy": "q4_0"}, {"strategy": "auto"}]})
    visitor.tab("calculator")
    visitor["#scale-model"].select_option("DeepSeek V3")
    expect(visitor["#scale-results"]).to_contain_text("latent attention stores one vector")
    visitor["#scale-model"].select_option("gpt-oss 20B")
    expect(visitor["#scale-breakdown"]).to_contain_text("12 sliding layers")
    each_user = 12 * 8 * (32_768 + 256 + 127) * 72
    expect(visitor["#scale-results tr:has(td)"].first).to_contain_text(f"{24 * 10**9 // each_user}")
