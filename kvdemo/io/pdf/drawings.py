"""The lines and pictures of a PDF page, and the tick boxes that a printed form draws with lines."""

import ctypes
import itertools
from typing import NamedTuple

import pypdfium2 as pdfium
from pypdfium2 import raw

from kvdemo.io.pdf.letters import Box, Letter

_SIDES = (5, 18)  # the least and the greatest side of a tick box, in points
_TICK_SIGNS = frozenset("✓✔✗✘✕✖×xX●■")
_MOST_BOXES = 300  # a page with more small squares is a grid or a chart


class Shape(NamedTuple):
    box: Box
    is_tick_box: bool


def shapes(page: pdfium.PdfPage, kind: int, turns: int) -> list[Shape]:
    """The page's objects of one kind: paths or pictures."""
    found = []
    for drawn in page.get_objects([kind]):
        edges, container = drawn.get_bounds(), drawn.container
        while container:  # a form XObject, which has coordinates of its own
            edges, container = container.get_matrix().on_rect(*edges), container.container
        box = Box(*edges).turned(turns)
        is_small_square = _SIDES[0] <= box.height <= _SIDES[1] and abs(box.right - box.left - box.height) < 1
        found.append(Shape(box, is_small_square and kind == raw.FPDF_PAGEOBJ_PATH and _is_outlined_rectangle(drawn)))
    return found


def _is_outlined_rectangle(path: pdfium.PdfObject) -> bool:
    """One that is filled with a colour is a bullet, or part of a chart's legend."""
    raw.FPDFPath_GetDrawMode(path, filled := ctypes.c_int(), stroked := ctypes.c_int())
    red, green, blue, _ = colour = [ctypes.c_uint() for _ in range(4)]
    raw.FPDFPageObj_GetFillColor(path, *colour)
    if not stroked.value or (filled.value and min(red.value, green.value, blue.value) < 200):
        return False
    corners = []
    for at in range(raw.FPDFPath_CountSegments(path)):
        raw.FPDFPathSegment_GetPoint(
            raw.FPDFPath_GetPathSegment(path, at), x := ctypes.c_float(), y := ctypes.c_float()
        )
        corners.append((round(x.value, 1), round(y.value, 1)))
    return len(set(corners)) == 4 and all(a[0] == b[0] or a[1] == b[1] for a, b in itertools.pairwise(corners))


def take_tick_boxes(paths: list[Shape], letters: list[Letter]) -> list[Letter]:
    """A sign for each small square beside a word. A letter that ticks one is taken out of the text."""
    squares: list[Box] = []
    for path in paths:
        if path.is_tick_box and len(squares) <= _MOST_BOXES and not any(square.holds(path.box) for square in squares):
            squares.append(path.box)
    ticks = []
    for square in squares if len(squares) <= _MOST_BOXES else ():
        side = square.height
        beside = Box(square.left - 3 * side, square.low, square.right + 3 * side, square.top)
        near = [letter for letter in letters if letter.text.strip() and beside.holds(letter.box)]
        within = [letter for letter in near if square.holds(letter.box)]
        if len(near) > len(within) and all(letter.text in _TICK_SIGNS for letter in within):
            strokes = (path.box for path in paths if not path.is_tick_box and square.holds(path.box))
            is_ticked = within or any(
                2 < stroke.height < 2 * side and stroke.right - stroke.left < 2 * side for stroke in strokes
            )
            ticks.append(Letter("☒" if is_ticked else "☐", square))
            for letter in within:
                letter.text = ""
    return ticks
