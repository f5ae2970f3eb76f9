"""The Results tab's ranking, and the calculator's numbers."""

import pytest
from cases import BUILT_IN
from playwright.sync_api import expect

from kvdemo.server.page.evidence import evidence_html, ranking, shipped


def test_every_strategy_is_ranked_by_drift_among_those_that_hold_as_much():
    small, usual, larger = groups = [group["lanes"] for group in ranking()["groups"]]
    assert [group["title"] for group in ranking()["groups"][:2]] == ["In 10% of the memory", "In 28% of the memory"]
    assert {lane["strategy"] for lanes in groups for lane in lanes} == set(BUILT_IN) - {"full"}
    for lanes, low, high in ((small, 0.095, 0.105), (usual, 0.26, 0.29), (larger, 0.3, 1)):
        assert all(low <= lane["held_share"] <= high for lane in lanes)
        assert [lane["drift"] for lane in lanes] == sorted(lane["drift"] for lane in lanes)
        assert len({lane["strategy"] for lane in lanes}) == len(lanes)


def test_the_tab_advises_a_setting_of_the_slider_and_shows_no_option():
    [auto] = (row for row in shipped()[0]["summary"] if row["strategy"] == "auto")
    assert ranking()["advice"].startswith(f"Use Auto, with the slider at size {auto['size']:.0%}.")
    assert "while_reading" not in evidence_html() + str(ranking())


@pytest.mark.parametrize("by", ["bar", "keyboard"])
def test_a_strategy_goes_from_the_chart_to_the_board_at_its_size(by, visitor, page_request):
    visitor.load(page_request)
    visitor.tab("evidence")
    expect(visitor["#ranking .ytick"].filter(has_text="KVzip+")).to_be_in_viewport()
    lanes = [lane for group in ranking()["groups"] for lane in group["lanes"]]
    if by == "bar":
        bar = visitor["#ranking .point"].nth([lane["strategy"] for lane in lanes].index("kvzip_plus")).bounding_box()
        visitor.page.mouse.click(bar["x"] + bar["width"] - 20, bar["y"] + bar["height"] / 2)
    else:
        visitor.page.get_by_role("button", name="Compare KVzip+: drift").press("Enter")
    expect(visitor["#strategy-3"]).to_have_value("kvzip_plus")
    visitor.wait_for_answers_at(25)
    assert [lane["size"] for lane in visitor.report()["request"]["lanes"]] == [None, 0.25, 0.25, 0.25]


def test_the_calculator_reads_numbers_as_it_prints_them(visitor, page_request):
    visitor.load({**page_request, "lanes": [{"strategy": "full"}]})
    visitor.tab("calculator")
    for name, typed in {"tokens": "32,768", "newTokens": "0", "batch": "1,000", "memory": "8,590"}.items():
        visitor[f"#scale-{name}"].fill(typed)
    expect(visitor["#scale-results th"].last).to_have_text("Users that fit, with 32,768 tokens")
    expect(visitor["#scale-results td"].last).to_have_text("2,000")  # each holds 2³² bytes
