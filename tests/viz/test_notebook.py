"""A report in a notebook, as arrays and figures, and as an HTML file. And the example notebook."""

import base64
import io
import re
from concurrent.futures import ThreadPoolExecutor

import nbclient
import nbformat
import numpy as np
import oracle
import pytest
import torch
from conftest import ROOT, SMOL
from oracle import ids
from PIL import Image
from playwright.sync_api import expect

import kvdemo
from kvdemo import Lane

LANES = [Lane("full"), Lane("adakv", 0.6, options={"window": 4}), Lane("h2o", 0.5)]
REQUEST = {"context": "The <b>gate</b> is green. " * 3, "question": "Gate?", "lanes": LANES, "forced_ids": ids(4, 2)}


@pytest.fixture(scope="module")
def report(tiny):
    return kvdemo.run(REQUEST, tiny(), attention=True)


def test_keeping_attention_changes_no_result(report, tiny):
    for recorded, plain in zip(report.lanes, kvdemo.run(REQUEST, tiny()).lanes, strict=True):
        assert recorded.final_kept == plain.final_kept and recorded.logprobs == pytest.approx(plain.logprobs, abs=1e-5)


@torch.no_grad()
def test_the_arrays_are_stock_s_attention_and_the_report_s_masks(report, folder):
    tokens = report.context_ids + report.question_ids + report.lanes[0].token_ids[:-1]
    layers = oracle.stock(folder())(torch.tensor([tokens]), output_attentions=True).attentions
    stock = torch.cat(layers)[:, :, -4:].unflatten(1, (2, -1)).mean(2).permute(2, 0, 1, 3)
    assert np.allclose(report.attention(0), stock, atol=1e-5)
    mask = report.mask(1)
    assert (
        mask.shape == (3, 2, len(report.context_ids)) and mask[2, 1].nonzero()[0].tolist() == report.lanes[1].kept[2][1]
    )
    assert not report.attention(1)[..., : mask.shape[2]][:, ~mask].any() and np.allclose(
        report.attention(2).sum(3), 1, atol=1e-4
    )
    assert report.mask(2, final=True).shape[2] == len(tokens)


def test_a_saved_report_keeps_the_mean_attention(report, tmp_path):
    report.save(tmp_path / "report.json")
    opened = kvdemo.Report.load(tmp_path / "report.json")
    assert np.allclose(opened.attention(1)[:, 0, 0], report.attention(1).mean((1, 2)), rtol=0.04, atol=2e-6)
    with pytest.raises(kvdemo.RequestError, match="only the mean"):
        kvdemo.attention_figure(opened, layer=1)


def test_the_figures_hold_the_arrays(report):
    masks, attention = kvdemo.mask_figure(report, head=1), kvdemo.attention_figure(report, layer=2, head=0)
    assert len(masks.data) == 3 and np.array_equal(masks.data[1].z, report.mask(1)[:, 1])
    assert np.allclose(10 ** attention.data[2].z, report.attention(2)[:, 2, 0].clip(1e-4), rtol=1e-4)
    assert "&lt;" in masks.data[0].text[0] and "<" not in masks.data[0].text[0]


def test_a_report_shows_its_verdict_and_maps_and_has_a_short_repr(report, tiny):
    html = report._repr_html_()
    pictures = [Image.open(io.BytesIO(base64.b64decode(data))) for data in re.findall(r"base64,(.*?)\"", html)]
    assert kvdemo.verdict(report).text.split()[0] in html and len(pictures) == 6
    assert pictures[0].getcolors() == [(3 * len(report.context_ids), (59, 120, 220))] != pictures[2].getcolors()
    assert len(repr(report)) < 600 and "adakv, 60% removed" in repr(report)
    plain = kvdemo.run(REQUEST, tiny())
    assert plain._repr_html_().count("<img") == 3
    with pytest.raises(kvdemo.RequestError, match="attention=True"):
        plain.attention(0)


def test_too_much_attention_is_refused_before_any_work(tiny, monkeypatch):
    monkeypatch.setattr("kvdemo.api.recorder.MAX_ATTENTION_BYTES", 1000)
    with pytest.raises(kvdemo.RequestError, match="Keeping the attention would take"):
        kvdemo.stream(REQUEST, tiny(), attention=True)


def test_the_command_writes_a_page_that_opens_without_a_server(command, browser, tmp_path):
    flags = [
        "--context",
        "</script><img src=x> " * 4,
        "--question",
        "Well?",
        "--strategy",
        "full,knorm",
        "--max-new-tokens",
        3,
    ]
    assert (
        command("run", *flags, "--html", "nowhere/run.html")[0] == 2
        and command("run", *flags, "--html", "run.html")[0] == 0
    )
    with browser.new_context(offline=True) as context:
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto((tmp_path / "run.html").as_uri())
        expect(page.locator("#verdict")).to_contain_text("Key norm")
        expect(page.locator("#lane-1 .kv-attention .main-svg").first).to_be_visible(timeout=60_000)
        expect(page.locator("#about")).to_contain_text("It has answers only at 50% removed.")
        expect(page.locator("#scope option").last).to_contain_text("Mask of layer")
        page.locator("#ratio input[type=range]").fill("80")
        expect(page.locator("#lane-1 .kv-size")).to_have_text(re.compile("^size (19|20)"))
        assert not errors and page.locator("img[src=x]").count() == 0


@pytest.mark.slow
def test_the_example_notebook_goes_from_a_scorer_to_a_figure(folder, tmp_path):
    notebook = nbformat.read(ROOT / "examples/new_scorer.ipynb", 4)
    for cell in notebook.cells:
        cell.source = cell.source.replace(f'"{SMOL}"', repr(folder()))
    client = nbclient.NotebookClient(notebook, timeout=300, resources={"metadata": {"path": str(tmp_path)}})
    with ThreadPoolExecutor() as pool:  # the browser's event loop may be running in this thread
        pool.submit(client.execute).result()
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    assert {"text/html", "application/vnd.plotly.v1+json"} <= {kind for data in shown for kind in data}
    assert any("<svg" in data.get("text/html", "") for data in shown) and (
        tmp_path / "figure.pdf"
    ).read_bytes().startswith(b"%PDF")
