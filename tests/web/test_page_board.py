"""The cards and their maps, in a real browser on tiny random weights. test_first_visit.py uses a real model."""

import base64
import io

import numpy as np
import pytest
from driver import GATED, PROMPT, Gate, expect, wait_until
from heatmaps import assert_shows, drawn, hover, shares
from oracle import ids
from PIL import Image

import kvdemo


def test_the_page_shows_what_the_engine_computed(ran, tiny):
    report = kvdemo.Report.from_dict(ran.report())
    alone = kvdemo.run(report.request, tiny(), attention=True)
    assert_shows(ran, alone)
    for index, (ours, theirs) in enumerate(zip(report.lanes, alone.lanes, strict=True)):
        assert (ours.kept, ours.final_kept, ours.token_ids) == (theirs.kept, theirs.final_kept, theirs.token_ids)
        for shown, row in zip(ran.heatmap(index, "attention"), alone.view["lanes"][index]["peak"], strict=True):
            assert np.clip(shown, 0, None) == pytest.approx(list(base64.b64decode(row)), abs=1)
        assert len(ran[f"#lane-{index} .kv-looks .kv-labels span"].all_text_contents()) == 12
    ran["#scope"].select_option("mean")
    expect(ran[".kv-legend"]).to_contain_text("log scale")
    codes = np.array(ran.heatmap(1, "attention"))
    assert np.sum(np.where(codes > 0, 10 ** ((codes - 255) * 6 / 254), 0), 1) == pytest.approx([1] * 12, abs=0.032)


def test_a_word_lights_the_text_and_the_text_marks_every_map(visitor, page_request):
    visitor.load({**page_request, "context": "go stop", "question": "?", "max_new_tokens": 4})
    visitor.generate()
    visitor["#lane-1 .kv-answer"].focus()
    visitor.page.keyboard.press("End")
    expect(visitor["#text-heading"]).to_contain_text("StreamingLLM: where it looked")
    expect(visitor["#lane-1 .kv-answer .kv-focus"]).to_have_attribute("data-step", "3")

    def marked(kind):
        return visitor[f"#text .kv-{kind}"].evaluate_all("all => all.map((span) => +span.dataset.at)")

    codes, held = np.array(visitor.heatmap(1, "attention")[3]), drawn(visitor, 1, 99).max(0) > 0
    assert marked("looked") == np.flatnonzero((codes - 1) / 254 >= 0.06).tolist() != []
    assert marked("removed") == np.flatnonzero(~held).tolist() != []

    visitor["#text [data-at='9']"].hover()
    for lane in range(4):
        left = visitor[f"#lane-{lane} .kv-looks .kv-marks"].evaluate(
            "marks => parseFloat(getComputedStyle(marks, '::after').left) / marks.clientWidth"
        )
        assert left == pytest.approx(9.5 / len(codes), abs=0.01)


def test_during_a_long_answer_masks_change_and_memory_is_charted(visitor, gate, folder):
    lanes = [{"strategy": "full"}, {"strategy": "window", "budget": 10}, Gate.LANE]
    visitor.load({**GATED, "model": folder(), "lanes": lanes, "max_new_tokens": 64})
    gate.set(PROMPT + 5)
    visitor.start()
    visitor.wait_for_tokens(5)
    wait_until(lambda: drawn(visitor, 1, 200)[0, PROMPT + 3])
    assert drawn(visitor, 1, 200)[0, PROMPT]
    gate.set("open")
    visitor.finish()
    assert drawn(visitor, 1, 200)[0].nonzero()[0].tolist() == list(range(PROMPT + 53, PROMPT + 63))
    lines = "plot => plot.data?.[0].y.length === 64 && plot.data.map((line) => line.y)"
    full, window, _ = wait_until(lambda: visitor["#memory-chart"].evaluate(lines))
    assert [full[-1], window[-1]] == [lane["held_bytes"] / 1e6 for lane in visitor.report()["lanes"][:2]]
    assert np.all(np.diff(full) > 0) and len(set(window)) == 1


def test_a_live_move_is_marked_zoom_survives_and_stop_works(visitor, gate, folder):
    visitor.load({**GATED, "model": folder()})
    gate.set(PROMPT + 5)
    visitor.start()
    visitor.wait_for_tokens(5)
    expect(visitor["#zoom-to"]).to_have_value("82")
    visitor.heatmap(0, "mask")
    hover(visitor, "#lane-0 .kv-mask", 10, 83)
    visitor.page.mouse.down()
    hover(visitor, "#lane-0 .kv-mask", 20, 83)
    visitor.page.mouse.up()
    expect(visitor["#zoom-from"]).to_have_value("10")
    with visitor.sent("ratio"):
        visitor.slide(90)
    gate.set(PROMPT + 12)
    visitor.wait_for_tokens(12)
    with visitor.sent("stop"):
        visitor["#stop"].click()
    gate.set("open")
    assert visitor.finish() == ("done", "Stopped.")
    expect(visitor["#lane-0 .kv-change + [data-step='6']"]).to_be_attached()
    expect(visitor["#lane-2 .kv-change"]).to_have_count(0)  # a lane with a budget has no ratio
    assert visitor.plotted("#lane-1 .kv-attention", "plot.layout.xaxis.range") == [9.5, 20.5]
    assert len(visitor.report()["lanes"][0]["token_ids"]) == 13
    assert "'max_new_tokens': 13," in visitor.code()


