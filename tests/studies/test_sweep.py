"""The sweep: its points are what plain runs give, and its advice is the verdict's."""

import math
from types import SimpleNamespace

import pytest
from oracle import ids

import kvdemo
from kvdemo import Controls, Lane, Request, RequestError
from kvdemo.engine import shared_context
from kvdemo.engine.plan import resolve
from kvdemo.studies.sweep import _advice, run_sweep, sweep_lanes

NOTES = (
    "Notes for whoever looks after the house. The bins go out on Friday. The gate squeaks, so lift it as you push. "
    "The spare key is under the third flowerpot. Water the tomatoes every evening, and leave the cactus alone. "
    "The cat is called Biscuit, and eats at seven. The boiler needs a kick when the wind is from the north."
)


def swept(model, request, **settings):
    *_, result = run_sweep(model, resolve(model, request), Controls(), **settings)
    return result


def test_a_sweep_prefills_once_and_its_points_hold_in_plain_runs(tiny, monkeypatch):
    prefills, prefill = [], shared_context.prefill
    monkeypatch.setattr(shared_context, "prefill", lambda *given, **more: prefills.append(1) or prefill(*given, **more))
    lanes = [Lane("full"), Lane("keydiff"), Lane("h2o"), Lane("kivi")]
    request = Request(context_ids=ids(200), lanes=lanes, max_new_tokens=3, ignore_eos=True)
    result = swept(tiny(), request)
    assert len(prefills) == 1 and len(result.points) == 7 + 7 + 3
    for point in [result.full, *result.points]:
        report = kvdemo.run(request.replace(lanes=[Lane("full"), point.lane]), tiny())
        full, lane = report.lanes
        assert (point.text, point.size, point.held_bytes) == (lane.text, lane.size, lane.held_bytes)
        assert (point.text, point.held_bytes) == (lane.text, lane.held_bytes)
        assert point.outcome == kvdemo.verdict(report).lanes[1].outcome
    assert result.full.perplexity == pytest.approx(math.exp(-sum(full.logprobs) / 3), rel=1e-4)
    assert {point.text == full.text for point in result.points} == {True, False}
    best = result.points[result.best]
    assert best.held_bytes == min(point.held_bytes for point in result.points if point.text == full.text)
    assert result.recommendation.startswith("The text is open-ended")
    assert f"Use {best.lane.label}:" in result.recommendation


def test_only_the_points_that_depart_run_twice(tiny, monkeypatch):
    free, run = [], shared_context.SharedContext.run

    def watched(shared, lanes, **changes):
        free.extend([] if changes["forced_ids"] else lanes)
        return run(shared, lanes, **changes)

    monkeypatch.setattr(shared_context.SharedContext, "run", watched)
    request = Request(context_ids=ids(200), lanes=[Lane("keydiff")], max_new_tokens=6, ignore_eos=True)
    points = swept(tiny(), request, ratios=(0.0, 0.99)).points
    assert [point.outcome == "kept" for point in points] == [True, False]
    assert free == [Lane("full"), points[1].lane]


def test_a_sweep_needs_a_strategy():
    with pytest.raises(RequestError, match="no strategy to sweep"):
        sweep_lanes([Lane("full"), Lane("full")])


def test_the_advice_says_when_the_full_cache_is_wrong(tiny):
    request = Request(context=NOTES, question="Who?", expected="Biscuit", lanes=[Lane("keydiff")], max_new_tokens=30)
    result = swept(tiny(), request.replace(ignore_eos=True), ratios=(0.0, 0.5))
    assert (result.full.outcome, result.best) == ("lost", None)
    assert result.recommendation.startswith("Even the full cache") and "Keep the full" not in result.recommendation


def test_a_real_answer_in_other_words_is_recommended(smol):
    request = Request(context=NOTES, question="What is the cat called?", lanes=[Lane("kvzip")], max_new_tokens=20)
    result = swept(smol, request, ratios=(0.5, 0.7, 0.95), suggested="Biscuit")
    best = result.points[result.best]
    assert [point.outcome == "kept" for point in result.points] == ["Biscuit" in point.text for point in result.points]
    assert best.text != result.answer and result.recommendation.startswith(f"Use {best.lane.label}:")


def test_the_advice_says_when_its_strategy_lost_the_answer_with_more_memory():
    def point(ratio, outcome):
        held = {"size": 1 - ratio, "held_share": 1.05 - ratio, "held_bytes": 105 - round(100 * ratio)}
        return SimpleNamespace(lane=Lane("kvzip", ratio), outcome=outcome, serving=None, **held)

    points = [point(0.5, "kept"), point(0.6, "lost"), point(0.7, "kept")]
    assert _advice(points, 2, None).endswith(
        "That may be luck: with more memory, KVzip at 60% removed does not. "
        "KVzip at 50% removed, at 55% of the memory, keeps the answer at every larger setting too."
    )
    assert "luck" not in _advice(points[::2], 1, None)


def test_many_questions_give_the_means_of_plain_runs(tiny):
    request = Request(context=NOTES, question="Who?", lanes=[Lane("keydiff")], max_new_tokens=3)
    rows = kvdemo.sweep(request, tiny(), ratios=(0.01, 0.9), questions=["Where is the key?", "Who?", "Why?"])
    assert rows.questions == ["Who?", "Where is the key?", "Why?"]
    lanes = [Lane("full"), Lane("keydiff", 0.01), Lane("keydiff", 0.9)]
    reports = [kvdemo.run(request.replace(question=question, lanes=lanes), tiny()) for question in rows.questions]
    for lane, row in enumerate(rows[1:], 1):
        kept = sum(kvdemo.verdict(report).lanes[lane].outcome == "kept" for report in reports)
        assert row["drift"] == pytest.approx(sum(report.lanes[lane].drift for report in reports) / 3, abs=1e-4)
        assert (row["kept"], row["outcome"] == "kept") == (pytest.approx(kept / 3), kept == 3)
    assert rows[2]["outcome"] == "lost"
    with pytest.raises(RequestError, match="one question"):
        kvdemo.sweep(request.replace(expected="Biscuit"), "never loaded", questions=["Why?"])


def test_the_command_takes_many_questions(command):
    flags = "--context", NOTES, "--strategy", "kivi", "--max-new-tokens", 2
    status, out, _ = command("sweep", *flags, "--question", "Who?", "--question", "Why?")
    assert status == 0 and out.startswith("Who?\nWhy?\n") and "of the 2 questions" in out


def test_with_no_question_the_model_makes_some_up(smol):
    rows = kvdemo.sweep(Request(context=NOTES, lanes=[Lane("knorm")], max_new_tokens=6), smol, ratios=(0.01, 0.9))
    assert len(rows.questions) >= 6 and all(question.endswith("?") for question in rows.questions)
    assert any(word in " ".join(rows.questions) for word in ("cat", "key", "gate", "bins"))
    assert [row["outcome"] for row in rows] == ["reference", "kept", "lost"] and rows.best is rows[1]
    assert "made up" in rows.recommendation
