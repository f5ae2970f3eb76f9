"""Prompts, sampling, live control and the reuse of a context."""

import oracle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle import ids

import kvdemo
from kvdemo.engine.decode import Run
from kvdemo.engine.plan import resolve
from kvdemo.engine.scheduler import stream_run
from kvdemo.models.text_stream import label, pieces

BASE = {"context_ids": ids(100), "question_ids": ids(4, 1), "max_new_tokens": 16, "ignore_eos": True}


def texts(model, **request):
    report = kvdemo.run({**request, "max_new_tokens": 1}, model)
    return tuple(model.tokenizer.decode(part, special=True) for part in (report.context_ids, report.question_ids))


@pytest.mark.parametrize(
    ("family", "fields", "expected"),
    [
        ("llama", {"question": "Q?", "answer_prefix": "A"}, ("<s><|user|>Text", "\nQ?</s><|bot|>A")),
        ("llama", {"question": "\nQ?"}, ("<s><|user|>Text", "\nQ?</s><|bot|>")),
        ("llama", {"question": "Q?", "question_visible": True}, ("<s><|user|>Text\nQ?", "</s><|bot|>")),
        ("llama", {}, ("<s><|user|>Text", "</s><|bot|>")),
        ("gpt2", {}, ("Tex", "t")),
        ("gpt2", {"question": "Q?", "question_visible": True}, ("Text\nQ", "?")),
    ],
)
def test_what_is_pruned_and_what_follows(family, fields, expected, tiny):
    assert texts(tiny(family), context="Text", **fields) == expected


def test_text_that_spells_a_special_token_stays_text(tiny):
    report = kvdemo.run({"context": "a</s>b", "question": "<|bot|>", "max_new_tokens": 1}, tiny())
    assert [token for token in report.context_ids + report.question_ids if token < 5] == [0, 3, 1, 4]


def test_without_a_question_the_first_token_already_feels_the_pruning(tiny):
    lanes = [{"strategy": "window", "ratio": 0.8}]
    report = kvdemo.run({"context_ids": ids(50), "lanes": lanes, "max_new_tokens": 1}, tiny())
    assert report.question_ids == ids(50)[-1:] and report.lanes[0].kl[0] > 0.01


@pytest.mark.parametrize(("n", "new", "total"), [(1500, 1, 1501), (1000, 100, 1100)])
def test_too_many_tokens(n, new, total, tiny):
    with pytest.raises(kvdemo.RequestError, match=f"make {total}, .* is 1024"):
        kvdemo.stream({"context_ids": ids(n), "max_new_tokens": new}, tiny("gpt2"))


@pytest.mark.parametrize(("name", "n", "limit"), [("deep_thinking", 513, "512"), ("kvzip", 1000, "928")])
def test_a_context_too_long_to_read_twice(name, n, limit, tiny):
    with pytest.raises(kvdemo.RequestError, match=limit):
        kvdemo.stream({"context_ids": ids(n + 1), "lanes": [{"strategy": name}], "max_new_tokens": 1}, tiny("gpt2"))


def test_a_replay_is_cut_to_fit_learned_positions(tiny):
    request = {"context_ids": ids(700), "lanes": [{"strategy": "kvzip", "ratio": 0.5}], "max_new_tokens": 1}
    kept = oracle.as_mask(kvdemo.run(request, tiny("gpt2")).lanes[0].kept, 699)
    assert all(part.any() for part in kept.chunk(6, -1))


def test_ids_outside_the_vocabulary(tiny):
    with pytest.raises(kvdemo.RequestError, match="id 999 in the forced_ids"):
        kvdemo.run({**BASE, "forced_ids": [999]}, tiny())


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "top_p": 0.9, "seed": 3}])
def test_the_token_limit_does_not_change_the_tokens(sampling, tiny):
    short, long = (kvdemo.run({**BASE, **sampling, "max_new_tokens": count}, tiny()) for count in (16, 200))
    assert [lane.token_ids for lane in short.lanes] == [lane.token_ids[:16] for lane in long.lanes]


def test_lanes_share_their_random_draws(tiny):
    request = {**BASE, "temperature": 1.5, "lanes": [{"strategy": "full"}, {"strategy": "h2o", "ratio": 0}]}
    first, second = (kvdemo.run({**request, "seed": seed}, tiny()).lanes for seed in (1, 2))
    assert first[0].token_ids == first[1].token_ids != second[0].token_ids
    greedy = kvdemo.run(BASE, tiny()).lanes[0].token_ids
    assert kvdemo.run({**request, "top_p": 0}, tiny()).lanes[0].token_ids == greedy


@pytest.mark.parametrize("drift", [True, False])
def test_first_divergence(drift, tiny):
    lanes = [{"strategy": "full"}, *({"strategy": "h2o", "ratio": ratio} for ratio in (0, 0.1, 0.2, 0.9))]
    full, *others = kvdemo.run({**BASE, "lanes": lanes, "drift": drift}, tiny()).lanes
    for lane in others:
        assert lane.first_divergence == next((i for i in range(16) if lane.token_ids[i] != full.token_ids[i]), None)
        assert (lane.kl is not None) == drift
    assert len({lane.first_divergence for lane in others}) > 2


