"""The text layer of a PDF, with what was typed into its form."""

import math
import re

import pypdfium2 as pdfium
from pypdfium2 import raw

from kvdemo.errors import RequestError
from kvdemo.io.scripts import raised
from kvdemo.io.text import Document

STAMP = 200  # characters. With no more, a page that a picture covers is a scan.
_MOST_PAGES_NAMED = 20
_ADVICE = "A scan, or a font that does not name its letters, needs text recognition first."


def read(data: bytes, name: str) -> Document:
    """A file that is locked only against editing opens with no password."""
    try:
        document = pdfium.PdfDocument(data)
    except pdfium.PdfiumError as error:
        if error.err_code == raw.FPDF_ERR_PASSWORD:
            raise RequestError(f"{name} is protected by a password. Save a copy without one.") from None
        raise
    document.init_forms()
    pages = [_read_page(document, index) for index in range(len(document))]
    missing = [str(number) for number, (_, whole) in enumerate(pages, 1) if not whole]
    if len(missing) == len(pages):
        raise RequestError(f"{name} holds no text that can be read. {_ADVICE}")
    listed = ", ".join(missing[:_MOST_PAGES_NAMED]) + "…" * (len(missing) > _MOST_PAGES_NAMED)
    warning = f"No text, or only a stamp, could be read on page{'s' * (len(missing) > 1)} {listed} of {name}. {_ADVICE}"
    return Document("\n\n".join(text for text, _ in pages if text), [warning] if missing else [])


def _read_page(document: pdfium.PdfDocument, index: int) -> tuple[str, bool]:
    """Its text, and whether that is all that it shows."""
    page = document[index]
    annotations = (raw.FPDFPage_GetAnnot(page, at) for at in range(raw.FPDFPage_GetAnnotCount(page)))
    is_form = raw.FPDF_ANNOT_WIDGET in map(raw.FPDFAnnot_GetSubtype, annotations)
    raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY)  # once it is opened again, its fields are part of it
    page.close()
    layer = (page := document[index]).get_textpage()
    unnamed = [raw.FPDFText_HasUnicodeMapError(layer, at) == 1 for at in range(layer.count_chars())]
    letters = ["\ufffd" if unknown else chr(raw.FPDFText_GetUnicode(layer, at)) for at, unknown in enumerate(unnamed)]
    plain = "".join(letters)
    _mark_superscripts(layer, plain, letters)
    _mark_struck_text(page, layer, letters)
    text = _row_by_row(layer, plain, letters) if is_form else "".join(letters)
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").replace("\r\n", "\n").replace("\2", "-\n")
    boxes = (picture.get_bounds() for picture in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
    is_covered = sum((x1 - x0) * (y1 - y0) for x0, y0, x1, y1 in boxes) > 0.7 * math.prod(page.get_size())
    page.close()
    text = "" if 2 * sum(unnamed) > len("".join(plain.split())) else text.strip()
    return text, len(text) > STAMP * is_covered


def _mark_superscripts(layer: pdfium.PdfTextPage, plain: str, letters: list[str]) -> None:
    """Digits that are smaller than the letter before them, and stand higher. PDFium may give them a line."""
    foot = head = 0.0
    for found in re.finditer(r"(?<=\S)(?:\r\n)?([-−\d])(\r\n(?=[ .,;)]))?", plain):
        if letters[before := found.start() - 1] == plain[before]:
            _, foot, _, head = layer.get_charbox(before, loose=True)
        _, low, _, top = layer.get_charbox(found.start(1), loose=True)
        if top - low < 0.85 * (head - foot) and 0.25 * (head - foot) < low - foot < 0.8 * (head - foot):
            letters[found.start() : found.end()] = [raised(letter.strip()) for letter in found[0]]


def _mark_struck_text(page: pdfium.PdfPage, layer: pdfium.PdfTextPage, letters: list[str]) -> None:
    """A thin line from the middle of one letter to that of another. It may be a drawing's, so the text stays."""
    for left, low, right, top in (path.get_bounds() for path in page.get_objects([raw.FPDF_PAGEOBJ_PATH], 1)):
        if top - low < 3 < right - left:
            y = (low + top) / 2
            first, last = (layer.get_index(x, y, 3, 0) for x in (left + 2, right - 2))
            if first is not None and last is not None and first <= last:
                _, foot, _, head = layer.get_charbox(first, loose=True)
                if 0.3 * (head - foot) < y - foot < 0.65 * (head - foot):
                    letters[first] = f"~~{letters[first]}"
                    letters[last] += "~~"


def _row_by_row(layer: pdfium.PdfTextPage, plain: str, letters: list[str]) -> str:
    """A form's values are drawn last. This puts each beside its label."""
    words = [(layer.get_charbox(own.start(), loose=True), own) for own in re.finditer(r"\S+", plain)]
    rows: list[tuple[float, list[tuple[float, str]]]] = []
    for (left, low, _, top), word in sorted(words, key=lambda word: -word[0][1]):
        if not rows or rows[-1][0] - low > (top - low) * 0.7:
            rows.append((low, []))
        rows[-1][1].append((left, "".join(letters[word.start() : word.end()])))
    return "\n".join(" ".join(text for _, text in sorted(row)) for _, row in rows)
