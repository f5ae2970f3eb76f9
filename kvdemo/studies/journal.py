"""An append-only file of JSON lines that survives an interruption at any moment."""

import json
import os
from pathlib import Path
from typing import Any

from kvdemo.files.jsonfile import numbered_lines, parse_json
from kvdemo.files.text import decode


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
