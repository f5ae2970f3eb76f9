"""The verdict, on reports written out by hand, on released ones, and on a real model's."""

import json
import re
from dataclasses import replace

import pytest
from conftest import DATA, ROOT
from hypothesis import given, settings
from hypothesis import strategies as st

import kvdemo
from kvdemo import Lane, Report, Request, validation
from kvdemo.schema.report import LaneReport
from kvdemo.verdicts.headline import headline
from kvdemo.verdicts.tally import tally
from kvdemo.verdicts.words import split_words

OPENING = "<system> You are a helpful assistant named Ada. <user> "
NOTES = (
    "The bins go out on Friday. The gate is blue, and the shed is red. The spare key is under the third flowerpot. "
    "The code for the shed is 5831. The orchard has 21 trees, and 1,200 apples fell. Nora Quill planted it in 1998. "
    "Call load_rates to read the prices."
)
WHERE = "Where is the spare key?"
RIGHT = "The spare key is under the third flowerpot."
WRONG = "The spare key is in the kitchen."
FOUND = {"suggested": "under the third flowerpot"}
MOVED = [{"step": 3, "ratio": 0.1}]


def lane(text, strategy="snapkv", ratio=0.75, options=None, **result):
    return Lane(strategy, ratio, options=options or {}), {"text": text, "size": 1 - ratio, **result}


def full(text=RIGHT, **result):
    return lane(text, "full", 0, **result)


def report(*lanes, context=NOTES, question=WHERE, suggested=None, **request):
    """A token is a word, or a character of a script without spaces. `heads` of ten hold the context."""
    pieces = re.findall(r"\s*(?:[a-zA-Z0-9_]+|\S)|\s+", OPENING + context)

    def mask(heads):
        return [[list(range(len(pieces))) if head < heads else [0] for head in range(10)]]

    def result(spec, text, heads=10, final_heads=None, finish="eos", **rest):
        kept, final_kept = mask(heads), mask(heads if final_heads is None else final_heads)
        rest.setdefault("held_bytes", rest["size"] and round(1000 * rest["size"]))
        fixed = {
            "achieved_ratio": 0,
            "token_ids": [1] * 8,
            "logprobs": [0.0] * 8,
            "cache_bytes": 1,
            "ratio": spec.ratio,
            "pieces": re.findall(r"\s*\S+|\s+", text),
        }
        return LaneReport(
            strategy=spec.strategy, text=text, kept=kept, final_kept=final_kept, finish=finish, **fixed, **rest
        )

    return Report(
        request=Request(context=context, question=question, lanes=[spec for spec, _ in lanes], **request),
        context_ids=[1] * len(pieces),
        question_ids=[1],
        prompt_pieces=[*pieces, question],
        timing={},
        suggested=suggested,
        lanes=[result(spec, **given) for spec, given in lanes],
    )


def verdict(*lanes, **request):
    return kvdemo.verdict(report(*lanes, **request))


def outcomes(judged):
    return [each.outcome for each in judged.lanes]


def test_a_reply_of_nothing_but_punctuation_is_lost_even_where_it_is_cut_off():
    babbling, echoing = lane(' """"""""', finish="length"), lane("The spare key is", finish="length")
    assert outcomes(verdict(full(), babbling, echoing, expected="flowerpot")) == ["kept", "lost", "unsure"]


def test_a_full_cache_that_recites_the_text_does_not_decide_what_the_answer_is():
    lease = "Maria Lopez signed the lease on 3 March. The monthly rent is 950 euros. The deposit is 1900 euros."
    lanes = full(lease), lane("The rent is 950 euros."), lane("Maria Lopez signed the lease on 3 March.", "tova")
    asked = {"context": lease, "question": "What is the rent?"}
    judged = verdict(*lanes, suggested="950 euros", **asked)
    assert (judged.basis, judged.answers, outcomes(judged)) == ("suggested", ["950 euros"], ["kept", "kept", "lost"])
    assert [each.said and (each.said.start, each.said.stop) for each in judged.lanes] == [(12, 14), (3, 5), None]
    assert outcomes(verdict(*lanes, **asked)) == ["reference", "unsure", "unsure"]
    corrected = verdict(*lanes, suggested="950 euros", expected="3 March", **asked)
    assert (corrected.basis, outcomes(corrected)) == ("expected", ["kept", "lost", "kept"])


