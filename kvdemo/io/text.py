"""Files to bytes, and bytes to text."""

import logging
import os
import re
import sys
from contextlib import nullcontext
from pathlib import Path

from kvdemo.errors import RequestError
from kvdemo.io.filetype import UNKNOWN, FileType, describe, identify
from kvdemo.limits import MAX_FILE_BYTES, MAX_REPORT_BYTES

Source = str | os.PathLike[str]

_REPORT = re.compile(rb'.{0,100}"request"\s*:\s*\{', re.DOTALL)
_log = logging.getLogger(__name__)


def check_size(size: int, name: object, limit: int = MAX_FILE_BYTES) -> None:
    if size > limit:
        raise RequestError(f"{name} is larger than the limit of {limit // 10**6:,} MB.")


def read_bytes(path: Source, limit: int | None = None) -> bytes:
    """Read a file, or standard input for `-`."""
    limit = limit or MAX_FILE_BYTES
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else Path(path).expanduser().open("rb") as file:
            data = file.read(limit + 1)
            if len(data) > limit and _REPORT.match(data):
                data, limit = data + file.read(MAX_REPORT_BYTES - limit), MAX_REPORT_BYTES
    except (OSError, ValueError, RuntimeError) as error:
        raise RequestError(f"Cannot read {str(path)[:200]}: {getattr(error, 'strerror', error)}.") from None
    check_size(len(data), path, limit)
    return data


def read_text(path: Source) -> str:
    return decode(read_bytes(path), path)


def decode(data: bytes, name: object) -> str:
    """The text of a request, a table or any other data file. A doubt about its encoding is logged."""
    text, warnings = decode_with_warnings(data, name)
    for warning in warnings:
        _log.warning(warning)
    return text


def decode_with_warnings(data: bytes, name: object) -> tuple[str, list[str]]:
    filetype = identify(data)
    text = decode_as(filetype, data, name, advice="Use a plain-text file, such as JSON or CSV.")
    return text, encoding_warnings(filetype, text, name)


def decode_as(filetype: FileType, data: bytes, name: object, advice: str) -> str:
    """Text whose lines end in a newline. `advice` follows the refusal of a file that is not text."""

    def refusal(media_type: str) -> RequestError:
        return RequestError(f"{name} is {describe(data, media_type)}. {advice}")

    if filetype.encoding is None and filetype.media_type != UNKNOWN:
        raise refusal(filetype.media_type)
    try:
        # chardet names no encoding for ASCII with many control characters, as a coloured log has.
        text = data.decode(filetype.encoding or "utf-8")
    except UnicodeDecodeError as error:
        if filetype.encoding is None:
            raise refusal(UNKNOWN) from None
        raise RequestError(
            f"{name} is not valid {filetype.encoding} text at byte {error.start:,}. Save it as UTF-8."
        ) from None
    if "\0" in text:
        if filetype.encoding is None:
            raise refusal(UNKNOWN)
        line = text.count("\n", 0, text.index("\0")) + 1
        raise RequestError(f"{name} is binary data, or text with a NUL character in line {line:,}. {advice}")
    return text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff").removesuffix("\x1a")


def encoding_warnings(filetype: FileType, text: str, name: object) -> list[str]:
    if filetype.is_sure or text.isascii():
        return []
    return [f"{name} is not valid UTF-8, and was read as {filetype.encoding}. If letters look wrong, save it as UTF-8."]
