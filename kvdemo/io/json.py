"""JSON and JSON lines, with errors that give the place."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from kvdemo.errors import RequestError, brief
from kvdemo.io.files import Source, read_bytes
from kvdemo.io.text import decode_as
from kvdemo.limits import MAX_FILE_BYTES, MAX_JSON_DEPTH

_COMMENT_MARKS = ("#", "//", "/*")
_START_OF_VALUE = re.compile(r"\S")


def parse_json(text: str, name: object) -> Any:
    """Read one JSON value."""
    with _explained(text, name) as decoder:
        return _shallow(decoder.decode(text))


def parse_values(text: str, name: object) -> list[Any]:
    """Read every JSON value of a text, whether there is one, or one on each line."""
    if not text.strip():
        raise RequestError(f"{name} is empty.")
    values, end = [], 0
    with _explained(text, name) as decoder:
        while start := _START_OF_VALUE.search(text, end):
            value, end = decoder.raw_decode(text, start.start())
            values.append(_shallow(value))
    return values


@contextlib.contextmanager
def _explained(text: str, name: object) -> Iterator[json.JSONDecoder]:
    """A decoder for the text. Whatever it refuses becomes an error that names the cause and the place."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if result.setdefault(key, value) is not value and result[key] != value:  # NaN differs from itself
                raise RequestError(f"{name} gives {brief(key)} twice, with different values.")
        return result

    try:
        yield json.JSONDecoder(object_pairs_hook=unique)
    except RequestError:
        raise
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}" if "\n" in text else f"column {error.colno}"
        if not text.strip():
            raise RequestError(f"{name} is empty.") from None
        if text.startswith(_COMMENT_MARKS, error.pos):
            raise RequestError(f"{name} has a comment at {place}. JSON allows none; remove it.") from None
        near = text[max(0, error.pos - 12) : error.pos + 12].strip()
        fault = error.msg.removesuffix(" at")
        raise RequestError(f"{name} is not valid JSON: {fault} at {place}, near {near!r}.") from None
    except RecursionError:
        raise RequestError(f"{name} is nested more than {MAX_JSON_DEPTH} levels deep.") from None
    except ValueError:
        raise RequestError(f"{name} holds a number with too many digits.") from None


def _shallow(value: Any) -> Any:
    """The value itself. One that is nested too deeply is refused, as the decoder refuses a far deeper one."""
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        level = [node for node in level if isinstance(node, dict | list)]
        if not level:
            return value
        level = [child for node in level for child in (node.values() if isinstance(node, dict) else node)]
    raise RecursionError


def json_text(data: bytes, name: object) -> str:
    """JSON is Unicode, and its first bytes show in which form."""
    return decode_as(data, json.detect_encoding(data), name, "Use a JSON file.")


def read_json(path: Source, limit: int = MAX_FILE_BYTES) -> Any:
    return parse_json(json_text(read_bytes(path, limit), path), path)


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, counted from 1. Only a newline ends one: JSON strings may hold U+2028."""
    return ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
