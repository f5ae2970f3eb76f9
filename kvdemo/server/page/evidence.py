"""The Evidence tab: the evaluations that ship in kvdemo/data/evidence, as HTML."""

import functools
import json
from html import escape
from importlib import resources
from typing import Any

INTRODUCTION = (
    "<p>Each strategy compresses an article once, knowing no question. It is then asked all of the article's "
    "questions. <b>The model is small</b>, and a large one may rank the strategies differently. "
    "<code>kvdemo eval</code> measures the same on your own model and text.</p>"
)
CREDIT = (
    "<p>The articles and questions are from XQuAD (Artetxe, Ruder and Yogatama, 2019; CC BY-SA 4.0). They were "
    "written by Wikipedia's authors and by the crowd workers of SQuAD 1.1 (Rajpurkar et al., 2016).</p>"
)


def shipped() -> list[dict[str, Any]]:
    """The one with the most lanes first."""
    files = (resources.files("kvdemo") / "data" / "evidence").iterdir()
    return sorted((json.loads(file.read_text("utf-8")) for file in files), key=lambda results: -len(results["summary"]))


@functools.cache
def evidence_html() -> str:
    from kvdemo.eval.output import results_page  # matplotlib and scipy take a second, which the start need not wait for

    sections = []
    for results in shipped():
        articles = f"{results['contexts']} {'article' if results['contexts'] == 1 else 'articles'}"
        name = escape(results["model"].rpartition("/")[2])
        figures = results_page.details(
            f"The figures of all {len(results['summary'])} lanes", results_page.tables(results)
        )
        sections.append(f"<h3>{name}, on {articles}</h3>{results_page.headline(results)}{figures}")
    return f'<div class="kv-evidence">{INTRODUCTION}{"".join(sections)}{CREDIT}</div>'
