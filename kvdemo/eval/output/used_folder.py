"""An evaluation may add to the results in its folder, and never discards any."""

import json
from pathlib import Path
from typing import Any, NoReturn

from kvdemo.errors import RequestError
from kvdemo.eval.evaluation import Evaluation
from kvdemo.eval.output.result_files import FILES
from kvdemo.io.files import check_output, write_file
from kvdemo.models.provenance import digest
from kvdemo.schema.migrations import case_fields, evaluation_settings
from kvdemo.schema.rows import Row, lane_fields

LANE = ("strategy", "ratio", "target_size", "budget", "options")
CASE = ("prompt_digest", "question", "answer")


class UsedFolder:
    def __init__(self, folder: Path) -> None:
        self._folder, self._file, self._earlier = folder, folder / FILES[0], None
        for name in (name for name in FILES if (folder / name).exists()):
            check_output(folder / name)
            if not self._file.exists():  # which is written first
                self._refuse(f"a file {name} that no evaluation wrote")
        if self._file.exists():
            try:
                self._earlier = json.loads(self._file.read_bytes())
                self._earlier["model"], self._earlier["summary"][0].keys(), self._earlier["answers"][0].keys()
            except (ValueError, LookupError, TypeError, AttributeError):
                self._refuse(f"a {FILES[0]} that no evaluation wrote")

    def check(self, evaluation: Evaluation) -> None:
        """Refuse it, unless it has every earlier lane answer every earlier question."""
        if not (earlier := self._earlier):
            return
        if Path(earlier["model"]).name != Path(evaluation.model.name).name:
            self._refuse(f"results of {earlier['model']}")
        settings, before = evaluation.settings, evaluation_settings(earlier)
        if before["seed"] not in (None, settings.seed):
            self._refuse(f"results with seed {earlier['seed']}")
        if settings.only_right > before["only_right"]:
            self._refuse("results on all questions")
        if settings.total_bytes != before["total_bytes"]:
            self._refuse(f"results {'without' if settings.total_bytes else 'with'} total_bytes")
        if lane := _first_missing(earlier["summary"], list(map(lane_fields, evaluation.lanes)), LANE):
            self._refuse(f"results of {lane.get('name', lane['strategy'])}")
        cases = [
            dict(zip(CASE, (key, case.question, next(iter(case.answers), None)), strict=True))
            for key, case in zip(evaluation.case_keys, evaluation.cases, strict=True)
        ]
        if _first_missing(earlier["answers"], cases, case_fields(earlier["answers"][0])):
            self._refuse("results of other questions, contexts or lengths of reply")

    def keep_superseded(self, results: dict[str, Any]) -> None:
        """New weights or code have replies computed again. If they differ, the earlier results are set aside."""
        if self._earlier and _first_missing(self._earlier["answers"], results["answers"], ("text", "drift", "score")):
            write_file(self._file.with_stem(f"results-{digest(self._earlier)[:8]}"), self._file.read_bytes())

    def _refuse(self, what: str) -> NoReturn:
        raise RequestError(
            f"The folder {self._folder} holds {what}, which this evaluation would discard. "
            "Choose another folder with --out, or ask for all that it holds as well."
        )


def _first_missing(earlier: list[Row], now: list[Row], fields: tuple[str, ...]) -> Row | None:
    """Rows are compared by those of the `fields` that the earlier ones have."""
    shared = [field for field in fields if field in earlier[0]]
    present = {digest([row[field] for field in shared]) for row in now}
    return next((row for row in earlier if digest([row.get(field) for field in shared]) not in present), None)
