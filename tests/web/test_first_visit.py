"""What a newcomer meets: the examples and the page, with real models, and the installed package."""

import base64
import json
import shutil
import subprocess
import sys

import methods
import numpy as np
import pytest
from conftest import ROOT, SMOL, SMOLVLM
from driver import expect, serve
from PIL import Image

import kvdemo
from kvdemo.schema.registry import available
from kvdemo.server.examples import read_examples

EXAMPLES = {example.title: example.request for example in read_examples([SMOL, SMOLVLM])}


def test_the_page_opens_on_a_buried_fact_and_shows_how_far_each_family_gets(visit):
    with serve([SMOL]) as app:
        visitor = visit(app.url)
        expect(visitor["#verdict"]).to_contain_text("A recording of SmolLM2-135M-Instruct")
        expect(visitor["#verdict"]).to_contain_text("q4_0 and Auto keep the answer")
        assert ["5831" in answer for answer in visitor.answers()] == [True, False, True, True]
        assert len({str(visitor.heatmap(lane, "mask")) for lane in range(4)}) == 4
        cards = [f"#lane-{lane}" for lane in range(4)]
        for selector in ("#context", "#question", "#verdict", "#ratio", "#strips", *cards, "#text"):
            expect(visitor[selector]).to_be_in_viewport(ratio=1)
        assert "".join(visitor["#text .kv-place"].all_text_contents()) == "5831"
        expect(visitor["#text .kv-place"].first).to_be_in_viewport()

        visitor["#show-place"].click()
        first, digits = int(visitor["#zoom-from"].input_value()), visitor["#text .kv-place"]
        start = int(digits.first.get_attribute("data-at")) - first
        step = visitor["#lane-0 [data-step]"].all_text_contents().index("5")
        for lane in (0, 3):  # copying is a diagonal
            assert np.diagonal(np.array(visitor.heatmap(lane, "attention"))[step:, start:])[:4].min() > 128

        visitor["#strips i[data-percent='85']:not([data-outcome=none])"].last.click()
        expect(visitor["#lane-1 .kv-badge"]).to_have_text("✓ kept")
        assert visitor.tasks_started == 0

        visitor["#scope"].select_option("5")
        expect(visitor["#scope-note"]).to_contain_text("Generate gets the rest")
        visitor.generate()
        expect(visitor["#scope-note"]).to_have_text("")
        expect(visitor["#verdict"]).not_to_contain_text("recording")
        assert "5831" in visitor.answers()[1] and "none" not in visitor.wait_for_slider_runs()[0].values()


def test_no_example_forces_the_start_of_its_answer():
    assert len(EXAMPLES) == 5 and not any(request.answer_prefix for request in EXAMPLES.values())


def test_the_methods_tab_has_every_strategy_as_it_compresses_now(smol):
    saved = json.loads(methods.PATH.read_text())["maps"]
    assert set(saved) == {name for name, cls in available().items() if cls.__module__.startswith("kvdemo.")}
    for name in ("snapkv", "kivi"):  # a format that rounds during the prefill passes each processor's noise on
        cells, error = methods.map_of(smol, name)
        stored = np.frombuffer(base64.b64decode(saved[name]["cells"]), np.uint8)
        assert error == saved[name]["error"] and np.abs(cells.ravel().astype(int) - stored).mean() < 0.5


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