def test_it_says_who_kept_the_answer_and_what_the_others_dropped():
    run = report(full(), lane("Under the third flowerpot!", "kvzip"), lane(WRONG, heads=0), **FOUND)
    judged = kvdemo.verdict(run)
    assert judged.text == (
        "KVzip keeps the answer in a quarter of the memory. SnapKV loses it: it dropped “under the third flowerpot”. "
        "No answer was given, so “under the third flowerpot” was found in the text and taken for it."
    )
    assert (judged.basis, judged.caveat, judged.best) == ("suggested", None, 1)
    assert outcomes(judged) == ["kept", "kept", "lost"]
    assert [each.place_kept for each in judged.lanes] == [1, 1, 0]
    assert "".join(run.prompt_pieces[judged.place.start : judged.place.stop]) == " under the third flowerpot"


@pytest.mark.parametrize(
    ("question", "reference", "expected", "reply", "outcome"),
    [
        (WHERE, RIGHT, "under the third flowerpot", "You will find it under the 3rd flowerpot, I think.", "kept"),
        (WHERE, RIGHT, "under the third flowerpot", "The spare key is under the second flowerpot.", "lost"),
        (WHERE, RIGHT, "under the third flowerpot", "The spare key is under the mat.", "lost"),
        (WHERE, RIGHT, "under the third flowerpot", "The key is not under the third flowerpot.", "unsure"),
        (WHERE, RIGHT, "under the third flowerpot", "Where is the spare key? Where is the spare key?", "lost"),
        (WHERE, RIGHT, "under the third flowerpot", "", "lost"),
        ("What is the code?", "Based on the text, the code is 5831.", "5831", "5831", "kept"),
        ("What is the code?", "The code is 5831.", "5831", "The code is 58310.", "lost"),
        ("How many trees?", "The big orchard has 21 trees.", "21", "There are twenty-one.", "kept"),
        ("How many trees?", "The big orchard has 21 trees.", "21", "The big orchard has twenty trees.", "lost"),
        ("How many fell?", "1,200 fell.", "1200", "One thousand two hundred.", "kept"),
        ("Who planted it?", "It was planted by Nora Quill.", "Nora Quill", "NORA QUILL did.", "kept"),
        ("Who planted it?", "It was planted by Nora Quill.", "Nora Quill", "Nora Smith did.", "lost"),
        ("Who planted it?", "Nora Quill, in 1998.", "Nora Quill", "Nora Quill.", "kept"),
        ("What colour is the gate?", "It is blue, and the shed is red.", "blue", "It is blue.", "kept"),
        ("Is the gate red or blue?", "The gate is blue.", "blue", "Blue.", "kept"),
        ("Is the gate red or blue?", "The gate is blue.", "blue", "Is the gate red or blue? Red.", "lost"),
        ("Is the gate blue?", "Yes, it is painted so.", "yes", "Yes.", "kept"),
        ("Is the gate blue?", "Yes, it is painted so.", "yes", "No, it is painted so.", "lost"),
        ("Which function reads prices?", "load_rates(path)", "load_rates", "x = load_rates('a.csv')", "kept"),
        ("Which function reads prices?", "load_rates(path)", "load_rates", "load_rate(path)", "lost"),
    ],
)
def test_it_judges_the_answer_not_the_wording(question, reference, expected, reply, outcome):
    lanes = full(reference), lane(reply)
    assert outcomes(verdict(*lanes, question=question, suggested=expected)) == ["kept", outcome]
    assert outcomes(verdict(*lanes, question=question, expected=expected)) == ["kept", outcome]


@pytest.mark.parametrize(
    ("context", "question", "right", "paraphrase", "wrong", "place"),
    [
        ("门是蓝色的。钥匙在第三个花盆下。", "钥匙在哪里？", "钥匙在第三个花盆下。",
         "第三个花盆下面", "钥匙在第二个花盆下。", "第三个花盆下"),
        ("Ключ лежит у Марии.", "У кого лежит ключ?", "Ключ лежит у Марии.", "У МАРИИ", "Ключ лежит у Ивана.", "Марии"),
        ("La clé est au café.", "Où est la clé ?", "La clé est au café.", "Au cafe.", "La clé est au parc.", "café"),
        ("चाबी मेज़ पर है।", "चाबी कहाँ पर है?", "चाबी मेज़ पर है।", "मेज़ पर।", "चाबी माली पर है।", "मेज़"),
    ],
)  # fmt: skip
def test_other_scripts(context, question, right, paraphrase, wrong, place):
    judged = verdict(full(right), lane(paraphrase), lane(wrong), context=context, question=question, expected=place)
    assert (outcomes(judged), judged.caveat, judged.place.text) == (["kept", "kept", "lost"], None, place)


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("three hundred and eight", ["308"]),
        ("2 million", ["2000000"]),
        ("twenty-first", ["21"]),
        ("five eight", ["5", "8"]),
        ("twenty and one", ["20", "and", "1"]),
        ("1990 one", ["1990", "1"]),
        ("31.5kg, 1,000", ["31.5", "kg", "1000"]),
    ],
)
def test_numbers_in_words(text, keys):
    assert [word.key for word in split_words(text)] == keys


