"""What was typed or ticked on a PDF page. A file keeps that apart from the page, so each is put beside its label."""

import ctypes
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import pypdfium2 as pdfium
from pypdfium2 import raw

from kvdemo.io.pdf.letters import Box, Letter, box_of, words_of

_TICKS = ("☐", "☒")
_UNSEEN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW


class Annotations(NamedTuple):
    entries: list[Letter]  # each holds a whole value
    strokes: list[Box]  # the lines through text that a reader struck out
    comments: int


def take_annotations(page: pdfium.PdfPage) -> Annotations:
    """Those that are read here leave the page. The others, such as stamps, stay for their text to be read."""
    entries, strokes, comments = [], [], 0
    for at in reversed(range(raw.FPDFPage_GetAnnotCount(page))):
        annotation = raw.FPDFPage_GetAnnot(page, at)
        kind, text = raw.FPDFAnnot_GetSubtype(annotation), None
        contents = _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents").strip()
        if raw.FPDFAnnot_GetFlags(annotation) & _UNSEEN:
            text = ""
        elif kind == raw.FPDF_ANNOT_WIDGET:
            text = _value(page.formenv, annotation)
        elif kind == raw.FPDF_ANNOT_FREETEXT:
            text = contents or None
        elif kind == raw.FPDF_ANNOT_STRIKEOUT:
            strokes += _strokes(annotation)
        elif contents and kind not in (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP, raw.FPDF_ANNOT_STAMP):
            comments += 1
        if text:
            raw.FPDFAnnot_GetRect(annotation, edges := raw.FS_RECTF())
            (left, right), (low, top) = sorted((edges.left, edges.right)), sorted((edges.bottom, edges.top))
            entries.append(Letter("\n".join(text.splitlines()), Box(left, low, right, top)))
        raw.FPDFPage_CloseAnnot(annotation)
        if text is not None:
            raw.FPDFPage_RemoveAnnot(page, at)
    return Annotations(entries, strokes, comments)


def _value(form: Any, widget: Any) -> str | None:
    """None for a field that only its own drawing can tell, such as a signature."""
    match raw.FPDFAnnot_GetFormFieldType(form, widget):
        case raw.FPDF_FORMFIELD_CHECKBOX | raw.FPDF_FORMFIELD_RADIOBUTTON:
            return _TICKS[bool(raw.FPDFAnnot_IsChecked(form, widget))]
        case raw.FPDF_FORMFIELD_TEXTFIELD if (
            raw.FPDFAnnot_GetFormFieldFlags(form, widget) & raw.FPDF_FORMFLAG_TEXT_PASSWORD
        ):
            return ""
        case raw.FPDF_FORMFIELD_TEXTFIELD | raw.FPDF_FORMFIELD_COMBOBOX | raw.FPDF_FORMFIELD_LISTBOX:
            options = range(raw.FPDFAnnot_GetOptionCount(form, widget))  # a choice's value may be a code for its label
            chosen = [at for at in options if raw.FPDFAnnot_IsOptionSelected(form, widget, at)]
            labels = ", ".join(_string(raw.FPDFAnnot_GetOptionLabel, form, widget, at) for at in chosen)
            return (labels or _string(raw.FPDFAnnot_GetFormFieldValue, form, widget)).strip() or None
    return None


def _string(getter: Callable[..., int], *arguments: Any) -> str:
    size = getter(*arguments, None, 0)
    getter(*arguments, ctypes.cast(buffer := ctypes.create_string_buffer(size), ctypes.POINTER(ctypes.c_ushort)), size)
    return buffer.raw[:-2].decode("utf-16-le", "replace")


def _strokes(annotation: Any) -> list[Box]:
    strokes = []
    for at in range(raw.FPDFAnnot_CountAttachmentPoints(annotation)):
        raw.FPDFAnnot_GetAttachmentPoints(annotation, at, corners := raw.FS_QUADPOINTSF())
        xs, y = (
            (corners.x1, corners.x2, corners.x3, corners.x4),
            (corners.y1 + corners.y2 + corners.y3 + corners.y4) / 4,
        )
        strokes.append(Box(min(xs), y, max(xs), y))
    return strokes


def with_entries(letters: list[Letter], entries: list[Letter]) -> list[Letter]:
    """The page's letters in their own order, with each entry among them."""
    if not entries:
        return letters
    words = [(span, box_of(letters[span])) for span in words_of(letters)]
    places: dict[int, list[Letter]] = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: (-round(entry.box.top / 4), entry.box.left)):
        at, before, after = _place(entry, words)
        spaced = [Letter(before, entry.box), entry, Letter(after, entry.box)]
        places[at] += [letter for letter in spaced if letter.text]
    return [letter for at in range(len(letters) + 1) for letter in (*places.get(at, ()), *letters[at : at + 1])]


def _place(entry: Letter, words: list[tuple[slice, Box]]) -> tuple[int, str, str]:
    """Where an entry goes among the letters, and the spaces before and after it.

    A tick goes beside the nearest word of its row, and a value after the last word to its left. An entry that has a
    row to itself follows the nearest label above it.
    """
    box = entry.box

    def distance(word: tuple[slice, Box]) -> float:
        return math.hypot(max(0, word[1].left - box.right, box.left - word[1].right), max(0, word[1].low - box.top))

    row = [word for word in words if box.low <= word[1].y <= box.top or word[1].low <= box.y <= word[1].top]
    to_the_left = [word for word in row if word[1].left < box.left and entry.text not in _TICKS]
    if row:
        span, label = min(to_the_left or row, key=distance)
        return (span.stop, " ", "") if label.left < box.left else (span.start, "", " ")
    if not (above := [at for at, word in enumerate(words) if word[1].y > box.y]):
        return 0, "", "\n"
    at = min(above, key=lambda at: distance(words[at]))
    while at + 1 < len(words) and _continues(words[at][1], words[at + 1][1]):
        at += 1
    is_near = words[at][1].low - box.top < words[at][1].height
    return words[at][0].stop, " " if is_near else "\n", ""


def _continues(word: Box, following: Box) -> bool:
    return abs(following.y - word.y) < word.height / 2 and 0 <= following.left - word.right < word.height
