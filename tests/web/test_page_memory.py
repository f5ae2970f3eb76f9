"""What the page says of a lane's memory: which part is the text's, and the bits of its entries."""

import base64
import io
import re

import numpy as np
import oracle
import pytest
from cases import kivi
from driver import expect, wait_until
from heatmaps import drawn, hover
from PIL import Image

import kvdemo
from kvdemo.schema.events import Started

CONTEXT = 138  # tokens of `page_request`


def kilobytes(count):
    return f"{count / 1e3:.1f} kB"


def own_bits(model, request, lane):
    """[layer, position]: the mean over heads of the bits in the engine, with 0 for a removed entry."""
    start = next(event for event in oracle.traced(model, request)[0] if isinstance(event, Started)).lanes[lane]
    table = np.zeros(start.kept.shape)
    table[start.kept] = start.bits.own
    return table.mean(1)


def test_a_card_adds_the_question_and_answer_to_the_text_that_the_slider_sets(visitor, page_request, tiny):
    lanes = [{"strategy": "full"}, {"strategy": "knorm", "size": 0.1}, {"strategy": "streaming_llm", "size": 0.1}]
    visitor.load(page_request | {"lanes": lanes})
    visitor.generate()
    report, token = kvdemo.Report.from_dict(visitor.report()), tiny().spec.token_bytes(2)
    expect(visitor["#ratio-mode option:checked"]).to_have_text("Text size")
    later, once = (len(report.question_ids) + 11) * token, report.lanes[1]
    assert visitor["#lane-1 .kv-part"].all_text_contents() == [
        f"text size {once.size:.1%}{kilobytes(once.size * CONTEXT * token)}",
        f"question and answer {kilobytes(later)}",
        f"in all {report.held_share(1):.0%}{kilobytes(once.held_bytes)}",
    ]
    widths = visitor["#lane-1 .kv-bar i"].evaluate_all("all => all.map((one) => parseFloat(one.style.width) / 100)")
    assert widths[1] == pytest.approx(later / report.lanes[0].held_bytes, abs=1e-4)
    assert sum(widths) == pytest.approx(report.held_share(1), abs=1e-4)
    left = sum(at < CONTEXT for at in report.lanes[2].final_kept[0][0]) / CONTEXT
    expect(visitor["#lane-2 .kv-size"]).to_have_text(f"size {report.lanes[2].size:.1%} → {left:.1%}")

    assert visitor.figures(1)["Size of the text"] == f"{once.size:.1%}"
    expect(visitor["#lane-memory"]).to_contain_text(f"{kilobytes(later)} for the question and answer")
    expect(visitor["#lane-memory"]).to_contain_text(f"{report.held_share(1):.0%} of all that the full cache holds")
    assert f"question and answer: {kilobytes(later)}" in visitor.download("save-svg").decode()


def test_a_report_from_before_the_parts_were_saved_labels_the_two_percentages_that_it_has(visitor, page_request, tiny):
    report = kvdemo.run(page_request | {"lanes": [{"strategy": "full"}, {"strategy": "knorm"}]}, tiny())
    visitor.load(report.to_dict())
    expect(visitor["#lane-1 .kv-part-text"]).to_have_text("text size 50%")
    expect(visitor["#lane-1 .kv-part-all"]).to_contain_text(f"in all {report.held_share(1):.0%}")


def test_a_lane_above_the_full_cache_says_that_its_answer_is_longer(visitor, page_request, tiny):
    request = page_request | {"context": "go", "lanes": [{"strategy": "full"}, {"strategy": "knorm"}]}
    saved, short = (kvdemo.run(request | {"max_new_tokens": count}, tiny()).to_dict() for count in (12, 1))
    saved["lanes"][0] = short["lanes"][0]
    visitor.load(saved)
    expect(visitor["#lane-1 .kv-warning"]).to_have_text("Over 100%, because it wrote 12 tokens and the full cache 1.")


