"""`kvdemo.evaluate`. It gives a list of rows, which pandas takes as it is."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from kvdemo.api.runs import ModelLike, as_model
from kvdemo.errors import RequestError, unknown
from kvdemo.eval.evaluation import Evaluation
from kvdemo.eval.output import chart, result_files, results_page
from kvdemo.eval.output.used_folder import UsedFolder
from kvdemo.eval.processes import Processes
from kvdemo.eval.results import by_lane, comparison, results_of, upgraded
from kvdemo.eval.settings import Study
from kvdemo.io.files import protecting_inputs
from kvdemo.io.json import read_json
from kvdemo.limits import MAX_REPORT_BYTES
from kvdemo.schema.events import Notify, follow
from kvdemo.schema.rows import Row


class Results(list[Row]):
    """A row for each lane, the full cache first."""

    def __init__(self, data: dict[str, Any]) -> None:
        self.data = upgraded(data)  # all that results.json holds
        super().__init__(result_files.flat_rows(self.data, "summary"))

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
        return result_files.flat_rows(self.data, "answers")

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

    def figure(
        self, measures: str | Sequence[str] = chart.MEASURES, axis: str = chart.AXIS, size: Sequence[float] = chart.SIZE
    ) -> Figure:
        """A matplotlib chart with a panel for each of `measures`, against `axis`. Both name fields of the rows.

        `size` is the width and the height in inches. `figure("drift", size=(3.3, 2.6))` fits a paper's column.
        """
        return chart.figure(self.data, measures, axis, size)

    def save(self, folder: str | os.PathLike[str]) -> None:
        result_files.write_all(self.data, Path(folder))

    def __repr__(self) -> str:
        return f"<kvdemo.Results of {len(self)} lanes on {self.data['cases']:,} questions. {self.verdict}>"

    def _repr_html_(self) -> str:
        return results_page.in_notebook(self.data)


def evaluate(
    model: ModelLike,
    data: Any = None,
    strategies: Any = None,
    *,
    ratios: Sequence[float | str] | None = None,
    sizes: Sequence[float | str] | None = None,
    out: str | os.PathLike[str] | None = None,
    notify: Notify | None = None,
    **settings: Any,
) -> Results:
    """Score strategies on a data set. `settings` are the other flags of `kvdemo eval`: see docs/evaluation.md."""
    with protecting_inputs():
        study = Study.of(data, strategies, ratios, sizes, settings)
        return run_study(model, study, None if out is None else Path(out), notify)


def run_study(model: ModelLike, study: Study, out: Path | None, notify: Notify | None = None) -> Results:
    """Every process gets the results, and the main one writes them."""
    processes, settings = Processes(), study.settings
    folder = out and UsedFolder(out)
    loaded = as_model(model)
    cases = study.cases(lambda text: len(loaded.tokenizer.encode(text)))
    evaluation = Evaluation(loaded, cases, study.lanes, settings, out, processes)
    if folder:
        folder.check(evaluation)
    if evaluation.skipped and processes.is_main:
        first, why = next(iter(evaluation.skipped.items()))
        message = "Left out as too long: %d of the %d cases. The first is case %d. %s"
        logging.getLogger(__name__).warning(message, len(evaluation.skipped), len(cases), first + 1, why)
    follow(evaluation.run(), notify if processes.is_main else None)
    results = Results(results_of(evaluation, study.name))
    if out and folder and processes.is_main:
        folder.keep_superseded(results.data)
        results.save(out)
    return results
