"""The slider: real answers at stored ratios, previews between them, and its box."""

import numpy as np
import pytest
from driver import GATED, PROMPT, Gate, expect
from heatmaps import assert_shows, drawn, shares
from oracle import ids

import kvdemo
from kvdemo.server.tasks.slider_runs import RATIOS


def test_a_stored_ratio_shows_its_real_run_at_once_and_asks_the_server_nothing(ran, tiny, page_request):
    strips, request = ran.wait_for_slider_runs(), kvdemo.Request.from_dict(page_request)
    assert [sorted(map(int, strip)) for strip in strips] == [sorted(round(100 * ratio) for ratio in RATIOS)] * 3
    asked = len(ran.requested)
    for percent in (95, 10, 80):
        ran.slide(percent)
        report = kvdemo.run(request.at_ratio(percent / 100), tiny())
        assert ran.states() == ["real"] * 4
        assert_shows(ran, report)
        assert [strip[str(percent)] for strip in strips] == [lane.outcome for lane in kvdemo.verdict(report).lanes[1:]]
    assert [url for url in ran.requested[asked:] if url.startswith("http")] == []


def test_between_them_the_masks_are_a_preview_until_the_real_run_arrives(ran, tiny, page_request):
    ran.wait_for_slider_runs()
    moved = kvdemo.run(kvdemo.Request.from_dict(page_request).at_ratio(0.63), tiny())
    ran.slide(63, release=False)
    assert ran.states() == ["real", "preview", "preview", "preview"]
    expect(ran["#verdict"]).to_contain_text("Preview of 63%. The answers are still those from 60%")
    for index, lane in list(enumerate(moved.lanes))[1:]:
        assert drawn(ran, index, 138) == pytest.approx(shares(lane.kept, 138))
        expect(ran[f"#lane-{index} .kv-size"]).to_have_text(f"size {lane.size:.0%}")
    ran.slide(63)
    expect(ran["#verdict"]).to_have_attribute("data-state", "real")
    expect(ran["#cost"]).to_contain_text("no new prefill")
    assert_shows(ran, moved)
    assert "63" in ran.wait_for_slider_runs()[0]


def test_a_second_drag_shows_its_stored_run_and_leaves_the_fetched_run_alone(visitor, gate, folder):
    visitor.load({**GATED, "model": folder(), "max_new_tokens": 8})
    visitor.generate()
    visitor.wait_for_slider_runs()
    visitor.slide(10)
    stored = visitor.answers()
    gate.set(PROMPT + 3)
    visitor.slide(97)
    expect(visitor["#status"]).to_contain_text("Writing token 4")
    visitor.slide(10)
    assert visitor.answers() == stored and visitor.states() == ["real"] * 3
    gate.set("open")
    assert visitor.wait_for_slider_runs()[0]["97"] != "none"
    assert visitor.answers() == stored and visitor.report()["request"]["ratio_changes"] == []


def test_a_pointer_snaps_to_stored_ratios_and_page_keys_step_through_them(ran):
    ran.wait_for_slider_runs()
    slider, box = ran["#ratio input[type=range]"], ran["#ratio input[type=number]"]
    track = slider.bounding_box()
    ran.page.mouse.click(track["x"] + 10 + (track["width"] - 20) * 28.5 / 99, track["y"] + track["height"] / 2)
    expect(box).to_have_value("30")
    for key, value in (("PageUp", "40"), ("PageDown", "30"), ("ArrowRight", "31")):
        slider.press(key)
        expect(box).to_have_value(value)
    ran["#strips i[data-percent='85']"].first.click()
    expect(box).to_have_value("85")


def test_after_a_live_move_the_sliders_own_run_takes_over(visitor, gate, tiny, folder):
    visitor.load({**GATED, "model": folder(), "max_new_tokens": 10})
    gate.set(PROMPT + 3)
    visitor.start()
    visitor.wait_for_tokens(3)
    with visitor.sent("ratio"):
        visitor.slide(90)
    gate.set("open")
    visitor.wait_for_slider_runs()
    expect(visitor[".kv-change"]).to_have_count(0)
    clean = kvdemo.run(
        kvdemo.Request.from_dict({**GATED, "lanes": GATED["lanes"][:2], "max_new_tokens": 10}).at_ratio(0.9), tiny()
    )
    assert visitor.answers()[:2] == [lane.text for lane in clean.lanes]
    expect(visitor["#lane-0 .kv-held"]).to_contain_text(f"{clean.lanes[0].held_bytes / 1e3:.1f} kB")


