"""The Results tab: the evaluations that ship in kvdemo/data, as HTML. benchmarks/evidence.py makes them."""

import functools
import json
import math
from collections.abc import Callable
from html import escape
from importlib import resources
from typing import Any

DATA = resources.files("kvdemo") / "data"
INTRODUCTION = (
    "<p>Each strategy compresses a text once and, unless a table says otherwise, knows no question. <b>The models are "
    "small</b>, and a large one may rank the strategies differently. <code>kvdemo eval</code> measures the same on "
    "your own model and text.</p>"
)
RIGHT = "The replies that hold the published answer. A tiny drift can lose one and gain another."
CREDIT = (
    "<p>The articles are from XQuAD (Artetxe, Ruder and Yogatama, 2019; CC BY-SA 4.0). They were written by "
    "Wikipedia's authors, and their questions by the crowd workers of SQuAD 1.1 (Rajpurkar et al., 2016). The stories "
    "are from FairytaleQA (Xu et al., 2022; Apache-2.0), whose education experts wrote their questions.</p>"
)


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
    rows = [[name, f"{own['kvdemo']:.5f}", f"{own['llama.cpp']:.5f}"] for name, own in drifts.items()]
    return [["Format", "Our lane's drift", "llama.cpp's"], *rows]


@functools.cache
def evidence_html() -> str:
    from kvdemo.eval.output import results_page  # matplotlib and scipy take a second, which the start need not wait for

    def table(header: list[str], *rows: list[str]) -> str:
        """On a phone, each row's figures wrap below its name."""
        return f'<div class="scroll" style="--columns: 3">{results_page.plain_table(header, rows)}</div>'

    sections: list[str] = []
    for results in shipped():
        body = table(*figures(results))
        if not sections:
            title = f"The figures of all {len(results['summary'])} lanes"
            body = results_page.headline(results) + results_page.details(title, body)
        sections.append(f"<h3>{escape(results['title'])}</h3><p>{escape(results['about'])}</p>{body}")
    sections.append(f"<h3>Beside llama.cpp, on the same tokens</h3>{table(*llama_cpp_drift())}")
    terms = results_page.TERMS
    columns = {
        "Held": terms["Holds"],
        "Drift": terms["Drift"],
        "Right": RIGHT,
        "Change in log-probability": terms["Answer"],
    }
    return f'<div class="kv-evidence">{INTRODUCTION}{results_page.legend(columns)}{"".join(sections)}{CREDIT}</div>'
