"""An evaluation's results as HTML: the verdict, the chart, the answers that changed, and then every figure."""

import json
from collections.abc import Iterable
from html import escape
from typing import Any

from kvdemo.eval.advice import points
from kvdemo.eval.output import chart
from kvdemo.eval.output.results_style import STYLE
from kvdemo.eval.results import by_lane
from kvdemo.schema.rows import Row

Results = dict[str, Any]

MOST_SHOWN = 50  # changed answers of one lane, or skipped cases
TERMS = {
    "Drift": "How far compression moves the model's probabilities for each next word from what the full cache gives. "
    "0 is no change, and higher is further off. It is the mean KL divergence per token, in nats.",
    "Answer": "How the log-probability of the published answer differs from the full cache's, in nats, over all "
    "questions. Then come how many answers became under half, and over twice, as likely.",
    "Agreement": "The share of replies that are the full cache's, word for word.",
    "Holds": "All of a lane's bytes at the end of a reply, as a share of the full cache's, at 16 bits per number.",
    "Context": "The same for the compressed context alone: its size.",
    "Intervals": "They are 95%, and allow for the questions on one context being alike.",
}


def page(results: Results) -> str:
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        "<title>kvdemo evaluation</title><style>:root { color-scheme: light dark; font-family: system-ui } "
        f"body {{ max-width: 70em; margin: 2em auto; padding: 0 1em }} {STYLE}</style>"
        f"<h1>kvdemo evaluation</h1>{fragment(results)}</html>"
    )


def fragment(results: Results) -> str:
    sections = [headline(results), _changes(results), "<h3>Every lane</h3>", tables(results), _tests(results)]
    return f'<div class="kv-evidence">{"".join([*sections, _maps(results), _settings(results)])}</div>'


def headline(results: Results) -> str:
    return (
        f'<p class="advice">{escape(results["verdict"]["text"])}</p>{_skipped(results)}'
        f'<div class="chart" tabindex="0">{chart.inline(results)}</div>'
    )


def _skipped(results: Results) -> str:
    if not (skipped := results["skipped"]):
        return ""
    rows = [[case["case"], case["id"], case["reason"]] for case in skipped[:MOST_SHOWN]]
    title = f"Left out as too long: {len(skipped):,} of the cases. None was cut."
    return details(title, plain_table(["Case", "Id", "Why"], rows) + _more(len(skipped), "results.json"))


def _changes(results: Results) -> str:
    """Those of the lanes that the verdict names come first, and open."""
    if "perplexity" in results["summary"][0]:
        return ""
    (full, *_), verdict = (answers := by_lane(results)), results["verdict"]
    named = [lane for lane in (verdict["lane"], verdict["smaller"]) if lane]
    sections = []
    for lane in dict.fromkeys([*named, *range(1, len(answers))]):
        pairs = [(now, was) for now, was in zip(answers[lane], full, strict=True) if now["score"] != was["score"]]
        pairs.sort(key=lambda pair: pair[0]["score"] - pair[1]["score"])
        rows = [
            [
                now["case"],
                now["question"][-300:],
                (now["answer"] or "")[:300],
                was["text"],
                now["text"],
                f"{100 * was['score']:.0f} → {100 * now['score']:.0f}",
            ]
            for now, was in pairs[:MOST_SHOWN]
        ]
        worse = sum(now["score"] < was["score"] for now, was in pairs)
        title = f"{results['summary'][lane]['name']}: {worse} worse, {len(pairs) - worse} better, of {len(full)}"
        table = (
            plain_table(["Case", "Question", "Answer", "Full cache", "This lane", "Score"], rows)
            if rows
            else "<p>No score changed.</p>"
        )
        sections.append(details(title, table + _more(len(pairs), "answers.csv"), lane in named[:1]))
    if named and len(sections) > len(named) + 3:
        sections[len(named) :] = [details("The other lanes", "".join(sections[len(named) :]))]
    return f"<h3>The answers that changed</h3>{''.join(sections)}" if sections else ""


def tables(results: Results) -> str:
    """A line for each setting and a column for each amount, after the terms."""
    settings: dict[str, list[Row]] = {}
    for row in results["summary"]:
        settings.setdefault(row["setting"], []).append(row)
    ranked = sorted(settings.values(), key=lambda rows: -max(row["score"] for row in rows))
    by_columns: dict[tuple[str, ...], list[list[Row]]] = {}
    for rows in ranked:
        by_columns.setdefault(tuple(map(amount_of, rows)), []).append(rows)
    absent = [term for term, name in (("Answer", "logprob"), ("Agreement", "agreement")) if name not in ranked[0][0]]
    terms = {term: meaning for term, meaning in TERMS.items() if term not in absent}
    title = chart.score_title(results)
    terms = {title: f"The bold figure, from 0 to 100. {terms.pop(title, '')}".strip()} | terms
    return legend(terms) + "".join(_table(*item) for item in by_columns.items())


def legend(terms: dict[str, str]) -> str:
    defined = "".join(f"<div><dt>{escape(term)}.</dt> <dd>{meaning}</dd></div>" for term, meaning in terms.items())
    return f"<dl>{defined}</dl>"


def amount_of(row: Row) -> str:
    if row["name"] == row["setting"]:
        return "nothing removed"
    return str(row["name"]).removeprefix(f"{row['setting']} at ")


