"""Picking the answer out of one reply, and looking for it in another."""

import re
from dataclasses import dataclass

from kvdemo.judging.question import Question
from kvdemo.judging.records import Outcome
from kvdemo.judging.words import Word, split_words

PHRASE_WORDS = 4  # an answer picked out of a reply has at most this many words that count
_CLAUSE_BREAK = re.compile(r"[,;:!?()\[\]\"“”\n，。；：！？、]|\.(?!\w)")
_SENTENCE_END = re.compile(r"[.!?](?:\s|$)|[。！？]")
_NEGATIONS = frozenset(["not", "no", "never", "cannot"])


@dataclass(frozen=True)
class Reply:
    """What one lane said."""

    text: str  # with the answer prefix, which may end in the middle of a word
    words: list[Word]  # those that the lane wrote or finished itself
    known: frozenset[str]  # the words of the question and the prefix
    ended: bool  # neither the token limit nor Stop cut it off

    def is_new(self, word: Word) -> bool:
        return not word.filler and word.key not in self.known

    @property
    def new_words(self) -> list[Word]:
        return [word for word in self.words if self.is_new(word)]


@dataclass(frozen=True)
class Answer:
    text: str
    keys: list[str]  # the words that a reply must have, in order
    numbers: frozenset[str]  # those of them that are numbers
    unspaced: bool  # its words are single characters, which mean little out of order


def read_reply(text: str, prefix: str, question: Question, ended: bool) -> Reply:
    if question.text.endswith(("?", "？")):
        text = text.replace(question.text, " ")
    words = split_words(prefix + text)
    given = {word.key for word in words if word.stop <= len(prefix)}
    return Reply(prefix + text, [word for word in words if word.stop > len(prefix)], question.echo | given, ended)


def expected_answer(text: str, prefix: str, question: Question) -> Answer | None:
    """What a lane has to add to the prefix. None if the prefix says it all."""
    words = split_words(text)
    if not words:  # only symbols, such as "+"
        return None if text in prefix else Answer(text, [], frozenset(), False)
    given = {word.key for word in split_words(prefix)}
    words = [word for word in words if not word.filler] or words
    words = [word for word in words if word.key not in given]
    words = [word for word in words if word.key not in question.echo] or words
    return _answer(text, words) if words else None


def stated_answer(reply: Reply, question: Question, context_keys: set[str]) -> Answer | None:
    """The first phrase of the kind that was asked for, among those that add something to the question."""

    def fits_question(word: Word) -> bool:
        if question.kind == "name":
            return reply.text[word.start].isupper()
        if question.kind == "yes or no":
            return word.key in ("yes", "no")
        return question.kind == "number" and word.is_number

    phrases = _phrases(reply)
    fitting = [words for phrase in phrases if (words := [word for word in phrase if fits_question(word)])]
    quoted = [phrase for phrase in phrases if any(word.key in context_keys for word in phrase)]
    if not phrases:
        return None
    words = (fitting or quoted or phrases)[0]
    words = words[: PHRASE_WORDS * (2 if words[0].is_unspaced else 1)]
    return _answer(reply.text[words[0].start : words[-1].stop], words)


def _answer(text: str, words: list[Word]) -> Answer:
    numbers = frozenset(word.key for word in words if word.is_number)
    return Answer(text, [word.key for word in words], numbers, any(word.is_unspaced for word in words))


def _phrases(reply: Reply) -> list[list[Word]]:
    """Runs of new words. Punctuation or a word of the question ends one."""
    phrases: list[list[Word]] = [[]]
    position = 0
    for word in reply.words:
        if _CLAUSE_BREAK.search(reply.text, position, word.start) or not (word.filler or reply.is_new(word)):
            phrases.append([])
        if reply.is_new(word):
            phrases[-1].append(word)
        position = word.stop
    return [phrase for phrase in phrases if phrase]


def judge(reply: Reply, answer: Answer) -> Outcome:
    if not answer.keys:
        return "kept" if answer.text in reply.text else "lost"
    said = {word.key for word in reply.words}
    missing = {key for key in answer.keys if key not in said}
    if not missing:
        return "kept"
    if not reply.ended and _was_still_answering(reply, answer):
        return "unsure"
    if missing & answer.numbers or 2 * len(missing) > len(set(answer.keys)):
        return "lost"
    return "unsure"


def _was_still_answering(reply: Reply, answer: Answer) -> bool:
    """Whether a reply that was cut off had said nothing yet, or only the start of the answer."""
    new = reply.new_words
    if _SENTENCE_END.search(reply.text, reply.words[0].start if reply.words else len(reply.text)):
        return False
    return "".join(answer.keys).startswith("".join(word.key for word in new))
