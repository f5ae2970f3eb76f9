"""Superscripts and struck text, which a PDF shows only by where things are drawn."""

import itertools

from kvdemo.io.pdf.letters import Box, Letter, box_of
from kvdemo.io.scripts import raised

_RAISABLE = frozenset("0123456789-−")
_AFTER_A_SUPERSCRIPT = frozenset(" .,;)")


def mark_superscripts(letters: list[Letter]) -> None:
    """Digits that are smaller than the letter before them, and stand higher. PDFium may give them a line."""
    base: Letter | None = None
    for at, letter in enumerate(letters):
        if base and letter.text in _RAISABLE and _stands_above(letter.box, base.box):
            letter.text = raised(letter.text)
            if letters[at - 1].text == "\n":
                letters[at - 1].text = ""
            following = [later.text for later in letters[at + 1 : at + 3]]
            if len(following) == 2 and following[0] == "\n" and following[1] in _AFTER_A_SUPERSCRIPT:
                letters[at + 1].text = ""
        elif letter.text not in ("\n", ""):
            base = None if letter.text.isspace() else letter


def _stands_above(box: Box, base: Box) -> bool:
    return box.height < 0.85 * base.height and 0.25 * base.height < box.low - base.low < 0.8 * base.height


def mark_struck_text(letters: list[Letter], strokes: list[Box]) -> None:
    """A thin line from the middle of one letter to that of another. It may be a drawing's, so the text stays."""
    rows: dict[int, list[Letter]] = {}  # by each whole height at which a line would strike them
    lines = [stroke for stroke in strokes if stroke.height < 3 < stroke.right - stroke.left]
    for letter in letters if lines else ():
        low, height = letter.box.low, letter.box.height
        if letter.text.strip() and height < 200:
            for y in range(round(low + 0.3 * height), round(low + 0.65 * height) + 1):
                rows.setdefault(y, []).append(letter)
    struck = set()
    for line in lines:
        crossed = [letter for letter in rows.get(round(line.y), ()) if line.left < letter.box.x < line.right]
        if crossed and max((text := box_of(crossed)).left - line.left, line.right - text.right) < 5:
            struck |= set(map(id, crossed))
    seen = (letter for letter in letters if letter.text.strip())
    for is_struck, group in itertools.groupby(seen if struck else (), lambda letter: id(letter) in struck):
        if is_struck:
            stretch = list(group)
            stretch[0].text = f"~~{stretch[0].text}"
            stretch[-1].text += "~~"
