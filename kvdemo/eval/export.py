"""An evaluation's results as JSON, CSV and HTML."""

import csv
import json
from html import escape
from pathlib import Path
from typing import Any

from kvdemo.schema.plugins import available

Row = dict[str, Any]  # one strategy at one ratio, in the results' summary

STYLE = """
.kv-evidence table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: 13px; margin: 6px 0 }
.kv-evidence th, .kv-evidence td { padding: 4px 10px; text-align: center; border: 0; border-bottom: 1px solid #8884 }
.kv-evidence tr { border: 0 }
.kv-evidence th:first-child { text-align: left }
.kv-evidence small { display: block; font-size: 11px; opacity: .85 }
.kv-evidence td span { display: inline-block }
.kv-evidence dt { display: inline; font-weight: 600 }
.kv-evidence dd { display: inline; margin: 0 }
.kv-evidence dl div { margin: 2px 0 }
.kv-evidence .scroll { overflow-x: auto }
.kv-evidence .maps { display: flex; flex-wrap: wrap; gap: 8px 28px }
.kv-evidence caption { text-align: left; font-weight: 600 }
@media (max-width: 480px) {
  /* A strategy's name takes a line of its own, and its results share the width below. */
  .kv-evidence .scroll table { width: 100% }
  .kv-evidence .scroll tr { display: grid; grid-template-columns: repeat(var(--columns), minmax(76px, 1fr)) }
  .kv-evidence .scroll tr > * { padding: 4px 2px; font-size: 12px }
  .kv-evidence .scroll th:first-child { grid-column: 1 / -1; border: 0; padding-top: 8px }
  .kv-evidence .scroll tr:first-child th:first-child { display: none }
  .kv-evidence small span { display: block }
  .kv-evidence .between { display: none }
}
"""

# By the summary's key. Results from an older release lack the last two.
TERMS = {
    "accuracy": (
        "Answers found",
        "The bold figure: the share of replies that hold the right answer. Its 95% interval follows.",
    ),
    "drift": (
        "Drift",
        "How far compression moves the model's odds for each next word from what the full cache gives. "
        "0 is no change, and higher is further off. It is the mean KL divergence per token, in nats.",
    ),
    "rouge_l": ("ROUGE-L", "How much of the reply's wording matches the full cache's reply, from 0 to 1."),
    "size": ("Size", "The compressed context's memory, as a share of the full cache's at 16 bits per number."),
    "held_bytes": ("Held", "The cache's memory at the end, with the question and the reply, counted the same way."),
}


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
    """The terms, the tables of results and the depth-by-ratio maps."""
    strategies: dict[str, list[Row]] = {}
    for row in results["summary"]:
        strategies.setdefault(row["strategy"], []).append(row)
    ranked = sorted(strategies.values(), key=_mean_accuracy, reverse=True)
    fixed, evicting = [rows for rows in ranked if not _has_ratio(rows)], [rows for rows in ranked if _has_ratio(rows)]
    tables = _table("Strategies with no ratio", ["Result"], fixed)
    for columns in dict.fromkeys(tuple(map(amount_of, rows)) for rows in evicting):
        alike = [rows for rows in evicting if tuple(map(amount_of, rows)) == columns]
        tables += _table(f"Strategies by {'size' if alike[0][0].get('target_size') else 'ratio'}", list(columns), alike)
    terms = "".join(
        f"<div><dt>{term}.</dt> <dd>{meaning}</dd></div>"
        for key, (term, meaning) in TERMS.items()
        if key in results["summary"][0]
    )
    maps = "".join(_map(name, rows) for name, rows in strategies.items() if rows[0]["by_depth"])
    return (
        f'<div class="kv-evidence"><p><b>{escape(results["model"])}</b>, {results["cases"]} cases, '
        f"{results['max_new_tokens']} greedy tokens.</p><dl>{terms}</dl>{tables}"
        "<h3>By depth and ratio</h3><p>Answers found, by how far into the context the answer lies.</p>"
        f'<div class="maps">{maps or "No answer occurs word for word in its context."}</div></div>'
    )


def _table(caption: str, columns: list[str], strategies: list[list[Row]]) -> str:
    """One line per strategy. Where many ratios make it scroll, the keyboard can scroll it too."""
    head = "".join(f"<th>{column}</th>" for column in columns)
    body = "".join(f"<tr><th>{_title(rows[0]['strategy'])}</th>{''.join(map(_cell, rows))}</tr>" for rows in strategies)
    return (
        f'<div class="scroll" tabindex="0" role="region" aria-label="{caption}">'
        f'<table style="--columns: {len(columns)}">'
        f"<caption>{caption}</caption><tr><th>Strategy</th>{head}</tr>{body}</table></div>"
    )


def _has_ratio(rows: list[Row]) -> bool:
    return len(rows) > 1 or rows[0]["ratio"] > 0 or bool(rows[0].get("target_size"))


def amount_of(row: Row) -> str:
    """Results from an older release have no `target_size`."""
    return f"size {100 * row['target_size']:.3g}%" if row.get("target_size") else f"{row['ratio']:.0%} removed"


def _mean_accuracy(rows: list[Row]) -> float:
    return float(sum(row["accuracy"] for row in rows) / len(rows))


def _title(name: str) -> str:
    return escape(available()[name].title if name in available() else name)


def _shade(share: float) -> str:
    return f'style="background:rgba(0,114,178,{0.5 * share:.2f})"'


def _cell(row: Row) -> str:
    figures = [f"drift {row['drift']:.2f}", f"ROUGE-L {row['rouge_l']:.2f}"]
    if "size" in row:
        figures.append(f"size {row['size']:.0%}")
    if "held_bytes" in row:
        figures.append(f"held {row['held_bytes'] / 1e6:.2f} MB")
    small = '<span class="between">&nbsp;·&nbsp;</span>'.join(f"<span>{figure}</span>" for figure in figures)
    return (
        f"<td {_shade(row['accuracy'])}><b>{row['accuracy']:.0%}</b> "
        f"<span>({row['accuracy_low']:.0%}–{row['accuracy_high']:.0%})</span><small>{small}</small></td>"
    )


def _map(name: str, rows: list[Row]) -> str:
    head = "".join(f"<th>{amount_of(row).removesuffix(' removed')}</th>" for row in rows)
    body, corner = "", "Depth" if rows[0].get("target_size") else "Removed"
    for depth in rows[0]["by_depth"]:
        counts = [row["by_depth"][depth] for row in rows]
        cells = "".join(f"<td {_shade(right / total)}>{right}/{total}</td>" for right, total in counts)
        body += f"<tr><th>{float(depth):.0%} in</th>{cells}</tr>"
    return f"<table><caption>{_title(name)}</caption><tr><th>{corner}</th>{head}</tr>{body}</table>"
