"""A document that someone brings as the context, turned into plain text.

Each format's reader is imported when a file of that format arrives, so that a command which needs none starts quickly.
"""

import re
from dataclasses import dataclass, field
from pathlib import PurePath

from kvdemo.errors import RequestError
from kvdemo.io.filetype import PDF, WORD, ZIP, identify
from kvdemo.io.text import check_size, decode_as, encoding_warnings
from kvdemo.limits import MAX_CHARACTERS

MAX_HTML_BYTES = 16_000_000

_ADVICE = "Use a text, Markdown, PDF, Word (.docx), RTF or HTML file."
_PDF_OPENING = re.compile(rb"(\xef\xbb\xbf)?\s*%PDF-")
_HTML_OPENING = re.compile(rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?<(!doctype\s+html|html)\b", re.IGNORECASE)
_MOST_PAGES_NAMED = 20


@dataclass(frozen=True)
class Document:
    text: str
    warnings: list[str] = field(default_factory=list)  # whole sentences, to be shown to the user


def read_document(data: bytes, name: object) -> Document:
    """The text of a file, without blank lines around it. `name` is the file's, and is what messages call it."""
    if not data:
        raise RequestError(f"{name} is empty.")
    check_size(len(data), name)
    document = _read_any_format(data, name)
    if len(document.text) > MAX_CHARACTERS:
        raise RequestError(f"{name} has {len(document.text):,} characters; the limit is {MAX_CHARACTERS:,}.")
    # RTF and PDF may spell an emoji as two UTF-16 halves. Join them, and mark a half that stands alone.
    text = document.text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    if not text.strip():
        raise RequestError(f"{name} holds no text.")
    return Document(text.rstrip().lstrip("\n"), document.warnings)


def _read_any_format(data: bytes, name: object) -> Document:
    is_html = _is_html(data, name)
    filetype = identify(data, encodings=None) if is_html else identify(data)  # a page may declare any charset
    if filetype.media_type == PDF or _PDF_OPENING.match(data):
        return _read_pdf(data, name)
    if filetype.media_type in (WORD, ZIP):
        from kvdemo.io.word import is_word_archive

        if filetype.media_type == WORD or is_word_archive(data):
            return _read_word(data, name)

    text = decode_as(filetype, data, name, _ADVICE)
    warnings = encoding_warnings(filetype, text, name)
    if text.startswith("{\\rtf"):
        from kvdemo.io.rtf import rtf_to_text

        text = rtf_to_text(text, name)
    elif is_html:
        from kvdemo.io.html import html_to_text

        check_size(len(data), name, MAX_HTML_BYTES)
        text = html_to_text(text, name)
    return Document(text, warnings)


def _is_html(data: bytes, name: object) -> bool:
    """The name decides, because Markdown, templates and source code may open with the same tags as a page."""
    suffix = PurePath(str(name)).suffix.lower()
    if suffix in ("", ".doc"):  # standard input has no suffix, and web apps export pages as .doc
        return bool(_HTML_OPENING.match(data))
    return suffix in (".html", ".htm", ".xhtml")


def _read_word(data: bytes, name: object) -> Document:
    from kvdemo.io.html import html_to_text
    from kvdemo.io.word import read_body

    body = read_body(data, name)
    warnings = [f"The equations in {name} were left out."] if body.has_equations else []
    return Document(html_to_text(body.html, name), warnings)


def _read_pdf(data: bytes, name: object) -> Document:
    from kvdemo.io.pdf import read_pages

    pages = read_pages(data, name)
    if not any(pages):
        raise RequestError(f"{name} holds no text. A scanned PDF needs text recognition first.")
    without_text = [number for number, page in enumerate(pages, 1) if not page]
    warnings = [_missing_pages_warning(without_text, name)] if without_text else []
    return Document("\n\n".join(filter(None, pages)), warnings)


def _missing_pages_warning(numbers: list[int], name: object) -> str:
    advice = "A scanned page needs text recognition first."
    if len(numbers) == 1:
        return f"Page {numbers[0]} of {name} has no text layer, and was left out. {advice}"
    named = [str(number) for number in numbers[:_MOST_PAGES_NAMED]]
    last = f"{len(numbers) - len(named):,} more" if len(numbers) > len(named) else named.pop()
    return f"Pages {', '.join(named)} and {last} of {name} have no text layer, and were left out. {advice}"
