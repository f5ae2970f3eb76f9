"""The cards and their maps, in a real browser on tiny random weights. test_first_visit.py uses a real model."""

import base64
import io

import numpy as np
import pytest
from driver import GATED, PROMPT, expect, wait_until
from heatmaps import assert_shows, drawn, hover, shares
from oracle import ids
from PIL import Image

import kvdemo


def test_the_page_shows_what_the_engine_computed(ran, tiny):
    report = kvdemo.Report.from_dict(ran.report())
    alone = kvdemo.run(report.request, tiny())
    assert_shows(ran, alone)
    for index, (ours, theirs) in enumerate(zip(report.lanes, alone.lanes, strict=True)):
        assert (ours.kept, ours.final_kept, ours.token_ids) == (theirs.kept, theirs.final_kept, theirs.token_ids)
        codes = np.array(ran.heatmap(index, "attention"))
        assert np.sum(np.where(codes > 0, 10 ** ((codes - 255) * 6 / 254), 0), 1) == pytest.approx([1] * 12, abs=0.032)
    expect(ran["#lane-1 .kv-context .kv-level-0"].first).to_have_css("text-decoration-line", "line-through")


def test_each_map_has_a_title_labelled_axes_and_a_legend(ran):
    for kind in ("mask", "attention"):
        ran.heatmap(1, kind)
        for title in (".gtitle", ".xtitle", ".ytitle"):
            expect(ran[f"#lane-1 .kv-{kind} {title}"]).not_to_be_empty()
        expect(ran[f"#lane-1 .kv-{kind} + .kv-legend"]).to_contain_text("removed")


def test_a_live_move_is_marked_zoom_survives_and_stop_works(visitor, gate, folder):
    visitor.load({**GATED, "model": folder()})
    gate.set(PROMPT + 5)
    visitor.start()
    visitor.wait_for_tokens(5)
    expect(visitor["#zoom-to"]).to_have_value("82")
    hover(visitor, "#lane-0 .kv-mask", 10, 83)
    visitor.page.mouse.down()
    hover(visitor, "#lane-0 .kv-mask", 20, 83)
    visitor.page.mouse.up()
    expect(visitor["#zoom-from"]).to_have_value("10")
    with visitor.page.expect_response(lambda response: '"ratio"' in (response.request.post_data or "")):
        visitor.slide(90)
    gate.set(PROMPT + 12)
    visitor.wait_for_tokens(12)
    with visitor.page.expect_response(lambda response: '"stop"' in (response.request.post_data or "")):
        visitor["#stop"].click()
    gate.set("open")
    assert visitor.finish() == ("done", "Stopped.")
    expect(visitor["#lane-0 .kv-change + [data-step='6']"]).to_be_attached()
    expect(visitor["#lane-2 .kv-change"]).to_have_count(0)  # a lane with a budget has no ratio
    visitor.heatmap(1, "attention")
    assert visitor["#lane-1 .kv-attention"].evaluate("plot => plot.layout.xaxis.range") == [9.5, 20.5]
    assert len(visitor.report()["lanes"][0]["token_ids"]) == 13
    assert "'max_new_tokens': 13," in visitor.code_for_all_lanes()


def test_a_sketch_has_the_pixels_that_plotly_then_draws(ran):
    ran.wait_for_ladder()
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
    ran.wait_for_ladder()
    ran.slide(percent)
    kept = ran.report()["lanes"][2]["kept"]
    ran["#layer"].select_option("1")
    ran["#head"].select_option("1")
    expect(ran["#lane-2 .kv-attention .gtitle"]).to_contain_text("layer 1, head 1")
    assert np.flatnonzero(ran.heatmap(2, "attention")[0][:138]).tolist() == kept[1][1]
    assert drawn(ran, 2, 138)[2].nonzero()[0].tolist() == kept[2][1]


def test_one_strategy_at_several_ratios(visitor, page_request):
    visitor.load({**page_request, "lanes": [{"strategy": "knorm"}]})
    visitor["#add-lane"].click()
    visitor.unfold("lane-options")
    visitor["#own-ratio-0"].fill("25")
    visitor["#bits-1"].select_option("4")
    visitor.slide(75)
    visitor.generate()
    assert [lane["ratio"] for lane in visitor.report()["lanes"]] == [0.25, 0.75]
    assert np.array(visitor.heatmap(1, "mask"))[:, -1].tolist() == [1, 1, 1]  # the newest group stays whole
    assert np.min(np.array(visitor.heatmap(1, "mask"))[:, :128]) >= 4  # the band of quantised entries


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
    previewed = caption.text_content()
    visitor.slide(33)
    expect(visitor["#lane-1"]).to_have_attribute("data-state", "real")
    expect(caption).to_contain_text(f"{previewed}, later")


def test_forced_tokens_without_drift_claim_no_likeness(visitor, page_request):
    visitor.load({**page_request, "forced_ids": ids(5), "drift": False})
    visitor.generate()
    expect(visitor["#verdict"]).to_contain_text("forced")
    expect(visitor["#lanes"]).not_to_contain_text("same words")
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
        visitor["#stop"].click()
        visitor.wait_for_ladder()
        visitor.heatmap(3, "attention")
        tools.send("HeapProfiler.collectGarbage")
        heap = tools.send("Runtime.getHeapUsage")
        used.append(heap["usedSize"] + heap["backingStorageSize"])
    assert min(used[3:]) - used[1] < 1.5e6  # the two or three runs between them take more than that
