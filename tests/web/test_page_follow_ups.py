"""Follow-up questions and their count, the system prompt, and the code for one lane."""

import re

import pytest
from driver import GATED, expect, wait_until
from heatmaps import assert_shows

import kvdemo
from kvdemo.verdicts.tally import tally
from kvdemo.verdicts.words import split_words

QUESTIONS = ["Stop?", "Go <b>on</b>?", "And then?"]
BOX = "#follow-up-question textarea"


@pytest.fixture
def reports(page_request, tiny):
    """Of each question at a ratio. Its expected answer is a word of the full cache's, so that it counts."""

    def at(ratio):
        found = []
        for question in QUESTIONS:
            request = kvdemo.Request.from_dict({**page_request, "question": question}).at_ratio(ratio)
            text = kvdemo.run(request.replace(lanes=request.lanes[:1]), tiny()).lanes[0].text
            word = next(word for word in split_words(text) if not word.filler)
            found.append(kvdemo.run(request.replace(expected=text[word.start : word.stop]), tiny()))
        return found

    return at


def ask_all(visitor, reports):
    visitor.load(reports[0].request.to_dict())
    visitor.generate()
    for report in reports[1:]:
        assert visitor.ask(report.request.question, report.request.expected) == ("done", "Done.")


def assert_counts(visitor, reports):
    count = tally(list(map(kvdemo.verdict, reports)), [lane.strategy for lane in reports[0].lanes])
    assert not any(count.not_counted)
    expect(visitor["#count"]).to_have_text(count.text)
    expect(visitor[".kv-count"]).to_have_text([lane.text for lane in count.lanes])
    outcomes = visitor["#questions [data-outcome]"].evaluate_all("cells => cells.map((cell) => cell.dataset.outcome)")
    assert outcomes == [lane.outcome for report in reports for lane in kvdemo.verdict(report).lanes]
    return count.text


def test_the_count_is_per_ratio_and_survives_a_report_and_an_export(visitor, reports, page_app, visit, tmp_path):
    little, most = reports(0.01), reports(0.93)
    ask_all(visitor, little)
    expect(visitor["#cost"]).to_contain_text("with no new prefill")
    counted = assert_counts(visitor, little)
    assert_shows(visitor, little[2])
    visitor["#question-2"].click()
    assert_shows(visitor, little[1])
    expect(visitor["#question-2"]).to_have_text(QUESTIONS[1])

    height = visitor["#verdict"].bounding_box()["height"]
    visitor.slide(93, release=False)
    assert visitor["#verdict"].bounding_box()["height"] >= height - 1  # or the slider would leave the pointer
    expect(visitor["#verdict"]).to_contain_text("Question 2 of 3.")
    expect(visitor["#questions [data-outcome], .kv-count:not(:empty)"]).to_have_count(0)
    visitor.slide(93)
    assert assert_counts(visitor, most) != counted

    visitor.wait_for_slider_runs()
    saved = visitor.report()
    assert {one["ratio"]: one["tally"]["text"] for one in saved["view"]["tallies"]}[0.01] == counted
    assert kvdemo.Report.from_dict(saved).request == most[0].request
    opened, exported = visit(page_app.url), visit(visitor.export(tmp_path))
    opened.load(saved)
    assert opened.report() == saved
    for other in (opened, exported):
        assert_counts(other, most)
        other.slide(1)
        assert_counts(other, little)
        other["#question-3"].click()
        assert other.answers() == [lane.text for lane in little[2].lanes]
    assert opened.tasks_started == 0

    opened.ask("One more?")  # a report's answers are never counted with live ones
    expect(opened["#questions [data-outcome]"]).to_have_count(16)
    expect(opened["#verdict"]).not_to_contain_text("Saved")
    opened["#remove-question-4"].click()
    assert_counts(opened, little)


