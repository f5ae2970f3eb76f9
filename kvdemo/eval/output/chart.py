"""The chart of an evaluation: score and drift against the bytes held, unless other figures are asked for."""

import functools
import io
import itertools
import re
import textwrap
from collections.abc import Sequence
from typing import Annotated, Any

import matplotlib as mpl
from matplotlib.figure import Figure
from pydantic import Field

from kvdemo.eval.output.scales import Scale, scale_of
from kvdemo.schema.rows import Row
from kvdemo.validation import convert

INK = "#222223"  # in a page, it becomes the colour of the text
COLOURS = ("#009E73", "#0072B2", "#E69F00", "#CC79A7", "#D55E00", "#56B4E9", "#8C6D31")  # after Okabe and Ito
GREY = "#A0A0A0"
MARKERS = "sD^vP*Xph<>"
MEASURES, AXIS, SIZE = ("score", "drift"), "held_share", (9.5, 4.1)
WIDE, NARROWEST_PANEL, LEGEND_COLUMN = 8, 2, 1.05  # inches. A wide chart has room for a legend at its side.
_Inches = Annotated[float, Field(ge=1.5, le=100)]
_Measures = Annotated[list[str], Field(min_length=1)]
STYLE = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), INK),
    "text.parse_math": False,  # names are text, also with a dollar sign in them
    "pdf.fonttype": 42,  # as publishers ask
    "svg.fonttype": "none",
    "svg.hashsalt": "kvdemo",
}


class _Chart(Figure):
    def savefig(self, *arguments: Any, **settings: Any) -> None:
        """matplotlib reads only now how to embed the fonts, and the caller does not have our settings."""
        with mpl.rc_context(STYLE):  # type: ignore[arg-type]
            super().savefig(*arguments, **settings)


def figure(
    results: dict[str, Any],
    measures: str | Sequence[str] = MEASURES,
    axis: str = AXIS,
    size: Sequence[float] = SIZE,
) -> Figure:
    """A panel for each measure. The best few settings have a colour and intervals, and the rest are grey."""
    names = convert([measures] if isinstance(measures, str) else measures, _Measures, "measures", strict=False)
    scale = functools.partial(scale_of, rows=results["summary"], score_title=score_title(results))
    ys, x = [scale(name, "measure") for name in dict.fromkeys(names)], scale(axis, "axis")
    width, height = convert(size, tuple[_Inches, _Inches], "size", strict=False)
    wide = width >= WIDE
    stacked = width / len(ys) < NARROWEST_PANEL
    font = 9 if wide else 7
    with mpl.rc_context(STYLE | {"font.size": font}):  # type: ignore[arg-type]
        chart = _Chart((width, height), layout="constrained")
        shape = (len(ys), 1) if stacked else (1, len(ys))
        panels = dict(zip(ys, chart.subplots(*shape, sharex=stacked, squeeze=False).flat, strict=True))
        handles, labels = zip(*_draw_lanes(panels, x, results["summary"], 5 if wide else 3.5), strict=True)
        for y, axes in panels.items():
            room = (height - (0.4 if wide else 1)) / shape[0]
            y.lay_out(axes.yaxis, results["summary"], functools.partial(_wrapped, inches=room, font=font))
            x.lay_out(axes.xaxis, results["summary"], functools.partial(_wrapped, inches=width / shape[1], font=font))
            axes.grid(alpha=0.25)
            axes.spines[["top", "right"]].set_visible(False)
            if stacked:
                axes.label_outer()
        if wide:
            title = f"{results['model'].rpartition('/')[2][-50:]}, {count(results)}"
            chart.axes[0].set_title(title, fontsize=font)
            chart.legend(
                handles, [textwrap.fill(name, 30) for name in labels], loc="outside right upper", frameon=False
            )
            chart.supxlabel(_wrapped(origin(results), width, 6), x=0.01, horizontalalignment="left", fontsize=6)
        else:  # a paper's caption names the model and the data
            columns = max(1, int(width / LEGEND_COLUMN))
            labels = tuple(_wrapped(name, width / columns - 0.3, font) for name in labels)
            spacing = {"columnspacing": 0.8, "handlelength": 1.4, "handletextpad": 0.4, "labelspacing": 0.2}
            chart.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False, **spacing)
    return chart


def _wrapped(text: str, inches: float, font: float) -> str:
    return textwrap.fill(text, max(8, int(inches * 72 / (0.56 * font))))  # a letter is about 0.56 of the font's size


def _draw_lanes(panels: dict[Scale, Any], x: Scale, summary: list[Row], dot: float) -> list[tuple[Any, str]]:
    """Returns the legend's entries."""
    full, *rows = summary
    series: dict[str, list[Row]] = {}
    for row in sorted(rows, key=lambda row: x.place(row) or 0):
        series.setdefault(row["setting"], []).append(row)
    fixed = [name for name, points in series.items() if points[0]["name"] == name][: len(MARKERS)]
    ranked = sorted(series.keys() - fixed, key=lambda name: (_beaten(series[name], rows), name))
    levels = [(axes, y.place(full)) for y, axes in panels.items() if y.field != "drift" and y.place(full) is not None]
    lines = [axes.axhline(level, color=INK, linestyle="--", linewidth=0.8) for axes, level in levels]
    shown = [(line, "Full cache") for line in lines[:1]]
    for name, colour in zip(ranked, itertools.chain(COLOURS, itertools.repeat(GREY)), strict=False):
        style = {"zorder": 2, "markersize": 0.6 * dot} if colour == GREY else {"zorder": 3, "markersize": dot}
        line = _draw(panels, x, series[name], color=colour, marker="o", **style)
        shown += [] if colour == GREY else [(line, name)]
    if others := ranked[len(COLOURS) :]:
        shown.append((line, others[0] if len(others) == 1 else f"{len(others)} others"))
    for name, marker in zip(fixed, MARKERS, strict=False):
        hollow = {"marker": marker, "markersize": dot, "fillstyle": "none", "linestyle": ""}
        shown.append((_draw(panels, x, series[name], color=INK, **hollow), name))
    return shown or [(_draw(panels, x, [full], color=INK, marker="o"), "Full cache")]


def _beaten(line: list[Row], rows: list[Row]) -> int:
    """How many lanes of no greater size drift less, where a setting does best."""
    return min(
        sum(other["held_share"] <= 1.1 * row["held_share"] and other["drift"] < row["drift"] for other in rows)
        for row in line
    )


def _draw(panels: dict[Scale, Any], x: Scale, rows: list[Row], **style: Any) -> Any:
    for y, axes in panels.items():
        for row in rows:
            if y.place(row, "_low") is not None and style["color"] != GREY:
                ends = [y.place(row, "_low"), y.place(row, "_high")]
                axes.plot([x.place(row)] * 2, ends, color=style["color"], linewidth=0.6, marker="_", markersize=5)
        [line] = axes.plot(list(map(x.place, rows)), list(map(y.place, rows)), **style)
    return line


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
    chart.savefig(file, format=format, metadata=metadata, transparent=transparent)
    return file.getvalue()


def inline(results: dict[str, Any]) -> str:
    """An svg element that suits a light page and a dark one."""
    text = rendered(results, "svg", transparent=True).decode()
    text = re.sub(r"<metadata>.*?</metadata>|<style.*?</style>", "", text[text.index("<svg") :], flags=re.DOTALL)
    return text.replace(INK, "currentColor").replace(
        "<svg", '<svg role="img" aria-label="Score and drift against the bytes held"', 1
    )
