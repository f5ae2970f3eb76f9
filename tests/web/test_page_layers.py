"""Models on the general backend: layers without attention, latent attention, and pictures of any shape."""

from pathlib import Path

import numpy as np
import pytest
from driver import expect, serve, wait_until
from heatmaps import NO_ATTENTION, assert_shows, hover
from oracle import ids

import kvdemo

CONTEXT, SEEN = 40, 44
LANES = [{"strategy": strategy} for strategy in ("full", "adakv", "h2o", "prefixkv")]
LANES[1]["options"] = {"window": 4}  # within the budget, so that the heads keep different entries
REQUEST = {"context_ids": ids(CONTEXT), "question_ids": ids(2, 1), "max_new_tokens": 3, "ignore_eos": True}


@pytest.fixture(scope="module")
def app(folder):
    with serve([folder(name) for name in ("lfm2", "deepseek_v3", "gpt_oss", "qwen2_5_vl")]) as running:
        yield running


def test_layers_without_attention_show_in_a_run_its_report_and_its_export(app, visit, folder, tiny, tmp_path):
    ran = visit(app.url)
    ran.load({"model": folder("lfm2"), **REQUEST, "lanes": LANES})
    ran.generate()
    ran.wait_for_ladder()
    saved = ran.report()
    report = kvdemo.run(saved["request"], tiny("lfm2"))
    assert [lane["final_kept"] for lane in saved["lanes"]] == [lane.final_kept for lane in report.lanes]

    ran["#layer"].select_option("3")
    expect(ran["#lane-2 .kv-attention .gtitle"]).to_contain_text("layer 3")
    ran["#head"].select_option("1")
    expect(ran["#lane-2 .kv-attention .gtitle"]).to_contain_text("layer 3, head 1")
    looked_at = np.flatnonzero(np.array(ran.heatmap(1, "attention")[2][:SEEN]) > 0)
    assert looked_at.tolist() == report.lanes[1].final_kept[3][1] != report.lanes[1].final_kept[1][1]
    ran.tab("budgets")
    bars = wait_until(lambda: ran["#layer-budgets-3"].evaluate("plot => plot.data?.map(({name, y}) => [name, y])"))
    kept = [len(heads[0]) if heads else 0 for heads in report.lanes[3].kept]
    assert bars == [["kept", kept], ["layer without attention", [CONTEXT, 0, CONTEXT, 0]]]
    assert ran["#importance-3"].evaluate("plot => plot.data.map(({name}) => name)")[:2] == ["layer 1", "layer 3"]
    ran.tab("calculator")
    expect(ran["#scale-results tr"]).to_have_count(5)
    ran.tab("compare")
    ran["#head"].select_option("")
    ran["#layer"].select_option("")

    (tmp_path / "run.html").write_bytes(ran.download("save-html"))
    opened, exported = visit(app.url), visit((tmp_path / "run.html").as_uri())
    opened.load(saved)
    assert opened.report() == saved
    rung = kvdemo.run(report.request.at_ratio(0.8), tiny("lfm2"))
    for visitor in (ran, opened, exported):
        visitor.slide(80)
        assert_shows(visitor, rung)
        assert [set(row[:SEEN]) == {NO_ATTENTION} for row in visitor.heatmap(1, "mask")] == [True, False, True, False]
        expect(visitor["#lane-0 span:has(> .kv-size)"]).to_have_attribute(
            "title", "0.0% of the context's entries were removed"
        )
        expect(visitor["#lane-0 .kv-mask + .kv-legend"]).to_contain_text("layer without attention")
        expect(visitor["#layer option:disabled"]).to_have_text(["0 (no attention)", "2 (no attention)"])
        hover(visitor, "#lane-1 .kv-mask", 5, SEEN, 0.6)
        expect(visitor[".kv-tip"]).to_contain_text("Layer 2 has no attention")


def test_other_kinds_of_layer_run_and_a_lane_that_cannot_is_refused(app, visit, folder, tiny):
    visitor = visit(app.url)
    for name, heads in (("gpt_oss", 2), ("deepseek_v3", 1)):
        request = {"model": folder(name), **REQUEST, "lanes": LANES}
        visitor.load(request)
        visitor.generate()
        assert_shows(visitor, kvdemo.run(request, tiny(name)))
        expect(visitor["#head option"]).to_have_count(1 + heads)
    visitor["#strategy-1"].select_option("attention_matching")
    visitor.start()
    state, text = visitor.finish()
    assert state == "error" and "Lane 2" in text and "latent attention stores one vector" in text


def test_a_report_whose_layers_differ_in_their_heads_opens_as_it_is(app, visit, folder, tiny):
    report = kvdemo.run({**REQUEST, "lanes": LANES}, tiny("lfm2"))
    for lane in report.lanes:
        del lane.kept[1][1], lane.final_kept[1][1]
    visitor = visit(app.url)
    visitor.load(report.to_dict())
    assert_shows(visitor, report)
    assert [lane["kept"] for lane in visitor.report()["lanes"]] == [lane.kept for lane in report.lanes]
    visitor["#head"].select_option("1")
    hover(visitor, "#lane-1 .kv-mask", 5, SEEN, 0.35)
    expect(visitor[".kv-tip"]).to_contain_text("Layer 1 has no head 1")
    visitor["#layer"].select_option("1")
    expect(visitor["#head"]).to_have_value("")


def test_a_pictures_tokens_keep_their_grid_or_stand_in_a_line(app, visit, folder, picture):
    visitor = visit(app.url)
    texts = {"context": "A picture.", "question": "Of what?", "max_new_tokens": 2}
    visitor.load({"model": folder("qwen2_5_vl"), **texts, "lanes": LANES[:2]})
    visitor.upload("upload-picture", Path(picture).read_bytes(), "noise.png")
    expect(visitor["#remove-picture"]).to_be_visible()
    visitor.generate()
    saved = visitor.report()
    rows, columns = saved["view"]["picture"]["grid"]

    def canvas():
        return visitor["#lane-1 .kv-picture canvas"].first.evaluate("({height, width}) => [height, width]")

    assert canvas() == [rows, columns] and rows < columns
    saved["view"]["picture"]["grid"] = None
    visitor.load(saved)
    expect(visitor["#lane-1 figcaption"].first).to_contain_text("its tokens in order")
    assert canvas() == [1, rows * columns]
