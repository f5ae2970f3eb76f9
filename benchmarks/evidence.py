"""Measures the tables of quality in docs/results.md, ships them for the page, and prints them.

python benchmarks/evidence.py STUDY FILE [--out FOLDER]. A run that was stopped goes on from its journal.
"""

import argparse
import functools
import json
import math
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import context_alone
import evidence_kinds
import evidence_rows

import kvdemo
from kvdemo.api.runs import as_model
from kvdemo.eval import statistics
from kvdemo.eval.advice import advice
from kvdemo.eval.output import chart
from kvdemo.eval.results import by_lane
from kvdemo.schema.registry import available
from kvdemo.schema.rows import Row
from kvdemo.server.page.evidence import figures, shipped

ROOT = Path(__file__).parents[1]
MODEL, LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
LEADERS = ["q4_0", "kvzip:size=1/16", "auto:size=1/16|1/32"]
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
    "facts": (
        "Planted facts",
        "SmolLM2-360M on six stories from FairytaleQA of 2,500 to 7,300 tokens. Each has 14 codes, 14 names and 14 "
        "dates planted in it, and half of them are asked for.",
    ),
    "stories": ("Long stories", "The same six stories, each with six of its own questions."),
    "answers": ("Long answers", "The three shortest of those stories, each retold in up to 400 tokens."),
    "larger": ("A larger model", "SmolLM2-1.7B on one of those stories, of 4,300 tokens, with 24 of its 42 facts."),
    "kinds": (
        "Code, tables and logs",
        "SmolLM2-360M on two Python modules, two generated tables and two generated logs, each of 800 to 900 tokens. "
        "Every question gives the start of a line and asks for the rest.",
    ),
    "system": (
        "A long system prompt",
        "SmolLM2-360M on two of the articles, behind a system prompt of 42 facts and 600 tokens. Half of the "
        "questions are on the article, and half on the facts.",
    ),
}
DATA = dict.fromkeys(TABLES, "XQuAD") | dict.fromkeys(("facts", "stories", "answers", "larger"), "FairytaleQA")
DATA["kinds"] = "evidence_kinds.py"
FEWEST_TEXTS = 6  # for an interval over texts

Tables = Iterator[tuple[str, kvdemo.Results]]
notify = functools.partial(print, flush=True)


def _evaluate(name: str, rows: list[Row], lanes: list[str], out: Path, **settings: Any) -> kvdemo.Results:
    """With q4_0 on the context alone as one more lane."""
    model = as_model(name)
    results = kvdemo.evaluate(model, rows, [*lanes, ALONE], out=out, notify=notify, **settings)
    context_alone.credit(results, model, rows)
    return results


def strategies(xquad: Path, out: Path, only: Collection[str] = ()) -> Tables:
    lanes = [name for name in available() if name not in ("auto", "think_keys", ALONE)]
    lanes += ["q4_0:while_reading=false", "think_keys:ratio=0.5"]
    lanes += [f"{name}:size=0.1" for name in ("kvzip", "kvgrad", "attention_matching", "auto")]
    lanes = [lane for lane in lanes if not only or lane == "q4_0" or lane.partition(":")[0] in only]
    rows = evidence_rows.articles(xquad, 4)
    yield "strategies", _evaluate(MODEL, rows, lanes, out, sizes=[AS_Q4_0], total_bytes=True)


def visible(xquad: Path, out: Path) -> Tables:
    rows = evidence_rows.articles(xquad, 4)
    settings: dict[str, Any] = {"sizes": [AS_Q4_0], "total_bytes": True, "question_visible": True}
    yield "visible", kvdemo.evaluate(MODEL, rows, READ_THE_QUESTION, out=out, notify=notify, **settings)


def larger(fairytales: Path, out: Path) -> Tables:
    rows = evidence_rows.stories(fairytales, 0, 1, evidence_rows.STORIES[:1])["facts"][:24]
    yield "larger", _evaluate(LARGER, rows, [lane for lane in LEADERS if "kvzip" not in lane], out)


def stories(fairytales: Path, out: Path) -> Tables:
    tables = evidence_rows.stories(fairytales, 6, 2)
    _evaluate(MODEL, [row for rows in tables.values() for row in rows], LEADERS, out)
    for name, rows in tables.items():
        (out / name).mkdir(exist_ok=True)
        shutil.copy(out / "journal.jsonl", out / name)
        yield name, _evaluate(MODEL, rows, LEADERS, out / name)


