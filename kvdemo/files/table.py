"""Data sets: rows with named columns, from JSON lines, a JSON array or CSV."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

from kvdemo.errors import RequestError, brief
from kvdemo.files.jsonfile import parse_values
from kvdemo.files.text import Source, read_text
from kvdemo.limits import MAX_FILE_BYTES

# A column's name in the result, and the headers that may stand for it, best first.
Columns = Mapping[str, Sequence[str]]
Row = dict[str, str]

_HEADER_WITHIN = 20  # rows: titles and notes may stand above it


def read_table(path: Source, columns: Columns, optional: Sequence[str] = ()) -> list[Row]:
    return parse_table(read_text(path), path, columns, optional)


def parse_table(text: str, name: object, columns: Columns, optional: Sequence[str] = ()) -> list[Row]:
    """Return every row's cells as stripped text. Columns named in `optional` may be missing or empty."""
    required = [column for column in columns if column not in optional]
    is_json = re.match(r"\s*(\{|\[\s*[{\]])", text)
    records = _json_records(text, name) if is_json else _csv_records(text, name, columns, required)
    rows = []
    for place, record in records:
        row = {column: _cell(record, headers, f"{place} of {name}") for column, headers in columns.items()}
        if missing := [column for column in required if not row[column]]:
            raise RequestError(f"{place} of {name} has no {missing[0]}. Each row needs: {', '.join(required)}.")
        rows.append(row)
    if not rows:
        raise RequestError(f"{name} has no rows.")
    return rows


def _header(text: str) -> str:
    return re.sub(r"[\s_-]+", "_", text.strip().lower())


def _cell(record: list[tuple[str, Any]], headers: Sequence[str], place: str) -> str:
    for header in headers:
        values = [value for key, value in record if key == header and value is not None]
        if any(value != values[0] for value in values):
            raise RequestError(f"{place} has two columns named {header!r}. Rename one.")
        if values and isinstance(values[0], dict | list):
            raise RequestError(f"{place} must give {header} as text, not {brief(values[0])}.")
        if values:
            whole = isinstance(values[0], float) and values[0].is_integer()
            return str(int(values[0]) if whole else values[0]).strip()
    return ""


def _json_records(text: str, name: object) -> list[tuple[str, list[tuple[str, Any]]]]:
    values = parse_values(text, name)
    records = []
    for number, value in enumerate(values[0] if len(values) == 1 and isinstance(values[0], list) else values, 1):
        if not isinstance(value, dict):
            raise RequestError(f"Record {number} of {name} must be an object, not {brief(value)}.")
        records.append((f"Record {number}", [(_header(key), cell) for key, cell in value.items()]))
    return records


def _csv_records(
    text: str, name: object, columns: Columns, required: list[str]
) -> list[tuple[str, list[tuple[str, Any]]]]:
    csv.field_size_limit(MAX_FILE_BYTES)
    best: tuple[int, str, int, list[str]] | None = None
    for delimiter in ",;\t|":  # the right one splits out the header
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        for _, cells in zip(range(_HEADER_WITHIN), reader, strict=False):
            header = [_header(cell) for cell in cells]
            if all(set(columns[column]) & set(header) for column in required):
                if best is None or len(header) > best[0]:
                    best = (len(header), delimiter, reader.line_num, header)
                break
    if best is None:
        raise RequestError(f"{name} needs a header row with the columns: {', '.join(required)}.")
    width, delimiter, skipped, header = best
    body = io.StringIO(text.split("\n", skipped)[-1] if text.count("\n") >= skipped else "")
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True)
    records = []
    for cells in reader:
        place = f"Line {skipped + reader.line_num}"
        if any(cell.strip() for cell in cells[width:]):
            raise RequestError(
                f"{place} of {name} has {len(cells)} cells under {width} headers. Quote cells that hold {delimiter!r}."
            )
        if any(cell.strip() for cell in cells) and [_header(cell) for cell in cells] != header:
            records.append((place, list(zip(header, cells, strict=False))))
    return records
