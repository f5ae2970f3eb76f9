"""The tabs beside the comparison: each keeps its result, and marks it when its inputs change."""

import re

import pytest
from cases import kivi
from driver import GATED, PROMPT, Gate, expect, wait_until

import kvdemo
from kvdemo.engine.plan import resolve
from kvdemo.schema.groups import IDEAS
from kvdemo.studies.sweep import run_sweep

TWINS = [{"strategy": "knorm"}, {"strategy": "knorm", "options": kivi(8)}]


def test_the_sweep_loads_its_recommended_point_into_the_lane_that_it_came_from(visitor, page_request, tiny):
    request = {**page_request, "lanes": TWINS, "max_new_tokens": 1}
    *_, result = run_sweep(tiny(), resolve(tiny(), kvdemo.Request.from_dict(request)), kvdemo.Controls())
    best = result.points[result.best]
    assert result.best > 0 and best.lane.options  # neither the first point nor the first lane
    visitor.load(request)
    assert visitor.study("sweep")[0] == "done"
    expect(visitor["#recommendation"]).to_have_text(result.recommendation)
    assert visitor["#sweep .main-svg"].first.bounding_box()["width"] > 300  # first drawn while hidden
    visitor["#load-point"].click()
    visitor.wait_for_answers_at(round(100 * best.lane.ratio))
    report = visitor.report()
    assert [lane["options"] for lane in report["request"]["lanes"]] == [{}, kivi(8)]
    assert (report["lanes"][1]["size"], report["lanes"][1]["held_bytes"]) == (best.size, best.held_bytes)

    expect(visitor["#sweep-mark"]).to_be_hidden()
    visitor["#sweep .kv-plot .point"].first.click(force=True)
    visitor.wait_for_answers_at(25)
    visitor["#question textarea"].fill("Another?")
    expect(visitor["#sweep-mark"]).to_contain_text("you have changed the question")
    expect(visitor["#recommendation"]).to_have_text(result.recommendation)


def test_stopping_a_new_sweep_brings_back_the_finished_one(visitor, gate, folder):
    visitor.load({**GATED, "model": folder(), "lanes": [Gate.LANE], "max_new_tokens": 4})
    assert visitor.study("sweep")[0] == "done"
    points = visitor["#sweep-point option"].all_text_contents()
    gate.set(PROMPT + 1)
    visitor["#run-sweep"].click()
    wait_until(lambda: visitor.page.wait_for_timeout(20) or gate.seen == PROMPT + 1)
    with visitor.sent("stop"):
        visitor["#stop-sweep"].click()
    gate.set("open")
    assert visitor.finish("#sweep-status") == ("done", "Stopped.")
    assert visitor["#sweep-point option"].all_text_contents() == points != []


def test_a_method_is_one_press_from_a_comparison(ran):
    ran.tab("methods")
    expect(ran["#method-snapkv a"]).to_have_attribute("href", "https://arxiv.org/abs/2404.14469")
    expect(ran["#method-snapkv image"]).to_be_attached()
    ran["#method-snapkv button"].click()
    expect(ran["#strips"]).to_contain_text("SnapKV")
    expect(ran["#strategy-3"]).to_be_in_viewport()


def test_a_sweep_of_no_strategy_is_refused(visitor, page_request):
    visitor.load({**page_request, "lanes": [{"strategy": "full"}]})
    state, text = visitor.study("sweep")
    assert state == "error" and "no strategy to sweep" in text


def test_the_slider_does_not_end_a_running_study(visitor, gate, folder):
    visitor.load({**GATED, "model": folder(), "lanes": [{"strategy": "knorm"}, Gate.LANE], "max_new_tokens": 8})
    visitor.generate()
    visitor.wait_for_slider_runs()
    gate.set(PROMPT + 3)
    visitor["#show-sweep"].click()
    visitor["#run-sweep"].click()
    wait_until(lambda: visitor.page.wait_for_timeout(20) or gate.seen == PROMPT + 3)
    visitor["#ratio input[type=range]"].press("ArrowRight")
    expect(visitor["#status"]).to_have_attribute("data-state", "busy")
    gate.set("open")
    assert visitor.finish("#sweep-status") == ("done", "Done.")
    expect(visitor["#sweep-mark"]).to_be_empty()
    visitor.wait_for_answers_at(51)


