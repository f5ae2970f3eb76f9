"""The chart of an evaluation: score and drift against the bytes held."""

import io
import itertools
import re
import textwrap
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from kvdemo.schema.rows import Row

INK = "#222223"  # in a page, it becomes the colour of the text
COLOURS = ("#009E73", "#0072B2", "#E69F00", "#CC79A7", "#D55E00", "#56B4E9", "#8C6D31")  # after Okabe and Ito
GREY = "#A0A0A0"
LEAST_DRIFT = 1e-4
MARKERS = "sD^vP*Xph<>"
STYLE = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), INK),
    "font.size": 9,
    "text.parse_math": False,  # names are text, also with a dollar sign in them
    "pdf.fonttype": 42,  # as publishers ask
    "svg.fonttype": "none",
    "svg.hashsalt": "kvdemo",
}


def figure(results: dict[str, Any]) -> Figure:
    """The best few settings have a colour and intervals. The rest are grey, and the tables have their figures."""
    full, *rows = results["summary"]
    series: dict[str, list[Row]] = {}
    for row in sorted(rows, key=lambda row: row["held_share"]):
        series.setdefault(row["setting"], []).append(row)
    fixed = [name for name, points in series.items() if points[0]["name"] == name][: len(MARKERS)]
    ranked = sorted(series.keys() - fixed, key=lambda name: (_beaten(series[name], rows), name))
    with mpl.rc_context(STYLE):  # type: ignore[arg-type]
        chart = Figure((9.5, 4.1), layout="constrained")
        panels = chart.subplots(1, 2)
        shown = [(panels[0].axhline(100 * full["score"], color=INK, linestyle="--", linewidth=0.8), "Full cache")]
        for name, colour in zip(ranked, itertools.chain(COLOURS, itertools.repeat(GREY)), strict=False):
            line = _draw(panels, series[name], color=colour, marker="o", zorder=2 if colour == GREY else 3)
            shown += [] if colour == GREY else [(line, name)]
        if others := ranked[len(COLOURS) :]:
            shown.append((line, others[0] if len(others) == 1 else f"{len(others)} others"))
        for name, marker in zip(fixed, MARKERS, strict=False):
            shown.append((_draw(panels, series[name], color=INK, marker=marker, fillstyle="none", linestyle=""), name))
        _label(panels, results)
        handles, names = zip(*shown, strict=True)
        chart.legend(handles, [textwrap.fill(name, 30) for name in names], loc="outside right upper", frameon=False)
        chart.supxlabel(textwrap.fill(origin(results), 190), x=0.01, horizontalalignment="left", fontsize=6)
    return chart


def _beaten(line: list[Row], rows: list[Row]) -> int:
    """How many lanes of no greater size drift less, where a setting does best."""
    return min(
        sum(other["held_share"] <= 1.1 * row["held_share"] and other["drift"] < row["drift"] for other in rows)
        for row in line
    )


def _draw(panels: Any, rows: list[Row], **style: Any) -> Any:
    sizes = [max(row["held_share"], 1e-4) for row in rows]
    for axes, name, factor, least in zip(panels, ("score", "drift"), (100, 1), (0, LEAST_DRIFT), strict=True):
        for size, row in zip(sizes, rows, strict=True):
            if row[f"{name}_low"] is not None and style["color"] != GREY:
                ends = [max(least, factor * row[f"{name}_{end}"]) for end in ("low", "high")]
                axes.plot([size, size], ends, color=style["color"], linewidth=0.6, marker="_", markersize=6)
        values = [max(least, factor * row[name]) for row in rows]
        [line] = axes.plot(sizes, values, markersize=3 if style["color"] == GREY else 5, **style)
    return line


def _label(panels: Any, results: dict[str, Any]) -> None:
    smallest = min(max(row["held_share"], 1e-4) for row in results["summary"])
    for axes in panels:
        axes.set_xscale("log", base=2)
        axes.set(xlim=(min(0.45, smallest / 1.25), 1.15), xlabel="Bytes held at the end / the full cache's")
        axes.xaxis.set_major_locator(LogLocator(base=2))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: f"1/{1 / size:.0f}" if size < 1 else "1"))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    scores, drifts = panels
    scores.set(ylim=(0, None), ylabel=f"{score_title(results)}, %")
    scores.set_title(f"{results['model'].rpartition('/')[2][-50:]}, {count(results)}", fontsize=9)
    most = max(LEAST_DRIFT, *(row["drift_high"] or row["drift"] for row in results["summary"]))
    drifts.set(ylim=(LEAST_DRIFT / 1.5, max(0.1, 1.5 * most)), yscale="log", ylabel="Drift (lower is better)")
    drifts.yaxis.set_major_formatter(
        FuncFormatter(lambda drift, _: f"{'≤ ' if drift < 1.5 * LEAST_DRIFT else ''}{drift:g}")
    )
    drifts.yaxis.set_minor_locator(NullLocator())


def count(results: dict[str, Any]) -> str:
    return f"{results['cases']:,} {'texts' if 'perplexity' in results['summary'][0] else 'questions'}"


def score_title(results: dict[str, Any]) -> str:
    return "Right answers kept" if results["only_right"] and results["metric"] == "Answers found" else results["metric"]


def origin(results: dict[str, Any]) -> str:
    """Results of the first release recorded only the model's name."""
    if "version" not in results:
        return str(results["model"])
    state = (
        f"revision {results['revision'][:12]}" if results["revision"] else f"weights {results['weights_digest'][:12]}"
    )
    return f"{results['model']}, {state}, {results['dtype']}. Data: {results['data']}. kvdemo {results['version']}."


def rendered(results: dict[str, Any], format: str, transparent: bool = False) -> bytes:
    """As "svg" or "pdf". The same results give the same bytes."""
    lanes = "; ".join(f"{row['name']} {row['options']}" for row in results["summary"])
    about = f"{origin(results)} {lanes}"
    metadata = {"Date": None, "Description": about} if format == "svg" else {"CreationDate": None, "Subject": about}
    file, chart = io.BytesIO(), figure(results)
    with mpl.rc_context(STYLE):  # type: ignore[arg-type]
        chart.savefig(file, format=format, metadata=metadata, transparent=transparent)
    return file.getvalue()


def inline(results: dict[str, Any]) -> str:
    """An svg element that suits a light page and a dark one."""
    text = rendered(results, "svg", transparent=True).decode()
    text = re.sub(r"<metadata>.*?</metadata>|<style.*?</style>", "", text[text.index("<svg") :], flags=re.DOTALL)
    return text.replace(INK, "currentColor").replace(
        "<svg", '<svg role="img" aria-label="Score and drift against the bytes held"', 1
    )
