"""The real page in a real browser, on tiny random weights. test_first_visit.py uses a real model."""

import base64
import io
import json
import re

import numpy as np
import pytest
from conftest import DATA
from driver import Gate, expect, serve, wait_until
from oracle import ids
from PIL import Image
from test_hosting import GATED, PROMPT

import kvdemo

ODD = "<b>x</b> %{z} $a$ ${x} =1+1 </script><img src=x> $& 😀 中文 한국어 مرحبا"
LANES = [{"strategy": name} for name in ("full", "streaming_llm", "adakv", "prefixkv")]


@pytest.fixture(scope="module")
def app(folder, tmp_path_factory):
    gate = Gate(tmp_path_factory.mktemp("gate"))
    with serve([folder("llama"), folder("llava")], **gate.environment) as running:
        running.gate = gate
        yield running


@pytest.fixture
def request_(folder):
    text = {"context": "go go go stop go " * 8, "question": "Stop?"}
    return {"model": folder(), **text, "lanes": LANES, "max_new_tokens": 12, "ignore_eos": True}


@pytest.fixture
def ran(app, visit, request_):
    visitor = visit(app.url)
    visitor.load(request_)
    visitor.generate()
    return visitor


def shares(table, length):
    """[layer, position]: the share of a layer's heads that hold each position."""
    return np.array([[np.isin(range(length), head) for head in layer] for layer in table]).mean(1)


def drawn(visitor, lane, length):
    """The same, read back from the mask on the page."""
    z = np.array(visitor.heatmap(lane, "mask"), dtype=float)[:, :length]
    return z - np.where(z >= 2, 2 * (z // 2), 0)


def hover(visitor, plot, position, of, down=0.5):
    box = visitor[f"{plot} .nsewdrag"].bounding_box()
    visitor.page.mouse.move(box["x"] + box["width"] * (position + 0.5) / of, box["y"] + box["height"] * down)


def test_the_page_shows_what_the_engine_computed(ran, tiny):
    report = kvdemo.Report.from_dict(ran.report())
    alone = kvdemo.run(report.request, tiny())
    seen = len(report.context_ids) + len(report.question_ids) + 11
    assert ran.answers() == [lane.text for lane in alone.lanes]
    for index, (ours, theirs) in enumerate(zip(report.lanes, alone.lanes, strict=True)):
        assert (ours.kept, ours.final_kept, ours.token_ids) == (theirs.kept, theirs.final_kept, theirs.token_ids)
        assert drawn(ran, index, seen) == pytest.approx(shares(theirs.final_kept, seen))
        expect(ran[f"#lane-{index} .kv-bytes"]).to_have_text(f"{theirs.cache_bytes / 1e3:.1f} kB")
        expect(ran[f"#lane-{index} .kv-removed"]).to_contain_text(f"{theirs.achieved_ratio:.1%} removed")
        codes = np.array(ran.heatmap(index, "attention"))
        assert np.sum(np.where(codes > 0, 10 ** ((codes - 255) * 6 / 254), 0), 1) == pytest.approx([1] * 12, abs=0.032)
    expect(ran["#lane-1 .kv-context .kv-level-0"].first).to_have_css("text-decoration-line", "line-through")

    ran.slide(80, release=False)
    moved = kvdemo.run(report.request.replace(lanes=[{**lane, "ratio": 0.8} for lane in LANES]), tiny())
    for index, lane in list(enumerate(moved.lanes))[1:]:
        assert drawn(ran, index, len(moved.context_ids)) == pytest.approx(shares(lane.kept, len(moved.context_ids)))
        expect(ran[f"#lane-{index} .kv-bytes"]).to_have_text(f"{lane.cache_bytes / 1e3:.1f} kB")
    ran.slide(80)
    expect(ran["#cost"]).to_contain_text("no second prefill")
    assert ran.answers() == [lane.text for lane in moved.lanes]


def test_a_live_move_is_marked_zoom_survives_and_stop_works(app, visit, folder, request):
    request.addfinalizer(lambda: app.gate.set("open"))
    visitor = visit(app.url)
    visitor.load({**GATED, "model": folder()})
    app.gate.set(PROMPT + 5)
    visitor.start()
    visitor.wait_for_tokens(5)
    expect(visitor["#zoom-to"]).to_have_value("82")
    hover(visitor, "#lane-0 .kv-mask", 10, 83)
    visitor.page.mouse.down()
    hover(visitor, "#lane-0 .kv-mask", 20, 83)
    visitor.page.mouse.up()
    expect(visitor["#zoom-from"]).to_have_value("10")
    with visitor.page.expect_response(lambda response: '"ratio"' in (response.request.post_data or "")):
        visitor.slide(90)
    app.gate.set(PROMPT + 12)
    visitor.wait_for_tokens(12)
    with visitor.page.expect_response(lambda response: '"stop"' in (response.request.post_data or "")):
        visitor["#stop"].click()
    app.gate.set("open")
    assert visitor.finish() == ("done", "Stopped.")
    expect(visitor["#lane-0 .kv-change + [data-step='6']"]).to_be_attached()
    expect(visitor["#lane-2 .kv-change"]).to_have_count(0)  # a lane with a budget has no ratio
    assert visitor["#lane-1 .kv-attention"].evaluate("plot => plot.layout.xaxis.range") == [9.5, 20.5]
    assert len(visitor.report()["lanes"][0]["token_ids"]) == 13


def test_a_sketch_has_the_pixels_that_plotly_then_draws(ran):
    wait_until(lambda: ran.heatmap(2, "mask"))
    ran.slide(30, release=False)
    sketch = ran["#lane-2 .kv-mask canvas"].evaluate("canvas => canvas.toDataURL()")
    ran.heatmap(2, "mask")
    pictures = (sketch, ran["#lane-2 .kv-mask image"].get_attribute("href"))
    ours, theirs = (np.array(Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))), int) for uri in pictures)
    assert ours.shape == theirs.shape and len(np.unique(ours[..., 0])) >= 3
    assert np.abs(ours - theirs)[theirs[..., 3] > 0].max() <= 2


