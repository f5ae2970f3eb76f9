"""An evaluation's results as files."""

import csv
import io
import json
from pathlib import Path
from typing import Any

from kvdemo.eval.output import chart, results_page
from kvdemo.eval.results import upgraded
from kvdemo.io.files import write_file
from kvdemo.schema.rows import Row

TABLES = ("summary", "answers", "comparisons")
FILES = ("results.json", "results.html", *(f"{name}.csv" for name in TABLES), "chart.svg", "chart.pdf")
PROVENANCE = ("model", "revision", "weights_digest", "dtype", "version")


def write_all(results: dict[str, Any], folder: Path) -> None:
    """All are made before the first is written."""
    results = upgraded(results)
    contents = [
        f"{json.dumps(results, indent=1)}\n".encode(),
        results_page.page(results).encode(),
        *(_csv(flat_rows(results, name)) for name in TABLES),
        *(chart.rendered(results, format) for format in ("svg", "pdf")),
    ]
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in zip(FILES, contents, strict=True):
        write_file(folder / name, content)


def _csv(rows: list[Row]) -> bytes:
    writer = csv.DictWriter(file := io.StringIO(), list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows({key: _as_text(cell) for key, cell in row.items()} for row in rows)
    return file.getvalue().encode("utf-8-sig")


def flat_rows(results: dict[str, Any], name: str) -> list[Row]:
    """The rows of "summary", "answers" or "comparisons". Each stands alone: it says which lane and model it is of."""
    origin, lanes = {key: results[key] for key in PROVENANCE if key in results}, results["summary"]
    return [
        {key: cell for key, cell in row.items() if "by_" not in key}
        | {key: lanes[row["lane"]][key] for key in ("name", "options")}
        | origin
        for row in results[name]
    ]


def _as_text(cell: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running a reply as a formula."""
    if isinstance(cell, dict | list):
        return json.dumps(cell, ensure_ascii=False)
    return "'" + cell if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
