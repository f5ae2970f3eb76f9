"""An evaluation's results as JSON, CSV and HTML."""

import csv
import json
from html import escape
from pathlib import Path
from typing import Any

from kvdemo.strategies import available

STYLE = """
.kv-evidence table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: 13px; margin: 6px 0 }
.kv-evidence th, .kv-evidence td { padding: 4px 10px; text-align: center; border: 0; border-bottom: 1px solid #8884 }
.kv-evidence tr { border: 0 }
.kv-evidence th:first-child { text-align: left }
.kv-evidence small { display: block; font-size: 11px; opacity: .85; white-space: nowrap }
.kv-evidence .scroll { overflow-x: auto }
.kv-evidence .maps { display: flex; flex-wrap: wrap; gap: 8px 28px }
.kv-evidence caption { text-align: left; font-weight: 600 }
"""


def write_all(results: dict[str, Any], folder: Path) -> None:
    (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    summary = [{name: cell for name, cell in row.items() if not name.startswith("by_")} for row in results["summary"]]
    for name, rows in (("summary.csv", summary), ("answers.csv", results["answers"])):
        with (folder / name).open("w", newline="", encoding="utf-8-sig") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows({key: _as_text(cell) for key, cell in row.items()} for row in rows)
    page = (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        "<title>kvdemo evaluation</title><style>:root { color-scheme: light dark; font-family: system-ui } "
        f"body {{ max-width: 70em; margin: 2em auto; padding: 0 1em }} {STYLE}</style>"
        f"<h1>kvdemo evaluation</h1>{fragment(results)}</html>"
    )
    (folder / "results.html").write_text(page, encoding="utf-8")


def _as_text(cell: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running a reply as a formula."""
    return "'" + cell if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def fragment(results: dict[str, Any]) -> str:
    """The table of results and the depth-by-ratio maps."""
    strategies: dict[str, list[dict[str, Any]]] = {}
    for row in results["summary"]:
        strategies.setdefault(row["strategy"], []).append(row)
    ratios = sorted({row["ratio"] for rows in strategies.values() for row in rows if _has_ratio(rows)}) or [0.0]
    head = "".join(f"<th>{ratio:.0%} removed</th>" for ratio in ratios)
    body = ""
    for name, rows in sorted(strategies.items(), key=lambda item: (_has_ratio(item[1]), -_mean_accuracy(item[1]))):
        cells = "".join(_cell(row, 1 if _has_ratio(rows) else len(ratios)) for row in rows)
        body += f"<tr><th>{_title(name)}</th>{cells}</tr>"
    maps = "".join(_map(name, rows) for name, rows in strategies.items() if rows[0]["by_depth"])
    return (
        f'<div class="kv-evidence"><p><b>{escape(results["model"])}</b>, {results["cases"]} cases, '
        f"{results['max_new_tokens']} greedy tokens. Each cell gives the answers found, with a 95% interval; "
        "then drift (KL per token), ROUGE-L against the full cache's reply, and bytes as a share of its bytes.</p>"
        f'<div class="scroll"><table><tr><th>Strategy</th>{head}</tr>{body}</table></div>'
        "<h3>By depth and ratio</h3><p>Answers found, by how far into the context the answer lies.</p>"
        f'<div class="maps">{maps or "No answer occurs word for word in its context."}</div></div>'
    )


def _has_ratio(rows: list[dict[str, Any]]) -> bool:
    return len(rows) > 1 or rows[0]["ratio"] > 0


def _mean_accuracy(rows: list[dict[str, Any]]) -> float:
    return float(sum(row["accuracy"] for row in rows) / len(rows))


def _title(name: str) -> str:
    return escape(available()[name].title if name in available() else name)


def _shade(share: float) -> str:
    return f'style="background:rgba(0,114,178,{0.5 * share:.2f})"'


def _cell(row: dict[str, Any], span: int) -> str:
    note = "" if row["ratio"] else "Removing nothing: "
    return (
        f'<td colspan="{span}" {_shade(row["accuracy"])}>{note}<b>{row["accuracy"]:.0%}</b> '
        f"({row['accuracy_low']:.0%}–{row['accuracy_high']:.0%})<small>drift {row['drift']:.2f} · "
        f"ROUGE-L {row['rouge_l']:.2f} · bytes {row['bytes_share']:.2f}</small></td>"
    )


def _map(name: str, rows: list[dict[str, Any]]) -> str:
    head = "".join(f"<th>{row['ratio']:.0%}</th>" for row in rows)
    body = ""
    for depth in rows[0]["by_depth"]:
        counts = [row["by_depth"][depth] for row in rows]
        cells = "".join(f"<td {_shade(right / total)}>{right}/{total}</td>" for right, total in counts)
        body += f"<tr><th>{float(depth):.0%} in</th>{cells}</tr>"
    return f"<table><caption>{_title(name)}</caption><tr><th>Removed</th>{head}</tr>{body}</table>"
