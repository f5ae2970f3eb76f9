"""The page on small and large screens and by keyboard alone, and where it leans on Gradio's internals."""

import gradio as gr
import pytest
from driver import expect

from kvdemo.server.http.blocks import slow_queue_polling

TABS = ("sweep", "calculator", "budgets", "thinking", "evidence", "compare")
# Elements that hide part of their own text.
CUT_SHORT = """selector => [...document.querySelectorAll(selector)]
    .filter((element) => element.scrollWidth > element.clientWidth + 1).map((element) => element.textContent)"""


@pytest.mark.parametrize(
    ("width", "height", "scheme"), [(320, 640, "dark"), (1280, 800, "light"), (1920, 1080, "dark")]
)
def test_the_verdict_is_on_the_first_screen_and_nothing_is_cut_short(
    width, height, scheme, page_app, visit, page_request
):
    visitor = visit(page_app.url, viewport={"width": width, "height": height}, color_scheme=scheme)
    visitor.wait_for_ladder()
    expect(visitor["#verdict"]).to_contain_text("An earlier run")
    for selector in ("#verdict", "#ratio", "#generate"):
        expect(visitor[selector]).to_be_in_viewport(ratio=0.99)
    visitor.load(page_request)
    visitor["#context textarea"].scroll_into_view_if_needed()
    visitor.generate()
    expect(visitor["#verdict"]).to_be_in_viewport(ratio=0.99)
    expect(visitor["#lanes"]).to_contain_text("departs at token")
    assert visitor.page.evaluate(CUT_SHORT, ".kv-figures > div, .kv-lane header, .kv-strip > *:not(.kv-track)") == []
    paper = "rgb(22, 24, 29)" if scheme == "dark" else "rgb(255, 255, 255)"
    expect(visitor["#ratio input[type=number]"]).to_have_css("background-color", paper)
    visitor.unfold("lane-options")
    for name in TABS:
        visitor.tab(name)
        assert visitor["#kv-page"].evaluate("page => page.scrollWidth") <= width


def test_on_a_phone_the_answers_stand_together_and_maps_open_on_request(page_app, visit):
    visitor = visit(page_app.url, viewport={"width": 375, "height": 700}, color_scheme="dark")
    visitor.wait_for_ladder()
    expect(visitor[".kv-mask:visible"]).to_have_count(0)
    visitor["#lane-2 .kv-maps-toggle"].click()
    expect(visitor["#lane-2 .kv-mask .main-svg"].first).to_be_visible()
    assert visitor["#lane-2 .kv-mask"].evaluate("plot => plot.layout.paper_bgcolor") == "#16181d"
    visitor.tab("evidence")
    expect(visitor["#evidence"]).to_contain_text("The model is small")
    label = visitor["#evidence svg text"].first
    assert label.evaluate(
        "text => getComputedStyle(text).fill === getComputedStyle(text).color"
    )  # so it suits the dark
    assert visitor.page.evaluate("document.documentElement.scrollWidth") == 375


def test_each_lanes_options_stand_in_a_box_of_their_own(visitor):
    visitor.unfold("lane-options")
    # All at one moment, because the page above them may still be filling.
    boxes = visitor["#lane-options fieldset"].evaluate_all(
        "all => all.map(one => one.getBoundingClientRect().toJSON())"
    )
    assert len(boxes) == 4 and all(box["height"] for box in boxes)
    assert len({box["y"] for box in boxes}) == 1 and len({box["x"] for box in boxes}) == 4


def test_the_keyboard_alone_runs_slides_and_changes_tabs(visitor):
    keyboard = visitor.page.keyboard

    def tab_to(selector, key="Tab"):
        for _ in range(60):
            keyboard.press(key)
            if visitor.page.evaluate("selector => document.activeElement.matches(selector)", selector):
                expect(visitor[selector]).to_be_in_viewport()
                return
        raise AssertionError(f"{selector} cannot be reached")

    tab_to("#context textarea")
    keyboard.press("ControlOrMeta+a")
    keyboard.type("go go stop go, and go again")
    tab_to("#strategy-1")
    keyboard.press("ArrowDown")
    expect(visitor["#strategy-1"]).to_be_focused()
    tab_to("#remove-3")
    keyboard.press("Enter")
    expect(visitor["#add-lane"]).to_be_focused()
    tab_to("#generate")
    keyboard.press("Enter")
    expect(visitor["#status"]).to_have_text("Done.")
    tab_to("#ratio input[type=range]", "Shift+Tab")
    keyboard.press("ArrowLeft")
    expect(visitor["#verdict"]).to_contain_text("With 89% removed")
    tab_to("#tab-compare", "Shift+Tab")
    keyboard.press("ArrowLeft")
    expect(visitor["#evidence"]).to_contain_text("SmolLM2-135M-Instruct")
    expect(visitor["#evidence"]).to_be_visible()


def test_gradios_frame_takes_our_margins_and_lets_the_slider_stay_in_sight(ran):
    assert ran["#kv-page"].bounding_box()["x"] == 16
    ran.page.set_viewport_size({"width": 1280, "height": 500})
    ran["#share"].scroll_into_view_if_needed()
    for selector in ("#ratio", "#stop"):
        expect(ran[selector]).to_be_in_viewport(ratio=0.99)
    scrolled = ran.page.evaluate("scrollY")
    ran["#generate"].focus()
    ran.page.keyboard.press("Tab")
    assert ran.page.evaluate("scrollY") == scrolled > 400


def test_gradios_orphaned_timer_is_ended(visitor):
    visitor.wait_for_ladder()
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
