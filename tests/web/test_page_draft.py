"""What a visitor typed is never lost, and a result never passes for that of other inputs."""

import json
import re
from pathlib import Path

import pytest
from cases import BUILT_IN
from driver import GATED, PROMPT, expect, wait_until
from oracle import ids

import kvdemo
from kvdemo.schema.groups import described
from kvdemo.server.http.routes import page_folder
from kvdemo.validation import plain

MINE = "My own text, typed with care.\nЗапасной ключ 😀"


def test_the_keyboard_passes_the_examples_and_changes_nothing(visitor, gate, folder):
    visitor.load({**GATED, "model": folder(), "context": MINE})
    gate.set(PROMPT + 3)
    visitor.start()
    visitor.wait_for_tokens(3)
    visitor["#share > summary"].focus()
    for _ in range(4):
        visitor.page.keyboard.press("Tab")
        visitor.page.keyboard.press("ArrowDown")
        assert visitor.page.evaluate("document.activeElement.closest('#example') !== null")
    gate.set("open")
    assert visitor.finish() == ("done", "Done.")
    expect(visitor["#context textarea"]).to_have_value(MINE)


def test_examples_an_upload_and_a_link_can_all_be_undone(visitor, page_app):
    link = visitor.link()
    expect(visitor["#undo"]).to_be_hidden()
    visitor["#context textarea"].fill(MINE)
    visitor["#question textarea"].fill("Mine?")
    for overwrite in (
        lambda: [visitor.choose_example(title) for title in ("Attention sinks", "4 bits")],
        lambda: visitor.upload("upload-context", b"From a file.", "notes.txt"),
        lambda: visitor.page.goto(link),
    ):
        overwrite()
        expect(visitor["#context textarea"]).not_to_have_value(MINE)
        visitor.reload()
        visitor["#undo"].click()
        expect(visitor["#context textarea"]).to_have_value(MINE)
        expect(visitor["#question textarea"]).to_have_value("Mine?")
    visitor.reload()
    expect(visitor["#context textarea"]).to_have_value(MINE)


def test_everything_typed_survives_an_immediate_reload(visitor, picture):
    visitor["#upload-picture"].set_input_files(picture)
    expect(visitor["#remove-picture"]).to_be_visible()
    visitor.unfold("more")
    typed = {"#context textarea": MINE, "#expected textarea": "a\nb", "#sinks-1": "7", "#seed": "5", "#top-p": ""}
    typed["#ratio input[type=number]"] = "150"
    for selector, text in typed.items():
        visitor[selector].fill(text)
    visitor.reload()
    assert {selector: visitor[selector].input_value() for selector in typed} == typed
    expect(visitor["#remove-picture"]).to_be_visible()
    assert visitor.states() == ["empty"] * 4


def test_a_lost_connection_loses_nothing_and_the_page_does_not_reload(ran):
    ran.wait_for_slider_runs()
    ran["#context textarea"].fill(MINE)
    ran.page.evaluate("window.sameVisit = true")
    ran.context.set_offline(True)
    ran.start()
    state, text = ran.finish()
    assert state == "error" and "cannot be reached" in text
    ran.context.set_offline(False)
    ran.page.wait_for_timeout(2500)  # Gradio would reload within two seconds
    ran.generate()
    assert ran.report()["request"]["context"] == MINE and ran.page.evaluate("window.sameVisit")


def test_typing_in_a_lanes_list_finds_the_strategy_and_passing_through_it_loses_nothing(visitor, page_request):
    visitor.load(page_request)
    visitor.unfold("more")
    visitor["#own-ratio-2"].fill("30")
    visitor["#window-2"].fill("9")
    for key in ("ArrowDown", "ArrowUp"):
        visitor["#strategy-2"].press(key)
    assert [visitor[name].input_value() for name in ("#own-ratio-2", "#window-2")] == ["30", "9"]
    visitor["#strategy-2"].press_sequentially("keyd")
    expect(visitor["#strategy-2"]).to_have_value("keydiff")
    visitor["#remove-2"].click()  # the next lane takes its place, and none of its options
    visitor["#strategy-2"].select_option("snapkv")
    expect(visitor["#window-2"]).to_have_value("64")


def test_what_came_with_an_example_goes_with_its_text_unless_the_visitor_set_it(visitor, visit):
    pressed = visitor["#example [aria-pressed=true]"]
    expect(pressed).to_have_text("A buried fact")
    visitor["#question textarea"].fill("Who keeps goats?")
    expect(visitor["#expected textarea"]).to_have_value("")
    expect(pressed).to_have_count(0)
    expect(visitor["#input-status"]).to_contain_text("the expected answer and the number")
    visitor["#question textarea"].fill("What is the code for the boathouse lock?")
    expect(visitor["#expected textarea"]).to_have_value("5831")
    expect(visitor["#verdict"]).to_have_attribute("data-state", "real")
    linked = visit(visitor.link())
    linked["#context textarea"].fill(MINE)
    expect(linked["#expected textarea"]).to_have_value("")
    visitor.choose_example("A long answer")
    visitor.unfold("more")
    visitor["#prefix textarea"].fill("Mine:")
    visitor["#context textarea"].fill(MINE)
    expect(visitor["#prefix textarea"]).to_have_value("Mine:")
    expect(visitor["#ignore_eos"]).not_to_be_checked()


