"""The Results tab: the evaluations that ship in kvdemo/data, as a ranking and as tables.

benchmarks/evidence.py makes them.
"""

import functools
import json
import math
from collections.abc import Callable
from importlib import resources
from typing import Any

from kvdemo.schema.lane import Lane
from kvdemo.schema.registry import available
from kvdemo.schema.rows import Row
from kvdemo.templates import macros

DATA = resources.files("kvdemo") / "data"
ALIKE = 0.07  # a lane counts among those of a size if it holds within this share of it
IN_WORDS = {"q4_0 (while_reading=False)": "q4_0, rounded after the prefill"}  # for a visitor, who has seen no option


def shipped() -> list[dict[str, Any]]:
    """Each has a `title` and an `about` besides its results."""
    files = sorted((DATA / "evidence").iterdir(), key=lambda file: file.name)
    return [json.loads(file.read_text("utf-8")) for file in files]


def ranking() -> dict[str, Any]:
    """Each strategy with its usual options, in groups that hold equal memory, and in each group by drift."""
    results = shipped()[0]
    full, *others = results["summary"]
    rows = [row for row in others if row["strategy"] in available() and row["setting"] == Lane(row["strategy"]).setting]
    rows.sort(key=lambda row: row["drift"])
    sizes = sorted({row["target_size"] for row in rows if row["target_size"]})
    groups = {
        f"In {size:.0%} of the memory": [row for row in rows if abs(row["held_share"] / size - 1) <= ALIKE]
        for size in sizes
    }
    ranked = [row for group in groups.values() for row in group]
    groups["In more memory"] = [row for row in rows if row not in ranked]
    return {
        "advice": _advice(min(ranked, key=lambda row: row["drift"]), next(r for r in rows if r["strategy"] == "q4_0")),
        "about": f"{results['model'].rpartition('/')[2]} answered {results['cases']} questions on "
        f"{results['contexts']} articles, and got {full['correct']} right with its full cache. Each text was "
        "compressed before its questions were known.",
        "cases": results["cases"],
        "groups": [{"title": title, "lanes": list(map(_ranked_lane, group))} for title, group in groups.items()],
    }


def _slider_size(row: Row) -> int | None:
    """In percent. The slider sets the size of the text's cache, where the evaluation set that of all a lane holds."""
    return round(100 * row["size"]) if Lane(row["strategy"]).follows_ratio else None


def _ranked_lane(row: Row) -> dict[str, Any]:
    fields = ("strategy", "setting", "held_share", "correct", "drift", "drift_low", "drift_high")
    return {name: row[name] for name in fields} | {"slider_size": _slider_size(row)}


def _advice(best: Row, q4_0: Row) -> str:
    place = f", with the slider at size {size}%" if (size := _slider_size(best)) else ""
    return (
        f"Use {best['setting']}{place}. With the question and the reply it holds {best['held_share']:.0%} of the "
        f"full cache's memory, and it drifts only {best['drift']:#.2g}. If you serve with llama.cpp, use its own q4_0, "
        f"which holds {q4_0['held_share']:.0%} and drifts {q4_0['drift']:#.2g}."
    )


def figures(results: dict[str, Any]) -> list[list[str]]:
    """A table, its header first, by memory and then by drift. docs/results.md has the same."""
    from kvdemo.eval.output.results_page import likelihood

    columns: dict[str, Callable[[dict[str, Any]], str]] = {
        "Lane": lambda row: row["name"],
        "Held": lambda row: f"{row['held_share']:.1%}",
        "Drift": lambda row: f"{row['drift']:.4f}",
    }
    if "correct" in results["summary"][0]:
        columns[f"Right of {results['cases']}"] = lambda row: str(row["correct"])
        columns["Lost, gained"] = lambda row: f"{row['lost']}, {row['gained']}"
        columns["Change in log-probability"] = likelihood
    rows = sorted(results["summary"], key=lambda row: (-round(math.log2(row["held_share"])), row["drift"]))
    return [list(columns), *([cell(row) for cell in columns.values()] for row in rows)]


def llama_cpp_drift() -> list[list[str]]:
    """A table, its header first."""
    drifts = json.loads((DATA / "llama_cpp_drift.json").read_text("utf-8"))
    rows = [[name, f"{drift['kvdemo']:.5f}", f"{drift['llama.cpp']:.5f}"] for name, drift in drifts.items()]
    return [["Format", "Our lane's drift", "llama.cpp's"], *rows]


@functools.cache
def evidence_html() -> str:
    from kvdemo.eval.output import results_page  # matplotlib and scipy take a second, which the start need not wait for

    def in_words(results: dict[str, Any]) -> list[list[str]]:
        return [[IN_WORDS.get(name, name), *cells] for name, *cells in figures(results)]

    template = macros("server/page/evidence.html.jinja", shared=results_page.results_macros(), figures=in_words)
    return str(template.tab(shipped(), llama_cpp_drift(), results_page.TERMS))