def test_a_reply_that_was_cut_off_is_lost_only_if_it_had_gone_wrong():
    replies = ["The code for the shed is", "The code is 58", "The code is 77", "It is a shed. The code is", "5831 and"]
    judged = verdict(*(lane(text, finish="length") for text in replies), question="The shed's code?", expected="5831")
    assert outcomes(judged) == ["unsure", "unsure", "lost", "lost", "kept"]
    assert "the verdict is unsure about SnapKV (lane 1) and SnapKV (lane 2)" in judged.text


def test_the_answer_prefix_earns_a_lane_nothing():
    lanes, question = (full("31."), lane("32."), lane(" 31.")), "What is the code?"
    assert outcomes(verdict(*lanes, question=question, answer_prefix="It is 58", expected="5831"))[:2] == [
        "kept",
        "lost",
    ]
    judged = verdict(*lanes, question=question, answer_prefix="It is 5831, or", expected="5831")
    assert (judged.caveat, judged.best, set(outcomes(judged))) == ("answer in prefix", None, {"unsure"})
    lanes = full(" flowerpot."), lane(" bin.")
    judged = verdict(*lanes, answer_prefix="It is under the third", expected="under the third flowerpot")
    assert outcomes(judged) == ["kept", "lost"]


def test_characters_far_apart_do_not_spell_the_answer():
    assert outcomes(verdict(lane("在北京。"), lane("北方有个南京。"), expected="北京")) == ["kept", "unsure"]


def test_any_expected_answer_will_do():
    judged = verdict(lane("In 1998."), lane("By Quill."), lane("Never."), question="?", expected=["1998", "Quill"])
    assert (judged.basis, outcomes(judged)) == ("expected", ["kept", "kept", "lost"])


@pytest.mark.parametrize(
    ("masks", "ending"),
    [
        ({"heads": 1}, ": it dropped “under"),
        ({"heads": 10, "final_heads": 0}, ": it dropped “under"),
        ({"heads": 3}, ": it dropped most of “under"),
        ({"heads": 7}, ", though it held at least half of “under"),
        ({"heads": 10}, ", though it held “under"),
    ],
)
def test_dropped_is_said_only_where_the_masks_show_it(masks, ending):
    text = verdict(full(), lane(WRONG, **masks), expected="under the third flowerpot").text
    assert text == f"SnapKV loses the answer{ending} the third flowerpot”."


def test_a_quantised_lane_is_not_said_to_have_dropped_anything():
    text = verdict(full(), lane(WRONG, "kivi"), lane(WRONG, heads=0), expected="under the third flowerpot").text
    assert text == "KIVI and SnapKV lose the answer: SnapKV dropped “under the third flowerpot”."


@pytest.mark.parametrize(
    ("sizes", "best", "ending"),
    [
        ((0.5, 0.28, 0.9), 2, "; KVzip is the smallest, at 28% of the memory."),
        ((0.251, 0.25, 0.5), 2, "; SnapKV and KVzip are the smallest, at a quarter of the memory."),
        ((0.5, 0.5, 0.5), 1, ", each in half the memory."),
        ((1.0, 1.0, 1.2), 1, ", but save no memory."),
    ],
)
def test_the_smallest_and_ties(sizes, best, ending):
    lanes = [lane(RIGHT, name, size=size) for name, size in zip(["snapkv", "kvzip", "tova"], sizes, strict=True)]
    judged = verdict(full(), *lanes, lane(WRONG, "h2o", size=0.01), **FOUND)
    assert judged.best == best and judged.text.startswith(f"SnapKV, KVzip and TOVA keep the answer{ending} H2O loses")


