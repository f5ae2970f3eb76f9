"""Measures the tables of quality in docs/results.md, ships them for the page, and prints them.

python benchmarks/evidence.py STUDY FILE [--out FOLDER]. A run that was stopped goes on from its journal.
"""

import argparse
import functools
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import context_alone
import evidence_rows

import kvdemo
from kvdemo.api.runs import as_model
from kvdemo.eval.output import chart
from kvdemo.schema.registry import available
from kvdemo.schema.rows import Row
from kvdemo.server.page.evidence import figures

ROOT = Path(__file__).parents[1]
MODEL, LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
LEADERS = ["q4_0", "kvzip:size=1/16", "auto:size=1/16|1/64"]
READ_THE_QUESTION = "snapkv adakv pyramidkv chunkkv criticalkv tova h2o observed_attention prefixkv".split()
ALONE = context_alone.ContextAlone.name
AS_Q4_0 = 0.28  # the share of the bytes that it holds

# In the order of the page, each with its title and what it holds.
TABLES = {
    "strategies": (
        "Every strategy",
        "SmolLM2-360M on ten XQuAD articles of about 800 tokens, with four questions each. A total size counts all the "
        "bytes that a lane holds, and 28% is what q4_0 holds.",
    ),
    "visible": (
        "With the question in view",
        "The same articles and questions. These methods were made to see the question, so here each question is "
        "compressed with its text, and no cache can be used again.",
    ),
    "stories": (
        "Long stories",
        "SmolLM2-360M on seven stories from FairytaleQA of 2,000 to 7,900 tokens, with ten questions each. The four "
        "longest also hold the planted facts.",
    ),
    "facts": (
        "Planted facts",
        "Two stories of about 4,200 tokens, one of 7,300 and one of 7,900, with 14 codes, 14 names and 14 dates "
        "planted in each.",
    ),
    "answers": ("Long answers", "The three shorter stories, each retold in up to 400 tokens."),
    "larger": ("A larger model", "SmolLM2-1.7B on two of the articles, with ten questions each."),
}

Tables = Iterator[tuple[str, kvdemo.Results]]
notify = functools.partial(print, flush=True)


def _evaluate(name: str, rows: list[Row], lanes: list[str], out: Path, **settings: Any) -> kvdemo.Results:
    """With q4_0 on the context alone as one more lane."""
    model = as_model(name)
    results = kvdemo.evaluate(model, rows, [*lanes, ALONE], out=out, notify=notify, **settings)
    context_alone.credit(results, model, rows)
    return results


def strategies(xquad: Path, out: Path) -> Tables:
    lanes = [name for name in available() if name not in ("auto", "think_keys", ALONE)]
    lanes += ["q4_0:while_reading=false", "think_keys:ratio=0.5"]
    lanes += [f"{name}:size=0.1" for name in ("kvzip", "kvgrad", "attention_matching", "auto")]
    rows = evidence_rows.articles(xquad, 4)
    yield "strategies", _evaluate(MODEL, rows, lanes, out, sizes=[AS_Q4_0], total_bytes=True)


def visible(xquad: Path, out: Path) -> Tables:
    rows = evidence_rows.articles(xquad, 4)
    settings: dict[str, Any] = {"sizes": [AS_Q4_0], "total_bytes": True, "question_visible": True}
    yield "visible", kvdemo.evaluate(MODEL, rows, READ_THE_QUESTION, out=out, notify=notify, **settings)


def larger(xquad: Path, out: Path) -> Tables:
    rows = evidence_rows.articles(xquad, 10, evidence_rows.ARTICLES[:2])
    yield "larger", _evaluate(LARGER, rows, ["q4_0", "auto:ratio=0.75|0.9"], out)


def stories(fairytales: Path, out: Path) -> Tables:
    tables = evidence_rows.stories(fairytales, 10)
    _evaluate(MODEL, [row for rows in tables.values() for row in rows], LEADERS, out)
    for name, rows in tables.items():
        (out / name).mkdir(exist_ok=True)
        shutil.copy(out / "journal.jsonl", out / name)
        yield name, _evaluate(MODEL, rows, LEADERS, out / name)


def ship(name: str, results: kvdemo.Results) -> dict[str, Any]:
    """Without the answers, which quote the data, or the tests between lanes."""
    title, about = TABLES[name]
    shipped = {"title": title, "about": about, **results.data, "data": "XQuAD" if "article" in about else "FairytaleQA"}
    del shipped["answers"], shipped["comparisons"]
    path = ROOT / "kvdemo/data/evidence" / f"{list(TABLES).index(name) + 1}-{name}.json"
    path.write_text(json.dumps(shipped, indent=1) + "\n", encoding="utf-8")
    if name == "strategies":
        (ROOT / "assets/evidence.svg").write_bytes(chart.rendered(shipped, "svg"))
    return shipped


def table(results: dict[str, Any]) -> list[str]:
    header, *rows = figures(results)
    lines = [header, ["---"] * len(header), *rows]
    return [f"| {' | '.join(cells)} |" for cells in lines]


STUDIES = {study.__name__: study for study in (strategies, visible, stories, larger)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("file", type=Path, help="XQuAD's English file, or for the stories that of fairytaleqa.py")
    parser.add_argument("--out", type=Path, default=Path("kvdemo-eval"))
    arguments = parser.parse_args()
    kvdemo.register(context_alone.ContextAlone)
    for name, results in STUDIES[arguments.study](arguments.file, arguments.out / arguments.study):
        print("", *TABLES[name], *table(ship(name, results)), sep="\n")