def test_a_mask_shows_the_bits_of_each_entry(visitor, page_request, tiny):
    lanes = [{"strategy": "auto"}, {"strategy": "q4_0"}, {"strategy": "kivi", "options": {"bits": 2}}]
    lanes += [{"strategy": "window", "options": kivi(4) | {"values": "f16"}}]
    visitor.load(page_request | {"lanes": [{"strategy": "auto", "size": 0.2}, *lanes[1:]], "max_new_tokens": 2})
    visitor.generate()
    saved = visitor.report()
    auto = drawn(visitor, 0, CONTEXT + 5)
    assert auto[:, :CONTEXT] == pytest.approx(own_bits(tiny(), saved["request"], 0)) and len(np.unique(auto)) > 4
    assert (auto[:, CONTEXT:] == 8).all() and (drawn(visitor, 1, CONTEXT) == 4).all()
    seen = CONTEXT + len(saved["question_ids"]) + 1
    assert drawn(visitor, 2, seen)[0].tolist() == [2] * (seen - 32) + [9] * (128 - seen + 32) + [16] * (seen - 128)
    titles = visitor[".kv-kept h3"].all_text_contents()
    assert re.fullmatch(r"Kept in \d to \d bits", titles[0])
    assert titles[1:] == ["Kept in 4 bits", "Kept in 2 bits", "Kept in 4 and 16 bits"]
    expect(visitor[".kv-legend"]).to_contain_text("kept in 16 bits")
    hover(visitor, "#lane-1 .kv-mask", 50, seen + 14)
    expect(visitor[".kv-tip"]).to_contain_text(re.compile(r"kept in 4 bits.*% off the full cache's entries"))

    visitor.load(saved)  # no model runs now, so a move of the slider stays a preview
    assert drawn(visitor, 0, CONTEXT) == pytest.approx(auto[:, :CONTEXT])
    visitor.slide(77, release=False)
    expect(visitor["#lane-0 .kv-kept h3"]).to_have_text(re.compile(r"Kept in about [\d.]+ bits"))


def test_the_bits_follow_a_change_of_ratio_during_the_answer(visitor, page_request, tiny):
    request = page_request | {"lanes": [{"strategy": "auto", "size": 0.4}], "max_new_tokens": 4}
    visitor.load(request | {"ratio_changes": [{"step": 2, "ratio": 0.85}]})
    visitor.generate()
    smaller = own_bits(tiny(), request | {"lanes": [{"strategy": "auto", "size": 0.15}]}, 0)
    assert drawn(visitor, 0, CONTEXT) == pytest.approx(smaller)
    expect(visitor["#lane-0 .kv-size"]).to_have_text("size 40% → 15%")


def test_an_enlarged_lane_that_only_rounds_shows_its_error(visitor, page_request):
    visitor.load({**page_request, "lanes": [{"strategy": "q8_0"}, {"strategy": "q4_0"}], "max_new_tokens": 2})
    visitor.generate()

    def errors(lane):
        visitor.enlarge(lane)
        expect(visitor["#close-up-errors image"]).to_be_visible()
        expect(visitor["#lane-dialog h2"]).to_contain_text(("q8_0", "q4_0")[lane])
        cells = visitor.plotted("#close-up-errors", "plot.data[0].z.map((row) => [...row].slice(0, 138))")
        visitor.page.keyboard.press("Escape")
        return np.array(cells)

    eight, four = errors(0), errors(1)
    assert 0 < 8 * eight.mean() < four.mean() < 0.2 and len(np.unique(four)) > 5


def test_the_memory_chart_tells_the_text_from_the_rest(visitor, page_request, tiny, gate):
    gate.set(CONTEXT + 30)
    visitor.load(page_request | {"lanes": [{"strategy": "full"}, gate.LANE], "max_new_tokens": 64})
    visitor["#memory-chart"].evaluate(
        """plot => new MutationObserver(() => {
          const shows = (element) => element.checkVisibility({ visibilityProperty: true });
          (window.seen ??= []).push([shows(plot.previousSibling), shows(plot)]);
        }).observe(plot, { attributeFilter: ["class"] })"""
    )
    visitor.start()
    visitor.wait_for_tokens(1)
    gate.set("open")
    assert visitor.finish()[0] == "done"
    expect(visitor[".kv-growth h2"]).to_have_text("MB held in all: text, question and answer")
    last = wait_until(lambda: visitor["#memory-chart"].evaluate("plot => plot.data?.[0].text[63]"))
    assert f"text: {kilobytes(tiny().spec.cache_bytes(CONTEXT, 2))}" in last
    heading_and_chart = set(map(tuple, visitor.page.evaluate("window.seen")))
    assert heading_and_chart == {(False, False), (True, True)}


def test_a_pictures_png_has_the_picture_and_what_was_removed_of_it(visitor, folder):
    file, green = io.BytesIO(), (0, 200, 0)
    Image.new("RGB", (64, 64), green).save(file, "PNG")
    image = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    lanes = [{"strategy": "full"}, {"strategy": "random", "ratio": 0.8}]
    visitor.load({"model": folder("llava"), "image": image, "question": "What?", "lanes": lanes, "max_new_tokens": 2})
    visitor.generate()
    expect(visitor["#ratio-mode option:checked"]).to_have_text("Picture removed")
    pixels = np.array(Image.open(io.BytesIO(visitor.download("save-png"))).convert("RGB"), int)
    shown = np.abs(pixels - green).max(2) < 4
    full, pruned = (half.sum() for half in np.array_split(shown, 2, 1))
    assert full >= 300 * 300 * 0.95 and pruned < 0.8 * full
