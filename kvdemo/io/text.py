"""Bytes to text, and what a file is if it is not text. The libraries are imported only when a file needs them."""

import logging
import mimetypes
from dataclasses import dataclass, field

from kvdemo.errors import RequestError
from kvdemo.io.files import Source, read_bytes

# chardet takes many control characters for a sign of binary data, but a log with colour codes is text.
_CONTROLS_AS_SPACES = bytes.maketrans(bytes([*range(1, 9), *range(14, 32)]), b" " * 26)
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


def decode(data: bytes, name: object, advice: str = "Use a plain-text file.", declared: bool = False) -> Document:
    """The text of some bytes, with a warning if their encoding is a guess.

    `name` is what messages call the bytes, and `advice` follows the refusal of those that are not text. chardet
    guesses only among today's encodings, because with all of them it reads "Costs £5" as Greek. Pass `declared` for
    a page that names its own encoding, which may be an older one.
    """
    import chardet

    encoding = chardet.detect(
        data.translate(_CONTROLS_AS_SPACES),
        encoding_era=chardet.EncodingEra.ALL if declared else chardet.EncodingEra.MODERN_WEB,
        max_bytes=len(data) + 1,
        prefer_superset=True,
    )["encoding"]
    if encoding is None:
        kind = describe(data)
        raise RequestError(
            f"{name} is text in an unknown encoding. Save it as UTF-8."
            if kind == "text"
            else f"{name} is {kind}. {advice}"
        )
    text = decode_as(data, encoding, name, advice)
    doubt = f"{name} is not valid UTF-8, and was read as {encoding}. If letters look wrong, save it as UTF-8."
    return Document(text, [] if declared or text.isascii() or encoding.lower().startswith("utf") else [doubt])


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