def test_a_move_that_a_finished_lane_missed_ends_in_real_answers(visitor, gate, tiny, folder):
    """The plain window writes its end of text early here, and the gate's lane goes on."""
    request, written = _request_with_an_early_end(tiny(), folder())
    visitor.load({**request, "lanes": [*request["lanes"], Gate.LANE]})
    gate.set(PROMPT + written + 1)
    visitor.start()
    visitor.page.wait_for_selector(f"#lane-2 [data-step='{written}']", state="attached")
    with visitor.sent("ratio"):
        visitor.slide(20)
    assert visitor.states()[0] == "preview"
    gate.set("open")
    expect(visitor["#verdict"]).to_have_attribute("data-state", "real")
    assert visitor.finish() == ("done", "Done.") and visitor.states() == ["real"] * 3
    clean = kvdemo.run(kvdemo.Request.from_dict(request).at_ratio(0.2), tiny())
    assert visitor.answers()[:2] == [lane.text for lane in clean.lanes]


def _request_with_an_early_end(model, name):
    lanes = [{"strategy": "window"}, {"strategy": "knorm"}]
    for seed in range(400):
        request = {**GATED, "model": name, "context_ids": ids(40, seed), "lanes": lanes, "ignore_eos": False}
        rolling = {"strategy": "streaming_llm", "budget": 2, "options": {"sinks": 0}}
        early, late, held = kvdemo.run({**request, "lanes": [*lanes, rolling], "drift": False}, model).lanes
        if early.finish == "eos" and len(early.token_ids) + 4 < min(len(late.token_ids), len(held.token_ids)):
            return request, len(early.token_ids)
    raise AssertionError("no context ends one lane early")


def test_a_wrong_number_in_the_box_is_refused_and_never_runs_as_another(ran):
    started = ran.tasks_started
    for typed, named in [("100", "not 100%"), ("150", "not 150%"), ("-5", "not -5%"), ("", "0 to 99%")]:
        ran["#ratio input[type=number]"].fill(typed)
        ran["#ratio input[type=number]"].press("Enter")
        expect(ran["#ratio .kv-status"]).to_contain_text(named)
        ran.start()
        state, text = ran.finish()
        assert state == "error" and named in text and ran.tasks_started == started
        ran.slide(50)
        expect(ran["#ratio input[type=number]"]).to_have_value("50")
        expect(ran["#ratio .kv-status"]).to_be_hidden()


def test_a_fraction_in_the_box_runs_as_typed_and_does_not_stick(ran):
    box = ran["#ratio input[type=number]"]
    for typed in ("33,5", "87.5"):
        box.fill("")
        box.press_sequentially(typed)
        box.press("Enter")
        ran.wait_for_answers_at(typed.replace(",", "."))
        assert ran.report()["lanes"][1]["ratio"] == float(typed.replace(",", ".")) / 100
    ran["#ratio input[type=range]"].press("ArrowRight")
    expect(box).to_have_value("88")


def test_a_ratio_that_a_refitting_lane_sat_out_previews_that_lane_alone(visitor, page_request, tiny):
    lanes = [{"strategy": "attention_matching", "ratio": 0.9}, {"strategy": "knorm", "ratio": 0.9}]
    request = {**page_request, "context_ids": ids(1000), "lanes": lanes, "max_new_tokens": 3}
    visitor.load(request)
    visitor.generate()
    matching, knorm = visitor.wait_for_slider_runs()
    assert [percent for percent, outcome in matching.items() if outcome == "none"] == ["10", "20", "30"]
    assert "none" not in knorm.values()
    expect(visitor["#slider-note"]).to_contain_text("Attention matching answers at fewer ratios")
    visitor.slide(20, release=False)
    assert visitor.states() == ["preview", "real"]
    assert visitor.answers()[1] == kvdemo.run({**request, "lanes": [{**lanes[1], "ratio": 0.2}]}, tiny()).lanes[0].text
    assert np.mean(drawn(visitor, 0, 200)) == pytest.approx(0.8, abs=0.1)
    saved = visitor.report()
    visitor.load(saved)
    assert len(saved["lanes"]) == 2 and visitor.wait_for_slider_runs()[0].keys() == matching.keys()
