"""What a question asks for."""

import re
from dataclasses import dataclass
from typing import Literal

from kvdemo.verdicts.words import split_words

Kind = Literal["open-ended", "yes or no", "other"]  # only the last kind can be answered with words of the text

LONGEST_CLOSING_QUESTION = 500  # characters

_ASKS_TO_WRITE = (
    r"(?:^|[.!?\n]\s*)(?:please |(?:can|could|would) you )*"
    r"(?:write(?! down)|rewrite|continue|compose|draft|describe|explain|discuss|translate|imagine|suggest"
    r"|tell (?:me |us )?a|(?:give|list)\b.*\b(?:tips|ideas|advice))"
)
_ASKS_FOR_A_SUMMARY = (
    r"\bsummari[sz]e|\b(?:give|provide)\b.*\bsummary|happens next|^what(?: is|'s) (?:this|it|the \w+) about"
    r"|\br[ée]sume[rz]?\b (?:le|la|ce|el|est)|\bfasse\b|总结|概括|要約|요약"
)
_KINDS: dict[Kind, str] = {
    "open-ended": f"{_ASKS_TO_WRITE}|{_ASKS_FOR_A_SUMMARY}",
    "yes or no": r"^(?:is|are|was|were|do|does|did|has|have|can|will|should)\b(?! you |.* or )",
}


@dataclass(frozen=True)
class Question:
    text: str
    kind: Kind
    echo: frozenset[str]  # the words that a reply can repeat without knowing anything


def read_question(text: str) -> Question:
    text = text.strip()
    kinds = (kind for kind, pattern in _KINDS.items() if re.search(pattern, text[-1000:], re.IGNORECASE))
    words = [word for word in split_words(text) if not word.filler or word.key == "or"]
    # "Is it red or blue?" is answered with one of its own words.
    choices = {near.key for at, word in enumerate(words) if word.key == "or" for near in words[max(0, at - 1) : at + 2]}
    echo = frozenset(word.key for word in words) - choices
    return Question(text, next(kinds, "other") if text else "open-ended", echo)


def closing_question(context: str) -> str:
    """The question that a text ends with, if it does."""
    last_sentence = re.split(r"[.!?]\s+|[。\n]", context.rstrip()[-LONGEST_CLOSING_QUESTION:])[-1]
    return last_sentence if last_sentence.endswith(("?", "？")) else ""