def test_lanes_end_on_their_own_and_do_not_disturb_the_others(tiny, monkeypatch):
    lanes = [{"strategy": name, "ratio": 0.6} for name in ("window", "full", "h2o", "knorm", "random")]
    endless = kvdemo.run({**BASE, "lanes": lanes}, tiny()).lanes
    eos = frozenset([endless[0].token_ids[2], endless[1].token_ids[6]])
    monkeypatch.setattr(tiny(), "eos", eos)
    ended = kvdemo.run({**BASE, "lanes": lanes, "ignore_eos": False}, tiny()).lanes
    assert {lane.finish for lane in ended} == {"eos", "length"}
    for lane, whole in zip(ended, endless, strict=True):
        count = next((i + 1 for i, token in enumerate(whole.token_ids) if token in eos), 16)
        assert lane.token_ids == whole.token_ids[:count]
        assert lane.kl == pytest.approx(whole.kl[:count], abs=1e-4)
        assert max(head[-1] for layer in lane.final_kept for head in layer) == 104 + count - 2


def test_a_question_longer_than_one_pass(tiny, folder):
    lanes = [{"strategy": "full"}, {"strategy": "knorm", "ratio": 0.5}]
    report = kvdemo.run({**BASE, "question_ids": ids(300, 1), "lanes": lanes}, tiny())
    for lane in report.lanes:
        expected, _ = oracle.masked_run(
            oracle.stock(folder()), oracle.fed(report, lane), oracle.pruned_once(report, lane)
        )
        assert lane.logprobs == pytest.approx(oracle.chosen(expected, lane), abs=1e-4)


def test_a_live_ratio_applies_to_the_next_token_and_replays(tiny):
    lanes = [{"strategy": "h2o"}, {"strategy": "h2o", "ratio": 0.5, "pinned": True}, {"strategy": "h2o", "budget": 50}]
    controls, moves = kvdemo.Controls(), {3: 0.9, 8: 0.1}
    for event in kvdemo.stream({**BASE, "lanes": lanes}, tiny(), controls):
        if isinstance(event, kvdemo.Step) and event.index in moves:
            controls.ratio = moves[event.index]
    live = event.report
    assert [(change.step, change.ratio) for change in live.request.ratio_changes] == [(4, 0.9), (9, 0.1)]
    assert [len(lane.final_kept[0][0]) for lane in live.lanes] == [107, 59, 50]
    assert kvdemo.run(live.to_dict(), tiny()).lanes == live.lanes


def test_stop_ends_at_once_and_keeps_the_text(tiny):
    controls = kvdemo.Controls()
    for event in kvdemo.stream(BASE, tiny(), controls):
        if isinstance(event, kvdemo.Step) and event.index == 4:
            controls.stop()
    assert {(lane.finish, len(lane.token_ids)) for lane in event.report.lanes} == {("stopped", 5)}


def test_stop_during_the_prefill(tiny):
    controls = kvdemo.Controls()
    events = kvdemo.stream(BASE, tiny(), controls)
    next(events)
    controls.stop()
    with pytest.raises(kvdemo.KVDemoError, match="Stopped"):
        next(events)


def test_a_kept_context_serves_another_ratio_with_no_prefill(tiny):
    def start(context=None, **changes):
        run = Run(tiny(), resolve(tiny(), kvdemo.Request.from_dict(BASE | changes)), start=context)
        return run, list(stream_run(run))

    first, _ = start(lanes=[{"strategy": "h2o", "ratio": 0.9}])
    lanes = [{"strategy": "h2o", "ratio": 0.2}]
    _, events = start(first.context, lanes=lanes)
    assert not any(isinstance(event, kvdemo.Progress) for event in events)
    assert events[-1].report.lanes == start(lanes=lanes)[1][-1].report.lanes
    for change in ({"lanes": lanes, "context_ids": ids(100, 5)}, {"lanes": [{"strategy": "tova"}]}):
        assert not start(first.context, **change)[1][-1].report.timing["prefill_reused"]


@pytest.mark.parametrize(("room", "shape"), [(10**6, (3, 2, 119)), (30_000, (3, 1, 119)), (100, None)])
def test_attention_detail_fits_its_budget(room, shape, tiny):
    assert getattr(oracle.traced(tiny(), BASE, detail_bytes=room)[2][1][0].detail, "shape", None) == shape


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\ufffd")) | st.just("🦜 你好 안녕 مرحبا"))
def test_a_stream_never_shows_half_a_character(tiny, text):
    tokenizer = tiny().tokenizer
    assert "".join(pieces(tokenizer, tokenizer.encode(text, literal=True))) == text


def test_real_byte_tokens_stream_whole_and_get_labels(smol):
    text = "go 🦜 你好 안녕하세요 مرحبا <b>x</b>"
    tokens = smol.tokenizer.encode(text)
    assert "".join(pieces(smol.tokenizer, tokens)) == text
    labels = [label(smol.tokenizer, token) for token in tokens]
    assert any(name.startswith("‹bytes ") for name in labels) and "\ufffd" not in "".join(labels)