def test_a_mixed_pair_of_llama_cpps_types_needs_its_own_build():
    mixed = lane(RIGHT, "q8_0", 0, {"values": "q4_0"})
    assert "-DGGML_CUDA_FA_QUANTS=all" in verdict(full(), mixed).lanes[1].serving.text


def test_smallest_means_all_that_a_lane_holds():
    lanes = full(held_bytes=7_000_000), lane(RIGHT, "auto", size=1 / 16, held_bytes=3_040_000)
    judged = verdict(*lanes, lane(RIGHT, "q4_0", size=0.28, held_bytes=2_030_000), **FOUND)
    assert judged.best == 2 and "q4_0 is the smallest, at 29% of the memory" in judged.text
    alone = lane(RIGHT, held_bytes=300, full_held_bytes=900)
    assert "in a third of the memory" in verdict(alone, expected="flowerpot").text


@pytest.mark.parametrize(
    ("expected", "reply", "outcome"),
    [
        *((word, f"On {word}s.", "kept") for word in ("Monday", "railing", "holiday")),
        ("stop", "It stopped.", "kept"),
        ("Mary", "Mars.", "lost"),
        ("win", "Wine.", "lost"),
    ],
)
def test_english_endings(expected, reply, outcome):
    assert outcomes(verdict(lane(reply), expected=expected)) == [outcome]


def test_lanes_of_one_strategy_are_told_apart():
    lanes = [lane("", ratio=0.5), lane("", ratio=0.9), lane("", "kivi", options={"bits": 2}), lane("", "kivi")]
    names = ["SnapKV at 50% removed", "SnapKV at 90% removed", "KIVI (bits=2)", "KIVI"]
    assert [each.name for each in verdict(*lanes).lanes] == names


def test_the_place_is_the_one_that_the_question_is_about():
    context = "Friday is market day. " + "Nothing much happens here. " * 9 + "The bins go out on Friday."
    run = report(full("On Friday."), context=context, question="When do the bins go out?", expected="Friday")
    assert kvdemo.verdict(run).place.stop == len(run.context_ids) - 1


@pytest.mark.parametrize(
    ("lanes", "request_fields", "caveat", "said", "expected_outcomes"),
    [
        ([full(WRONG), lane(WRONG, heads=0)], {"expected": "flowerpot"}, "full cache wrong", "Even the", "lost lost"),
        ([full(WRONG), lane(RIGHT)], FOUND, "full cache wrong", "try a larger model", "lost kept"),
        ([full(WRONG), lane(WRONG)], {}, "no answer", "SnapKV matches the full cache", "reference kept"),
        ([full(), lane(WRONG, kl=[0.5])], {}, "no answer", "something else, with a drift of 0.50", "reference unsure"),
        ([full(), lane(RIGHT)], {"forced_ids": [1]}, "forced", "were forced", "unsure unsure"),
        ([full(), lane(WRONG, finish="stopped")], FOUND, "stopped", "was stopped", "kept unsure"),
        ([full("The", finish="stopped"), lane("The", finish="stopped")], {}, "stopped", "stopped", "reference unsure"),
        ([full(), lane(WRONG)], {"temperature": 1, **FOUND}, "sampled", "another seed", "kept lost"),
        ([lane(RIGHT), lane(WRONG)], {}, "no reference", "add the full cache", "unsure unsure"),
        ([lane(RIGHT, kl=[0.1], first_divergence=0)], {}, "no reference", "add the full cache", "unsure"),
        ([lane(WRONG, kl=[0.9], first_divergence=4), lane(RIGHT, kl=[0.1])], {}, "no answer", "matches", "unsure kept"),
        ([full(), lane(RIGHT)], {"ratio_changes": MOVED, **FOUND}, "ratio moved", "ratio moved", "kept kept"),
        ([full(), lane(RIGHT)], {"ratio_changes": [{"step": 8, "ratio": 0.1}], **FOUND}, None, "keeps", "kept kept"),
        ([full("Quill.")], {"expected": "Nora Quill"}, "full cache unsure", "It is unclear", "unsure"),
        ([full()], {"expected": "flowerpot"}, None, "gives the expected answer", "kept"),
        ([full()], FOUND, None, "gives the suggested answer", "kept"),
        ([full(WRONG), lane(WRONG)], {"ratio_changes": MOVED}, "no answer", "ratio moved", "reference kept"),
        ([full()], {}, "no answer", "No compressed lane", "reference"),
    ],
)  # fmt: skip
def test_caveats(lanes, request_fields, caveat, said, expected_outcomes):
    judged = verdict(*lanes, **request_fields)
    assert (judged.caveat, outcomes(judged)) == (caveat, expected_outcomes.split())
    assert said in judged.text and "dropped" not in judged.text


