"""What a visitor has just asked for is in sight, and no word on the board is cut off or covered."""

import re

import pytest
from driver import expect, wait_until

import kvdemo

PHONE = {"width": 390, "height": 844}
# Whether the element itself is what shows at its top and at its bottom: not the sticky slider, and not nothing.
UNCOVERED = """element => { const { left, width, top, bottom } = element.getBoundingClientRect();
    return [top + 3, bottom - 3].every((y) => element.contains(document.elementFromPoint(left + width / 2, y))); }"""
# A list hides a name that is too long without overflowing, so its longest word is measured against it.
CUT_OFF = """selector => [...document.querySelectorAll(selector)].filter((element) => {
    if (!element.selectedOptions) return element.scrollWidth > element.clientWidth + 1;
    const [pen, style] = [new OffscreenCanvas(1, 1).getContext("2d"), getComputedStyle(element)];
    const name = element.selectedOptions[0].text, lines = style.whiteSpace === "normal" ? name.split(" ") : [name];
    pen.font = `${style.fontWeight} ${style.fontSize} ${style.fontFamily}`;
    const room = element.clientWidth - parseFloat(style.paddingLeft) - parseFloat(style.paddingRight) - 16;
    return lines.some((words) => pen.measureText(words).width > room);
  }).map((element) => element.selectedOptions?.[0].text ?? element.textContent)"""


def expect_in_sight(visitor, selector):
    wait_until(lambda: visitor[selector].evaluate(UNCOVERED))


@pytest.mark.parametrize("screen", [PHONE, {"width": 1280, "height": 720}])
def test_a_reply_is_whole_in_its_box_and_no_name_or_heading_is_cut(screen, page_app, visit, page_request):
    visitor = visit(page_app.url, **screen)
    names = ("streaming_llm", "expected_attention", "attention_matching", "turboquant")
    reply = {"answer_prefix": "Mind <end_of_utterance_and_more_than_a_line> at the start. " * 2, "max_new_tokens": 20}
    visitor.load(page_request | reply | {"lanes": [{"strategy": name} for name in names]})
    visitor.generate()
    hidden = visitor[".kv-answer"].evaluate_all("all => all.map((box) => box.scrollHeight - box.clientHeight)")
    assert hidden == [0] * 4 and visitor[".kv-answer"].first.bounding_box()["height"] > 90
    parts = ".kv-lane, .kv-lane :is(select, h3, header, .kv-answer, .kv-part), #ratio-mode, .kv-strip > b, .kv-under h2"
    assert visitor.page.evaluate(CUT_OFF, f"{parts}, .kv-header > p") == []


def test_a_token_with_a_long_name_stays_inside_its_card(visitor, folder, tiny, picture):
    request = {"model": folder("llava"), "image": str(picture), "question": "What?", "max_new_tokens": 1}
    saved = kvdemo.run(request | {"lanes": [{"strategy": "full"}] * 4}, tiny("llava"), attention=True).to_dict()
    saved["request"]["image"], saved["lanes"][0]["finish"] = saved["view"]["picture"]["uri"], "eos"
    for lane in saved["view"]["lanes"]:
        lane["labels"] = ["<end_of_utterance>"]
    visitor.page.set_viewport_size({"width": 1280, "height": 720})
    visitor.load(saved)
    expect(visitor["#lane-0 figcaption"].last).to_have_text("Where “(end)” looks")
    expect(visitor["#lane-1 figcaption"].last).to_have_text("Where “<end_of_utterance>” looks")
    assert visitor.page.evaluate(CUT_OFF, ".kv-lane, .kv-lane figcaption") == []


def test_a_reply_too_long_for_its_box_is_scrolled_to_the_answer(visitor, page_request, tiny):
    reply = tiny().tokenizer.encode("So it goes on and on. " * 18 + "The code is 5831. " + "So it goes. " * 9)
    forced = page_request | {"lanes": [{"strategy": "full"}] * 4, "forced_ids": reply}
    saved = kvdemo.run(forced, tiny()).to_dict()
    saved["request"] |= {"forced_ids": None, "max_new_tokens": len(reply), "expected": "5831"}
    visitor.load(saved)
    step = kvdemo.verdict(kvdemo.Report.from_dict(saved)).lanes[0].said.start
    expect_in_sight(visitor, f"#lane-0 [data-step='{step + 1}']")
    assert visitor["#lane-0 .kv-answer"].evaluate("box => box.scrollTop") > 0


