"""The page on small and large screens and by keyboard alone, and where it leans on Gradio's internals."""

import re

import gradio as gr
import pytest
from driver import expect

from kvdemo.server.http.blocks import slow_queue_polling

# What each tab fetches or draws once it is open. A chart is drawn only while its tab shows.
TABS = {
    "methods": ["#method-snapkv .main-svg"],
    "evidence": ["#ranking svg text", ".kv-evidence"],
    "calculator": ["#scale-results tr"],
    "compare": ["#verdict"],
}
# Elements that hide part of their own text.
CUT_SHORT = """selector => [...document.querySelectorAll(selector)]
    .filter((element) => element.scrollWidth > element.clientWidth + 1).map((element) => element.textContent)"""


@pytest.mark.parametrize(("width", "height", "scheme"), [(320, 640, "dark"), (1280, 720, "light")])
def test_the_verdict_is_on_the_first_screen_and_nothing_is_cut_short(
    width, height, scheme, page_app, visit, page_request
):
    visitor = visit(page_app.url, width=width, height=height, media={"color_scheme": scheme})
    visitor.wait_for_slider_runs()
    masks = [f"#lane-{lane} .kv-mask" for lane in range(4)] if width > 900 else []
    for selector in ("#verdict", "#ratio", *masks):
        expect(visitor[selector]).to_be_in_viewport(ratio=0.99)
    visitor.load(page_request)
    visitor["#context textarea"].scroll_into_view_if_needed()
    visitor.generate()
    expect(visitor["#verdict"]).to_be_in_viewport(ratio=0.99)
    assert visitor.page.evaluate(CUT_SHORT, ".kv-memory, .kv-lane header, .kv-strip > *:not(.kv-track)") == []
    paper = visitor["#lane-0"].evaluate("card => getComputedStyle(card).getPropertyValue('--paper')")
    assert visitor.plotted("#lane-0 .kv-mask", "plot.layout.paper_bgcolor").startswith(paper)
    assert (paper == "#fff") == (scheme == "light")
    visitor.unfold("more")
    for name, parts in TABS.items():
        visitor.tab(name)
        for part in parts:
            expect(visitor[part].first).to_be_visible()
        assert visitor["#kv-page"].evaluate("page => page.scrollWidth") <= width
    label = visitor["#evidence svg text"].first
    assert label.evaluate("text => getComputedStyle(text).fill === getComputedStyle(text).color")


def test_on_a_phone_a_damaged_links_error_is_in_sight(page_app, visit):
    visitor = visit(page_app.url + "#r=damaged", width=375, height=700)
    visitor.wait_for_slider_runs()
    expect(visitor["#link-status"]).to_contain_text("link is damaged")
    expect(visitor["#link-status"]).to_be_in_viewport(ratio=1)


def test_no_sentence_is_on_the_page_twice(ran):
    ran.wait_for_slider_runs()
    prose = " ".join(ran["#compare :is(.kv-sentence, .kv-caption, p.kv-hint, .kv-status):visible"].all_inner_texts())
    sentences = re.findall(r"[A-Z][^.]{12,}\.", prose)
    assert len(sentences) == len(set(sentences)) >= 2


def test_the_keyboard_alone_runs_slides_and_changes_tabs(visitor):
    keyboard = visitor.page.keyboard

    def tab_to(selector, key="Tab"):
        for _ in range(80):
            keyboard.press(key)
            if visitor.page.evaluate("selector => document.activeElement.matches(selector)", selector):
                expect(visitor[selector]).to_be_in_viewport()
                return
        raise AssertionError(f"{selector} cannot be reached")

    tab_to("#context textarea")
    keyboard.press("ControlOrMeta+a")
    keyboard.type("go go stop go, and go again")
    tab_to("#more > summary")
    keyboard.press("Enter")
    tab_to("#remove-3")
    keyboard.press("Enter")
    expect(visitor["#add-lane"]).to_be_focused()
    tab_to("#generate")
    keyboard.press("Enter")
    expect(visitor["#status"]).to_have_text("Done.")
    tab_to("#ratio input[type=range]")
    keyboard.press("ArrowLeft")
    expect(visitor["#strips i[data-percent='89']"]).to_have_count(1)  # the example was at size 10%
    tab_to("#strategy-1")
    keyboard.press("ArrowDown")
    expect(visitor["#strategy-1"]).to_be_focused()
    visitor["#tab-compare"].focus()
    for _ in range(2):
        keyboard.press("ArrowLeft")
    expect(visitor["#evidence"]).to_contain_text("SmolLM2-360M-Instruct")
    expect(visitor["#evidence"]).to_be_visible()


def test_gradios_frame_takes_our_margins_and_lets_the_slider_stay_in_sight(ran):
    assert ran["#kv-page"].bounding_box()["x"] == 0
    ran.page.set_viewport_size({"width": 1280, "height": 500})
    ran["#cost"].scroll_into_view_if_needed()
    for selector in ("#ratio", "#generate"):
        expect(ran[selector]).to_be_in_viewport(ratio=0.99)
    scrolled = ran.page.evaluate("scrollY")
    ran["#ratio-mode"].focus()
    ran.page.keyboard.press("Tab")
    assert ran.page.evaluate("scrollY") == scrolled > 400


def test_gradios_orphaned_timer_is_ended(visitor):
    visitor.wait_for_slider_runs()
    # Frame requests are numbered, so the gap between two of ours counts everyone else's.
    others = """async () => { const first = requestAnimationFrame(() => {});
        await new Promise((done) => setTimeout(done, 1500)); return requestAnimationFrame(() => {}) - first < 3; }"""
    assert any(visitor.page.evaluate(others) for _ in range(12))


def test_gradios_queue_has_the_polling_intervals_that_we_slow():
    demo = gr.Blocks().queue()
    before = dict(vars(demo._queue))
    slow_queue_polling(demo)
    changed = [name for name, value in vars(demo._queue).items() if value is not before.get(name)]
    assert len(changed) == 2 and all(before[name] < getattr(demo._queue, name) for name in changed)
