"""An evaluation's results as HTML: the verdict, the chart, the answers that changed, and then every figure.

The markup is in results_page.html.jinja. This file picks and words the figures that go into it.
"""

import functools
import json
from typing import Any, NamedTuple

from kvdemo.eval.advice import points
from kvdemo.eval.output import chart
from kvdemo.eval.output.results_style import STYLE
from kvdemo.eval.results import by_lane
from kvdemo.schema.rows import Row
from kvdemo.templates import macros

Results = dict[str, Any]

MOST_SHOWN = 50  # changed answers of one lane, or skipped cases
TERMS = {
    "Drift": "How far compression moves the model's probabilities for each next word from what the full cache gives. "
    "0 is no change, and higher is further off. It is the mean KL divergence per token, in nats.",
    "Answer": "The change in the published answer's log-probability: this lane's less the full cache's, in nats, as a "
    "mean over all questions. Below 0, the answers became less likely. Then come how many became under half, "
    "and over twice, as likely.",
    "Agreement": "The share of replies that are the full cache's, word for word.",
    "Holds": "All of a lane's bytes at the end of a reply, as a share of the full cache's, at 16 bits per number.",
    "Context": "The same for the compressed context alone: its size.",
    "Intervals": "They are 95%, and allow for the questions on one context being alike.",
}


class Changes(NamedTuple):
    """The answers of one lane that score differently from the full cache's."""

    name: str
    pairs: list[tuple[Row, Row]]  # each with the full cache's, the greatest loss first
    worse: int
    better: int


def page(results: Results) -> str:
    return str(results_macros().page(results))


def in_notebook(results: Results) -> str:
    return str(results_macros().in_notebook(results))


@functools.cache
def results_macros() -> Any:
    functions = (by_amounts, changed_answers, interval, points, small_figures, terms_of)
    return macros(
        "eval/output/results_page.html.jinja",
        as_json=functools.partial(json.dumps, ensure_ascii=False),
        depth_titles=lambda depths: [f"{float(depth):.0%} in" for depth in depths],
        chart=chart,
        MOST_SHOWN=MOST_SHOWN,
        STYLE=STYLE,
        **{function.__name__: function for function in functions},
    )


def changed_answers(results: Results) -> tuple[list[Changes], list[Changes]]:
    """Those of the lanes that the verdict names, and those of the others. A perplexity has no answers."""
    if "perplexity" in results["summary"][0]:
        return [], []
    answers, verdict = by_lane(results), results["verdict"]

    def changes(lane: int) -> Changes:
        pairs = [(now, was) for now, was in zip(answers[lane], answers[0], strict=True) if now["score"] != was["score"]]
        pairs.sort(key=lambda pair: pair[0]["score"] - pair[1]["score"])
        worse = sum(now["score"] < was["score"] for now, was in pairs)
        return Changes(results["summary"][lane]["name"], pairs, worse, len(pairs) - worse)

    named = [lane for lane in (verdict["lane"], verdict["smaller"]) if lane]
    return list(map(changes, named)), [changes(lane) for lane in range(1, len(answers)) if lane not in named]


def by_amounts(results: Results) -> dict[tuple[str, ...], list[list[Row]]]:
    """Each setting's rows, the best setting first. Settings that ran at the same amounts share a table."""
    settings: dict[str, list[Row]] = {}
    for row in results["summary"]:
        settings.setdefault(row["setting"], []).append(row)
    grouped: dict[tuple[str, ...], list[list[Row]]] = {}
    for rows in sorted(settings.values(), key=lambda rows: -max(row["score"] for row in rows)):
        amounts = tuple(amount_of(row, results.get("total_bytes", False)) for row in rows)
        grouped.setdefault(amounts, []).append(rows)
    return grouped


def terms_of(results: Results) -> dict[str, str]:
    """The meaning of each figure that these results have."""
    full, title = results["summary"][0], chart.score_title(results)
    absent = [term for term, field in (("Answer", "logprob"), ("Agreement", "agreement")) if field not in full]
    terms = {term: meaning for term, meaning in TERMS.items() if term not in absent}
    return {title: f"The bold figure, from 0 to 100. {terms.pop(title, '')}".strip()} | terms


def amount_of(row: Row, total_bytes: bool = False) -> str:
    """How much a lane was asked to compress. With `total_bytes`, a size counts the question and the reply too."""
    if row["name"] == row["setting"]:  # it takes no amount, whatever ratio it was given
        return "nothing removed"
    if size := row.get("target_size"):
        return f"{'total size' if total_bytes else 'size'} {100 * size:.3g}%"
    if budget := row.get("budget"):
        return f"budget {budget}"
    return f"{100 * row['ratio']:.3g}% removed"


def interval(row: Row, name: str, factor: int, digits: int) -> str:
    """Empty if there is none."""
    low, high = row[f"{name}_low"], row[f"{name}_high"]
    return "" if low is None else f" ({factor * low:.{digits}f}–{factor * high:.{digits}f})"


def likelihood(row: Row) -> str:
    """The change in the answers' log-probability from the full cache's. Its heading must say that it is a change."""
    return f"{row['logprob_change']:+.2f} ({row['less_likely']} down, {row['more_likely']} up)"


def small_figures(row: Row) -> list[str]:
    """What a lane's cell shows under its score."""
    figures = []
    if "logprob" in row and row["lane"]:
        figures.append(f"answer changed by {likelihood(row)}")
    if "perplexity" in row:
        figures.append(f"perplexity {row['perplexity']:.2f}")
    figures.append(f"drift {row['drift']:.3f}{interval(row, 'drift', 1, 3)}")
    if "agreement" in row and "accuracy" in row:
        figures.append(f"agreement {row['agreement']:.0%}")
    held = f"holds {row['held_share']:.0%}" + (f", {row['held_bytes'] / 1e6:.2f} MB" if "held_bytes" in row else "")
    return [*figures, held, f"context {row['size']:.0%}"]
