"""Letters that a PDF draws in pieces, or in another order than they are read."""

import itertools
import unicodedata

from kvdemo.io.pdf.letters import UNNAMED, Letter, box_of

# The accents that stand alone, and their combining forms.
_ACCENTS = {sign: unicodedata.normalize("NFKD", sign)[-1] for sign in "´˜¯˘˙¨˚˝¸˛"}
_ACCENTS |= {"`": "\u0300", "ˆ": "\u0302", "^": "\u0302", "~": "\u0303", "ˇ": "\u030c"}
_SLASH = "\u0338"
_MIRRORED = str.maketrans("()[]", ")(][")


def join_overlaid_signs(letters: list[Letter]) -> None:
    """TeX draws ü as ¨ over u, and ≠ as a slash over =. Its slash has no name."""
    for at, sign in enumerate(letters):
        if not (mark := _SLASH if sign.text in (UNNAMED, _SLASH) else _ACCENTS.get(sign.text)):
            continue
        for base in letters[at + 1 : at + 2] + letters[max(0, at - 1) : at]:
            joined = unicodedata.normalize("NFC", base.text.replace("ı", "i") + mark)
            takes_it = len(joined) == 1 if mark == _SLASH else base.text.isalpha() and base.text not in _ACCENTS
            reach = 0.5 * base.box.height
            if (
                base.text
                and takes_it
                and base.box.left < sign.box.x < base.box.right
                and abs(sign.box.y - base.box.y) < reach
            ):
                base.text, sign.text = joined, ""
                break


def order_right_to_left(letters: list[Letter]) -> None:
    """PDFium gives some Arabic and Hebrew words backwards, so their letters are put in order by where they stand.

    The letters of a ligature share one box. Brackets come as they are drawn, which is mirrored.
    """
    if all(letter.text < "\u0590" for letter in letters):
        return
    at = 0
    for is_turned, group in itertools.groupby(list(letters), _runs_right_to_left):
        word = list(group)
        if is_turned and box_of(word).height < 2 * max(letter.box.height for letter in word):
            if word[0].box.right >= word[-1].box.right:  # PDFium has turned it, and the letters of each ligature too
                word.reverse()
            letters[at : at + len(word)] = sorted(word, key=lambda letter: -round(letter.box.right, 1))
        at += len(word)
    for _, group in itertools.groupby(letters, lambda letter: letter.text == "\n"):
        line = list(group)
        brackets = [letter for letter in line if letter.text in ("(", ")", "[", "]")]
        shape = "".join(bracket.text for bracket in brackets)
        if any(map(_runs_right_to_left, line)) and shape[:1] in (")", "]") and shape[-1:] in ("(", "["):
            for bracket in brackets:
                bracket.text = bracket.text.translate(_MIRRORED)


def _runs_right_to_left(letter: Letter) -> bool:
    return (
        len(letter.text) == 1
        and letter.text >= "\u0590"
        and unicodedata.bidirectional(letter.text) in ("R", "AL", "NSM")
    )
