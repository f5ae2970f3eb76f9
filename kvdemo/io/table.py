"""Data sets: rows with named columns, from JSON lines, a JSON array, CSV or Parquet."""

import csv
import io
import itertools
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kvdemo.errors import RequestError, brief
from kvdemo.io.capped import capped
from kvdemo.io.files import Source, read_bytes
from kvdemo.io.json import parse_values
from kvdemo.io.parquet import MAGIC, parquet_rows
from kvdemo.io.text import decode, logged
from kvdemo.limits import MAX_FILE_BYTES

# A column's name in the result, and the headers that may stand for it, best first.
Columns = Mapping[str, Sequence[str]]
Row = dict[str, str]
Cells = list[tuple[str, Any]]  # under their headers
Record = tuple[str, Cells]  # with its place in the file

_HEADER_WITHIN = 20  # rows: titles and notes may stand above it
_LONGEST_HEADER = 10_000  # characters
_DELIMITERS = "\t;|,"  # of two that a header holds, the earlier separates its columns
_NO_DELIMITER = "\x1f"  # for a table of one column, whose commas are part of its text
_JSON_OPENING = re.compile(r"\A\s*(\{|\[\s*[{\]])|^(\{|\[\s*\{)\s*\"", re.MULTILINE)


@dataclass(frozen=True)
class _HeaderRow:
    names: list[str]
    delimiter: str
    line: int


def parse_table(text: str, name: object, columns: Columns, optional: Sequence[str] = ()) -> list[Row]:
    """Every row's cells as stripped text. Columns named in `optional` may be missing or empty."""
    return _rows(_text_records(text, name, columns, optional), name, columns, optional)


def read_records(path: Source, columns: Columns, optional: Sequence[str], limit: int = MAX_FILE_BYTES) -> list[Record]:
    """The rows as they are, with any nested values. The columns serve only to find a CSV file's header."""
    data = read_bytes(path, limit)
    if data.startswith(MAGIC):
        return as_records(capped(parquet_rows, data, path), path)
    return _text_records(logged(decode(data, path, "Use JSON, CSV or Parquet.")), path, columns, optional)


def _text_records(text: str, name: object, columns: Columns, optional: Sequence[str]) -> list[Record]:
    if not text.strip():
        raise RequestError(f"{name} is empty.")
    required = [column for column in columns if column not in optional]
    header = None if _JSON_OPENING.match(text) else _find_header(text, columns, required)
    if header:
        return _csv_records(text, name, header)
    if _JSON_OPENING.search(text):  # also under a comment or a title, which the JSON reader will point out
        values = parse_values(text, name)
        return as_records(values[0] if len(values) == 1 and isinstance(values[0], list) else values, name)
    raise RequestError(f"{name} needs a header row with the columns: {', '.join(required)}.")


def _rows(records: list[Record], name: object, columns: Columns, optional: Sequence[str]) -> list[Row]:
    required, rows = [column for column in columns if column not in optional], []
    for place, record in records:
        row = {column: text_cell(record, headers, f"{place} of {name}") for column, headers in columns.items()}
        if missing := [column for column in required if not row[column]]:
            raise RequestError(f"{place} of {name} has no {missing[0]}. Each row needs: {', '.join(required)}.")
        rows.append(row)
    if not rows:
        raise RequestError(f"{name} has no rows.")
    return rows


def _header(text: str) -> str:
    """One spelling for a column's name: "Correct answer(s):" and "correctAnswer" both give "correct_answer"."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", text).lower().replace("(s)", "").strip().rstrip(":* ")
    return re.sub(r"[\s_-]+", "_", words)


def cell(record: Cells, headers: Sequence[str], place: str) -> Any:
    """The value under the first of the `headers` that has one, or None. NaN is how pandas writes an empty cell."""
    for header in headers:
        values = [value for key, value in record if key == header and value is not None and value == value]
        if any(value != values[0] for value in values):
            raise RequestError(f"{place} has two columns named {header!r}. Rename one.")
        if values:
            return values[0]
    return None


def text_cell(record: Cells, headers: Sequence[str], place: str) -> str:
    return as_text(cell(record, headers, place), headers[0], place)


def as_text(value: Any, column: str, place: str) -> str:
    if isinstance(value, dict | list):
        raise RequestError(f"{place} must give {column} as text, not {brief(value)}.")
    whole = isinstance(value, float) and value.is_integer()
    return "" if value is None else sys.intern(str(int(value) if whole else value).strip())  # rows share contexts


def as_records(values: Iterable[Any], name: object) -> list[Record]:
    records = []
    for number, value in enumerate(values, 1):
        if not isinstance(value, Mapping):
            raise RequestError(f"Record {number} of {name} must be an object, not {brief(value)}.")
        records.append((f"Record {number}", [(_header(str(key)), cell) for key, cell in value.items()]))
    return records


def _find_header(text: str, columns: Columns, required: list[str]) -> _HeaderRow | None:
    """The first row that has every required column."""
    csv.field_size_limit(MAX_FILE_BYTES)
    lines = [line[:_LONGEST_HEADER] for line in itertools.islice(io.StringIO(text), _HEADER_WITHIN)]
    for number, line in enumerate(lines):
        delimiter = _delimiter(line)
        reader = csv.reader(lines[number:], delimiter=delimiter, skipinitialspace=True)
        names = [_header(cell) for cell in next(reader)]
        if all(set(columns[column]) & set(names) for column in required):
            return _HeaderRow(names, delimiter, number + reader.line_num)
    return None


def _delimiter(header: str) -> str:
    """Only the header is sniffed, since the rows hold prose, whose commas and quotes would mislead."""
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    try:
        return sniffer.sniff(header.replace('"', "").replace("'", ""), _DELIMITERS).delimiter
    except csv.Error:
        return _NO_DELIMITER


def _csv_rows(text: str, name: object, header: _HeaderRow) -> Iterator[tuple[str, list[str]]]:
    """Each row under the header, with the line on which it starts."""
    body = itertools.islice(io.StringIO(text), header.line, None)
    reader, line = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True, strict=True), header.line + 1
    try:
        for cells in reader:
            yield f"Line {line}", cells
            line = header.line + reader.line_num + 1
    except csv.Error:
        raise RequestError(
            f"Line {line} of {name} has a cell that opens with a quote and does not end with one. "
            'Put quotes around the whole cell, and write each quote inside it as "".'
        ) from None


def _csv_records(text: str, name: object, header: _HeaderRow) -> list[Record]:
    width = len(header.names)
    records: list[Record] = []
    for place, cells in _csv_rows(text, name, header):
        if any(extra.strip() for extra in cells[width:]):
            raise RequestError(
                f"{place} of {name} has {len(cells)} cells under {width} headers. "
                f"Quote cells that hold {header.delimiter!r}."
            )
        is_repeated_header = len(cells) == width and all(map(str.__eq__, map(_header, cells), header.names))
        if any(cell.strip() for cell in cells) and not is_repeated_header:
            records.append((place, list(zip(header.names, cells, strict=False))))
    return records