def test_questions_outlive_an_edit_and_a_reload_but_their_answers_do_not(visitor, reports):
    half = reports(0.5)
    ask_all(visitor, half)
    visitor.unfold("more")
    visitor["#system textarea"].fill("Be brief.")
    expect(visitor["#follow-up-note"]).to_contain_text("You have changed the system prompt")
    expect(visitor[".kv-count:not(:empty)"]).to_have_count(0)
    visitor.generate()
    expect(visitor["#questions td[colspan]"]).to_have_text(["not asked of these caches"] * 2)
    visitor["#system textarea"].fill("")
    visitor[BOX].fill("Half typed")
    visitor.reload()
    expect(visitor[BOX]).to_have_value("Half typed")
    visitor["#ask-again"].click()
    assert_counts(visitor, half)
    visitor.choose_example("A buried fact")
    expect(visitor["#questions"]).to_be_empty()
    visitor["#undo"].click()
    assert_counts(visitor, half)


def test_a_follow_up_takes_nothing_from_the_first_question_and_its_code_runs(visitor, page_request, tiny):
    shared = {**page_request, "system": "Be brief."}
    visitor.load({**shared, "answer_prefix": "So", "expected": "stop"})
    expect(visitor["#system textarea"]).to_have_value("Be brief.")
    visitor.generate()
    expect(visitor["#token-count"]).to_contain_text(re.compile(r", 1\d protected"))
    for question, refusal in ((" ", "Type a question"), ("x" * 5000, "the limit is 4,096")):
        state, text = visitor.ask(question)
        assert state == "error" and refusal in text
        expect(visitor[BOX]).to_have_value(question)
    for again in ("And then?", "and THEN?"):  # it counts once
        visitor[BOX].fill(again)
        visitor[BOX].press("Enter")
        expect(visitor[BOX]).to_have_value("")
        expect(visitor["#questions [data-outcome]"]).to_have_count(8)
    expect(visitor[BOX]).to_be_focused()
    report = kvdemo.run({**shared, "question": "And then?"}, tiny())
    assert visitor.report()["view"]["follow_ups"][0]["request"] == report.request.to_dict() | {"context": ""}

    names = {}
    exec(visitor.code(2), names)
    assert names["new_tokens"].tolist() == report.lanes[2].token_ids != report.lanes[0].token_ids


def test_a_stopped_question_is_not_counted_and_can_be_asked_again(visitor, gate, folder):
    visitor.load({**GATED, "model": folder(), "max_new_tokens": 10, "expected": "gate"})
    visitor.generate()
    visitor.wait_for_slider_runs()
    gate.set(50)  # the context, a question of five tokens, and five new ones
    visitor["#follow-up-expected textarea"].fill("gate")
    visitor[BOX].fill("Go")
    visitor[BOX].press("Enter")
    expect(visitor["#ask-status"]).to_contain_text("Writing token")
    with visitor.sent("stop"):
        visitor["#stop"].click()
    gate.set("open")
    expect(visitor["#ask-status"]).to_have_text("Stopped, so this question is not counted.")
    expect(visitor["#questions td[colspan]"]).to_have_text("stopped")
    visitor["#ask-again"].click()
    expect(visitor["#count"]).to_contain_text("of 2")
    expect(visitor["#lane-0 [data-step]"]).to_have_count(10)


def test_a_question_that_is_being_answered_follows_the_slider(visitor, gate, folder):
    visitor.load({**GATED, "model": folder(), "max_new_tokens": 10})
    visitor.generate()
    visitor.wait_for_slider_runs()
    gate.set(50)
    visitor[BOX].fill("Go")
    visitor[BOX].press("Enter")
    expect(visitor["#ask-status"]).to_contain_text("Writing token")
    visitor.slide(80)
    expect(visitor["#verdict"]).not_to_contain_text("Let go")
    gate.set("open")
    expect(visitor["#questions"]).to_contain_text("With 80% removed")
    expect(visitor["#questions [data-outcome]"]).to_have_count(6)