def test_an_examples_budget_stays_with_its_strategy_and_its_text(visitor):
    visitor.choose_example("A long answer")
    visitor.unfold("more")
    story = visitor["#context textarea"].input_value()

    def expect_budgets(*values):
        for lane, value in enumerate(values, 1):
            expect(visitor[f"#budget-{lane}"]).to_have_value(value)

    for strategy, budget in (("knorm", ""), ("streaming_llm", "96")):
        visitor["#strategy-1"].select_option(strategy)
        expect_budgets(budget, "96")
    for text, budget in ((MINE, ""), (story, "96")):
        visitor["#context textarea"].fill(text)
        expect_budgets(budget, budget)
    visitor["#budget-2"].fill("50")  # the visitor's own
    visitor["#strategy-2"].select_option("knorm")
    visitor.upload("upload-context", b"From a file.", "notes.txt")
    expect_budgets("", "50")


def test_undo_is_offered_only_for_what_the_visitor_typed_and_says_what_that_was(visitor):
    visitor["#strategy-1"].select_option("knorm")
    visitor["#ratio-mode"].select_option("ratio")
    visitor.tab("methods")
    visitor["#method-fp8 button"].click()
    visitor.choose_example("Attention sinks")
    expect(visitor["#example [aria-pressed=true]"]).to_have_text("Attention sinks")
    expect(visitor["#undo"]).to_be_hidden()
    visitor.unfold("more")
    visitor["#own-ratio-1"].fill("31")
    visitor.choose_example("A buried fact")
    expect(visitor["#undo"]).to_have_text("Undo: bring back my settings")
    visitor["#undo"].click()
    expect(visitor["#own-ratio-1"]).to_have_value("31")
    visitor["#context textarea"].fill(MINE)
    visitor.choose_example("A buried fact")
    expect(visitor["#undo"]).to_have_text("Undo: bring back my text")


def test_a_result_is_marked_for_as_long_as_any_input_differs(ran, folder):
    ran.unfold("more")
    for selector, other, named in [
        ("#context textarea", MINE, "the context"),
        ("#question textarea", "Go?", "the question"),
        ("#prefix textarea", "So", "the start of the answer"),
        ("#new-tokens", "", "the number of new tokens"),
        ("#window-2", "8", "the lanes"),
        ("#own-ratio-1", "50", "the lanes"),
        ("#model", folder("qwen3"), "the model"),
    ]:
        control, before = ran[selector], ran[selector].input_value()
        change = control.select_option if selector == "#model" else control.fill
        change(other)
        expect(ran["#verdict"]).to_contain_text(f"Out of date: you have changed {named} since")
        assert ran.states() == ["stale"] * 4
        change(before)
        assert ran.states() == ["real"] * 4


def test_the_slider_does_not_run_inputs_that_were_never_generated(ran):
    ran["#question textarea"].fill("Go?")
    ran.slide(63)
    ran.page.wait_for_timeout(600)
    assert ran.tasks_started == 1 and ran.states() == ["stale"] * 4


def test_a_run_that_fails_midway_has_no_verdict(visitor, gate, folder):
    visitor.load({**GATED, "model": folder()})
    gate.set(PROMPT + 3)
    visitor.start()
    visitor.wait_for_tokens(3)
    gate.set("out of memory")
    assert "ran out of memory" in visitor.finish()[1]
    expect(visitor["#verdict"]).to_contain_text("did not reach its end")
    expect(visitor["#lane-0 .kv-badge"]).to_have_text("unfinished")


def test_token_ids_go_when_the_model_changes(visitor, page_request, folder):
    visitor.load({**page_request, "context_ids": ids(30), "forced_ids": ids(2)})
    visitor["#model"].select_option(folder("qwen3"))
    visitor.generate()
    request = visitor.report()["request"]
    assert (request["context_ids"], request["forced_ids"]) == (None, None)


