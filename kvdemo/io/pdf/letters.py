"""A PDF page's letters, each with its place."""

import ctypes
import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import pypdfium2 as pdfium
from pypdfium2 import raw

from kvdemo.io.symbols import as_drawn

UNNAMED = "\ufffd"
_PRIVATE = re.compile("[\uf020-\uf0ff]")  # a symbol font's own codes


class Box(NamedTuple):
    left: float
    low: float
    right: float
    top: float

    @property
    def height(self) -> float:
        return self.top - self.low

    @property
    def x(self) -> float:
        return (self.left + self.right) / 2

    @property
    def y(self) -> float:
        return (self.low + self.top) / 2

    def turned(self, quarters: int) -> "Box":
        """The box once its page has made so many quarter turns anticlockwise."""
        return Box(-self.top, self.left, -self.low, self.right).turned(quarters - 1) if quarters else self

    def holds(self, other: "Box") -> bool:
        """Whether the other's middle is within it."""
        return self.left <= other.x <= self.right and self.low <= other.y <= self.top


@dataclass(slots=True)
class Letter:
    text: str  # one character at first. It may gain marks, or be merged into a neighbour and become empty.
    box: Box  # as high as its line, whatever its own shape


def box_of(letters: list[Letter]) -> Box:
    lefts, lows, rights, tops = zip(*(letter.box for letter in letters), strict=True)
    return Box(min(lefts), min(lows), max(rights), max(tops))


def turns_to_upright(layer: pdfium.PdfTextPage) -> int:
    """The quarter turns that bring most of a page's text upright."""
    count = layer.count_chars()
    angles = (raw.FPDFText_GetCharAngle(layer, at) for at in range(0, count, 1 + count // 100))
    turns = Counter(round(2 * angle / math.pi) % 4 for angle in angles)
    return max(turns, key=turns.__getitem__, default=0)


def read_letters(layer: pdfium.PdfTextPage, turns: int) -> list[Letter]:
    """In the order of reading, with spaces and a newline after each line."""
    letters, handle, edges = [], layer.raw, raw.FS_RECTF()
    for at in range(layer.count_chars()):
        text = UNNAMED if raw.FPDFText_HasUnicodeMapError(handle, at) == 1 else chr(raw.FPDFText_GetUnicode(handle, at))
        if _PRIVATE.match(text):
            raw.FPDFText_GetFontInfo(handle, at, font := ctypes.create_string_buffer(128), len(font), None)
            text = as_drawn(text, font.value.decode("latin-1")).replace("\uf0b7", "•")  # a bullet in any font
        raw.FPDFText_GetLooseCharBox(handle, at, edges)
        box = Box(edges.left, edges.bottom, edges.right, edges.top).turned(turns)
        if text == "\2":  # PDFium's mark for a hyphen that ends a line
            letters += [Letter("-", box), Letter("\n", box)]
        elif text != "\r":
            letters.append(Letter(text, box))
    return letters


def words_of(letters: list[Letter]) -> list[slice]:
    """Where each word lies among the letters."""
    blanks = "".join("x" if letter.text.strip() else " " if letter.text else "-" for letter in letters)
    return [slice(*word.span()) for word in re.finditer("x(-*x)*", blanks)]
