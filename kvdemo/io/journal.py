"""An append-only file of JSON lines that survives an interruption at any moment."""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from kvdemo.errors import RequestError
from kvdemo.io.files import check_output
from kvdemo.io.json import json_text, numbered_lines, parse_json
from kvdemo.validation import convert


class Journal:
    def __init__(self, path: Path, kind: Any) -> None:
        """`kind` is the type of its records."""
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        check_output(path)
        data = path.read_bytes() if path.exists() else b""
        last = data.rpartition(b"\n")[2]
        if last:
            try:
                json.loads(last)
                data += b"\n"
                self._write("\n")
            except ValueError:  # the line that was being written
                data = data[: -len(last)]
                os.truncate(path, len(data))
        self.records: list[Any] = []
        for number, line in numbered_lines(json_text(data, path)):
            try:
                self.records.append(convert(parse_json(line, "it"), kind, "it"))
            except RequestError as error:
                advice = "Delete that line, and its work is done again."
                raise RequestError(f"Line {number} of {path} is damaged: {error} {advice}") from None

    def append(self, records: list[Any]) -> None:
        self._write("".join(json.dumps(record) + "\n" for record in records))
        self.records += records

    def _write(self, text: str) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())


class _Key(TypedDict):
    key: str
    index: int
    record: Any


class KeyedJournal(Journal):
    """For records whose format has no room for a key. The keys go into a second journal beside them."""

    def __init__(self, path: Path, kind: Any) -> None:
        super().__init__(path, kind)
        self._keys = Journal(path.with_suffix(".keys"), _Key)

    def add(self, key: str, record: Any) -> None:
        """The key goes first, and counts only once its record has followed."""
        self._keys.append([{"key": key, "index": len(self.records), "record": record}])
        self.append([record])

    def key_counts(self) -> Counter[str]:
        """How many of the records each key has."""
        latest = {entry["index"]: entry for entry in self._keys.records}
        return Counter(
            latest[index]["key"]
            for index, record in enumerate(self.records)
            if index in latest and latest[index]["record"] == record
        )
