"""The lesson: that its figures are the engine's, that it drives the board, and that it loses nothing of a visitor's."""

import base64
import json

import numpy as np
import pytest
import record_lesson
from driver import expect

STEPS = 8


def go(visitor, step):
    visitor["#tour nav button"].nth(step - 1).click()
    return settled(visitor, step)


def settled(visitor, step):
    """The step's text, once it has moved the slider."""
    expect(visitor["#tour nav [aria-current]"]).to_have_text(str(step))
    expect(visitor["#tour"]).to_have_attribute("aria-busy", "false")
    return visitor["#tour-text"].text_content()


@pytest.mark.usefixtures("own_registry")
def test_the_sentences_recording_is_what_the_engine_gives(smol):
    saved = json.loads(record_lesson.RECORDING.read_text().partition(" = ")[2].rstrip(";\n"))
    fresh = record_lesson.record(smol)
    for name in ("queries", "keys", "values"):
        ours, theirs = (
            np.frombuffer(b"".join(map(base64.b64decode, one.pop(name))), np.int8) for one in (saved, fresh)
        )
        assert np.abs(ours.astype(int) - theirs).max() <= 1
    np.testing.assert_allclose(saved.pop("weights"), fresh.pop("weights"), atol=0.002)
    assert saved == fresh and len(saved["tokens"]) == 10


@pytest.mark.parametrize("width", [1280, 390])
def test_a_first_visitor_is_offered_it_and_goes_through_it_by_keyboard(width, page_app, visit):
    visitor = visit(page_app.url, width=width, height=760, media={"reduced_motion": "reduce"})
    keyboard = visitor.page.keyboard
    expect(visitor["#tour"]).to_be_hidden()
    expect(visitor["#start-tour.kv-primary"]).to_be_in_viewport(ratio=1)
    visitor["#start-tour"].press("Enter")
    texts = []
    for step in range(1, STEPS + 1):
        texts.append(settled(visitor, step))
        expect(visitor["#tour"]).to_be_in_viewport(ratio=1)
        assert visitor.page.evaluate("document.documentElement.scrollWidth") <= width
        for reply in visitor[".kv-taught .kv-answer"].all()[:1]:
            box = reply.bounding_box()
            assert box["y"] >= 0 and box["y"] + box["height"] <= visitor["#tour"].bounding_box()["y"]
        keyboard.press("ArrowRight")
    assert len(set(texts)) == STEPS and not any(word in " ".join(texts) for word in ("undefined", "NaN", "null"))
    visitor["#tour-next"].press("Enter")
    expect(visitor["#tour"]).to_be_hidden()
    expect(visitor["#ratio input[type=number]"]).to_have_value("10")
    keyboard.type("My own text.")
    expect(visitor["#context textarea"]).to_have_value("My own text.")
    assert visitor.tasks_started == 0
    visitor.reload()
    expect(visitor["#start-tour"]).not_to_have_class("kv-primary")


def test_what_it_says_is_what_the_board_shows(visitor):
    visitor["#start-tour"].click()
    go(visitor, 2)
    visitor["#tour .kv-word"].nth(3).click()
    weights = [int(text[:-1]) for text in visitor["#tour .kv-weight"].all_text_contents()]
    assert len(weights) == 4 and sum(weights) == pytest.approx(100, abs=2)

    def size():
        return visitor["#ratio input[type=number]"].input_value()

    text = go(visitor, 4)
    assert f"At size {size()}% it has lost" in text
    expect(visitor["#lane-1.kv-taught .kv-badge"]).to_have_attribute("data-outcome", "lost")
    text = go(visitor, 5)
    badges = visitor[".kv-taught .kv-badge"].all_text_contents()
    assert len(badges) == 2 and all(badge.removeprefix("drift ") in text for badge in badges)
    assert "it keeps the answer. SnapKV and StreamingLLM" in go(visitor, 6)
    text = go(visitor, 7)
    assert f"keeps the code at size {size()}%" in text
    expect(visitor["#lane-3.kv-taught .kv-badge"]).to_have_attribute("data-outcome", "kept")


def test_a_visitors_own_text_and_answers_come_back_when_it_closes(ran, page_request):
    answers = ran.answers()
    ran["#start-tour"].click()
    go(ran, 5)
    expect(ran["#context textarea"]).not_to_have_value(page_request["context"])
    ran["#tour-next"].click()
    ran.page.keyboard.press("Escape")  # while the next example may still be loading
    expect(ran["#start-tour"]).to_be_focused()
    expect(ran["#context textarea"]).to_have_value(page_request["context"])
    assert ran.answers() == answers and ran[".kv-taught"].count() == 0
