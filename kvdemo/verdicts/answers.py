"""The words that make up an answer: an expected one, or the one in the full cache's reply."""

from collections.abc import Callable
from dataclasses import dataclass

from kvdemo.verdicts.question import Question
from kvdemo.verdicts.replies import Reply
from kvdemo.verdicts.words import Word, split_words

PHRASE_WORDS = 4  # an answer picked out of a reply has at most this many words that count
LATER_PHRASE = 0.8  # each phrase of a reply is this much less likely to be the answer than the one before
_DAYS = frozenset("monday tuesday wednesday thursday friday saturday sunday".split())  # capitals, but no names


@dataclass(frozen=True)
class Answer:
    text: str
    words: list[Word]  # those that a reply must have

    @property
    def keys(self) -> list[str]:
        return [word.key for word in self.words]

    @property
    def numbers(self) -> set[str]:
        return {word.key for word in self.words if word.is_number}


def expected_answer(text: str, prefix: str, question: Question) -> Answer | None:
    """What a lane has to add to the prefix. None if the prefix says it all."""
    words = split_words(text)
    if not words:  # only symbols, such as "+"
        return None if text in prefix else Answer(text, [])
    given = {word.key for word in split_words(prefix)}
    words = [word for word in words if not word.filler] or words
    words = [word for word in words if word.key not in given]
    words = [word for word in words if word.key not in question.echo] or words
    return Answer(text, words) if words else None


def stated_answer(reply: Reply, question: Question, relevance: Callable[[Word], float]) -> Answer | None:
    """The phrase that most likely answers the question, from the first sentence that says anything new.

    It is of the kind that was asked for, comes early, and has words of high `relevance`.
    """
    if not (phrases := reply.phrases()):
        return None
    end = reply.end_of_sentence(phrases[0][0]) or len(reply.text)
    phrases = [phrase for phrase in phrases if phrase[0].start < end]
    fitting = [[word for word in phrase if _fits(word, reply, question)] for phrase in phrases]
    if question.kind == "yes or no" and not any(fitting):
        return None
    phrases = [phrase for phrase in fitting if phrase] or phrases
    candidates = [_opening(_borne_out(phrase, reply, relevance)) for phrase in phrases]
    scores = [LATER_PHRASE**order * sum(map(relevance, words)) / len(words) for order, words in enumerate(candidates)]
    words = candidates[scores.index(max(scores))]
    return Answer(reply.text[words[0].start : words[-1].stop], words)


def _fits(word: Word, reply: Reply, question: Question) -> bool:
    if question.kind == "name":
        return reply.text[word.start].isupper() and word.key not in _DAYS
    if question.kind == "yes or no":
        return word.key in ("yes", "no")
    return question.kind == "number" and word.is_number


def _borne_out(phrase: list[Word], reply: Reply, relevance: Callable[[Word], float]) -> list[Word]:
    """Without the reply's own padding, such as "indeed". A number or a name that the context lacks is no padding."""
    solid = [word for word in phrase if relevance(word) or word.is_number or not reply.text[word.start].islower()]
    return solid if 2 * len(solid) >= len(phrase) and not phrase[0].is_unspaced else phrase


def _opening(phrase: list[Word]) -> list[Word]:
    """Where each character is a word, it takes about two to say as much."""
    return phrase[: PHRASE_WORDS * (2 if phrase[0].is_unspaced else 1)]
