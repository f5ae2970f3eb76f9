"""The words that a reply must have to give an answer."""

from dataclasses import dataclass

from kvdemo.verdicts.question import Question
from kvdemo.verdicts.words import Word, split_words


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
