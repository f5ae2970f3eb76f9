"""The figures of an evaluation that its chart can show, and how each is laid along an axis."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from matplotlib.axis import Axis
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from kvdemo.errors import unknown
from kvdemo.schema.rows import Row

LEAST = 1e-4  # a log scale draws anything smaller here


@dataclass(frozen=True)
class Scale:
    field: str  # of a lane's row
    title: str
    factor: float = 1
    base: int | None = None  # of a log scale. With 2, the field is a share, and its ticks are fractions.

    def place(self, row: Row, end: str = "") -> float | None:
        """Of the row's figure, or with "_low" or "_high" of an end of its interval. None if the row lacks it."""
        if (value := row.get(self.field + end)) is None:
            return None
        return max(LEAST, self.factor * value) if self.base else self.factor * value

    def lay_out(self, axis: Axis, rows: list[Row], wrap: Callable[[str], str]) -> None:
        name, axes = axis.axis_name, axis.axes  # type: ignore[attr-defined]
        places = [place for row in rows for end in ("", "_high") if (place := self.place(row, end)) is not None]
        axis.set_label_text(wrap(self.title))
        if not self.base:
            axes.set(**{f"{name}lim": (0, None)} if min(places) >= 0 and name == "y" else {})
            return
        getattr(axes, f"set_{name}scale")("log", base=self.base)
        if self.base == 2:
            limits = min(0.45, min(places) / 1.25), 1.15 * max(1, *places)
            axis.set_major_locator(LogLocator(base=2))
            axis.set_major_formatter(FuncFormatter(lambda size, _: f"1/{1 / size:.0f}" if size < 1 else f"{size:g}"))
        else:
            limits = 10 ** math.floor(math.log10(min(places))) / 1.5, max(0.1, 1.5 * max(places))
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{'≤ ' * int(value < 1.5 * LEAST)}{value:g}"))
        axes.set(**{f"{name}lim": limits})
        axis.set_minor_locator(NullLocator())


def scale_of(name: object, role: str, rows: list[Row], score_title: str) -> Scale:
    """Of a field that the `rows` have. `role` is what a refusal calls it."""
    scales = (
        Scale("score", f"{score_title}, %", 100),
        Scale("change", "Change in score, points", 100),
        Scale("accuracy", "Right answers, %", 100),
        Scale("exact_match", "Exact matches, %", 100),
        Scale("agreement", "Replies equal to the full cache's, %", 100),
        Scale("logprob_change", "Change in the answer's log-probability"),
        Scale("perplexity", "Perplexity (lower is better)"),
        Scale("drift", "Drift (lower is better)", base=10),
        Scale("compress_s", "Seconds to compress a context"),
        Scale("held_share", "Bytes held at the end / the full cache's", base=2),
        Scale("held_bytes", "Megabytes held at the end", 1e-6),
        Scale("size", "The context's bytes / the full cache's", base=2),
    )
    known = {one.field: one for one in scales if any(one.place(row) is not None for row in rows)}
    if not isinstance(name, str) or name not in known:
        raise unknown(role, name, known)
    return known[name]