def test_one_layer_and_head_show_pruned_apart_from_ignored(ran):
    kept = ran.report()["lanes"][2]["kept"]
    ran["#layer"].select_option("1")
    ran["#head"].select_option("1")
    expect(ran["#kv-board"]).to_contain_text("Attention is that of layer 1, KV head 1")
    assert np.flatnonzero(ran.heatmap(2, "attention")[0][:138]).tolist() == kept[1][1]
    assert drawn(ran, 2, 138)[2].nonzero()[0].tolist() == kept[2][1]


def test_text_stays_text_in_the_page_the_hover_and_the_export(app, visit, request_, tiny, tmp_path):
    visitor = visit(app.url)
    visitor.load({**request_, "context": ODD, "question": ODD, "forced_ids": tiny().tokenizer.encode(ODD)})
    visitor.generate()
    (tmp_path / "run.html").write_bytes(visitor.download("save-html"))
    exported = visit((tmp_path / "run.html").as_uri())
    for one in (visitor, exported):
        expect(one["#lane-0 .kv-context"]).to_contain_text(ODD)
        assert one.answers() == [ODD] * 4
        expect(one[".kv-lane img, .kv-answer b"]).to_have_count(0)
        one["#zoom-to"].fill("19")
        one["#zoom-to"].press("Enter")
        one["#lane-0 .kv-mask"].scroll_into_view_if_needed()
        hover(one, "#lane-0 .kv-mask", 2, 20)
        expect(one[".kv-tip"]).to_contain_text("Position 2: “<”")
    assert [url for url in exported.requested if url.startswith("http")] == []
    before = exported.heatmap(1, "mask")
    exported.slide(0)
    assert exported.heatmap(1, "mask") != before


def test_a_saved_report_opens_with_no_model_run(ran, app, visit):
    saved, other = ran.report(), visit(app.url)
    other.load(saved)
    wait_until(lambda: other.heatmap(3, "attention"))
    assert other.answers() == ran.answers() and other.report() == saved
    assert [other.heatmap(3, kind) for kind in ("mask", "attention")] == [
        ran.heatmap(3, k) for k in ("mask", "attention")
    ]
    assert not any("queue/join" in url for url in other.requested)


@pytest.mark.parametrize("name", ["report-format-1.json", "report-format-1-page.json"])
def test_reports_of_format_1_open(name, app, visit):
    saved, visitor = json.loads((DATA / name).read_text()), visit(app.url)
    visitor.load(saved)
    assert visitor.answers() == [lane["text"] for lane in saved["lanes"]]
    assert visitor.report()["lanes"] == saved["lanes"]
    expect(visitor["#status"]).to_contain_text("which this page does not offer")