def _table(columns: tuple[str, ...], settings: list[list[Row]]) -> str:
    """Where many ratios make it scroll, the keyboard can scroll it too."""
    head = "".join(f"<th>{column}</th>" for column in columns)
    body = "".join(f"<tr><th>{escape(rows[0]['setting'])}</th>{''.join(map(_cell, rows))}</tr>" for rows in settings)
    return (
        f'<div class="scroll" tabindex="0" role="region" aria-label="Strategies with {", ".join(columns)}">'
        f'<table style="--columns: {len(columns)}"><tr><th>Strategy</th>{head}</tr>{body}</table></div>'
    )


def _shade(share: float) -> str:
    return f'style="background:rgba(0,114,178,{0.5 * share:.2f})"'


def interval(row: Row, name: str, factor: int, digits: int) -> str:
    """Empty if there is none."""
    low, high = row[f"{name}_low"], row[f"{name}_high"]
    return "" if low is None else f" ({factor * low:.{digits}f}–{factor * high:.{digits}f})"


def likelihood(row: Row) -> str:
    return f"{row['logprob_change']:+.2f} ({row['less_likely']} down, {row['more_likely']} up)"


def _cell(row: Row) -> str:
    held = f"holds {row['held_share']:.0%}" + (f", {row['held_bytes'] / 1e6:.2f} MB" if "held_bytes" in row else "")
    figures = [f"drift {row['drift']:.3f}{interval(row, 'drift', 1, 3)}", held, f"context {row['size']:.0%}"]
    if "perplexity" in row:
        figures.insert(0, f"perplexity {row['perplexity']:.2f}")
    if "agreement" in row and "accuracy" in row:
        figures.insert(1, f"agreement {row['agreement']:.0%}")
    if "logprob" in row:
        figures.insert(0, f"answer {likelihood(row)}")
    small = '<span class="between">&nbsp;·&nbsp;</span>'.join(f"<span>{figure}</span>" for figure in figures)
    score = f"<b>{100 * row['score']:.0f}</b> <span>{interval(row, 'score', 100, 0)}</span>"
    return f"<td {_shade(row['score'])}>{score}<small>{small}</small></td>"


def _tests(results: Results) -> str:
    against_full = [
        [row["name"], points(row, "change"), f"{row['change_p']:.2g}", f"{row['change_p_adjusted']:.2g}"]
        for row in results["summary"][1:]
    ]
    between = [
        [
            row["name"],
            row["against_name"],
            points(row, "score_change"),
            f"{row['score_change_p']:.2g}",
            f"{row['drift_change']:+.4f}",
            f"{row['drift_change_p']:.2g}",
        ]
        for row in results["comparisons"]
    ]
    bias = (
        " Only questions that the full cache got right count here, so no lane can gain on it." * results["only_right"]
    )
    return (
        "<h3>Paired tests</h3><p>Each compares two lanes on the same questions. p is how often so large a difference "
        f"arises when the two are swapped at random within whole contexts.{bias}</p>"
        + details(
            "Against the full cache", plain_table(["Lane", "Score", "p", "p, adjusted for all lanes"], against_full)
        )
        + details(
            "Against the best lane of the same ratio or size",
            plain_table(["Lane", "Against", "Score", "p", "Drift", "p"], between),
        )
        * bool(between)
    )


def _maps(results: Results) -> str:
    summary = results["summary"]
    maps = []
    if len(kinds := summary[0].get("score_by_kind", {})) > 1:
        rows = [[row["name"], *(f"{100 * score:.1f}" for score in row["score_by_kind"].values())] for row in summary]
        maps.append(details("Scores by task", plain_table(["Lane", *kinds], rows)))
    if depths := summary[0]["by_depth"]:
        rows = [[row["name"], *(f"{right}/{total}" for right, total in row["by_depth"].values())] for row in summary]
        table = plain_table(["Lane", *(f"{float(depth):.0%} in" for depth in depths)], rows)
        maps.append(details("Answers found, by how far into the context the answer lies", table))
    return "".join(maps)


def _settings(results: Results) -> str:
    rows = [[row["name"], json.dumps(row["options"], ensure_ascii=False)] for row in results["summary"]]
    counts = "{cases:,} questions on {contexts:,} contexts, up to {max_new_tokens} greedy tokens.".format(**results)
    if "perplexity" in results["summary"][0]:
        counts = f"Of each of {chart.count(results)}, the last {results['max_new_tokens']} tokens were scored, or half."
    counts += " Each question was compressed with its context." * results.get("question_visible", False)
    counts += f" The system prompt was: {escape(results['system'])}" if results.get("system") else ""
    return f"<h3>How it was made</h3><p>{escape(chart.origin(results))} {counts}</p>" + details(
        "Every option", plain_table(["Lane", "Options"], rows)
    )


def details(title: str, body: str, opened: bool = False) -> str:
    return f"<details{' open' * opened}><summary>{escape(title)}</summary>{body}</details>"


def _more(count: int, file: str) -> str:
    return f"<p>{file} has the other {count - MOST_SHOWN:,}.</p>" if count > MOST_SHOWN else ""


def plain_table(header: list[str], rows: Iterable[list[Any]]) -> str:
    def line(tag: str, cells: list[Any]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(str(cell))}</{tag}>' for cell in cells)}</tr>"

    body = "".join(line("td", row) for row in rows)
    return f'<div class="plain" tabindex="0"><table>{line("th", header)}{body}</table></div>'
