"""Each benchmark's published metric, for one reply. A test holds them to their scorers."""

import difflib
import logging
import re
import string
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from kvdemo.eval.datasets.case import ABSTENTION, AGREEMENT, PERPLEXITY, Case
from kvdemo.verdicts.matcher import gives_answer

Compare = Callable[[str, str], float]  # a reply, and one accepted answer


_ASCII_MARKS = dict.fromkeys(map(ord, string.punctuation))
# What LongBench also drops from Chinese: most full-width and CJK punctuation. Its list lacks the opening 《.
_CJK_RANGES = (
    *((0xFF01, 0xFF0D), (0xFF0F, 0xFF0F), (0xFF1A, 0xFF20), (0xFF3B, 0xFF40), (0xFF5B, 0xFF64), (0xFE4F, 0xFE4F)),
    *((0x3001, 0x3003), (0x300B, 0x3011), (0x3014, 0x301F), (0x3030, 0x3030), (0x303E, 0x303F)),
    *((0x2013, 0x2014), (0x2018, 0x2019), (0x201B, 0x201F), (0x2026, 0x2027)),
)
_LETTERS = (r"\(([A-D])\)", "([A-D])")
_CJK_MARKS = _ASCII_MARKS | {code: None for first, last in _CJK_RANGES for code in range(first, last + 1)}


def _english_words(text: str) -> list[str]:
    return re.sub(r"\b(an?|the)\b", " ", text.lower().translate(_ASCII_MARKS)).split()


def _segmented(text: str) -> list[str]:
    import jieba

    jieba.setLogLevel(logging.WARNING)
    return jieba.lcut(text)


def _chinese_words(text: str) -> list[str]:
    return list(filter(None, ("".join(word.lower().translate(_CJK_MARKS).split()) for word in _segmented(text))))


def _overlap(reply: list[str], answer: list[str]) -> float:
    return 2 * (Counter(reply) & Counter(answer)).total() / max(1, len(reply) + len(answer))


def _f1(reply: str, answer: str) -> float:
    """An empty answer is SQuAD 2.0's mark of a question that has none."""
    return _overlap(_english_words(reply), _english_words(answer)) if answer else _exact_match(reply, answer)


def _exact_match(reply: str, answer: str) -> float:
    words = _english_words(reply)
    return float(words == _english_words(answer) or (not answer and words[:1] == [ABSTENTION]))


def _choice(reply: str, answer: str) -> float:
    """LongBench v2 looks for a letter in brackets first."""
    found = (re.search(f"The correct answer is {letter}", reply.replace("*", "")) for letter in _LETTERS)
    return float(next((match[1] for match in found if match), None) == answer)


def _rouge_l(reply: str, answer: str) -> float:
    from rouge import Rouge

    try:
        return Rouge(["rouge-l"]).get_scores(reply, answer)[0]["rouge-l"]["f"]
    except (ValueError, RecursionError):  # an empty text, or a very long sentence; LongBench gives 0 for both
        return 0.0


def _number(reply: str, answer: str) -> float:
    """The share of the reply's numbers that are the answer's."""
    given, wanted = re.findall(r"\d+", reply), re.findall(r"\d+", answer)
    return given.count(wanted[0]) / len(given) if given and wanted else 0.0


def _code_similarity(reply: str, answer: str) -> float:
    """Of the reply's first line that is neither a comment nor a fence, to a whole percent."""
    line = next((line for line in reply.lstrip("\n").split("\n") if not re.search("[`#]|//", line)), "")
    return round(100 * difflib.SequenceMatcher(None, line, answer).ratio()) / 100


def _class(reply: str, answer: str, classes: tuple[str, ...]) -> float:
    """One over the classes that the reply names, if the answer is among them.

    A class that is a part of the answer's name does not count, except that LongBench overlooks the next after each.
    """
    named, overlooked = [], False
    for name in (name for name in classes if name in reply):
        overlooked = not overlooked and name in answer and name != answer
        named += [] if overlooked else [name]
    return 1 / len(named) if answer in named else 0.0


def _strings_found(reply: str, case: Case) -> list[bool]:
    text = re.sub(r"[\x00-\x1f]", "", reply).strip().lower()
    return [answer.lower() in text for answer in case.answers]


def _first_line(reply: str) -> str:
    return reply.lstrip("\n").partition("\n")[0]


def _best(compare: Compare, read: Callable[[str], str] = str) -> Callable[[str, Case], float]:
    return lambda reply, case: max(float(compare(read(reply), answer)) for answer in case.answers)


def _contains(reply: str, case: Case) -> float:
    return max(
        float(gives_answer(reply, answer, case.question, case.answer_prefix)) if answer else _exact_match(reply, answer)
        for answer in case.answers
    )


class Metric(NamedTuple):
    title: str
    score: Callable[[str, Case], float]  # from 0 to 1


METRICS = {
    "contains": Metric("Answers found", _contains),
    "f1": Metric("F1", _best(_f1)),
    "exact_match": Metric("Exact match", _best(_exact_match)),
    "f1_zh": Metric("F1", _best(lambda reply, answer: _overlap(_chinese_words(reply), _chinese_words(answer)))),
    "rouge_l": Metric("ROUGE-L", _best(_rouge_l)),
    "rouge_l_zh": Metric("ROUGE-L", _best(lambda *texts: _rouge_l(*(" ".join(_segmented(text)) for text in texts)))),
    "choice": Metric("Accuracy", _best(_choice)),
    "number": Metric("Accuracy", _best(_number)),
    "code_similarity": Metric("Edit similarity", _best(_code_similarity)),
    "first_line_f1": Metric("F1", _best(_f1, _first_line)),
    "first_line_rouge_l": Metric("ROUGE-L", _best(_rouge_l, _first_line)),
    "first_line_class": Metric(
        "Accuracy", lambda reply, case: max(_class(_first_line(reply), one, case.classes) for one in case.answers)
    ),
    "any_string": Metric("String match", lambda reply, case: float(any(_strings_found(reply, case)))),
    "all_strings": Metric("String match", lambda reply, case: sum(_strings_found(reply, case)) / len(case.answers)),
}
# By these, a right reply in a whole sentence falls short of the top score.
_BY_OVERLAP = ("f1", "exact_match", "f1_zh", "rouge_l", "rouge_l_zh", "first_line_f1", "first_line_rouge_l")


def title(case: Case) -> str:
    return {AGREEMENT: "Agreement", PERPLEXITY: "1 / perplexity"}.get(case.metric) or METRICS[case.metric].title


def score(reply: str, case: Case) -> float:
    return METRICS[case.metric].score(reply, case)


def is_correct(reply: str, case: Case) -> bool:
    return (METRICS["contains"].score(reply, case) if case.metric in _BY_OVERLAP else score(reply, case)) == 1
