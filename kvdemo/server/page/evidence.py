"""The Results tab: the evaluations that ship in kvdemo/data, as HTML. benchmarks/evidence.py makes them."""

import functools
import json
import math
from collections.abc import Callable
from importlib import resources
from typing import Any

from kvdemo.templates import macros

DATA = resources.files("kvdemo") / "data"


def shipped() -> list[dict[str, Any]]:
    """Each has a `title` and an `about` besides its results."""
    files = sorted((DATA / "evidence").iterdir(), key=lambda file: file.name)
    return [json.loads(file.read_text("utf-8")) for file in files]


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

    template = macros("server/page/evidence.html.jinja", shared=results_page.results_macros(), figures=figures)
    return str(template.tab(shipped(), llama_cpp_drift(), results_page.TERMS))
