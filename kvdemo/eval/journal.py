"""An append-only file of JSON lines that survives an interruption at any moment."""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

from kvdemo.io.json import numbered_lines, parse_json
from kvdemo.io.text import decode


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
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
        lines = numbered_lines(decode(data, path))
        self.records: list[Any] = [parse_json(line, f"Line {number} of {path}") for number, line in lines]

    def append(self, records: list[Any]) -> None:
        self._write("".join(json.dumps(record) + "\n" for record in records))
        self.records += records

    def _write(self, text: str) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())


class KeyedJournal(Journal):
    """For records whose format has no room for a key. The keys go into a second journal beside them."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._keys = Journal(path.with_suffix(".keys"))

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
