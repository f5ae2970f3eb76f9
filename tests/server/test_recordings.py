"""The recorded examples: they are of today's examples, the engine still gives them, and each teaches its note."""

import functools
import json
from dataclasses import dataclass

import numpy as np
import pytest
from conftest import SMOL, SMOLVLM
from record_examples import MODELS, examples_of

import kvdemo
from kvdemo.server import recordings
from kvdemo.server.tasks.slider_runs import RATIOS
from kvdemo.viz.repeats import with_repeats, without_repeats

EXAMPLES = {recordings.recording_name(one.name, model): one for model in MODELS for one in examples_of(model)}
REPLAYED_TOKENS = 12


@dataclass
class Recorded:
    """One lane at one ratio."""

    start: dict
    tokens: list[dict]
    result: dict
    outcome: str

    @property
    def drift(self):
        return np.mean(self.result["kl"])


@functools.cache
def runs_of(name):
    """By ratio, with the example's own first: each lane by its strategy, as the page is sent it."""
    messages = with_repeats(recordings.messages_json(name))
    runs = [[one for one in messages if one["type"] in ("start", "step", "finished")]]
    runs += [one["messages"] for one in messages if one["type"] == "slider_run"]
    return {
        start["ratio"]: {
            lane["spec"]["strategy"]: Recorded(
                lane,
                [token for step in steps for token in step["tokens"] if token["lane"] == at],
                finished["results"]["lanes"][at],
                finished["verdict"]["lanes"][at]["outcome"],
            )
            for at, lane in enumerate(start["lanes"])
        }
        for start, *steps, finished in runs
    }


def opening_run(name):
    return next(iter(runs_of(name).values()))


def recordings_of(title):
    return pytest.mark.parametrize("name", [name for name, example in EXAMPLES.items() if example.title == title])


def test_there_is_one_text_file_that_a_space_accepts_for_each_example_and_model():
    files = list(recordings.FOLDER.iterdir())
    assert {file.stem for file in files} == set(EXAMPLES)
    assert all(file.stat().st_size < 8e6 and file.read_bytes().isascii() for file in files)


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_recording_is_of_todays_example_at_every_ratio_with_the_heads_that_its_overviews_point_to(name):
    prompt, request = with_repeats(recordings.messages_json(name))[0], EXAMPLES[name].request
    assert kvdemo.Request.from_dict(prompt["request"]) == request, "Run `make examples`."
    assert {ratio: len(lanes) for ratio, lanes in runs_of(name).items()}.items() >= dict.fromkeys(
        RATIOS, len(request.lanes)
    ).items()
    heads = with_repeats(recordings.heads_json(name))
    for ratio in runs_of(name):
        for scores in map(np.array, heads[str(ratio)]["overviews"]):
            assert scores.shape == (len(prompt["layer_heads"]), prompt["layer_heads"][0])
            strongest = np.unravel_index(np.argsort(-scores, None, "stable")[:3], scores.shape)
            assert {f"{layer}.{head}" for layer, head in zip(*strongest, strict=True)} <= set(heads[str(ratio)]["rows"])


@pytest.mark.parametrize("name", [name for name in EXAMPLES if EXAMPLES[name].request.model in (SMOL, SMOLVLM)])
def test_the_engine_still_gives_what_was_recorded(name, smol, smolvlm):
    """On another CPU a near tie may go the other way, so lanes are compared up to the first token that differs."""
    request = EXAMPLES[name].request.replace(max_new_tokens=REPLAYED_TOKENS)
    report = kvdemo.run(request, smolvlm if request.image else smol)
    for lane, recorded in zip(report.lanes, opening_run(name).values(), strict=True):
        then = recorded.result
        alike = [now == before for now, before in zip(lane.token_ids, then["token_ids"], strict=False)]
        count = alike.index(False) + 1 if False in alike else len(alike)
        assert lane.size == pytest.approx(then["size"], abs=0.002), lane
        drift, recorded_drift = np.mean(lane.kl[:count]), np.mean(then["kl"][:count])
        if recorded.start["entry_bits"]:  # rounding turns a CPU's last digits into other codes
            assert drift == pytest.approx(recorded_drift, rel=0.5, abs=0.03), lane
        else:
            assert drift == pytest.approx(recorded_drift, rel=0.05, abs=0.005), lane
            assert np.abs(np.subtract(lane.logprobs[:count], then["logprobs"][:count])).mean() < 0.02, lane


@recordings_of("A buried fact")
def test_each_family_keeps_the_fact_somewhere_and_refitting_gets_furthest(name):
    runs = runs_of(name)
    smallest = {
        strategy: min(lanes[strategy].result["size"] for lanes in runs.values() if lanes[strategy].outcome == "kept")
        for strategy in ("full", "q4_0", "kvzip", "auto")
    }
    assert smallest["auto"] < min(smallest["kvzip"], smallest["q4_0"]) / 2
    assert [lane.outcome for lane in runs[max(RATIOS)].values()] == ["kept", "lost", "kept", "kept"]


@recordings_of("Attention sinks")
def test_without_its_sinks_a_window_strays_far(name):
    window, sinks = (opening_run(name)[strategy] for strategy in ("window", "streaming_llm"))
    factor = 3 if EXAMPLES[name].request.model == SMOL else 2.5
    assert window.drift > factor * sinks.drift and window.result["size"] == sinks.result["size"]


@recordings_of("A long answer on a fixed budget")
def test_two_caches_stay_at_their_budget_and_snapkv_grows_from_there(name):
    held = {strategy: [token["held"] for token in lane.tokens] for strategy, lane in opening_run(name).items()}
    budget = held["streaming_llm"][-1]
    assert {*held["streaming_llm"], *held["h2o"]} <= set(range(int(0.95 * budget), int(1.05 * budget)))
    assert held["snapkv"][0] == pytest.approx(budget, rel=0.25) and held["snapkv"][-1] > 2 * budget


@recordings_of("4 bits against pruning")
def test_at_the_size_of_four_bits_both_pruners_make_an_answer_up(name):
    lanes = list(opening_run(name).values())
    assert [lane.outcome for lane in lanes] == ["kept", "kept", "lost", "lost"]
    assert [lane.result["size"] for lane in lanes[1:]] == pytest.approx([0.28] * 3, abs=0.005)


@recordings_of("A picture")
def test_the_picture_is_64_tokens_of_which_each_cache_keeps_others(name):
    report = recordings.recorded_report(name)
    patches = report.view["picture"]["positions"]
    assert len(patches) == 64 and opening_run(name)["full"].outcome == "kept"
    assert len({report.mask(lane)[..., patches].tobytes() for lane in range(4)}) == 4


def test_a_long_string_is_written_once_and_read_back_everywhere():
    value = {"a": ["x" * 99, {"b": "x" * 99, "c": "short"}, None, 1.5], "d": "y" * 99}
    text = without_repeats(value)
    assert with_repeats(text) == value and json.loads(text)["strings"] == ["x" * 99, "y" * 99]
