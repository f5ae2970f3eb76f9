"""Where the context holds an answer, and how much of that place a lane held."""

import re
from bisect import bisect_left, bisect_right
from itertools import accumulate

from kvdemo.judging.matching import Answer
from kvdemo.judging.records import Place
from kvdemo.judging.words import Word, split_words
from kvdemo.report import LaneReport, Positions, Report

NEARBY_WORDS = 15  # on each side of a place, searched for the question's words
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
        self.keys = {word.key for word in self.words}

    def closing_question(self) -> str:
        """The question that the text ends with, if it does."""
        last_sentence = re.split(r"[.!?]\s+|[。\n]", self.text.rstrip()[-LONGEST_QUESTION:])[-1]
        return last_sentence if last_sentence.endswith(("?", "？")) else ""

    def find(self, answer: Answer, question_keys: frozenset[str]) -> list[Word] | None:
        """The passage with most of the answer's words, and of those the one nearest to the question's words."""
        wanted = set(answer.keys)
        best, best_score = None, (0, 0, 0)
        for at, word in enumerate(self.words):
            if word.key not in wanted:
                continue
            window = self.words[at : at + len(answer.keys) + 2]
            found = list({each.key: each for each in reversed(window) if each.key in wanted}.values())
            found.sort(key=lambda each: each.start)
            nearby = {each.key for each in self.words[max(0, at - NEARBY_WORDS) : at + NEARBY_WORDS]}
            score = (len(found), len(nearby & question_keys), found[0].start - found[-1].stop)
            if score > best_score:
                best, best_score = found, score
        if not best or 2 * len(best) < len(wanted) or not answer.numbers <= {word.key for word in best}:
            return None
        return best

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


def share_held(lane: LaneReport, place: Place) -> float:
    """Some strategies go on evicting, and a lower ratio brings entries back, so both masks count."""
    return min(_share(lane.kept, place), _share(lane.final_kept, place))


def _share(mask: Positions, place: Place) -> float:
    heads = [head for layer in mask for head in layer]
    held = sum(bisect_left(head, place.stop) - bisect_left(head, place.start) for head in heads)
    return held / (len(heads) * (place.stop - place.start))
