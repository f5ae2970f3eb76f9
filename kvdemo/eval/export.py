"""An evaluation's results as files."""

import csv
import json
from pathlib import Path
from typing import Any

from kvdemo.eval import chart, results_page
from kvdemo.eval.results import upgraded

Row = dict[str, Any]

FILES = "results.html, results.json, summary.csv, answers.csv, comparisons.csv, chart.svg and chart.pdf"
PROVENANCE = ("model", "revision", "weights_digest", "dtype", "version")


def write_all(results: dict[str, Any], folder: Path) -> None:
    results = upgraded(results)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    for name in ("summary", "answers", "comparisons"):
        rows = flat_rows(results, name)
        with (folder / f"{name}.csv").open("w", newline="", encoding="utf-8-sig") as file:
            writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
            writer.writeheader()
            writer.writerows({key: _as_text(cell) for key, cell in row.items()} for row in rows)
    for format in ("svg", "pdf"):
        (folder / f"chart.{format}").write_bytes(chart.rendered(results, format))
    (folder / "results.html").write_text(results_page.page(results), encoding="utf-8")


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