def test_a_sketch_has_the_pixels_that_plotly_then_draws(ran):
    ran.wait_for_slider_runs()
    wait_until(lambda: ran.heatmap(2, "mask"))
    ran.slide(33, release=False)
    sketch = ran["#lane-2 .kv-mask canvas"].evaluate("canvas => canvas.toDataURL()")
    ran.heatmap(2, "mask")
    pictures = (sketch, ran["#lane-2 .kv-mask image"].get_attribute("href"))
    ours, theirs = (np.array(Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))), int) for uri in pictures)
    assert ours.shape == theirs.shape and len(np.unique(ours[..., 0])) >= 3
    assert np.abs(ours - theirs)[theirs[..., 3] > 0].max() <= 2


@pytest.mark.parametrize("percent", [50, 80])
def test_one_layer_and_head_show_removed_apart_from_ignored(percent, ran):
    ran.wait_for_slider_runs()
    ran.slide(percent)
    kept = ran.report()["lanes"][2]["kept"]
    ran["#scope"].select_option("1")
    ran["#head"].select_option("1")
    wait_until(lambda: np.flatnonzero(ran.heatmap(2, "attention")[0][:138]).tolist() == kept[1][1])
    assert drawn(ran, 2, 138)[2].nonzero()[0].tolist() == kept[2][1]
    ran["#scope"].select_option("peak")
    expect(ran["#head"]).to_be_hidden()


def test_an_enlarged_lane_has_words_on_both_axes_and_leads_to_its_heads(ran):
    ran.enlarge(2)
    expect(ran["#close-up .ytick"]).to_have_count(12)
    assert ran["#close-up .xtick"].count() == len(ran.plotted("#close-up", "plot.data[0].z[0]")) > 20
    ran["#strong-head-0"].click()
    scores = np.array(ran.plotted("#heads", "plot.data[0].z"))
    head, layer = np.unravel_index(scores.argmax(), scores.shape)
    assert scores.shape == (2, 3)
    expect(ran["#lane-dialog"]).to_contain_text(f"Where each word looked: layer {layer}, head {head}")
    ran.page.keyboard.press("Escape")
    expect(ran["#lane-2 .kv-enlarge"]).to_be_focused()


def test_one_strategy_at_several_ratios(visitor, page_request):
    visitor.load({**page_request, "lanes": [{"strategy": "knorm"}]})
    visitor.unfold("more")
    visitor["#add-lane"].click()
    visitor["#own-ratio-0"].fill("25")
    visitor["#keys-1"].select_option("kivi")
    visitor["#bits-1"].select_option("4")
    visitor.slide(75)
    visitor.generate()
    assert [lane["ratio"] for lane in visitor.report()["lanes"]] == [0.25, 0.75]
    expect(visitor["#lane-0 .kv-about"]).to_contain_text("25% removed")
    assert "4-bit kivi" in visitor.figures(1)["Stored in"]


def test_a_picture_shows_its_kept_patches_and_a_preview_counts_as_the_run_does(visitor, folder, picture, page_request):
    visitor.load(
        {"model": folder("llava"), "question": "What?", "lanes": page_request["lanes"][:2], "max_new_tokens": 4}
    )
    visitor["#upload-picture"].set_input_files(picture)
    expect(visitor["#remove-picture"]).to_be_visible()
    visitor.generate()
    report = visitor.report()
    expect(visitor["#lane-1 .kv-picture canvas"]).to_have_count(2)
    veil = visitor["#lane-1 .kv-picture canvas"].first.evaluate(
        "c => [...c.getContext('2d').getImageData(0, 0, c.width, c.height).data]"
    )
    kept = [at in report["lanes"][1]["final_kept"][0][0] for at in report["view"]["picture"]["positions"]]
    assert [alpha == 0 for alpha in veil[3::4]] == kept and not all(kept)

    caption = visitor["#lane-1 .kv-picture figcaption"].first
    visitor.slide(33, release=False)
    expect(caption).not_to_contain_text("later")
    previewed = caption.text_content()
    visitor.slide(33)
    expect(visitor["#lane-1"]).to_have_attribute("data-state", "real")
    expect(caption).to_contain_text(f"{previewed}, later")


def test_forced_tokens_without_drift_claim_no_likeness(visitor, page_request):
    visitor.load({**page_request, "forced_ids": ids(5), "drift": False})
    visitor.generate()
    expect(visitor["#verdict"]).to_contain_text("forced")
    expect(visitor["#lanes [data-outcome=kept]"]).to_have_count(0)


def test_a_long_context_is_pooled_and_zooms_to_single_tokens(visitor, page_request):
    visitor.load({**page_request, "context_ids": ids(4000)})
    visitor.generate()
    assert len(wait_until(lambda: visitor.heatmap(1, "mask"))[0]) < 330
    for end, value in (("to", "2019"), ("from", "2000")):
        visitor[f"#zoom-{end}"].fill(value)
        visitor[f"#zoom-{end}"].press("Enter")
    kept = shares(visitor.report()["lanes"][2]["final_kept"], 2020)[:, 2000:]
    assert drawn(visitor, 2, 99) == pytest.approx(kept)


def test_the_heap_stays_flat_over_long_streams(visitor, page_request):
    tools, used = visitor.context.new_cdp_session(visitor.page), []
    visitor.load({**page_request, "max_new_tokens": 250})
    for seed in range(5):
        visitor["#question textarea"].fill(f"Stop {seed}?")
        visitor.generate()
        visitor["#stop"].dispatch_event("click")
        visitor.wait_for_slider_runs()
        visitor.heatmap(3, "attention")
        tools.send("HeapProfiler.collectGarbage")
        heap = tools.send("Runtime.getHeapUsage")
        used.append(heap["usedSize"] + heap["backingStorageSize"])
    assert min(used[3:]) - used[1] < 1.5e6  # the two or three runs between them take more than that
