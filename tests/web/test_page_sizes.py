"""Comparing at equal size on the page, with formats beside the lanes that follow the slider."""

import pytest
from driver import expect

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
    expect(visitor["#lanes .kv-size"]).to_have_text(["100%", "50%", "20%", "40%"])
    expect(visitor["#lane-1 .kv-serving code"]).to_have_text("--kv-cache-dtype fp8")
    expect(visitor["#lane-2 .kv-serving"]).to_contain_text("for_generate")
    expect(visitor["#lane-3 .kv-chosen"]).to_contain_text("bits")

    visitor["#ratio-mode"].select_option("size")
    box = visitor["#ratio input[type=number]"]
    expect(box).to_have_value("40")
    expect(visitor["#lanes .kv-size"]).to_have_text(["100%", "50%", "40%", "40%"])
    visitor.wait_for_ladder()
    box.fill("0")
    expect(visitor["#ratio .kv-status"]).to_contain_text("The size must be a number from 1 to 100%")
    box.fill("25")
    expect(visitor["#verdict"]).to_contain_text("With size 25%")
    saved = visitor.report()
    assert [(lane["ratio"], lane["size"]) for lane in saved["request"]["lanes"][2:]] == [(None, 0.25)] * 2
    for shown, lane in zip(saved["lanes"], kvdemo.run(saved["request"], tiny()).lanes, strict=True):
        assert (shown["size"], shown["kept"]) == (pytest.approx(lane.size), lane.kept)
    visitor["#code-lane"].select_option("3")
    assert "'auto', size=0.25" in visitor.shared_text("make-code")

    visitor["#strips .kv-marks i"].click()
    expect(box).to_have_value("50")
    visitor.page.reload()
    expect(visitor["#ratio-mode"]).to_have_value("size")
    visitor.unfold("lane-options")
    visitor["#own-size-2"].fill("0.1")
    visitor.start()
    assert "the nearest that it can reach is" in visitor.finish()[1]


def test_the_calculator_shows_each_kind_of_layer_and_what_fits(visitor, page_request):
    visitor.load(page_request | {"lanes": [{"strategy": "q4_0"}, {"strategy": "auto"}]})
    visitor.tab("calculator")
    visitor["#scale-model"].select_option("DeepSeek V3")
    expect(visitor["#scale-results"]).to_contain_text("latent attention stores one vector")
    visitor["#scale-model"].select_option("gpt-oss 20B")
    expect(visitor["#scale-breakdown"]).to_contain_text("12 sliding layers")
    each_user = 12 * 8 * (32_768 + 256 + 127) * 72
    expect(visitor["#scale-results tr:has(td)"].first).to_contain_text(f"{24 * 10**9 // each_user}")
