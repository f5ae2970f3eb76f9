"""The text that a PDF shows, by way of PDFium. Each module here mends one thing that its text layer gets wrong."""

import math
from collections import Counter
from typing import NamedTuple

import pypdfium2 as pdfium
from pypdfium2 import raw

from kvdemo.errors import RequestError
from kvdemo.io.omissions import COMMENT, left_out
from kvdemo.io.pdf import drawings, forms, marks, spelling, table_bars
from kvdemo.io.pdf.letters import UNNAMED, Box, Letter, read_letters, turns_to_upright
from kvdemo.io.text import Document

STAMP = 200  # characters. A picture with more over it is a background, or a scan whose text has been recognised.
LARGE_PICTURES = 0.2  # of a page. Smaller ones, such as a logo, get no warning.
_MOST_PAGES_NAMED = 20
_ADVICE = "A scan, or a font that does not name its letters, needs text recognition first."


class _Page(NamedTuple):
    text: str
    is_unread: bool  # it shows something, and has no text
    has_large_pictures: bool
    comments: int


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
    unread = [number for number, page in enumerate(pages, 1) if page.is_unread]
    if unread and not any(page.text for page in pages):
        raise RequestError(f"{name} holds no text that can be read. {_ADVICE}")
    warnings = [f"No text could be read on {_listed(unread)} of {name}. {_ADVICE}"] if unread else []
    if pictured := [number for number, page in enumerate(pages, 1) if page.text and page.has_large_pictures]:
        warnings.append(
            f"The text of {name} leaves out the large pictures on {_listed(pictured)}. "
            "Any words in them need text recognition first."
        )
    missing = {
        COMMENT: sum(page.comments for page in pages),
        "attached file": document.count_attachments(),
        "form that only Adobe's programs draw": int(document.get_formtype() == raw.FORMTYPE_XFA_FULL),
    }
    return Document("\n\n".join(page.text for page in pages if page.text), warnings + left_out(Counter(missing), name))


def _listed(numbers: list[int]) -> str:
    named = ", ".join(map(str, numbers[:_MOST_PAGES_NAMED])) + "…" * (len(numbers) > _MOST_PAGES_NAMED)
    return f"page{'s' * (len(numbers) > 1)} {named}"


def _read_page(document: pdfium.PdfDocument, index: int) -> _Page:
    page = document[index]
    page.set_rotation(0)  # PDFium would sort the lines of a turned page by where they then stand
    annotations = forms.take_annotations(page)
    raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY)  # once it is opened again, its stamps are part of it
    page.close()
    layer = (page := document[index]).get_textpage()
    turns = turns_to_upright(layer)
    letters = read_letters(layer, turns)
    if 2 * sum(letter.text == UNNAMED for letter in letters) > sum(not letter.text.isspace() for letter in letters):
        letters = []
    is_legible = any(not letter.text.isspace() for letter in letters)
    paths = drawings.shapes(page, raw.FPDF_PAGEOBJ_PATH, turns)
    pictures = [picture.box for picture in drawings.shapes(page, raw.FPDF_PAGEOBJ_IMAGE, turns)]
    spelling.join_overlaid_signs(letters)
    spelling.order_right_to_left(letters)
    marks.mark_superscripts(letters)
    marks.mark_struck_text(
        letters, [path.box for path in paths] + [stroke.turned(turns) for stroke in annotations.strokes]
    )
    entries = [Letter(entry.text, entry.box.turned(turns)) for entry in annotations.entries]
    entries += [
        tick
        for tick in drawings.take_tick_boxes(paths, letters)
        if not any(entry.box.holds(tick.box) for entry in entries)
    ]
    text = table_bars.laid_out(forms.with_entries(letters, entries))
    found = _Page(
        text=text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").strip(),
        is_unread=not is_legible and not _is_blank(page),
        has_large_pictures=is_legible and _are_large(pictures, letters, math.prod(page.get_size())),
        comments=annotations.comments,
    )
    page.close()
    return found


def _are_large(pictures: list[Box], letters: list[Letter], page_area: float) -> bool:
    """A scanner may cut one picture into strips, so they count together."""
    if sum((picture.right - picture.left) * picture.height for picture in pictures) < LARGE_PICTURES * page_area:
        return False
    largest = sorted(pictures, key=lambda picture: (picture.left - picture.right) * picture.height)[:20]
    return sum(any(picture.holds(letter.box) for picture in largest) for letter in letters) <= STAMP


def _is_blank(page: pdfium.PdfPage) -> bool:
    """It is drawn to find out, since a blank page may hold a white rectangle or an empty line."""
    darkest, lightest = page.render(scale=400 / max(page.get_size()), grayscale=True).to_pil().convert("L").getextrema()
    return darkest == lightest and not any(page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
