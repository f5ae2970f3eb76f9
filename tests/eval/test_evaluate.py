"""Evaluation, its scores and the shipped evidence."""

import csv
import dataclasses
import json
import re

import lxml.html
import pytest
from cases import BUILT_IN
from conftest import DATA

import kvdemo
from kvdemo import Lane, Request
from kvdemo.cli import main
from kvdemo.eval import metrics
from kvdemo.eval.advice import advice
from kvdemo.eval.datasets import needles
from kvdemo.eval.datasets.case import Case
from kvdemo.eval.output import results_page
from kvdemo.eval.output.results_style import STYLE
from kvdemo.schema.rows import lane_fields
from kvdemo.server.page.evidence import evidence_html, shipped


def test_an_evaluation_shows_the_reports_sizes_everywhere(folder, tiny, tmp_path, capsys):
    case = {"context": " ".join(["The code is 7294, and more besides."] * 4), "question": "Code?"}
    (tmp_path / "own.jsonl").write_text(json.dumps(case | {"answer": "7294"}))
    flags = ["--data", tmp_path / "own.jsonl", "--strategy", "knorm,kivi", "--ratios", 0.75, "--out", tmp_path]
    assert main(["eval", "--model", folder(), *map(str, flags)]) == 0
    lanes = [Lane("full"), Lane("knorm", 0.75), Lane("kivi")]
    report = kvdemo.run(Request(**case, lanes=lanes, max_new_tokens=12), tiny())
    sizes = [(lane.size, lane.held_bytes) for lane in report.lanes]

    results = json.loads((tmp_path / "results.json").read_text())
    for name in ("summary", "answers"):
        assert [(row["size"], row["held_bytes"]) for row in results[name]] == sizes
        rows = csv.DictReader((tmp_path / f"{name}.csv").read_text("utf-8-sig").splitlines())
        assert [(float(row["size"]), float(row["held_bytes"])) for row in rows] == sizes
    table, page = capsys.readouterr().out, (tmp_path / "results.html").read_text("utf-8")
    for lane in report.lanes:
        held, share = f"{lane.held_bytes / 1e6:.2f} MB", lane.held_bytes / report.lanes[0].held_bytes
        assert re.search(rf"^{lane.strategy} .* {held} +{share:.1%} +{lane.size:.1%}$", table, re.MULTILINE)
        assert f"context {lane.size:.0%}" in page and f"holds {share:.0%}, {held}" in page


def test_the_shipped_evidence_covers_every_strategy_and_holds_none_of_its_text():
    assert {row["strategy"] for row in shipped()[0]["summary"]} == {*BUILT_IN, "context_alone"}
    for results in shipped():
        assert "answers" not in results and results["verdict"] == advice(results, results["verdict"]["tolerance"])


def test_the_page_calls_a_difference_a_change_and_heads_a_column_by_its_amount():
    results = shipped()[0]
    page = lxml.html.fromstring(results_page.results_macros().tables(results))
    cells = {row[0].text: row[1:] for row in page.iter("tr")}
    assert "answer" not in cells["Full cache"][0].text_content()
    for row in results["summary"][1:]:
        assert f"answer changed by {row['logprob_change']:+.2f} (" in page.text_content()
    amounts = {cell.text for cell in page.xpath("//tr[1]/th[position() > 1]")}
    assert amounts == {"nothing removed", "50% removed", "total size 28%", "total size 10%"}
    lanes = [Lane("snapkv", budget=8), Lane("auto", size=1 / 64), Lane("kivi", 0.5)]
    assert [results_page.amount_of(lane_fields(lane)) for lane in lanes] == [
        "budget 8",
        "size 1.56%",
        "nothing removed",
    ]


def test_every_result_is_in_view_on_a_phone(browser):
    with browser.new_context(viewport={"width": 320, "height": 640}) as phone:
        page = phone.new_page()
        style = f"body {{ margin: 16px; font-family: system-ui }} {STYLE}"
        tables = "".join(map(results_page.results_macros().tables, shipped()))
        body = f'<div class="kv-evidence">{tables}</div>{evidence_html()}'.replace("<details", "<details open")
        page.set_content(f"<!doctype html><style>{style}</style>{body}")
        edges = page.locator("td:has(b)").evaluate_all("all => all.map((cell) => cell.getBoundingClientRect().right)")
        assert len(edges) == sum(len(results["summary"]) for results in shipped()) and max(edges) <= 320 - 16
        on_the_tab = page.locator(".plain tr > td:last-child").count()
        edges = page.locator(".plain td").evaluate_all("all => all.map((cell) => cell.getBoundingClientRect().right)")
        assert on_the_tab == 2 + sum(len(results["summary"]) for results in shipped()) and max(edges) <= 320 - 16
        assert page.evaluate("document.documentElement.scrollWidth") == 320
        assert "full cache" in page.locator("dt:text('Drift') + dd").first.inner_text()


def test_generated_cases_hold_their_answer_once_at_the_stated_depth():
    cases = needles.generate(16, 3, lambda text: len(text.split()))
    assert cases == needles.generate(16, 3, lambda text: len(text.split())) != needles.generate(16, 4, len)
    assert len({(case.kind, case.depth, case.length) for case in cases}) == 16
    for case in cases:
        assert case.context.count(case.answers[0]) == 1
        assert case.context.index(case.answers[0]) / len(case.context) == pytest.approx(case.depth, abs=0.06)


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        ("It is 7294.", "7294", True),
        ("It is 72945.", "7294", False),
        ("There are 3 keys.", "three", True),
        ("On Mondays.", "Monday", True),
        ("Not Paris.", "Paris", False),
        ("Nora Smith", "Nora Quill", False),
    ],
)
def test_eval_and_the_verdict_judge_alike(reply, answer, right):
    report = kvdemo.Report.load(DATA / "report-format-1.json")
    lane = dataclasses.replace(report.lanes[1], text=reply, pieces=[reply], finish="eos")
    request = report.request.replace(expected=answer, lanes=[report.request.lanes[1]])
    [judged] = kvdemo.verdict(dataclasses.replace(report, request=request, lanes=[lane])).lanes
    case = Case(request.context, request.question, (answer,))
    assert metrics.is_correct(reply, case) == (judged.outcome == "kept") == right