def kinds(_: Path, out: Path) -> Tables:
    tables = evidence_kinds.kinds()
    results = _evaluate(MODEL, [row for rows in tables.values() for row in rows], LEADERS, out)
    for kind, rows in tables.items():
        questions = {row["question"] for row in rows}
        for lane, replies in zip(results, by_lane(results.data), strict=True):
            right = [reply["correct"] for reply in replies if reply["question"] in questions]
            notify(f"{kind}, {lane['name']}: {sum(right)} of {len(right)}")
    yield "kinds", results


def system(xquad: Path, out: Path) -> Tables:
    prompt, rows = evidence_rows.behind_a_system_prompt(xquad, 7)
    yield "system", kvdemo.evaluate(MODEL, rows, ["q4_0", "auto:size=1/16"], system=prompt, out=out, notify=notify)


def against_q4_0(results: dict[str, Any]) -> list[Row]:
    """Each lane of auto's, less q4_0. The intervals are over texts, or over questions where the texts are too few."""
    lanes = list(zip(results["summary"], by_lane(results), strict=True))
    theirs = next((replies for lane, replies in lanes if lane["name"] == "q4_0"), [])
    over = "texts" if results["contexts"] >= FEWEST_TEXTS else "questions"
    groups = [reply["context" if over == "texts" else "case"] for reply in theirs]

    def difference(ours: list[Row], measure: str) -> Row:
        return statistics.paired(*([reply[measure] for reply in side] for side in (ours, theirs)), groups)

    return [
        {"name": lane["name"], "over": over, **{measure: difference(ours, measure) for measure in ("correct", "drift")}}
        for lane, ours in lanes
        if lane["strategy"] == "auto" and "correct" in lane
    ]


def _with_the_other_lanes(results: dict[str, Any], earlier: dict[str, Any]) -> dict[str, Any]:
    """The lanes that were not measured again stay as they were shipped. The full cache shows that they still can."""
    if not math.isclose(results["summary"][0]["logprob"], earlier["summary"][0]["logprob"], rel_tol=1e-3):
        raise SystemExit("The full cache answers differently than it did, so measure every lane again.")
    fresh = {row["name"]: row for row in results["summary"]}
    summary = [fresh.get(row["name"], row) | {"lane": row["lane"]} for row in earlier["summary"]]
    return results | {"summary": summary}


def ship(name: str, results: dict[str, Any], whole: bool) -> dict[str, Any]:
    """Without the answers, which quote the data, the tests between lanes, or the times, which are `make bench`'s."""
    title, about = TABLES[name]
    path = ROOT / "kvdemo/data/evidence" / f"{list(TABLES).index(name) + 1}-{name}.json"
    results = {"title": title, "about": about, **results, "data": DATA[name], "against_q4_0": against_q4_0(results)}
    del results["answers"], results["comparisons"]
    results["summary"] = [{key: row[key] for key in row if key != "compress_s"} for row in results["summary"]]
    if not whole:
        results = _with_the_other_lanes(results, json.loads(path.read_text("utf-8")))
    results["verdict"] = advice(results, results["verdict"]["tolerance"])  # on the rows as they are shipped
    path.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    if name == "strategies":
        (ROOT / "assets/evidence.svg").write_bytes(chart.rendered(results, "svg"))
    return results


def _markdown(header: list[str], *rows: list[str]) -> list[str]:
    return [f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows)]


def table(results: dict[str, Any]) -> list[str]:
    return _markdown(*figures(results))


def differences() -> list[str]:
    """The table of every shipped comparison with q4_0."""

    def cell(found: Row, scale: int, digits: int) -> str:
        difference, low, high = (f"{scale * found[part]:+.{digits}f}" for part in ("difference", "low", "high"))
        return f"{difference} ({low} to {high})"

    rows = [
        [results["title"], row["name"], cell(row["correct"], 100, 1), cell(row["drift"], 1, 3), row["over"]]
        for results in shipped()
        for row in results.get("against_q4_0", ())
    ]
    return _markdown(["Table", "Lane", "Right, in points", "Drift", "Interval over"], *rows)


STUDIES = {study.__name__: study for study in (strategies, visible, stories, larger, kinds, system)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("file", type=Path, nargs="?", help="XQuAD's English file, or that of fairytaleqa.py")
    parser.add_argument("--out", type=Path, default=Path("kvdemo-eval"))
    parser.add_argument("--only", nargs="+", help="of the study 'strategies', measure only these again")
    arguments = parser.parse_args()
    kvdemo.register(context_alone.ContextAlone)
    study = functools.partial(strategies, only=arguments.only) if arguments.only else STUDIES[arguments.study]
    for name, results in study(arguments.file, arguments.out / arguments.study):
        print("", *TABLES[name], *table(ship(name, results.data, not arguments.only)), sep="\n")
    print("", *differences(), sep="\n")
