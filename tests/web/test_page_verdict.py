"""The answer that the page's verdict goes by: suggested, corrected or absent."""

import re
from dataclasses import replace

import driver
import pytest
from driver import expect
from heatmaps import sentence_of

import kvdemo
from kvdemo.api.reader import READER
from kvdemo.verdicts.tally import tally
from kvdemo.verdicts.words import split_words

LEASE = "Maria Lopez signed the lease on 3 March. The monthly rent is 950 euros. The deposit is 1900 euros."
KEY, SENTENCE = "#answer-key", "#verdict .kv-sentence"
# Where on the screen some words of the text start and end.
ENDS = """(text, words) => {
  const spans = [...text.children];
  const ends = spans.map((_, at) => spans.slice(0, at + 1).reduce((sum, span) => sum + span.textContent.length, 0));
  const start = text.textContent.indexOf(words);
  return [start, start + words.length].map((offset) => {
    const [at, caret] = [ends.findIndex((end) => end > offset), new Range()];
    caret.setStart(spans[at].firstChild, offset - (ends[at - 1] ?? 0));
    const { x, y, height } = caret.getBoundingClientRect();
    return [x, y + height / 2];
  });
}"""


def word_of(text):
    word = next(word for word in split_words(text) if not word.filler)
    return text[word.start : word.stop]


def assert_judged(visitor, report):
    expect(visitor[SENTENCE]).to_have_text(sentence_of(report))
    for at, lane in enumerate(kvdemo.verdict(report).lanes):
        expect(visitor[f"#lane-{at} .kv-gives"]).to_have_count(lane.said.stop - lane.said.start if lane.said else 0)


def marked(visitor):
    return "".join(visitor["#text .kv-place"].all_text_contents()).strip()


def test_typing_an_answer_judges_every_lane_strip_and_count_again_with_no_run(visitor, page_request, tiny):
    asked = kvdemo.Request.from_dict(page_request)
    word = word_of(kvdemo.run(asked, tiny()).lanes[0].text)
    visitor.load(asked.to_dict())
    visitor.generate()
    visitor.wait_for_slider_runs()
    expect(visitor["#verdict"]).to_contain_text("There is no answer to check")
    visitor.ask("And then?")
    expect(visitor["#count"]).to_contain_text("No question can be counted")
    started = visitor.tasks_started

    later = kvdemo.run(asked.replace(question="And then?"), tiny())
    later = replace(later, request=later.request.replace(expected=word_of(later.lanes[0].text)))
    visitor[KEY].fill(later.request.expected)
    assert_judged(visitor, later)
    visitor["#question-1"].click()
    expect(visitor[KEY]).to_have_value("")
    visitor[KEY].fill(word)
    first = kvdemo.run(asked.replace(expected=word), tiny())
    assert_judged(visitor, first)
    count = tally([kvdemo.verdict(first), kvdemo.verdict(later)], [lane.strategy for lane in first.lanes])
    expect(visitor["#count"]).to_have_text(count.text)
    for percent in (10, 90):
        lanes = kvdemo.verdict(kvdemo.run(first.request.at_ratio(percent / 100), tiny())).lanes[1:]
        assert [strip[str(percent)] for strip in visitor.wait_for_slider_runs()] == [lane.outcome for lane in lanes]
    assert visitor.tasks_started == started and visitor.states() == ["real"] * 4
    assert visitor.report()["request"]["expected"] == word

    visitor["#question textarea"].fill("Another?")  # the correction was for the earlier question
    expect(visitor["#expected textarea"]).to_have_value("")


