"""Bytes to text: encodings, line endings and PDF."""

import codecs
import io
import os
import re
import sys
import unicodedata
from contextlib import nullcontext
from pathlib import Path

from kvdemo.errors import RequestError
from kvdemo.limits import MAX_CHARACTERS, MAX_FILE_BYTES, MAX_REPORT_BYTES

Source = str | os.PathLike[str]

_REPORT = re.compile(rb'.{0,100}"request"\s*:\s*\{', re.DOTALL)
_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}  # as TeX sets fi
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def check_size(size: int, name: object, limit: int = MAX_FILE_BYTES) -> None:
    if size > limit:
        raise RequestError(f"{name} is larger than the limit of {limit // 10**6:,} MB.")


def read_bytes(path: Source) -> bytes:
    """Read a file, or standard input for `-`."""
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else Path(path).expanduser().open("rb") as file:
            data, limit = file.read(MAX_FILE_BYTES + 1), MAX_FILE_BYTES
            if len(data) > limit and _REPORT.match(data):
                data, limit = data + file.read(MAX_REPORT_BYTES - limit), MAX_REPORT_BYTES
    except (OSError, ValueError, RuntimeError) as error:
        raise RequestError(f"Cannot read {str(path)[:200]}: {getattr(error, 'strerror', error)}.") from None
    check_size(len(data), path, limit)
    return data


def decode(data: bytes, name: object) -> str:
    """Decode UTF-8, UTF-16, UTF-32 or Windows-1252, with any line endings."""
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise RequestError(f"{name} is an Office file or an archive. Save it as plain text or CSV.")
    encoding = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), None) or _guess(data, name)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise RequestError(f"{name} is not valid {encoding} text at byte {error.start:,}. Save it as UTF-8.") from None
    if "\0" in text:
        raise RequestError(f"{name} is not a text file.")
    return text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff").removesuffix("\x1a")


def _guess(data: bytes, name: object) -> str:
    head = data[:4096]
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 8:  # UTF-16 with no mark: Latin letters have a zero byte
        return "utf-16-le" if odd > even else "utf-16-be"
    try:
        data.decode()
    except UnicodeDecodeError as error:
        if not data.decode(errors="ignore").isascii():
            raise RequestError(
                f"{name} mixes UTF-8 with another encoding at byte {error.start:,}. Save it as UTF-8."
            ) from None
        return "cp1252"
    return "utf-8"


def read_text(path: Source) -> str:
    return decode(read_bytes(path), path)


def parse_document(data: bytes, name: object) -> str:
    """The text of a plain, Markdown or PDF file, without blank lines around it."""
    text = _pdf_text(data, name) if data.lstrip()[:5] == b"%PDF-" else decode(data, name)
    if len(text) > MAX_CHARACTERS:
        raise RequestError(f"{name} has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}.")
    if not text.strip():
        raise RequestError(f"{name} holds no text. A scanned PDF needs text recognition first.")
    return text.rstrip().lstrip("\n")


def _pdf_text(data: bytes, name: object) -> str:
    import pypdf

    pages: list[str] = []
    try:
        for page in pypdf.PdfReader(io.BytesIO(data)).pages:
            pages.append(page.extract_text().translate(_LIGATURES).strip())
            if sum(map(len, pages)) > MAX_CHARACTERS:
                raise RequestError(f"{name} has more than the limit of {MAX_CHARACTERS:,} characters.")
    except RequestError:
        raise
    except pypdf.errors.FileNotDecryptedError:
        raise RequestError(f"{name} is protected by a password. Save a copy without one.") from None
    except Exception as error:  # a damaged file can fail anywhere in the parser
        raise RequestError(f"{name} is not a readable PDF: {error}.") from None
    return "\n\n".join(filter(None, pages))
