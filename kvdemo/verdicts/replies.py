"""A lane's reply, read for what it adds to the question."""

import re
from dataclasses import dataclass

from kvdemo.verdicts.question import Question
from kvdemo.verdicts.words import Word, split_words

_CLAUSE_BREAK = re.compile(
    r"[,;:.!?()\[\]\"“”\n，。；：！？、]| (?:and (?:is|was|has|had|it)|but|which|who|where|when) "
)
_SENTENCE_END = re.compile(r"(?<!\b[A-Z])(?<!\bDr|\bMr|\bMs|\bSt)[.!?][\"”')*]*(?:\s|$)|[。！？]")
_LIST_NUMBER = re.compile(r"(?<=\n)\d{1,2}\.(?= +\S)|^1\.(?= .*\n+2\.)")


@dataclass(frozen=True)
class Reply:
    text: str  # with the answer prefix, which may end in the middle of a word
    words: list[Word]  # those that the lane wrote or finished itself
    known: frozenset[str]  # the words of the question and the prefix
    ended: bool  # neither the token limit nor Stop cut it off

    def is_new(self, word: Word) -> bool:
        return not word.filler and word.key not in self.known

    def phrases(self) -> list[list[Word]]:
        """Runs of new words. A new clause or a word of the question ends one."""
        phrases: list[list[Word]] = [[]]
        position = 0
        for word in self.words:
            if _CLAUSE_BREAK.search(self.text, position, word.start) or not (word.filler or self.is_new(word)):
                phrases.append([])
            if self.is_new(word):
                phrases[-1].append(word)
            position = word.stop
        return [phrase for phrase in phrases if phrase]

    def end_of_sentence(self, word: Word) -> int | None:
        """Where the sentence with this word ends, if the lane got that far."""
        end = _SENTENCE_END.search(self.text, word.stop)
        return end.start() if end else None


def read_reply(text: str, prefix: str, question: Question, ended: bool) -> Reply:
    if question.text.endswith(("?", "？")):
        text = text.replace(question.text, " ")
    text = prefix + _LIST_NUMBER.sub("-", text)
    words = split_words(text)
    given = {word.key for word in words if word.stop <= len(prefix)}
    return Reply(text, [word for word in words if word.stop > len(prefix)], question.echo | given, ended)