def test_a_question_that_is_compressed_with_the_context_is_said_to_be(visitor, page_request):
    visitor.load({**page_request, "question_visible": True})
    visitor.generate()
    expect(visitor["#follow-up-note"]).to_contain_text("each question compresses again")
    assert "the context was compressed again" in visitor.ask("And then?")[1]
    expect(visitor["#count"]).to_contain_text("each had caches of its own")
    visitor.code(1)
    expect(visitor["#code-status"]).to_contain_text("compress never sees a question")


def test_a_link_holds_the_system_prompt_or_says_that_it_does_not(visitor, page_request, visit):
    visitor.load({**page_request, "system": "Be brief."})
    other = visit(visitor.link())
    expect(other["#system textarea"]).to_have_value("Be brief.")
    visitor.unfold("more")
    visitor["#system textarea"].fill(str(7**4000) + str(11**4000) + str(13**3800) + str(17**3400) + str(19**3300))
    other.page.goto(visitor.link())
    expect(other["#status"]).to_contain_text("the system prompt")
    expect(other["#system textarea"]).to_have_value("")


def test_on_zerogpu_the_slider_asks_nothing_until_the_visitor_does(space, visit, reports):
    visitor = visit(space.url, width=320, height=640)
    ask_all(visitor, reports(0.5))
    assert visitor["#kv-page"].evaluate("page => page.scrollWidth") <= 320
    visitor.wait_for_slider_runs()
    before = visitor.tasks_started
    visitor.slide(95)
    expect(visitor["#questions td[colspan]"]).to_have_text(["not answered at this ratio"] * 2)
    visitor["#ask-again"].click()
    assert_counts(visitor, reports(0.95))
    assert visitor.tasks_started == before + 2


def test_a_follow_up_that_becomes_the_forms_question_counts_once(ran):
    ran.ask("And then?")
    ran.ask("Why?")
    ran["#question textarea"].fill("and then")
    ran.generate()
    expect(ran["#questions th[scope=row] button"]).to_have_text(["and then", "Why?"])


def test_follow_ups_outlive_an_edit_of_their_text_but_not_another_text(ran, page_request):
    ran.ask("And then?")
    ran["#context textarea"].fill(f"Now {page_request['context']}".replace("stop", "wait", 1))
    expect(ran["#question-2"]).to_have_text("And then?")
    ran["#context textarea"].fill("The monthly rent is 950 euros.")
    expect(ran["#questions"]).to_be_empty()
    expect(ran["#input-status"]).to_contain_text("Removed the follow-up questions")


def test_the_sweep_opens_in_view_and_its_point_is_shown_with_its_own_question(visitor, page_request):
    visitor.page.set_viewport_size({"width": 1280, "height": 420})
    visitor.load({**page_request, "lanes": [{"strategy": "full"}, {"strategy": "knorm"}], "max_new_tokens": 2})
    visitor.generate()
    visitor.ask("And then?")
    for _ in range(2):  # once while it is closed, and once while it is open above the screen
        visitor["#questions"].scroll_into_view_if_needed()
        visitor["#show-sweep"].evaluate("button => button.click()")
        expect(visitor["#run-sweep"]).to_be_in_viewport(ratio=1)
    assert visitor.study("sweep")[0] == "done"
    expect(visitor["#question-2"]).to_have_attribute("aria-current", "true")
    visitor["#load-point"].click()
    expect(visitor["#question-1"]).to_have_attribute("aria-current", "true")


def test_stopping_a_second_study_shows_its_own_steps(visitor):
    visitor.tab("methods")
    visitor.unfold("deep-thinking")
    visitor["#think-steps"].fill("2")
    assert visitor.study("think")[0] == "done"
    visitor["#think-steps"].fill("50")
    visitor["#run-think"].click()
    steps = "plot.data[0].y.length"
    wait_until(lambda: visitor.plotted("#think-accuracy", steps) > 2)
    visitor["#stop-think"].click()
    if visitor.finish("#think-status")[1] == "Stopped.":  # unless it was quick enough to end first
        expect(visitor["#think-mark"]).to_have_text("This result is incomplete.")
    assert visitor.plotted("#think-accuracy", steps) > 2
