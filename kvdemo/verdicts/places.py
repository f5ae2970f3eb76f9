"""Where the context holds an answer, and how much of that place a lane held."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from itertools import accumulate

from kvdemo.schema.report import LaneReport, Positions, Report
from kvdemo.schema.spec import first_visible
from kvdemo.verdicts.answers import Answer
from kvdemo.verdicts.records import Place
from kvdemo.verdicts.replies import SENTENCE_END
from kvdemo.verdicts.words import Word, split_words

NEARBY_WORDS = 10  # on each side of a place, searched for the question's words
ANYWHERE = 0.1  # the relevance of a word that the context holds, though nowhere near the question's
NEARLY = 0.7
MOST_WORDS = 40  # in a place, however long the expected answer is
LONGEST_QUOTE = 60  # characters
LONGEST_QUESTION = 500


class ContextText:
    """The context's own text, without the chat template, mapped to token positions."""

    def __init__(self, report: Report) -> None:
        pieces, request = report.prompt_pieces[: len(report.context_ids)], report.request
        self._token_ends = list(accumulate(map(len, pieces)))
        text, self._offset = "".join(pieces), 0
        if request.context_ids is None and (found := text.rfind(request.context)) >= 0:
            text, self._offset = request.context, found
        self.text = text if pieces else request.context
        self.words = [word for word in split_words(self.text) if not word.filler]
        self._keys = [word.key for word in self.words]
        ends = [end.start() for end in SENTENCE_END.finditer(self.text)]
        self._sentence_of = [bisect_right(ends, word.start) for word in self.words]
        self._indices: dict[str, list[int]] = defaultdict(list)
        for index, key in enumerate(self._keys):
            self._indices[key].append(index)

    def closing_question(self) -> str:
        """The question that the text ends with, if it does."""
        last_sentence = re.split(r"[.!?]\s+|[。\n]", self.text.rstrip()[-LONGEST_QUESTION:])[-1]
        return last_sentence if last_sentence.endswith(("?", "？")) else ""

    def relevance(self, word: Word, question_keys: frozenset[str]) -> float:
        """0 for a word that the context lacks; above 1 for one that it holds amid all of the question's words."""
        nearness = [self._nearness(index, question_keys) for index in self._indices[word.key]]
        return ANYWHERE + max(nearness) if nearness else 0.0

    def find(self, answer: Answer, question_keys: frozenset[str]) -> list[Word] | None:
        """The passage with most of the answer's words, and of those the one nearest to the question's words."""
        wanted = set(answer.keys)
        best: list[Word] = []
        best_score = (0, 0.0, 0)
        for start in sorted(index for key in wanted for index in self._indices[key]):
            window = self.words[start : start + min(len(answer.words), MOST_WORDS) + 2]
            first_of_each = {word.key: word for word in reversed(window) if word.key in wanted}
            found = sorted(first_of_each.values(), key=lambda word: word.start)
            length = found[-1].stop - found[0].start
            if (score := (len(found), self._nearness(start, question_keys), -length)) > best_score:
                best, best_score = found, score
        enough = 2 * len(best) > len(wanted) and answer.numbers <= {word.key for word in best}
        return best if enough else None

    def _nearness(self, index: int, question_keys: frozenset[str]) -> float:
        """The share of the question's words that stand near a word of the context."""
        nearby = self._keys[max(0, index - NEARBY_WORDS) : index + NEARBY_WORDS + 1]
        return len(question_keys.intersection(nearby)) / max(1, len(question_keys))

    def is_about(self, word: Word, question_keys: frozenset[str]) -> bool:
        """Whether a word of the context is in a sentence that matches the question nearly as well as any does."""
        matches: dict[int, float] = defaultdict(float)
        for key in question_keys:
            for sentence in (sentences := {self._sentence_of[index] for index in self._indices[key]}):
                matches[sentence] += 1 / len(sentences) ** 0.5  # a rare word says more
        return matches[self._sentence_of[self.words.index(word)]] >= NEARLY * max(matches.values())

    def place(self, words: list[Word]) -> Place | None:
        if not self._token_ends:  # a report without its prompt's pieces
            return None
        start, stop = words[0].start, words[-1].stop
        return Place(
            start=bisect_right(self._token_ends, self._offset + start),
            stop=bisect_left(self._token_ends, self._offset + stop) + 1,
            text=shorten(self.text[start:stop]),
        )


def shorten(text: str) -> str:
    """On one line, and short enough to quote."""
    text = " ".join(text.split())
    return text if len(text) <= LONGEST_QUOTE else text[: LONGEST_QUOTE - 1].rstrip() + "…"


def share_held(report: Report, lane: LaneReport, place: Place) -> float:
    """Some strategies go on evicting, and a lower ratio brings entries back, so both masks count."""
    context, windows = len(report.context_ids), report.windows or [None] * len(lane.kept)
    end = context + len(report.question_ids) + len(lane.token_ids) - 1
    return min(
        _share(mask, place, [first_visible(window, seen) for window in windows])
        for mask, seen in ((lane.kept, context), (lane.final_kept, end))
    )


def _share(mask: Positions, place: Place, firsts: list[int]) -> float:
    """Of the place's entries that the full cache holds: those from each layer's first visible position on."""
    held = whole = 0
    for heads, first in zip(mask, firsts, strict=True):
        start = min(max(place.start, first), place.stop)
        held += sum(bisect_left(head, place.stop) - bisect_left(head, start) for head in heads)
        whole += len(heads) * (place.stop - start)
    return held / whole if whole else 0.0