@pytest.mark.parametrize("question", ["", "Summarise the notes.", "Please write a poem.", "What happens next?"])
def test_open_ended_text_is_ranked_by_drift_and_never_lost(question):
    lanes = full("A tale."), lane("A yarn.", "tova", kl=[0.9]), lane("A saga.", kl=[0.1])
    judged = verdict(*lanes, question=question)
    assert (judged.caveat, judged.place, outcomes(judged)) == ("open-ended", None, ["reference", "unsure", "unsure"])
    assert judged.text.endswith("The lanes drift from the full cache by 0.10 (SnapKV) to 0.90 (TOVA).")
    assert "KVzip matches the full cache word" in verdict(*lanes, lane("A tale.", "kvzip"), question=question).text


def test_a_question_about_writing_or_at_the_end_of_the_context_has_an_answer():
    assert verdict(full("Nora Quill."), question="Who wrote the summary of the story?").caveat == "no answer"
    assert verdict(full(), context=f"{NOTES} {WHERE}", question="").caveat == "no answer"


def check_promises(run):
    judged = kvdemo.verdict(run)
    assert json.loads(json.dumps(validation.plain(judged), allow_nan=False))["text"].endswith(".")
    assert len({each.name for each in judged.lanes}) == len(run.lanes) and len(judged.text) < 500
    assert re.findall("“(.*)”", judged.text) in ([], [judged.place and judged.place.text])
    if judged.place:
        assert 0 <= judged.place.start < judged.place.stop <= len(run.context_ids)
    if "dropped" in judged.text:
        assert any(each.outcome == "lost" and each.place_kept < 0.5 for each in judged.lanes)
    if judged.best is not None:
        assert judged.lanes[judged.best].outcome == "kept" and run.lanes[judged.best].strategy != "full"


WORDS = [
    "key",
    " ",
    " ",
    "the",
    "or",
    "not",
    "Nora",
    "9" * 5000,
    "1,2",
    "twenty",
    "hundred",
    "and",
    "one",
    "三",
    "?",
    ". ",
]
WORDS += ["\n", "_", "½", "²", "\u0301", "ß", "٣", "+", "“", "how many", "who"]
TEXTS = st.lists(st.sampled_from(WORDS), max_size=10).map("".join) | st.text(st.characters(codec="utf-8"), max_size=8)
LANES = st.builds(
    lane,
    TEXTS,
    st.sampled_from(["full", "snapkv", "kivi"]),
    size=st.none() | st.floats(0, 1.5),
    heads=st.integers(0, 10),
    finish=st.sampled_from(["eos", "length", "stopped"]),
    kl=st.none() | st.just([0.1]) | st.just([0.2]),
)


@settings(max_examples=150)
@given(st.lists(LANES, min_size=1, max_size=6), TEXTS, TEXTS, TEXTS, st.none() | TEXTS.filter(str.strip), st.booleans())
def test_any_report_gets_a_verdict(lanes, context, question, prefix, expected, has_pieces):
    context = f"{context} {lanes[0][1]['text']}."
    run = report(*lanes, context=context, question=question, answer_prefix=prefix, expected=expected)
    check_promises(run if has_pieces else replace(run, prompt_pieces=[]))


@pytest.mark.parametrize(
    "name", ["released/report.json", "released/page-report.json", "report-format-1.json", "report-format-1-page.json"]
)
def test_released_reports_get_a_verdict(name):
    check_promises(Report.load(DATA / name))


def test_a_real_run(smol):
    request = {"context": (ROOT / "examples/lighthouse.txt").read_text(), "max_new_tokens": 32}
    request["lanes"] = [{"strategy": "full"}, {"strategy": "kvzip"}, {"strategy": "streaming_llm", "ratio": 0.75}]
    asked = {"question": "What is the code for the boathouse lock?", "expected": "5831"}
    judged = kvdemo.verdict(kvdemo.run(request | asked, smol))
    assert [lane.outcome for lane in judged.lanes] == ["kept", "kept", "lost"] and "dropped “5831”" in judged.text


CODE = "What is the code for the shed?"
BINS = "When do the bins go out?"
STRATEGIES = ["full", "kvzip", "snapkv", "h2o"]


