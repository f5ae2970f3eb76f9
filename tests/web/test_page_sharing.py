"""Reports, exports, links, code and figures, from the page and back into it."""

import base64
import io
import json
import re

import numpy as np
import pytest
from conftest import DATA
from driver import GATED, PROMPT, expect, wait_until
from heatmaps import hover, sentence_of
from PIL import Image

import kvdemo

ODD = "<b>x</b> %{z} $a$ ${x} =1+1 </script><img src=x> $& 😀 中文 한국어 مرحبا"
LONG = base64.b64encode(np.random.default_rng(0).bytes(9000)).decode()


def test_text_stays_text_in_the_page_the_hover_and_the_export(visitor, visit, page_request, tiny, tmp_path):
    visitor.load({**page_request, "context": ODD, "question": ODD, "forced_ids": tiny().tokenizer.encode(ODD)})
    visitor.generate()
    exported = visit(visitor.export(tmp_path))
    for one in (visitor, exported):
        expect(one["#text"]).to_contain_text(ODD)
        assert one.answers() == [ODD] * 4
        expect(one[".kv img, .kv-answer b"]).to_have_count(0)
        one["#zoom-to"].fill("19")
        one["#zoom-to"].press("Enter")
        hover(one, "#lane-0 .kv-mask", 2, 20)
        expect(one[".kv-tip"]).to_contain_text("Position 2: “<”")
    assert [url for url in exported.requested if url.startswith("http")] == []


def test_a_report_and_an_export_hold_every_ratio_and_need_no_model(ran, page_app, visit, tmp_path):
    strips, saved = ran.wait_for_slider_runs(), ran.report()
    opened, exported = visit(page_app.url), visit(ran.export(tmp_path))
    opened.load(saved)
    assert opened.report() == saved

    def shown(visitor):
        maps = [wait_until(lambda kind=kind: visitor.heatmap(3, kind)) for kind in ("mask", "attention")]
        return visitor.answers(), visitor["#verdict .kv-sentence"].text_content(), visitor.states(), maps

    for percent in (50, 90, 63):
        for visitor in (ran, opened, exported):
            visitor.slide(percent, release=visitor is not ran)
        assert shown(opened) == shown(exported) == shown(ran)
    assert opened.wait_for_slider_runs() == exported.wait_for_slider_runs() == strips
    expect(opened["#verdict"]).to_contain_text("Press Generate for the real ones")
    assert opened.tasks_started == 0
    expect(exported["#about"]).to_contain_text("This is a saved run")
    expect(exported["#about"]).to_contain_text("answers at all 13 marked places")


def test_what_is_saved_while_the_sliders_runs_arrive_says_which_it_lacks(visitor, visit, page_request, tmp_path):
    arrived = []

    def only_two_slider_runs(route):
        if '"name":"pull"' not in route.request.post_data:
            return route.continue_()
        if len(arrived) == 2:
            return None  # it is never answered
        passed = []
        for message in json.loads(route.fetch().json())["result"]:
            passed += [message] * (len(arrived) < 2)
            if message["type"] == "slider_run" and len(arrived) < 2:
                arrived.append(round(100 * message["messages"][0]["ratio"]))
        return route.fulfill(json=json.dumps({"result": passed}))

    visitor.load(page_request)
    visitor.page.route("**/component_server/**", only_two_slider_runs)
    visitor.generate()
    expect(visitor["#strips .kv-strip:has(i)"].first.locator("i:not([data-outcome=none])")).to_have_count(3)
    exported, saved = visit(visitor.export(tmp_path)), visitor.report()
    assert sorted(arrived) == [40, 60]
    expect(exported["#about"]).to_contain_text(
        "only at 40%, 50% and 60% removed, and lacks those at 10%, 20%, 30%, 70%"
    )
    expect(exported["#strips"]).not_to_contain_text("Generate")
    visitor.load(saved)
    for one in (exported, visitor):
        assert list(one.wait_for_slider_runs()[0].values()).count("none") == 10
        expect(one["#slider-note"]).to_contain_text("3 of 13 ratios")


