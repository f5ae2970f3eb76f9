"""Where the context or a reply holds an answer, and how much of that place a lane held."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate

from kvdemo.schema.report import LaneReport, Positions, Report
from kvdemo.schema.spec import first_visible
from kvdemo.verdicts.answers import Answer
from kvdemo.verdicts.records import Place
from kvdemo.verdicts.words import Word, split_words

NEARBY_WORDS = 10  # on each side of a place, searched for the question's words
MOST_WORDS = 40  # in a place, however long the expected answer is
LONGEST_QUOTE = 60  # characters


class TokenText:
    """A text whose words can be mapped to token positions."""

    def __init__(self, pieces: Sequence[str], part: str | None = None) -> None:
        """`pieces` is the text of each token. Only `part` of it is searched, such as a context without its template."""
        self._token_ends = list(accumulate(map(len, pieces)))
        self.text, self._offset = "".join(pieces), 0
        if part is not None and (found := self.text.rfind(part)) >= 0:
            self.text, self._offset = part, found
        self._words = [word for word in split_words(self.text) if not word.filler]

    def locate(self, answers: Sequence[Answer], question_keys: frozenset[str] = frozenset()) -> Place | None:
        """The place of the first answer that the text holds."""
        words = next(filter(None, (self._find(answer, question_keys) for answer in answers)), None)
        if not words:
            return None
        start, stop = words[0].start, words[-1].stop
        return Place(
            start=bisect_right(self._token_ends, self._offset + start),
            stop=bisect_left(self._token_ends, self._offset + stop) + 1,
            text=shorten(self.text[start:stop]),
        )

    def _find(self, answer: Answer, question_keys: frozenset[str]) -> list[Word] | None:
        """The passage with most of the answer's words, and of those the one nearest to the question's words."""
        wanted = set(answer.keys)
        best: list[Word] = []
        best_score = (0, 0, 0)
        for start in (index for index, word in enumerate(self._words) if word.key in wanted):
            window = self._words[start : start + min(len(answer.words), MOST_WORDS) + 2]
            first_of_each = {word.key: word for word in reversed(window) if word.key in wanted}
            found = sorted(first_of_each.values(), key=lambda word: word.start)
            nearby = self._words[max(0, start - NEARBY_WORDS) : start + NEARBY_WORDS + 1]
            nearness = len(question_keys.intersection(word.key for word in nearby))
            if (score := (len(found), nearness, found[0].start - found[-1].stop)) > best_score:
                best, best_score = found, score
        enough = 2 * len(best) > len(wanted) and answer.numbers <= {word.key for word in best}
        return best if enough else None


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
