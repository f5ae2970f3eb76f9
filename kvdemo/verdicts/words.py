"""Text as words that compare equal across case, accents, English endings and ways to write a number."""

import re
import unicodedata
from functools import lru_cache
from typing import NamedTuple

import snowballstemmer

# Thai, Lao, Burmese, Khmer, kana and Han have no spaces, and Korean joins its particles on: each character is a word.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_MARKS = "\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0966-\u0dff"  # letters' marks, which \w leaves out
_NUMBER = r"\d+(?:[.,]\d+)*(?:(?:st|nd|rd|th)\b)?"
_WORD = re.compile(rf"[{_UNSPACED}]|{_NUMBER}|(?:[^\W{_UNSPACED}]|[{_MARKS}])+")
_ONE_UNSPACED = re.compile(f"[{_UNSPACED}]")

_FILLERS = frozenset(
    """a an the this that these those it its he him his she her they them their we us our you your i me my s t
    am is are was were be been being do does did has have had having will would shall should can could may might must
    of in on at to for from by with as into onto about and or but so if then than there here also just very such
    what which who whom whose when where why how both each any some
    answer question according text passage context document article based given provided mentioned stated
    called named known located kept found following other another include includes including
    el la los las un una es de del en y le les une est au du des et der die das den dem ein eine ist und im
    的 是 在 了 は が を に の で す""".split()
)
_SYNONYMS = {"beneath": "under", "underneath": "under", "below": "under", "inside": "in", "within": "in"}
_SMALL = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
    seventeen eighteen nineteen""".split()
_ORDINALS = """first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth fourteenth
    fifteenth sixteenth seventeenth eighteenth nineteenth twentieth""".split()
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety".split()
_SCALES = {"hundred": 100, "thousand": 1000, "million": 10**6, "billion": 10**9}
_NUMBER_WORDS = {
    **{word: value for value, word in enumerate(_SMALL)},
    **{word: value for value, word in enumerate(_ORDINALS, 1)},
    **{word: 10 * value for value, word in enumerate(_TENS, 2)},
    **{word: value for value, word in enumerate("一二三四五六七八九", 1)},
    "once": 1,
    "twice": 2,
}


class Word(NamedTuple):
    key: str  # equal for words that mean the same
    start: int  # characters, half-open
    stop: int
    filler: bool  # says nothing of an answer: "the", "is"

    @property
    def is_number(self) -> bool:
        return self.key[0].isdigit()

    @property
    def is_unspaced(self) -> bool:
        return _ONE_UNSPACED.match(self.key) is not None


def split_words(text: str) -> list[Word]:
    words: list[Word] = []
    for match in _WORD.finditer(text):
        key, filler = _normalise(match.group())
        word = Word(key, match.start(), match.end(), filler)
        if key[0].isdigit() or key in _SCALES:
            word = _join_number(words, word, text)
        words.append(word)
    return words


@lru_cache(maxsize=8192)
def _normalise(spelling: str) -> tuple[str, bool]:
    """A word's key, and whether it is a filler."""
    word = unicodedata.normalize("NFKC", spelling).casefold().strip("_") or spelling
    if word in _NUMBER_WORDS:
        return str(_NUMBER_WORDS[word]), False
    if word in _SCALES:
        return word, False
    if word[0].isdigit():
        return re.sub(r",(?=\d{3}\b)|(?:st|nd|rd|th)$", "", word), False
    word = _SYNONYMS.get(word, word)
    filler = word in _FILLERS
    if not _ONE_UNSPACED.match(word):
        word = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", word)) or word
    if not filler and "_" not in word:  # an identifier is right only as it is spelt
        word = snowballstemmer.stemmer("english").stemWord(word)  # a stemmer has state, so threads cannot share one
    return word, filler


def _join_number(before: list[Word], word: Word, text: str) -> Word:
    """Take the start of a number in several words, such as "two hundred and six", off the end of `before`."""

    def ends_with_whole_number(skipped: int = 0) -> bool:
        if len(before) <= skipped:
            return False
        last, following = before[-1 - skipped], before[-1] if skipped else word
        return last.key.isdecimal() and len(last.key) < 16 and text[last.stop : following.start] in (" ", "-")

    if word.key in _SCALES:
        if not ends_with_whole_number():
            return word
        first = before.pop()
        scaled = int(first.key) % 1000 or int(first.key)  # in "one thousand two hundred", only the two
        word = Word(str(int(first.key) + scaled * (_SCALES[word.key] - 1)), first.start, word.stop, False)
    skipped = 1 if before and before[-1].key == "and" else 0
    if text[word.start].isdigit() or not word.key.isdecimal() or not ends_with_whole_number(skipped):
        return word
    first = before[-1 - skipped]
    fits_its_zeros = first.key.endswith("0" * max(len(word.key), 1 + skipped))
    if text[first.stop - 1].isdigit() or int(first.key) < 20 or not fits_its_zeros:
        return word
    del before[-1 - skipped :]
    return Word(str(int(first.key) + int(word.key)), first.start, word.stop, False)