def test_links_code_and_figures(ran, app, visit, capsys):
    report = ran.report()
    ran["#make-code"].click()
    expect(ran["#share-text"]).to_have_value(re.compile("kvdemo.run"))
    names = {}
    exec(ran["#share-text"].input_value(), names)
    assert [lane.token_ids for lane in names["report"].lanes] == [lane["token_ids"] for lane in report["lanes"]]
    assert Image.open(io.BytesIO(ran.download("save-png"))).convert("RGB").getcolors(8) is None
    assert b"StreamingLLM" in ran.download("save-svg")

    ran["#make-link"].click()
    expect(ran["#share-status"]).to_contain_text("restores the prompt")
    other = visit(ran["#share-text"].input_value())
    expect(other["#context textarea"]).to_have_value(report["request"]["context"])
    other.generate()
    assert other.report()["request"] == report["request"]

    ran["#context textarea"].fill(base64.b64encode(np.random.default_rng(0).bytes(9000)).decode())
    expect(ran["#token-count"]).to_contain_text("12,002 tokens")
    ran["#make-link"].click()
    expect(ran["#share-status"]).to_contain_text("too long for a link")
    other.page.goto(ran["#share-text"].input_value())
    expect(other["#status"]).to_contain_text("only the settings")
    other.page.goto(ran["#share-text"].input_value()[:-9])
    expect(other["#status"]).to_contain_text("link is damaged")


def test_bad_input_names_its_cause_and_loses_nothing(ran, request_, picture):
    answers = ran.answers()

    def refused(message):
        ran.start()
        state, text = ran.finish()
        assert state == "error" and message in text
        assert ran.answers() == answers

    ran.unfold("lane-options")
    ran["#window-2"].fill("0")
    refused("window must be at least 1")
    ran["#window-2"].fill("")
    ran.upload("profile-3", [0.5] * 32, "budgets.json")
    expect(ran["#lane-options"]).to_contain_text("32 budgets")
    refused("for 32 layers; this model has 3")
    ran["#upload-picture"].set_input_files(picture)
    expect(ran["#remove-picture"]).to_be_visible()
    refused("cannot read a picture")
    ran["#remove-picture"].click()
    ran.upload("open-report", {**request_, "lanes": [{"strategy": "snapkb"}]}, "request.json")
    expect(ran["#share-status"]).to_contain_text("Did you mean 'snapkv'?")
    expect(ran["#context textarea"]).to_have_value(request_["context"])
    ran.upload("upload-context", ("café\r\n" * 1000).encode("utf-16"), "notes.txt")
    expect(ran["#context textarea"]).to_have_value(("café\n" * 1000).strip())
    refused("Too many tokens")


def test_one_strategy_at_several_ratios(app, visit, request_):
    visitor = visit(app.url)
    visitor.load({**request_, "lanes": [{"strategy": "knorm"}]})
    visitor["#add-lane"].click()
    visitor.unfold("lane-options")
    visitor["#own-ratio-0"].fill("25")
    visitor["#bits-1"].select_option("4")
    visitor.slide(75)
    visitor.generate()
    assert [lane["ratio"] for lane in visitor.report()["lanes"]] == [0.25, 0.75]
    assert np.array(visitor.heatmap(1, "mask"))[:, -1].tolist() == [1, 1, 1]  # the newest group stays whole
    assert np.min(np.array(visitor.heatmap(1, "mask"))[:, :128]) >= 4  # the band of quantised entries


def test_the_folded_panels(ran):
    ran.unfold("budgets")
    wait_until(lambda: ran["#layer-budgets"].evaluate("plot => plot.data"))
    assert ran["#layer-budgets"].evaluate("plot => plot.data[0].y") == [
        len(h[0]) for h in ran.report()["lanes"][3]["kept"]
    ]
    assert ran["#importance .main-svg"].first.bounding_box()["width"] > 500  # first drawn while folded
    ran.slide(90, release=False)
    assert sum(ran["#layer-budgets"].evaluate("plot => plot.data[0].y")) == pytest.approx(3 * 13.8, abs=4)

    for name, button, result in [("alone", "alone", "PrefixKV with 90%"), ("thinking", "think", "is best on the")]:
        ran.unfold(name)
        ran[f"#run-{button}"].click()
        assert ran.finish(f"#{button}-status")[0] == "done"
        expect(ran[f"#{name}"]).to_contain_text(result)
    assert len(ran["#think-accuracy"].evaluate("plot => plot.data[0].y")) == 12
    ran.unfold("calculator")
    expect(ran["#scale-results"]).to_contain_text("34.36 GB against 34.36 GB")
    ran.unfold("evidence")
    expect(ran["#evidence"]).to_contain_text("SmolLM2-135M-Instruct")

    ran.unfold("sweep")
    ran["#run-sweep"].click()
    assert ran.finish("#sweep-status")[0] == "done"
    expect(ran["#recommendation"]).to_contain_text("full cache")
    ran["#sweep .kv-plot .point"].first.click(force=True)
    expect(ran["#ratio input[type=number]"]).to_have_value("25")
    expect(ran["#lane-1 header"]).to_contain_text("25% removed")


