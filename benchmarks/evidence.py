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

import evidence_rows

import kvdemo
from kvdemo.schema.registry import available
from kvdemo.schema.rows import Row

ROOT = Path(__file__).parents[1]
MODEL, LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
Q4_0 = ["q4_0", "q4_0:while_reading=false"]
LEADERS = [*Q4_0, "kvzip:size=1/16", "auto:size=1/16|1/64"]
AS_Q4_0 = 0.28  # the share of the bytes that it holds

Tables = Iterator[tuple[str, kvdemo.Results]]


def _evaluate(model: str, rows: list[Row], lanes: list[str], out: Path, **settings: Any) -> kvdemo.Results:
    return kvdemo.evaluate(model, rows, lanes, out=out, notify=functools.partial(print, flush=True), **settings)


def strategies(xquad: Path, out: Path) -> Tables:
    lanes = [name for name in available() if name not in ("auto", "think_keys")]
    lanes += [Q4_0[1], "think_keys:ratio=0.5", *(f"{name}:size=0.1" for name in ("kvzip", "kvgrad", "attention_matching", "auto"))]
    rows = evidence_rows.articles(xquad, 4)
    yield "strategies", _evaluate(MODEL, rows, lanes, out, sizes=[AS_Q4_0], total_bytes=True)


def visible(xquad: Path, out: Path) -> Tables:
    rows, lanes = evidence_rows.articles(xquad, 4), ["snapkv,adakv,pyramidkv,chunkkv,criticalkv"]
    yield "visible", _evaluate(MODEL, rows, lanes, out, sizes=[AS_Q4_0], total_bytes=True, question_visible=True)


def larger(xquad: Path, out: Path) -> Tables:
    rows = evidence_rows.articles(xquad, 10, evidence_rows.ARTICLES[:3])
    yield "larger", _evaluate(LARGER, rows, [*Q4_0, "kvzip:size=1/16", "auto"], out)


def stories(fairytales: Path, out: Path) -> Tables:
    tables = evidence_rows.stories(fairytales, 10)
    _evaluate(MODEL, [row for rows in tables.values() for row in rows], LEADERS, out)
    for name, rows in tables.items():
        (out / name).mkdir(exist_ok=True)
        shutil.copy(out / "journal.jsonl", out / name)
        yield name, _evaluate(MODEL, rows, LEADERS, out / name)


def table(results: dict[str, Any]) -> list[str]:
    return []


STUDIES = {study.__name__: study for study in (strategies, visible, larger, stories)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("file", type=Path, help="XQuAD's English file, or for the stories that of fairytaleqa.py")
    parser.add_argument("--out", type=Path, default=Path("kvdemo-eval"))
    arguments = parser.parse_args()
    for name, results in STUDIES[arguments.study](arguments.file, arguments.out / arguments.study):
        print(name, results.verdict)
