"""Bytes to text, and what a file is if it is not text. The libraries are imported only when a file needs them."""

import logging
import mimetypes
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvdemo.errors import RequestError
from kvdemo.io.files import Source, read_bytes

# With all of its encodings to choose from, chardet reads "Costs £5" in Windows-1252 as Greek.
COMMON_ENCODINGS = (
    "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be "
    "cp874 cp1250 cp1251 cp1252 cp1253 cp1254 cp1255 cp1256 cp1257 cp1258 "
    "iso8859-1 iso8859-2 iso8859-5 iso8859-7 koi8-r koi8-u mac-roman cp850 cp866 "
    "cp932 euc_jis_2004 iso2022_jp_2 gb18030 big5hkscs cp949"
).split()
_KINDS = {
    "pdf": "a PDF",
    "zip": "a zip archive",
    "gzip": "a gzip archive",
    "docx": "a Word document",
    "doc": "a Word 97–2003 document (.doc)",
    "xlsx": "an Excel workbook",
    **dict.fromkeys(("ppt", "pptx"), "a PowerPoint presentation"),
    **dict.fromkeys(("odt", "ods", "odp"), "an OpenDocument file"),
    **dict.fromkeys(("x-elf", "x-mach-binary", "vnd.microsoft.portable-executable"), "an executable program"),
    "octet-stream": "binary data",
}


@dataclass(frozen=True)
class Document:
    text: str
    warnings: list[str] = field(default_factory=list)  # whole sentences, to be shown to the user


def read_text(path: Source) -> str:
    return logged(decode(read_bytes(path), path))


def logged(document: Document) -> str:
    for warning in document.warnings:
        logging.getLogger(__name__).warning(warning)
    return document.text


def decode(
    data: bytes, name: object, advice: str = "Use a plain-text file.", among: Sequence[str] | None = COMMON_ENCODINGS
) -> Document:
    """`advice` follows the refusal of a file that is not text. With None for `among`, it may be in any encoding."""
    import chardet

    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=among, prefer_superset=True)
    encoding = found["encoding"] or "utf-8"  # it names none for a log with many colour codes
    text = decode_as(data, encoding, name, advice)
    doubt = f"{name} is not valid UTF-8, and was read as {encoding}. If letters look wrong, save it as UTF-8."
    return Document(text, [] if text.isascii() or encoding.lower().startswith("utf") else [doubt])


def decode_as(data: bytes, encoding: str, name: object, advice: str) -> str:
    """Text whose lines end in a newline."""
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        fault = f"is not valid {encoding} text at byte {error.start:,}. Save it as UTF-8."
    else:
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff").removesuffix("\x1a")
        line = text.count("\n", 0, text.index("\0")) + 1
        fault = f"is binary data, or text with a NUL character in line {line:,}. {advice}"
    is_text = (kind := describe(data)) == "text" or (kind == "binary data" and "NUL" in fault)
    raise RequestError(f"{name} {fault}" if is_text else f"{name} is {kind}. {advice}")


def describe(data: bytes) -> str:
    """The file's kind, as words that follow "is": "a PNG picture"."""
    import anydoc
    import chardet

    media_type = chardet.detect(data)["mime_type"] or ""
    family, _, subtype = media_type.partition("/")
    if family in ("text", "image"):
        return "text" if family == "text" else f"a {subtype.upper()} picture"
    kind = anydoc.format_from_bytes(data) or subtype
    return _KINDS.get(kind) or f"a {mimetypes.guess_extension(media_type) or kind} file"
