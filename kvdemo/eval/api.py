"""`kvdemo.evaluate` and `kvdemo.sweep`. Each gives a list of rows, which pandas takes as it is."""

import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from tqdm import tqdm

from kvdemo.api import ModelLike, RequestLike, as_model, with_files_read
from kvdemo.engine.controls import Controls
from kvdemo.engine.plan import resolve
from kvdemo.errors import RequestError, unknown
from kvdemo.eval import chart, export, results_page
from kvdemo.eval import sweep as sweeping
from kvdemo.eval.evaluate import Evaluation
from kvdemo.eval.processes import Processes
from kvdemo.eval.provenance import lane_fields, provenance
from kvdemo.eval.results import by_lane, comparison, results_of, upgraded
from kvdemo.eval.results_style import STYLE
from kvdemo.eval.study import Study
from kvdemo.eval.used_folder import UsedFolder
from kvdemo.io.files import protecting_inputs
from kvdemo.io.json import read_json
from kvdemo.limits import MAX_REPORT_BYTES
from kvdemo.validation import parse_ratio

Row = dict[str, Any]


class Results(list[Row]):
    """A row for each lane, the full cache first."""

    def __init__(self, data: dict[str, Any]) -> None:
        self.data = upgraded(data)  # all that results.json holds
        super().__init__(export.flat_rows(self.data, "summary"))

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Results":
        path = Path(folder, "results.json")
        try:
            return cls(read_json(path, MAX_REPORT_BYTES))
        except (KeyError, TypeError, IndexError, AttributeError):
            raise RequestError(f"{path} does not hold the results of an evaluation.") from None

    @property
    def verdict(self) -> str:
        return self.data["verdict"]["text"]

    @property
    def answers(self) -> list[Row]:
        """A row for each lane's reply to each question."""
        return export.flat_rows(self.data, "answers")

    @property
    def skipped(self) -> list[Row]:
        return self.data["skipped"]

    def compare(self, lane: int | str, against: int | str) -> Row:
        """The paired tests between two lanes, each given by its row's index or its `name`."""
        return comparison(self.data["summary"], by_lane(self.data), self._index(lane), self._index(against))

    def _index(self, lane: int | str) -> int:
        indices = {key: row["lane"] for row in self.data["summary"] for key in (row["lane"], row["name"])}
        if lane not in indices:
            raise unknown("lane", lane, [row["name"] for row in self])
        return indices[lane]

    def figure(self) -> Figure:
        """matplotlib's chart of score against size."""
        return chart.figure(self.data)

    def save(self, folder: str | os.PathLike[str]) -> None:
        export.write_all(self.data, Path(folder))

    def __repr__(self) -> str:
        return f"<kvdemo.Results of {len(self)} lanes on {self.data['cases']:,} questions. {self.verdict}>"

    def _repr_html_(self) -> str:
        return f"<style>{STYLE}</style>{results_page.fragment(self.data)}"


def evaluate(
    model: ModelLike,
    data: Any = None,
    strategies: Any = None,
    *,
    ratios: Sequence[float | str] | None = None,
    sizes: Sequence[float | str] | None = None,
    out: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Results:
    """Score strategies on a data set. `settings` are the other flags of `kvdemo eval`: see docs/evaluation.md."""
    with protecting_inputs():
        study = Study.of(data, strategies, ratios, sizes, settings)
        return run_study(model, study, None if out is None else Path(out))


def run_study(model: ModelLike, study: Study, out: Path | None) -> Results:
    """Every process gets the results, and the main one writes them."""
    processes, settings = Processes(), study.settings
    folder = out and UsedFolder(out)
    loaded = as_model(model)
    cases = study.cases(lambda text: len(loaded.tokenizer.encode(text)))
    evaluation = Evaluation(loaded, cases, study.lanes, out, processes, settings.only_right, settings.seed)
    if folder:
        folder.check(evaluation)
    if evaluation.skipped and processes.is_main:
        first, why = next(iter(evaluation.skipped.items()))
        message = "Left out as too long: %d of the %d cases. The first is case %d. %s"
        logging.getLogger(__name__).warning(message, len(evaluation.skipped), len(cases), first + 1, why)
    pace = 0.1 if sys.stderr.isatty() else 10  # a log file gets fewer lines
    list(
        tqdm(
            evaluation.run(),
            total=len(evaluation.own_contexts),
            unit="context",
            mininterval=pace,
            disable=not processes.is_main,
        )
    )
    results = Results(results_of(evaluation, study.name, settings.tolerance))
    if out and folder and processes.is_main:
        folder.keep_superseded(results.data)
        results.save(out)
    return results


class SweepRows(list[Row]):
    """A row for each point, the full cache first."""

    recommendation: str
    best: Row | None


def sweep(
    request: RequestLike, model: ModelLike | None = None, *, ratios: Sequence[float | str] | None = None
) -> SweepRows:
    """Answer one request with each of its strategies at each ratio, and find the smallest that keeps the answer."""
    request = with_files_read(request)
    steps = sweeping.RATIOS if ratios is None else tuple(map(parse_ratio, ratios))
    sweeping.sweep_lanes(request.lanes)  # refuses before the model is loaded
    loaded = as_model(request.model if model is None else model, request.dtype)
    *_, found = sweeping.sweep(loaded, resolve(loaded, request.replace(model=loaded.name)), Controls(), steps)
    assert isinstance(found, sweeping.Sweep)
    rows = SweepRows(_point_row(point) | provenance(loaded) for point in [found.full, *found.points])
    rows.recommendation, rows.best = found.recommendation or "", None if found.best is None else rows[1 + found.best]
    return rows


def _point_row(point: sweeping.Point) -> Row:
    own = {name: value for name, value in vars(point).items() if name != "lane"}
    return lane_fields(point.lane) | own | {"serving": point.serving and point.serving.text}
