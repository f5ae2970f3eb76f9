"""What a newcomer meets: the examples and the page, with real models, and the installed package."""

import json
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT, SMOL, SMOLVLM
from driver import expect, serve
from PIL import Image

import kvdemo
from kvdemo.server.examples import read_examples

EXAMPLES = {example.title: example.request for example in read_examples([SMOL, SMOLVLM])}


def test_the_page_opens_on_a_comparison_that_a_drag_breaks_for_one_lane_and_not_another(visit):
    with serve([SMOL]) as app:
        visitor = visit(app.url)
        kvzip, auto = visitor.wait_for_ladder()
        assert [kvzip["75"], kvzip["90"], auto["90"], auto["95"]] == ["kept", "lost", "kept", "kept"]
        expect(visitor["#strips .kv-marks"]).to_contain_text("fixed at size 28%: keeps the answer")
        for words in ("KVzip loses it", "for_generate", "--cache-type-k q4_0"):
            expect(visitor["#verdict"]).to_contain_text(words)
        assert ["5831" in answer for answer in visitor.answers()] == [True, True, False, True]
        for selector in ("#verdict", "#strips", "#lane-3 .kv-answer"):
            expect(visitor[selector]).to_be_in_viewport(ratio=1)

        slider = visitor["#ratio input[type=range]"].bounding_box()
        visitor.page.mouse.move(slider["x"] + 0.9 * slider["width"], slider["y"] + slider["height"] / 2)
        visitor.page.mouse.down()
        visitor.page.mouse.move(slider["x"] + 0.75 * slider["width"], slider["y"] + slider["height"] / 2, steps=4)
        visitor.page.mouse.up()
        assert all("5831" in answer for answer in visitor.answers())
        assert visitor.tasks_started == 0

        visitor.slide(95)
        visitor["#show-place"].click()
        mark = visitor["#lane-2 mark"]
        expect(mark).to_have_text("5831")
        for element in (mark, visitor["#lane-2 .kv-mask"]):
            expect(element).to_be_in_viewport(ratio=0.99)
        assert len(visitor.heatmap(2, "mask")[0]) < 60

        assert visitor.ask("When does the supply boat call?", "Mondays") == ("done", "Done.")
        expect(visitor["#lane-3 .kv-count"]).to_have_text("kept 2 of 2")
        visitor["#remove-question-2"].click()

        visitor["#strategy-1"].select_option("streaming_llm")
        visitor["#context textarea"].fill("The spare key is under the third flowerpot. " + "The gate squeaks. " * 12)
        visitor["#question textarea"].fill("Where is the spare key?")
        visitor.slide(75)
        visitor.generate()
        expect(visitor["#lane-1 .kv-badge"]).to_contain_text("loses the answer")
        expect(visitor["#verdict"]).to_contain_text("flowerpot”")
        visitor["#show-place"].click()
        expect(visitor["#lane-1 mark"].first).to_have_css("text-decoration-line", "line-through")


@pytest.mark.parametrize("title", [title for title, request in EXAMPLES.items() if not request.image][1:])
def test_strategies_visibly_differ_in_each_example(title, smol):
    lanes = kvdemo.run(EXAMPLES[title], smol).lanes
    assert len({lane.text for lane in lanes}) >= 3
    assert max(lane.drift for lane in lanes) > 2 * min(lane.drift for lane in lanes[1:])


def test_a_wide_picture_is_shown_in_its_own_proportions(smolvlm):
    _, picture = smolvlm.vision.with_picture(smolvlm.vision.chat.frame(None, True), Image.new("RGB", (900, 300)))
    assert picture.seen.width / picture.seen.height == pytest.approx(3, abs=0.02)


def test_smolvlm_equals_stock_and_sees_the_picture(smolvlm):
    import torch
    from transformers import AutoModelForImageTextToText

    from kvdemo.models.prompt import encode

    request = EXAMPLES["A picture"]
    report = kvdemo.run(request, smolvlm)
    full, picture = report.lanes[0], encode(smolvlm, request).picture
    assert "red" in full.text.lower() and len(picture.positions) == 64
    assert all(set(picture.positions) - set(lane.kept[5][0]) for lane in report.lanes[1:])
    stock = AutoModelForImageTextToText.from_pretrained(request.model, dtype=torch.float32)
    tokens = torch.tensor([report.context_ids + report.question_ids + full.token_ids[:-1]])
    with torch.inference_mode():
        logits = stock(tokens, pixel_values=torch.as_tensor(picture.pixels)).logits[0, -len(full.token_ids) :]
    assert full.logprobs == pytest.approx(logits.log_softmax(-1)[range(len(logits)), full.token_ids].tolist(), abs=1e-3)


def test_the_wheel_runs_and_serves_outside_the_checkout(visit, folder, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "kvdemo", source / "kvdemo")
    for name in ("pyproject.toml", "requirements.txt", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source], check=True)
    shutil.rmtree(source)
    command, environment = str(site / "bin" / "kvdemo"), {"PYTHONPATH": str(site)}
    flags = ["run", "--model", folder(), "--context", "abc", "--json"]
    report = subprocess.run([command, *flags], cwd=tmp_path, env=environment, capture_output=True, check=True).stdout
    assert len(json.loads(report)["lanes"]) == 4
    with serve([folder()], command=[command, "serve"], cwd=tmp_path, **environment) as app:
        visitor = visit(app.url)
        visitor.generate()
        assert len(visitor.answers()) == 4
