"""Models with sliding-window layers: what lies outside a window is shown as such, and never counts as removed."""

import numpy as np
import pytest
from driver import expect, serve, wait_until
from heatmaps import assert_shows, hover
from oracle import ids

import kvdemo

OUTSIDE = "outside this layer's window"
OUTSIDE_CELL, UNSEEN_CELL = 6, 0.5  # in a mask, and in an attention map
CONTEXT, PROMPT, SEEN = 40, 42, 44
WINDOWS = {"gemma3": [9, None, 9], "mistral": [11, 11, 11]}


@pytest.fixture(scope="module")
def app(folder):
    with serve([folder(name) for name in WINDOWS]) as running:
        yield running


@pytest.fixture
def run_on(app, visit, folder):
    def run(name):
        visitor = visit(app.url)
        lanes = [{"strategy": strategy} for strategy in ("full", "knorm", "h2o", "prefixkv")]
        prompt = {"context_ids": ids(CONTEXT), "question_ids": ids(PROMPT - CONTEXT, 1)}
        visitor.load({"model": folder(name), **prompt, "lanes": lanes, "max_new_tokens": 3, "ignore_eos": True})
        visitor.generate()
        return visitor

    return run


def percent_removed(visitor, lane):
    return float(visitor[f"#lane-{lane} span:has(> .kv-size)"].get_attribute("title").partition("%")[0])


def assert_shows_windows(visitor, report):
    assert_shows(visitor, report)
    outside = [[bool(window) and at <= SEEN - window for at in range(SEEN)] for window in report.windows]
    for index, lane in enumerate(report.lanes):
        assert (np.array(visitor.heatmap(index, "mask"))[:, :SEEN] == OUTSIDE_CELL).tolist() == outside
        assert percent_removed(visitor, index) == pytest.approx(100 * lane.achieved_ratio, abs=0.051)
    assert percent_removed(visitor, 0) == 0
    expect(visitor["#lane-0 .kv-mask + .kv-legend"]).to_contain_text(OUTSIDE)
    expect(visitor["#lane-0 .kv-level-4"]).to_have_count(1)
    expect(visitor["#lane-0 :is(.kv-level-0, .kv-level-1, .kv-level-2, .kv-level-3)"]).to_have_count(0)


@pytest.mark.parametrize("name", WINDOWS)
def test_windows_show_in_a_run_its_report_and_its_export(name, run_on, app, visit, tiny, tmp_path):
    ran = run_on(name)
    ran.wait_for_ladder()
    saved = ran.report()
    (tmp_path / "run.html").write_bytes(ran.download("save-html"))
    opened, exported = visit(app.url), visit((tmp_path / "run.html").as_uri())
    opened.load(saved)
    assert saved["windows"] == WINDOWS[name] and opened.report() == saved

    request = kvdemo.Report.from_dict(saved).request
    for percent in (50, 80):
        report = kvdemo.run(request.at_ratio(percent / 100), tiny(name))
        for visitor in (ran, opened, exported):
            visitor.slide(percent)
            assert_shows_windows(visitor, report)

    between = kvdemo.run(request.at_ratio(0.33), tiny(name))
    for visitor in (ran, opened, exported):
        visitor.slide(33, release=False)
        assert visitor.states()[1] == "preview"
        assert percent_removed(visitor, 1) == pytest.approx(100 * between.lanes[1].achieved_ratio, abs=0.051)
        assert visitor.heatmap(1, "mask")[0].count(OUTSIDE_CELL) == CONTEXT - WINDOWS[name][0] + 1
        expect(visitor["#layer-budgets-3"]).to_be_attached()


def test_one_sliding_layer_tells_outside_from_removed(run_on):
    visitor = run_on("gemma3")
    assert UNSEEN_CELL not in np.array(wait_until(lambda: visitor.heatmap(0, "attention")))  # one layer sees it all
    visitor["#layer"].select_option("0")
    expect(visitor["#lane-0 .kv-attention .gtitle"]).to_contain_text("layer 0")
    rows = visitor.heatmap(0, "attention")[:3]
    assert [row.count(UNSEEN_CELL) for row in rows] == [PROMPT - 9 + step for step in range(3)]
    assert not any(0 in row for row in rows)
    expect(visitor["#lane-0 .kv-level-outside"]).to_have_attribute("title", f"It lies {OUTSIDE}")

    for height, words in ((0.1, f"Layer 0: {OUTSIDE}"), (0.5, "Layer 1: 2 of 2 entries kept")):
        hover(visitor, "#lane-0 .kv-mask", 5, SEEN, height)
        expect(visitor[".kv-tip"]).to_contain_text(words)
    hover(visitor, "#lane-0 .kv-attention", 5, SEEN, 0.1)
    expect(visitor[".kv-tip"]).to_contain_text(f"”: {OUTSIDE}")


@pytest.mark.parametrize(("name", "reach"), [("gemma3", [8, CONTEXT, 8]), ("mistral", [10, 10, 10])])
def test_prefixkv_plots_its_search_only_where_layers_reach_equally_far(name, reach, run_on):
    visitor, equal = run_on(name), len(set(reach)) == 1
    kept = [len(layer[0]) for layer in visitor.report()["lanes"][3]["kept"]]
    visitor.tab("budgets")
    bars = wait_until(lambda: visitor["#layer-budgets-3"].evaluate("plot => plot.data?.map((trace) => trace.y)"))
    assert bars[0] == kept and np.sum(bars, 0).tolist() == reach
    expect(visitor["#importance-3"]).to_have_count(int(equal))
    expect(visitor.page.get_by_text("There is no common threshold")).to_have_count(int(not equal))
