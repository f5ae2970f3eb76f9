"""A document that someone brings as the context, turned into the text that it shows."""

import re
from pathlib import PurePath

from kvdemo.errors import RequestError
from kvdemo.io.capped import Abandoned, capped
from kvdemo.io.files import check_size
from kvdemo.io.omissions import with_unnamed_signs_marked
from kvdemo.io.text import Document, decode
from kvdemo.limits import MAX_CHARACTERS

_ADVICE = "Use a text, Markdown, PDF, Word (.docx), RTF or HTML file."
_OPENING = re.compile(
    rb"(\xef\xbb\xbf)?\s*((?P<pdf>%PDF-)|(?P<rtf>\{\\rtf)|(<\?xml[^>]*>\s*)?(?P<html><(!doctype\s+html|html)\b))",
    re.IGNORECASE,
)


def read_document(data: bytes, name: object, abandoned: Abandoned = bool) -> Document:
    """The text of a file, without blank lines around it. `name` is the file's, and is what messages call it."""
    if not data:
        raise RequestError(f"{name} is empty.")
    check_size(len(data), name)
    return capped(_read, data, name, abandoned)


def _read(data: bytes, name: str) -> Document:
    document = _read_any_format(data, name)
    if len(document.text) > MAX_CHARACTERS:
        raise RequestError(f"{name} has {len(document.text):,} characters; the limit is {MAX_CHARACTERS:,}.")
    if not document.text.strip():
        raise RequestError(" ".join([f"{name} holds no text.", *document.warnings]))
    return Document(document.text.rstrip().lstrip("\n"), document.warnings)


def _read_any_format(data: bytes, name: str) -> Document:
    """Each file has a process of its own, which imports only the reader that the file needs."""
    opening, suffix = _OPENING.match(data), PurePath(name).suffix.lower()
    if opening and opening["pdf"]:
        from kvdemo.io import pdf

        document = pdf.read(data, name)
    elif opening and opening["rtf"]:
        from kvdemo.io.office import rtf

        document = rtf.read(data[opening.start("rtf") :], name)
    elif data.startswith(b"PK") and b"word/document" in data:  # also if it is cut short, and has lost its list of parts
        from kvdemo.io.office import word

        document = word.read(data, name)
    # Markdown and source code may open with a page's tags. Standard input has no suffix, and web apps export as .doc.
    elif suffix in (".html", ".htm", ".xhtml") or (opening and suffix in ("", ".doc")):
        from kvdemo.io import html

        source = decode(data, name, _ADVICE, declared=b"charset" in data[:4096].lower())
        page = html.read(source.text, name)
        document = Document(page.text, source.warnings + page.warnings)
    else:
        return decode(data, name, _ADVICE)
    return with_unnamed_signs_marked(document, name)