def test_a_picture_shows_its_kept_patches(app, visit, folder, picture):
    visitor = visit(app.url)
    visitor.load({"model": folder("llava"), "question": "What?", "lanes": LANES[:2], "max_new_tokens": 4})
    visitor["#upload-picture"].set_input_files(picture)
    expect(visitor["#remove-picture"]).to_be_visible()
    visitor.generate()
    report = visitor.report()
    expect(visitor["#lane-1 .kv-picture canvas"]).to_have_count(2)
    veil = visitor["#lane-1 .kv-picture canvas"].first.evaluate(
        "c => [...c.getContext('2d').getImageData(0, 0, c.width, c.height).data]"
    )
    kept = [at in report["lanes"][1]["final_kept"][0][0] for at in report["view"]["picture"]["positions"]]
    assert [alpha == 0 for alpha in veil[3::4]] == kept and not all(kept)


def test_a_long_context_is_pooled_and_zooms_to_single_tokens(app, visit, request_):
    visitor = visit(app.url)
    visitor.load({**request_, "context_ids": ids(4000)})
    visitor.generate()
    assert len(wait_until(lambda: visitor.heatmap(1, "mask"))[0]) < 330
    for end, value in (("to", "2019"), ("from", "2000")):
        visitor[f"#zoom-{end}"].fill(value)
        visitor[f"#zoom-{end}"].press("Enter")
    kept = shares(visitor.report()["lanes"][2]["final_kept"], 2020)[:, 2000:]
    assert drawn(visitor, 2, 99) == pytest.approx(kept)


def test_a_phone_in_the_dark_and_the_keyboard(app, visit):
    visitor = visit(app.url, viewport={"width": 375, "height": 700}, color_scheme="dark")
    expect(visitor["#generate"]).to_be_in_viewport(ratio=0.99)
    for _ in range(40):
        visitor.page.keyboard.press("Tab")
        if visitor.page.evaluate("document.activeElement.id") == "generate":
            break
    visitor.page.keyboard.press("Enter")
    assert visitor.finish()[0] == "done"
    expect(visitor["#lane-0 .kv-mask"]).to_be_in_viewport(ratio=0.99)
    visitor.page.keyboard.press("Shift+Tab")
    visitor.page.keyboard.press("ArrowLeft")
    expect(visitor["#cost"]).to_contain_text("no second prefill")
    expect(visitor["#lane-1 header"]).to_contain_text("74% removed")
    visitor["#lane-3 .kv-mask"].scroll_into_view_if_needed()
    for selector in ("#lane-3 .kv-mask", "#ratio", "#stop"):
        expect(visitor[selector]).to_be_in_viewport(ratio=0.99)
    scrolled = visitor.page.evaluate("scrollY")
    visitor.page.keyboard.press("Tab")
    assert visitor.page.evaluate("scrollY") == scrolled
    for name in ("lane-options", "evidence", "budgets", "thinking", "calculator", "share"):
        visitor.unfold(name)
    assert visitor.page.evaluate("document.documentElement.scrollWidth") <= 375
    assert visitor["#lane-0 .kv-mask"].evaluate("plot => plot.layout.paper_bgcolor") == "#16181d"


def test_on_zerogpu_a_released_slider_waits_for_generate(visit, request_, folder):
    with serve([folder()], mock=[]) as app:
        visitor = visit(app.url)
        visitor.load(request_)
        visitor.generate()
        visitor.slide(80)
        expect(visitor["#status"]).to_contain_text("uses GPU quota")
        assert visitor.report()["lanes"][1]["ratio"] == 0.5
        visitor.generate()
        assert visitor.report()["lanes"][1]["ratio"] == 0.8 and app.log.count("/schedule") == 2


def test_the_heap_stays_flat_over_long_streams(app, visit, request_):
    visitor = visit(app.url)
    visitor.load({**request_, "max_new_tokens": 250})
    tools, used = visitor.context.new_cdp_session(visitor.page), []
    for _ in range(5):
        visitor.generate()
        visitor.heatmap(3, "attention")
        tools.send("HeapProfiler.collectGarbage")
        heap = tools.send("Runtime.getHeapUsage")
        used.append(heap["usedSize"] + heap["backingStorageSize"])
    assert used[-1] - used[1] < 2e6  # one run's tokens and maps alone take more