def test_a_report_too_large_to_upload_opens_all_the_same(ran, page_app, visit):
    saved, other = ran.report(), visit(page_app.url)
    other["#open-report"].evaluate(
        """(input, text) => { const files = new DataTransfer();
            files.items.add(new File([text, " ".repeat(65e6)], "large.json"));
            input.files = files.files; input.dispatchEvent(new Event("change")); }""",
        json.dumps(saved),
    )
    expect(other["#status"]).to_contain_text("Opened large.json")
    assert other.answers() == ran.answers()


def test_a_live_move_stays_in_a_stopped_runs_report_and_in_its_link(visitor, gate, page_app, visit, folder):
    visitor.load({**GATED, "model": folder(), "max_new_tokens": 10})
    gate.set(PROMPT + 3)
    visitor.start()
    visitor.wait_for_tokens(3)
    with visitor.sent("ratio"):
        visitor.slide(20)
    gate.set(PROMPT + 7)
    visitor.wait_for_tokens(7)
    with visitor.sent("stop"):
        visitor["#stop"].click()
    gate.set("open")
    visitor.finish()
    saved, opened, linked = visitor.report(), visit(page_app.url), visit(visitor.link())
    assert saved["request"]["ratio_changes"] == [{"step": 4, "ratio": 0.2}]
    opened.load(saved)
    linked.generate()
    for other in (opened, linked):
        other.wait_for_answers_at(20)
        expect(other["#lane-0 .kv-change"]).to_have_text("→20%")
        assert other.states() == ["real"] * 3 and other.answers() == visitor.answers()
        assert other.report()["request"]["ratio_changes"] == saved["request"]["ratio_changes"]


@pytest.mark.parametrize(
    "name", ["report-format-1.json", "report-format-1-page.json", "released/report.json", "released/page-report.json"]
)
def test_released_reports_open_whole_and_a_nudge_runs_nothing(name, visitor):
    saved = json.loads((DATA / name).read_text())
    visitor.load(saved)
    expect(visitor["#status"]).to_contain_text("which this page does not offer")
    expect(visitor["#verdict"]).to_contain_text(sentence_of(kvdemo.Report.from_dict(saved)))
    assert set(visitor.states()) == {"real"}
    again = visitor.report()
    assert [{key: lane[key] for key in old} for lane, old in zip(again["lanes"], saved["lanes"], strict=True)] == saved[
        "lanes"
    ]
    if saved["view"]:
        expect(visitor["#scope-note"]).to_have_text("This report holds only the mean attention.")
        assert [lane["attention"] for lane in again["view"]["lanes"]] == [
            lane["attention"] for lane in saved["view"]["lanes"]
        ]
    visitor["#ratio input[type=range]"].press("ArrowRight")
    visitor.page.wait_for_timeout(600)
    assert visitor.answers() == [lane["text"] for lane in saved["lanes"]] and visitor.tasks_started == 0
    visitor.start()
    assert "Unknown model" in visitor.finish()[1]


def test_a_report_with_odd_and_unequal_ratios_opens_as_it_ran(visitor, page_request, tiny):
    lanes = [{"strategy": "knorm", "ratio": 1 / 3}, {"strategy": "window", "ratio": 0.9}]
    visitor.load(kvdemo.run({**page_request, "lanes": lanes}, tiny()).to_dict())
    assert visitor.states() == ["real", "real"]
    expect(visitor["#strips .kv-strip:not(.kv-fixed):has(i) > b"]).to_have_text(["Key norm"])
    visitor.slide(60)
    assert visitor.states() == ["preview", "real"]


