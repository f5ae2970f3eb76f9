"""Intervals, paired tests, and the verdict that rests on them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvdemo.eval import statistics
from kvdemo.eval.advice import advice


def test_copies_of_a_question_add_no_certainty():
    values = np.random.default_rng(0).random(12).tolist()
    copied, contexts = np.repeat(values, 30).tolist(), np.repeat(range(12), 30).tolist()
    assert statistics.mean_interval(copied, contexts) == pytest.approx(statistics.mean_interval(values, range(12)))
    assert statistics.paired(copied, [0.4] * 360, contexts) == pytest.approx(
        statistics.paired(values, [0.4] * 12, range(12))
    )


def test_intervals_cover_and_tests_hold_their_level_when_contexts_differ():
    draw, contexts = np.random.default_rng(1), np.repeat(range(30), 8).tolist()
    trials = [
        statistics.paired(draw.normal(size=30).repeat(8) + draw.normal(size=240), [0] * 240, contexts)
        for _ in range(100)
    ]
    assert 87 <= sum(trial["low"] < 0 < trial["high"] for trial in trials) < 100
    assert 0 < sum(trial["p"] < 0.05 for trial in trials) <= 11


def test_p_is_exact_for_a_few_contexts():
    assert statistics.paired([1] * 6 + [0], [0] * 7, range(7))["p"] == 2 / 2**6
    assert statistics.paired([1, 1], [0, 0], [5, 5]) == {"difference": 1, "low": None, "high": None, "p": 1}


@given(st.lists(st.lists(st.sampled_from([-1, 0, 0, 1, 1, 1]), min_size=1, max_size=3), min_size=1, max_size=16))
def test_an_interval_excludes_zero_just_when_its_test_rejects(changes):
    contexts = [number for number, of_context in enumerate(changes) for _ in of_context]
    found = statistics.paired(
        [change for of_context in changes for change in of_context], [0] * len(contexts), contexts
    )
    assert (found["low"] is not None and not found["low"] <= 0 <= found["high"]) == (found["p"] <= 0.05)


def test_a_share_s_interval_is_never_narrower_than_wilson_s():
    assert statistics.share_interval([1] * 8, [0, 0, 1, 1, 2, 2, 3, 3]) == pytest.approx((0.6756, 1), abs=1e-4)
    low, high = statistics.share_interval([1] * 40 + [0] * 40, np.repeat(range(4), 20).tolist())
    assert low < 0.393 - 0.1 and high > 0.607 + 0.1  # Wilson's, for 40 of 80


def results(*lanes, contexts=20):
    rows = [
        {
            "lane": at,
            "name": name,
            "size": size / 2,
            "held_share": size,
            "score": score,
            "drift": at / 10,
            "change": score - lanes[0][2],
            "change_p": 0.5,
        }
        for at, (name, size, score) in enumerate(lanes)
    ]
    summary = [row | {"change_low": row["change"] - 0.05, "change_high": row["change"] + 0.05} for row in rows]
    return {"summary": summary, "only_right": False, "contexts": contexts}


def test_the_verdict_names_the_smallest_lane_within_the_tolerance():
    found = results(
        ("full", 1, 0.8), ("A", 0.5, 0.8), ("B", 0.25, 0.73), ("C", 0.249, 0.72), ("D", 0.1, 0.5), ("E", 0.05, 0.4)
    )
    verdict = advice(found, 0.1)
    assert (verdict["lane"], verdict["smaller"]) == (2, 4)
    assert verdict["text"].startswith(
        "Use B. It saves 75% of the cache's memory, and scores 73.0 against the full cache's 80.0 (-7.0 points"
    )
    assert "cannot rule out" in verdict["text"] and "cannot rule out" not in advice(found, 0.6)["text"]
    assert [advice(found, tolerance)[key] for tolerance in (0, 0.25) for key in ("lane", "smaller")] == [1, 2, 2, 5]


@pytest.mark.parametrize(
    ("lanes", "opening"),
    [
        ([("full", 1, 0.8), ("A", 0.5, 0.2)], "Keep the full cache"),
        ([("full", 1, 0), ("A", 0.5, 0)], "There is no verdict. The full cache itself scores 0"),
        ([("full", 1, 0.8), ("A", 1, 0.9)], "There is no verdict. No lane is smaller"),
    ],
)
def test_the_verdict_recommends_nothing_without_grounds(lanes, opening):
    verdict = advice(results(*lanes), 0.1)
    assert verdict["lane"] is None and verdict["text"].startswith(opening)


def test_lanes_of_about_one_size_are_told_apart_by_drift_and_not_by_luck():
    found = results(("full", 1, 0.8), ("Auto", 0.27, 0.75), ("KVzip", 0.26, 0.85))
    assert advice(found, 0.1)["lane"] == 1