def test_bad_input_names_its_cause_in_sight_and_loses_nothing(ran, page_request, picture, folder):
    answers = ran.answers()

    def refused(message):
        ran["#cost"].scroll_into_view_if_needed()
        ran.start()
        state, text = ran.finish()
        assert state == "error" and message in text
        expect(ran["#status"]).to_be_in_viewport(ratio=1)
        assert ran.answers() == answers and ran.states() == ["stale"] * 4

    ran.unfold("more")
    ran["#window-2"].fill("0")
    refused("Lane 3 (AdaKV): “Last tokens that vote, and stay” must be a whole number from 1 to 4,096, not 0.")
    ran["#window-2"].fill("")
    ran["#own-ratio-1"].fill("150")
    refused("Lane 2 (StreamingLLM): “Own share removed” must be a number from 0 to 99%, not 150%.")
    ran["#own-ratio-1"].fill("")
    ran.upload("profile-3", [0.5] * 32, "budgets.json")
    expect(ran["#lane-options"]).to_contain_text("32 budgets")
    refused("Lane 4 (PrefixKV): The budget file is for 32 layers; this model has 3")
    ran["#profile-3-button"].click()
    ran["#upload-picture"].set_input_files(picture)
    expect(ran["#remove-picture"]).to_be_visible()
    refused(f"cannot read a picture. Choose {Path(folder('llava')).name} or {Path(folder('qwen2_5_vl')).name}, or")
    ran["#remove-picture"].click()
    ran.unfold("share")
    ran.upload("open-report", {**page_request, "lanes": [{"strategy": "snapkb"}]}, "request.json")
    expect(ran["#share-status"]).to_contain_text("Did you mean 'snapkv'?")
    expect(ran["#share-status"]).to_be_in_viewport()
    expect(ran["#context textarea"]).to_have_value(page_request["context"])
    ran.upload("upload-context", ("café\r\n" * 1000).encode("utf-16"), "notes.txt")
    expect(ran["#context textarea"]).to_have_value(("café\n" * 1000).strip())
    refused("Too many tokens")
    for blank in ("", " \n "):
        ran["#context textarea"].fill(blank)
        refused("The context is empty")


@pytest.mark.parametrize(("new", "state"), [(3000, "idle"), (4000, "error")])
def test_the_token_count_includes_the_new_tokens(new, state, ran):
    ran.unfold("more")
    ran["#new-tokens"].fill(str(new))
    expect(ran["#token-count"]).to_contain_text("138 tokens" if state == "idle" else f"{146 + new:,} tokens pass")
    expect(ran["#token-count"]).to_have_attribute("data-state", state)


def test_an_upload_in_an_old_encoding_arrives_whole_and_a_picture_is_refused_as_one(visitor, picture):
    text = "Запасной ключ лежит под третьим цветочным горшком, рядом с калиткой."
    visitor.upload("upload-context", text.encode("cp1251"), "notes.txt")
    expect(visitor["#context textarea"]).to_have_value(text)
    expect(visitor["#input-status"]).to_contain_text("was read as Windows-1251")
    visitor["#upload-context"].set_input_files(picture)
    expect(visitor["#input-status"]).to_contain_text("is a PNG picture")
    expect(visitor["#context textarea"]).to_have_value(text)
    visitor.generate()
    expect(visitor["#input-status"]).to_be_hidden()


def held_upload(visitor):
    """Upload a text, and return its request, which waits to be continued."""
    held = []

    def hold_the_first(route):
        if held or '"name":"upload"' not in (route.request.post_data or ""):
            route.continue_()
        else:
            held.append(route)

    visitor.page.route(re.compile("component_server"), hold_the_first)
    visitor.upload("upload-context", b"The first.", "first.txt")
    return wait_until(lambda: visitor.page.wait_for_timeout(20) or held)[0]


def test_an_example_wins_over_a_slow_upload_from_before_it(visitor):
    first = held_upload(visitor)
    visitor.choose_example("Attention sinks")
    with visitor.sent("upload") as sent:
        first.continue_()
    sent.value.finished()
    visitor.link()  # a later call, whose answer the page has handled
    expect(visitor["#example [aria-pressed=true]"]).to_have_text("Attention sinks")


def test_of_two_uploads_the_later_wins_however_slow_the_first(visitor):
    first = held_upload(visitor)
    visitor.upload("upload-context", b"The second.", "second.txt")
    expect(visitor["#context textarea"]).to_have_value("The second.")
    with visitor.sent("upload"):
        first.continue_()
    expect(visitor["#token-count"]).to_have_text("13 tokens")
    expect(visitor["#context textarea"]).to_have_value("The second.")


def test_choosing_a_strategy_on_its_card_answers_again(ran):
    ran["#strategy-1"].select_option("knorm")
    expect(ran["#strips"]).to_contain_text("Key norm")
    expect(ran["#verdict"]).to_have_attribute("data-state", "real")
    assert ran.report()["lanes"][1]["strategy"] == "knorm"


def test_the_form_moves_each_lane_as_the_server_would(visitor):
    lanes = [
        *map(kvdemo.Lane, BUILT_IN),
        kvdemo.Lane("knorm", size=0.3),
        kvdemo.Lane("knorm", budget=4),
        kvdemo.Lane("knorm", 0.2, pinned=True),
        kvdemo.Lane("prefixkv", options={"profile": [0.5, 0.5]}),
    ]
    in_browser = visitor.page.evaluate(
        """async ([module, lanes, settings]) => {
          const { followsSlider, hasSize, placedAt, sliderOf, takesAmount } = await import(module);
          return lanes.map((lane) => {
            const moves = followsSlider(lane, settings);
            const moved = moves ? placedAt(lane, 0.93, hasSize(lane)) : lane;
            return [takesAmount(lane, settings), moves, sliderOf(lane), moved];
          });
        }""",
        json.loads(json.dumps([f"/{page_folder()}/state/draft.js", plain(lanes), {"strategies": described()}])),
    )
    assert in_browser == [[lane.follows_ratio, lane.movable, lane.slider, plain(lane.at_ratio(0.93))] for lane in lanes]