def test_on_a_phone_an_example_an_uploads_error_and_a_method_come_into_sight(page_app, visit):
    visitor = visit(page_app.url, **PHONE)
    visitor.choose_example("Attention sinks")
    expect_in_sight(visitor, "#verdict .kv-sentence")
    visitor.wait_for_slider_runs()
    visitor["#upload-context-button"].evaluate("button => button.scrollIntoView()")
    visitor.upload("upload-context", b"%PDF-damaged", "notes.pdf")
    expect(visitor["#input-status"]).to_have_attribute("data-state", "error")
    expect_in_sight(visitor, "#input-status")
    visitor.tab("methods")
    visitor["#method-turboquant button"].click()
    expect(visitor["#strategy-3"]).to_have_value("turboquant")
    expect_in_sight(visitor, "#strategy-3")


def test_a_method_far_down_its_tab_opens_the_board_at_the_top(ran):
    ran.page.set_viewport_size({"width": 1280, "height": 600})
    ran.tab("methods")
    ran["#method-turboquant button"].click()
    for selector in ("#verdict .kv-sentence", "#strategy-3"):
        expect_in_sight(ran, selector)
    expect(ran["#strategy-3"]).to_be_focused()


def test_generate_covers_no_field_that_has_the_focus(visitor):
    visitor.page.set_viewport_size({"width": 1280, "height": 600})
    visitor.unfold("more")
    visitor["#question textarea"].focus()
    for _ in range(25):
        visitor.page.keyboard.press("Tab")
        assert visitor["#generate"].evaluate("button => button !== document.activeElement")
        expect_in_sight(visitor, ".kv-form :focus")
    expect_in_sight(visitor, "#generate")


def test_one_menu_is_open_at_a_time_and_escape_closes_it_from_anywhere(ran):
    for name in ("code", "share"):
        ran[f"#{name} > summary"].press("Enter")
    expect(ran[".kv-menu[open]"]).to_have_id("share")
    ran.page.evaluate("document.activeElement.blur()")
    ran.page.keyboard.press("Escape")
    expect(ran[".kv-menu[open]"]).to_have_count(0)
    ran.unfold("share")
    ran["#question textarea"].focus()
    expect(ran[".kv-menu[open]"]).to_have_count(0)


def test_the_code_menu_follows_the_slider_and_its_commands_can_be_copied(page_app, visit, page_request):
    visitor = visit(page_app.url, permissions=["clipboard-read", "clipboard-write"])
    visitor.load(page_request | {"lanes": [{"strategy": "knorm"}], "max_new_tokens": 2})
    visitor.generate()
    visitor.unfold("code")
    expect(visitor["#commands"]).to_contain_text("--ratio=0.5 ")
    visitor.slide(80)
    expect(visitor["#commands"]).to_contain_text("--ratio=0.8 ")
    expect(visitor["#code-text"]).to_have_value(re.compile(r"ratio=0\.8\)"))
    visitor.wait_for_answers_at(80)
    expect(visitor["#copy-commands"]).to_be_visible()
    visitor["#copy-commands"].press("Enter")
    wait_until(lambda: visitor.page.evaluate("navigator.clipboard.readText()") == visitor["#commands"].text_content())
    visitor.page.keyboard.press("Tab")
    expect(visitor["#commands"]).to_be_focused()


def test_with_no_answer_to_judge_the_code_is_for_the_lane_that_drifts_least(visitor, page_request):
    lanes = [{"strategy": "full"}, {"strategy": "window", "ratio": 0.95}, {"strategy": "q8_0"}, {"strategy": "q4_0"}]
    visitor.load(page_request | {"lanes": lanes, "forced_ids": [7, 8, 9]})
    visitor.generate()
    expect(visitor["#code-lane"]).to_have_value("2")


def test_an_enlarged_lane_has_its_reply_and_a_row_for_every_word(visitor, page_request):
    visitor.load(page_request | {"lanes": [{"strategy": "full"}], "max_new_tokens": 90})
    visitor.generate()
    visitor.enlarge(0)
    expect(visitor["#close-up .ytick"]).to_have_count(90)
    assert visitor[".kv-reply"].text_content() == visitor.answers()[0]
    visitor["#close-up .ytick"].last.scroll_into_view_if_needed()
    expect(visitor["#close-up-words"]).to_be_in_viewport(ratio=0.9)
    assert visitor["#close-up-words .xtick"].all_text_contents() == visitor["#close-up .xtick"].all_text_contents()