def test_selecting_words_in_the_text_makes_them_the_answer(visitor, page_request, tiny):
    request = {**page_request, "context": LEASE}
    visitor.load(request)
    visitor.generate()
    expect(visitor["#text"]).to_contain_text("1900 euros")
    visitor["#context textarea"].evaluate("box => (box.focus(), box.setSelectionRange(0, 12))")
    visitor["#use-selection"].click()
    expect(visitor[KEY]).to_have_value("Maria Lopez")
    driver.wait_until(lambda: marked(visitor) == "Maria Lopez")
    visitor["#text"].evaluate("text => text.scrollIntoView({block: 'center'})")
    start, end = visitor["#text"].evaluate(ENDS, "900 eur")
    visitor.page.mouse.move(*start)
    visitor.page.mouse.down()
    visitor.page.mouse.move(*end, steps=3)
    visitor.page.mouse.up()
    expect(visitor[KEY]).to_have_value("1900 euros")
    driver.wait_until(lambda: marked(visitor) == "1900 euros")  # both answers get the same verdict
    report = kvdemo.run({**request, "expected": "1900 euros"}, tiny())
    assert_judged(visitor, report)
    expect(visitor[SENTENCE]).to_contain_text("Even the full cache misses the answer")
    assert marked(visitor) == "1900 euros"

    with visitor.page.expect_request(
        lambda sent: re.search('"judge".*"expected":"3 March"', sent.post_data or "")
    ) as sent:
        visitor[KEY].fill("3 March")
    [run, *_] = sent.value.post_data_json["data"]["arguments"]["runs"]
    lanes = kvdemo.verdict(replace(report, request=report.request.replace(expected="3 March"))).lanes
    assert run["place_kept"] == pytest.approx([lane.place_kept for lane in lanes]) and len(set(run["place_kept"])) > 1


def test_the_words_of_the_answer_are_scrolled_into_view(visitor, page_request, tiny):
    request = {**page_request, "lanes": [{"strategy": "full"}, {"strategy": "q8_0"}], "max_new_tokens": 400}
    text = kvdemo.run(request, tiny()).lanes[0].text
    firsts = {word.key: word for word in reversed(split_words(text)) if not word.filler}
    last = max(firsts.values(), key=lambda word: word.start)
    visitor.page.set_viewport_size({"width": 390, "height": 1400})
    visitor.load({**request, "expected": text[last.start : last.stop]})
    visitor.generate()
    visitor["#lane-0"].scroll_into_view_if_needed()
    expect(visitor["#lane-0 .kv-gives"].last).to_be_in_viewport()
    assert visitor["#lane-0 .kv-answer"].evaluate("box => box.scrollTop") > 0


def test_a_space_suggests_an_answer_at_no_quota_and_offers_a_larger_model(folder, visit, tmp_path):
    for name in ("small-1M", "large-2M"):
        (tmp_path / name).symlink_to(folder())
    models = [str(tmp_path / name) for name in ("small-1M", "large-2M")]
    with driver.serve(models, ["--cold"], KVDEMO_READER=READER) as space:
        visitor = visit(space.url)
        lanes = [{"strategy": "full"}, {"strategy": "q8_0"}]
        visitor.load({"context": LEASE, "question": "What is the rent?", "lanes": lanes, "max_new_tokens": 8})
        visitor.generate()
        expect(visitor[KEY]).to_have_value("950 euros")
        expect(visitor["#text .kv-place"].first).to_be_visible()
        assert marked(visitor) == "950 euros"
        expect(visitor["#answer-key-note"]).to_contain_text("suggested")
        saved = visitor.report()
        assert (saved["suggested"], saved["request"]["expected"]) == ("950 euros", None)
        exported = visit(visitor.export(tmp_path))
        expect(exported[KEY]).to_have_value("950 euros")

        visitor[KEY].fill("")
        expect(visitor["#verdict"]).to_contain_text("There is no answer to check")
        visitor["#use-suggestion"].click()
        expect(visitor[SENTENCE]).to_contain_text("Even the full cache misses the answer")
        assert visitor.tasks_started == 1
        visitor["#larger-model"].click()
        expect(visitor["#model"]).to_have_value(re.compile("large-2M$"))
        expect(visitor["#verdict"]).to_have_attribute("data-state", "real")
        expect(visitor[SENTENCE]).to_contain_text("Even the full cache misses the answer")
        expect(visitor["#larger-model"]).to_be_hidden()
        assert visitor.study("sweep")[0] == "done"
        expect(visitor["#sweep"]).to_contain_text("Judged by “950 euros”")
        expect(visitor["#recommendation"]).to_contain_text("Even the full cache misses the answer")
