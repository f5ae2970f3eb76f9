"""Models with sliding-window layers: what lies outside a window is shown as such, and never counts as removed."""

import numpy as np
import pytest
from driver import expect, wait_until
from heatmaps import BLANK, assert_shows, hover
from oracle import ids

import kvdemo

CONTEXT, PROMPT, SEEN = 40, 42, 44
WINDOWS = {"gemma3": [9, None, 9], "mistral": [11, 11, 11]}


@pytest.fixture
def run_on(page_app, visit, folder):
    def run(name):
        visitor = visit(page_app.url)
        lanes = [{"strategy": strategy} for strategy in ("full", "knorm", "h2o", "prefixkv")]
        prompt = {"context_ids": ids(CONTEXT), "question_ids": ids(PROMPT - CONTEXT, 1)}
        visitor.load({"model": folder(name), **prompt, "lanes": lanes, "max_new_tokens": 3, "ignore_eos": True})
        visitor.generate()
        return visitor

    return run


def percent_removed(visitor, lane):
    return float(visitor.figures(lane)["Entries removed"].removesuffix("%"))


def assert_shows_windows(visitor, report):
    assert_shows(visitor, report)
    outside = [[bool(window) and at <= SEEN - window for at in range(SEEN)] for window in report.windows]
    for index in range(len(report.lanes)):
        assert (np.array(visitor.heatmap(index, "mask"))[:, :SEEN] == BLANK).tolist() == outside
    for index in (0, 1):
        assert percent_removed(visitor, index) == pytest.approx(100 * report.lanes[index].achieved_ratio, abs=0.051)
    expect(visitor[".kv-legend"]).to_contain_text("in no cache")


@pytest.mark.parametrize("name", WINDOWS)
def test_windows_show_in_a_run_its_report_and_its_export(name, run_on, page_app, visit, tiny, tmp_path):
    ran = run_on(name)
    ran.wait_for_slider_runs()
    saved = ran.report()
    opened, exported = visit(page_app.url), visit(ran.export(tmp_path))
    opened.load(saved)
    assert saved["windows"] == WINDOWS[name] and opened.report() == saved

    request = kvdemo.Report.from_dict(saved).request
    for visitor, percent in ((ran, 50), (opened, 80), (exported, 80)):
        visitor.slide(percent)
        assert_shows_windows(visitor, kvdemo.run(request.at_ratio(percent / 100), tiny(name)))

    between = kvdemo.run(request.at_ratio(0.33), tiny(name))
    for visitor in (ran, opened, exported):
        visitor.slide(33, release=False)
        assert visitor.states()[1] == "preview"
        assert percent_removed(visitor, 1) == pytest.approx(100 * between.lanes[1].achieved_ratio, abs=0.051)
        assert visitor.heatmap(1, "mask")[0][:CONTEXT].count(BLANK) == CONTEXT - WINDOWS[name][0] + 1


def test_one_sliding_layer_tells_outside_from_removed(run_on):
    visitor = run_on("gemma3")

    def unseen():
        return [row[:PROMPT].count(BLANK) for row in visitor.heatmap(0, "attention")[:3]]

    assert unseen() == [0, 0, 0]  # one layer sees it all
    visitor["#scope"].select_option("0")
    wait_until(lambda: unseen() == [PROMPT - 9 + step for step in range(3)])
    assert not any(0 in row for row in visitor.heatmap(0, "attention"))
    visitor["#lane-0 .kv-answer"].focus()
    expect(visitor["#text .kv-unseen"].first).to_be_attached()
    expect(visitor["#text .kv-removed"]).to_have_count(0)
    hover(visitor, "#lane-0 .kv-mask", 5, SEEN)
    expect(visitor[".kv-tip"]).to_contain_text("Layer 1: 2 of 2 entries kept")


@pytest.mark.parametrize(("name", "reach"), [("gemma3", [8, CONTEXT, 8]), ("mistral", [10, 10, 10])])
def test_prefixkv_plots_its_search_only_where_layers_reach_equally_far(name, reach, run_on):
    visitor, equal = run_on(name), len(set(reach)) == 1
    kept = [len(layer[0]) for layer in visitor.report()["lanes"][3]["kept"]]
    visitor.tab("methods")
    visitor.unfold("budgets")
    bars = visitor.plotted("#layer-budgets-3", "plot.data.map((trace) => trace.y)")[:2]
    assert bars[0] == kept and np.sum(bars, 0).tolist() == reach
    expect(visitor["#importance-3"]).to_have_count(int(equal))
    expect(visitor.page.get_by_text("There is no common threshold")).to_have_count(int(not equal))