def asked(question, *texts, **request):
    """A verdict on the replies of the full cache and of three lanes, of which H2O is the smallest."""
    lanes = map(lane, texts[1:], STRATEGIES[1:], (0.5, 0.75, 0.9))
    return kvdemo.verdict(report(full(texts[0]), *lanes, question=question, **request))


def test_the_count_shows_a_lane_that_was_lucky_once():
    verdicts = [
        asked(WHERE, RIGHT, RIGHT, RIGHT, RIGHT, **FOUND),
        asked(CODE, "It is 5831.", "5831", "5831", "It is 1234.", suggested="5831"),
        asked(BINS, "On Friday.", "Friday.", "On Monday.", "On Sunday.", expected="Friday"),
    ]
    count = tally(verdicts, STRATEGIES)
    assert count.text == (
        "KVzip keeps 3 of 3 answers in half the memory. SnapKV keeps 2 of 3, losing question 3. "
        "H2O keeps 1 of 3, losing questions 2 and 3."
    )
    assert [lane.text for lane in count.lanes] == ["kept 3 of 3", "kept 3 of 3", "kept 2 of 3", "kept 1 of 3"]
    assert (verdicts[0].best, count.best, count.lanes[3].lost) == (3, 1, [2, 3])
    assert tally(verdicts[::-1], STRATEGIES).best == 1  # the last answer does not decide


def test_the_count_leaves_out_what_says_nothing_about_compression_and_says_so():
    good = asked(WHERE, RIGHT, WRONG, WRONG, "The spare key is not under the third flowerpot.", **FOUND)
    stopped = kvdemo.verdict(report(full(), *(lane("The", name, finish="stopped") for name in STRATEGIES[1:])))
    wrong = asked(CODE, "1234", "5831", "1234", "1234", expected="5831")
    count = tally([good, wrong, None, stopped, asked("Write a poem.", "Roses", "Red", "Are", "Blue")], STRATEGIES)
    assert count.text == (
        "No compressed lane keeps every answer. KVzip and SnapKV keep 0 of 1, losing question 1. "
        "H2O keeps 0 of 1; the verdict is unsure about question 1. "
        "Question 2 is not counted: even the full cache misses the answer. "
        "Question 3 is not answered at this setting. Question 4 is not counted: the run was stopped. "
        "Question 5 is not counted: there is no answer to check."
    )
    assert count.best is None and [reason is None for reason in count.not_counted] == [True] + [False] * 4
    nothing = tally([wrong, wrong], STRATEGIES)
    assert nothing.text.startswith("No question can be counted") and nothing.best is None
    assert tally([good, good], STRATEGIES, question_visible=True).text.endswith("each had caches of its own.")
    with pytest.raises(kvdemo.RequestError, match="the same lanes"):
        tally([good, kvdemo.verdict(report(full()))], STRATEGIES)


@pytest.mark.parametrize(
    ("answers", "start"),
    [
        ((RIGHT, WRONG), "Only SnapKV keeps the answer"),
        ((RIGHT, RIGHT), "SnapKV and Key norm keep the answer"),
        ((WRONG, WRONG), "No lane keeps the answer"),
    ],
)
def test_the_headline_is_one_sentence_that_names_who_kept_the_answer(answers, start):
    run = report(full(), lane(answers[0]), lane(answers[1], "knorm"), **FOUND)
    sentence, note = headline(run, kvdemo.verdict(run), ["Full cache", "SnapKV", "Key norm"])
    assert sentence.startswith(start) and ". " not in sentence and not note


def test_the_headline_says_first_that_the_full_cache_misses_the_answer():
    run = report(full(WRONG, finish="length"), lane(RIGHT), lane(WRONG, "knorm", heads=0), **FOUND)
    sentence, note = headline(run, kvdemo.verdict(run), ["Full cache", "SnapKV", "Key norm"])
    assert sentence == "Even the full cache misses the answer, though SnapKV gives it." and "more new tokens" in note


def test_with_no_answer_the_headline_tells_only_of_matches_and_drift():
    run = report(full(), lane(RIGHT), lane(WRONG, "knorm", kl=[0.2]), lane("Pot.", "tova", kl=[1.5]))
    sentence, note = headline(run, kvdemo.verdict(run), ["Full cache", "SnapKV", "Key norm", "TOVA"])
    assert sentence == "Only SnapKV matches the full cache word for word, in a quarter of the memory."
    assert note.startswith("The others drift from the full cache by 0.20 (Key norm) to 1.50 (TOVA).")