@pytest.mark.parametrize(
    ("lane", "amount", "refusal"),
    [
        ({"strategy": "elsewhere", "options": {"depth": 2}}, "elsewhere", "which this server lacks"),
        ({"strategy": "prefixkv", "options": {"profile": "absent/budgets.json"}}, "profile=", "cannot name a file"),
    ],
)
def test_a_report_opens_with_a_lane_that_cannot_run_here(lane, amount, refusal, visitor, page_request, tiny):
    saved = kvdemo.run(page_request, tiny()).to_dict()
    saved["request"]["lanes"][3] |= lane
    visitor.load(saved)
    assert visitor.answers() == [lane["text"] for lane in saved["lanes"]] and visitor.states() == ["real"] * 4
    expect(visitor["#lane-3"]).to_contain_text(amount)
    visitor.start()
    state, text = visitor.finish()
    assert state == "error" and refusal in text
    visitor.tab("calculator")
    expect(visitor["#scale-status"]).to_contain_text(refusal)


def test_an_uploaded_report_is_not_sent_again_to_be_judged(visitor, page_request, tiny):
    report, calls = kvdemo.run(page_request, tiny()), []
    visitor.page.on("request", lambda request: calls.append(request.post_data or ""))
    visitor.load(report.to_dict())
    expect(visitor["#verdict"]).to_contain_text(sentence_of(report))
    assert [sum(f'"name":"{name}"' in call for call in calls) for name in ("open_file", "save_report")] == [1, 0]


def test_a_released_link_restores_its_request(page_app, visit, folder):
    visitor = visit(page_app.url + (DATA / "released/link.txt").read_text().strip())
    names = {}
    exec(visitor.code().replace("kvdemo.run(", "kvdemo.Request.from_dict(").split("for lane")[0], names)
    assert names["report"] == kvdemo.Request.load(DATA / "released/request.json").replace(model=folder())
    expect(visitor["#status"]).to_contain_text("SmolLM2-135M-Instruct, which this page does not offer")


def test_code_and_figures(ran, capsys):
    ran.wait_for_slider_runs()
    ran.slide(80)
    report, names = ran.report(), {}
    exec(ran.code(), names)
    assert [lane.token_ids for lane in names["report"].lanes] == [lane["token_ids"] for lane in report["lanes"]]
    assert capsys.readouterr().out.splitlines()[-1] in kvdemo.verdict(kvdemo.Report.from_dict(report)).text
    assert b"80% removed" in ran.download("save-svg")
    assert Image.open(io.BytesIO(ran.download("save-png"))).convert("RGB").getcolors(8) is None
    ran.unfold("share")
    ran["#figure"].select_option("Where each strategy holds")
    strips = ran.download("save-svg")
    assert b"where it breaks" in strips and b"StreamingLLM" in strips
    ran.slide(70)
    expect(ran["#code-text"]).to_have_attribute("hidden", "")


def test_a_link_restores_the_request_and_never_holds_the_query(page_app, visit, page_request):
    visitor = visit(f"{page_app.url}?__sign=secret")
    visitor.load({**page_request, "expected": ["go", "stop"]})
    visitor.generate()
    link = visitor.link()
    assert link.startswith(f"{page_app.url}#r=")
    other = visit(link)
    other.generate()
    assert other.report()["request"] == visitor.report()["request"]
    other["#question textarea"].fill("Edited?")
    other.page.goto(link)
    expect(other["#question textarea"]).to_have_value("Stop?")
    other.page.goto(link[:-9])
    expect(other["#link-status"]).to_contain_text("link is damaged")


def test_a_long_link_gives_up_only_what_it_must(ran, visit, tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(256, size=(200, 200, 3), dtype=np.uint8)).save(
        tmp_path / "noise.png"
    )
    ran["#upload-picture"].set_input_files(tmp_path / "noise.png")
    expect(ran["#remove-picture"]).to_be_visible()
    other = visit(ran.link())
    expect(ran["#share-status"]).to_contain_text("no room for the picture, so")
    expect(other["#status"]).to_contain_text("no room for the picture")
    expect(other["#context textarea"]).to_have_value(re.compile("^go go"))
    ran["#context textarea"].fill(LONG)
    other.page.goto(ran.link())
    expect(other["#status"]).to_contain_text("no room for the picture and the context")
    expect(other["#question textarea"]).to_have_value("Stop?")