def test_the_study_outlives_a_comparison_and_is_marked_when_its_inputs_change(visitor, page_request):
    visitor.tab("methods")
    visitor.unfold("deep-thinking")
    visitor["#think-step_size"].fill("")
    assert visitor.study("think") == ("error", "“Step size” must be a number from 0 to 1.")
    visitor["#think-step_size"].fill("0.02")
    visitor["#think-steps"].fill("3")
    assert visitor.study("think")[0] == "done"
    verdict = visitor["#think-verdict"].text_content()
    assert "plain few-shot prompting" in verdict

    visitor.load({**page_request, "lanes": [{"strategy": "deep_thinking"}]})
    visitor.generate()
    visitor.tab("methods")
    visitor.unfold("deep-thinking")
    expect(visitor["#think-verdict"]).to_have_text(verdict)
    expect(visitor["#think-mark"]).to_be_hidden()
    assert len(visitor.plotted("#think-accuracy", "plot.data[0].y")) == 3
    low, high = visitor.plotted("#think-accuracy", "plot.layout.yaxis.range")
    assert -0.05 < low <= 0 and 1 <= high < 1.05
    assert len(visitor.plotted("#think-lane-keys", "plot.data[0].z[0]")) == 4
    visitor.upload("upload-examples", b"text,label\na,x\nb,y\nc,x\n", "few.csv")
    expect(visitor["#think-mark"]).to_contain_text("you have changed the examples")
    assert visitor.study("think")[0] == "error"
    expect(visitor["#think-verdict"]).to_have_text(verdict)


def test_every_prefixkv_lane_is_plotted_by_name_and_follows_the_slider(visitor, page_request):
    lanes = [{"strategy": "prefixkv"}, {"strategy": "prefixkv", "ratio": 0.2, "pinned": True}]
    visitor.load({**page_request, "lanes": lanes})
    visitor.generate()
    report = visitor.report()
    visitor.tab("methods")
    visitor.unfold("budgets")
    expect(visitor["#budgets h3"]).to_have_text(["PrefixKV, 50% removed", "PrefixKV at 20% removed"])

    def budgets(lane):
        return visitor.plotted(f"#layer-budgets-{lane}", "plot.data[0].y")

    assert [budgets(0), budgets(1)] == [[len(heads[0]) for heads in lane["kept"]] for lane in report["lanes"]]
    now = visitor.plotted("#layer-budgets-0", "plot.data[1]")
    assert now["y"] == [sum(at < 138 for at in heads[0]) for heads in report["lanes"][0]["final_kept"]] != budgets(0)
    assert "after the answer" in now["name"]
    visitor["#budgets-ratio input[type=number]"].fill("90")
    visitor["#budgets-ratio input[type=number]"].press("Enter")
    assert sum(budgets(0)) == pytest.approx(3 * 13.8, abs=4)
    expect(visitor["#ratio input[type=number]"]).to_have_value("90")


def test_prefixkvs_panel_runs_it_and_follows_a_switch_to_sizes(visitor, page_request):
    visitor.load({**page_request, "lanes": [{"strategy": "full"}], "max_new_tokens": 2})
    visitor.slide(50)
    visitor.tab("methods")
    visitor.unfold("budgets")
    visitor["#run-budgets"].click()
    expect(visitor["#layer-budgets-1 .point"].first).to_be_visible()
    visitor["#budgets-ratio-mode"].select_option("size")
    visitor["#budgets-ratio input[type=number]"].fill("20")
    visitor["#budgets-ratio input[type=number]"].press("Enter")
    expect(visitor["#budgets h3"]).to_have_text(re.compile("PrefixKV, 8[01]% removed"))
    expect(visitor["#budgets .kv-stale-mark"]).to_be_hidden()


def test_the_calculator_scales_a_budget_as_a_budget_and_words_its_limits(visitor, page_request):
    visitor.load({**page_request, "lanes": [{"strategy": "knorm", "ratio": 0.75}, {"strategy": "knorm", "budget": 20}]})
    visitor.tab("calculator")
    visitor["#scale-batch"].fill("1")
    expect(visitor["#scale-results td:nth-child(2)"]).to_have_text(["1.11 GB", "36.2 MB"])
    visitor["#scale-newTokens"].fill("0")
    expect(visitor["#scale-results td:nth-child(2)"]).to_have_text(["1.07 GB", "2.6 MB"])
    for wrong in ("1e308", "128k", "1,5"):
        visitor["#scale-tokens"].fill("")
        visitor["#scale-tokens"].press_sequentially(wrong)
        expect(visitor["#scale-status"]).to_contain_text("must be a whole number from 1 to 1,000,000,000, not")
        expect(visitor["#scale-results"]).to_be_empty()


def test_the_strategies_are_grouped_by_idea_with_the_plugins_last(visitor):
    groups = visitor["#strategy-1 optgroup"].evaluate_all(
        "all => all.map((group) => [group.label, group.children.length])"
    )
    assert [label for label, _ in groups] == [*IDEAS, "Plug-ins"] and max(count for _, count in groups) <= 6
