"""Models on the general backend: layers without attention, latent attention, and pictures of any shape."""

from pathlib import Path

import numpy as np
from driver import expect, wait_until
from heatmaps import BLANK, assert_shows
from oracle import ids

import kvdemo

CONTEXT, SEEN = 40, 44
LANES = [{"strategy": strategy} for strategy in ("full", "adakv", "h2o", "prefixkv")]
LANES[1]["options"] = {"window": 4}  # within the budget, so that the heads keep different entries
REQUEST = {"context_ids": ids(CONTEXT), "question_ids": ids(2, 1), "max_new_tokens": 3, "ignore_eos": True}


def test_layers_without_attention_show_in_a_run_its_report_and_its_export(page_app, visit, folder, tiny, tmp_path):
    ran = visit(page_app.url)
    ran.load({"model": folder("lfm2"), **REQUEST, "lanes": LANES})
    ran.generate()
    ran.wait_for_slider_runs()
    saved = ran.report()
    report = kvdemo.run(saved["request"], tiny("lfm2"))
    assert [lane["final_kept"] for lane in saved["lanes"]] == [lane.final_kept for lane in report.lanes]

    ran["#scope"].select_option("3")
    ran["#head"].select_option("1")
    held = report.lanes[1].final_kept
    assert held[3][1] != held[1][1]
    wait_until(lambda: np.flatnonzero(np.array(ran.heatmap(1, "attention")[2][:SEEN]) > 0).tolist() == held[3][1])
    ran.tab("methods")
    ran.unfold("budgets")
    bars = ran.plotted("#layer-budgets-3", "plot.data.map(({name, y}) => [name, y])")
    kept = [len(heads[0]) if heads else 0 for heads in report.lanes[3].kept]
    assert bars[0][1] == kept and "removed" not in dict(bars) and kept[0] == kept[2] == 0
    assert ran.plotted("#importance-3", "plot.data.map(({name}) => name)")[:2] == ["layer 1", "layer 3"]
    ran.tab("calculator")
    expect(ran["#scale-results tr"]).to_have_count(5)
    ran.tab("compare")
    ran["#scope"].select_option("peak")

    opened, exported = visit(page_app.url), visit(ran.export(tmp_path))
    opened.load(saved)
    assert opened.report() == saved
    moved = kvdemo.run(report.request.at_ratio(0.8), tiny("lfm2"))
    for visitor in (ran, opened, exported):
        visitor.slide(80)
        assert_shows(visitor, moved)
        assert [set(row[:SEEN]) == {BLANK} for row in visitor.heatmap(1, "mask")] == [True, False, True, False]
        assert visitor.figures(0)["Entries removed"] == "0.0%"
        expect(visitor[".kv-legend"]).to_contain_text("in no cache")
        layers = [f"{'Layer' if visitor is ran else 'Mask of layer'} {layer}" for layer in (1, 3)]
        expect(visitor["#scope option"]).to_have_text(["Strongest head", "Mean of all heads", *layers])


def test_other_kinds_of_layer_run_and_a_lane_that_cannot_is_refused(page_app, visit, folder, tiny):
    visitor = visit(page_app.url)
    for name, heads in (("gpt_oss", 2), ("deepseek_v3", 1)):
        request = {"model": folder(name), **REQUEST, "lanes": LANES}
        visitor.load(request)
        visitor.generate()
        assert_shows(visitor, kvdemo.run(request, tiny(name)))
        visitor["#scope"].select_option("0")
        expect(visitor["#head option"]).to_have_count(1 + heads)
    visitor["#strategy-1"].select_option("attention_matching")
    visitor.start()
    state, text = visitor.finish()
    assert state == "error" and "Lane 2" in text and "latent attention stores one vector" in text


def test_a_report_whose_layers_differ_in_their_heads_opens_as_it_is(page_app, visit, folder, tiny):
    report = kvdemo.run({**REQUEST, "lanes": LANES}, tiny("lfm2"))
    for lane in report.lanes:
        del lane.kept[1][1], lane.final_kept[1][1]
    visitor = visit(page_app.url)
    visitor.load(report.to_dict())
    assert_shows(visitor, report)
    assert [lane["kept"] for lane in visitor.report()["lanes"]] == [lane.kept for lane in report.lanes]
    visitor["#scope"].select_option("3")
    visitor["#head"].select_option("1")
    assert set(visitor.heatmap(1, "mask")[1]) == {BLANK}
    visitor["#scope"].select_option("1")
    expect(visitor["#head"]).to_have_value("")


def test_a_pictures_tokens_keep_their_grid_or_stand_in_a_line(page_app, visit, folder, picture):
    visitor = visit(page_app.url)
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
