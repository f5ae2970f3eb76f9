"""Has many lanes answer many cases, one context after another."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, NotRequired

from typing_extensions import TypedDict

import kvdemo
from kvdemo.engine.lane_plan import resolve_lane
from kvdemo.engine.shared_context import SharedContext, in_groups
from kvdemo.errors import RequestError, TooLong
from kvdemo.eval import trials
from kvdemo.eval.datasets.case import Case
from kvdemo.eval.metrics import is_correct
from kvdemo.eval.processes import Processes
from kvdemo.eval.settings import Settings
from kvdemo.eval.total_bytes import with_total_size
from kvdemo.io.journal import Journal
from kvdemo.models.model import Model
from kvdemo.models.provenance import digest, model_digest
from kvdemo.parts.guard import Guarded
from kvdemo.schema.events import Progress
from kvdemo.schema.lane import Lane
from kvdemo.schema.migrations import usable_replies
from kvdemo.schema.plugins import source_code
from kvdemo.schema.report import LaneReport
from kvdemo.steps import Steps

LANES_AT_ONCE = 16


class Record(TypedDict):
    """A reply, as it is journalled."""

    key: str
    text: str
    drift: float | None
    bytes: int
    size: NotRequired[float | None]
    held_bytes: NotRequired[int | None]
    logprob: NotRequired[float]  # the sum over its tokens
    tokens: NotRequired[int]
    compress_s: NotRequired[float]  # of its context


class Task(NamedTuple):
    case: int
    forced: bool = False  # the published answer, in place of a reply


class Evaluation:
    """Each reply is journalled under a key of all that decides it, so a rerun does only what is missing."""

    def __init__(
        self,
        model: Model,
        cases: list[Case],
        lanes: list[Lane],
        settings: Settings,
        folder: Path | None,
        processes: Processes,
    ) -> None:
        """The first lane is the full cache."""
        self.model, self.cases, self.lanes, self.settings = model, cases, lanes, settings
        self.skipped: dict[int, str] = {}  # cases that do not fit the model, by their index
        self._processes = processes
        setting = digest(kvdemo.__version__, model.name, model_digest(model), model.weights_digest, settings.seed)
        code = {lane.settings: strategy_digest(lane) for lane in {lane.settings: lane for lane in lanes}.values()}
        self._lane_keys = [digest(setting, code[lane.settings], dataclasses.asdict(lane)) for lane in lanes]
        self.case_keys = list(map(trials.case_key, cases))
        self._sized: dict[int, list[Lane]] = {}  # the lanes as each case has them
        self._prefills = self._check()
        contexts: dict[str, list[int]] = {}
        for index in sorted(self._sized):
            contexts.setdefault(cases[index].context, []).append(index)
        self.contexts = list(contexts.values())
        self._journal, earlier = _open_journals(folder, processes)
        self._done: dict[str, Record] = {record["key"]: record for record in usable_replies(processes.gather(earlier))}

    def _check(self) -> list[list[int]]:
        """The indices of the cases that fit, by the prefill that they share. Every refusal comes from here."""
        sharing: dict[tuple[str, str], dict[int, int]] = {}  # with the tokens that each has read at its end
        for index, case in enumerate(self.cases):
            with self._refusals([index]):
                end = trials.reply(self.model, case, self.settings.seed).plan.end
                sharing.setdefault((case.context, case.question * case.question_visible), {})[index] = end
        for ends in sharing.values():
            with self._refusals(list(ends)):
                plan, lanes = trials.reply(self.model, self.cases[min(ends)], self.settings.seed).plan, self.lanes
                if self.settings.total_bytes:
                    n, end = len(plan.prompt.context), round(fmean(ends.values()))
                    lanes = [with_total_size(lane, self.model.spec, n, end) for lane in lanes]
                SharedContext(self.model, plan, lanes)
                self._sized |= dict.fromkeys(ends, lanes)
        self.skipped = dict(sorted(self.skipped.items()))
        if not self._sized:
            raise RequestError(f"No case fits. Case 1: {self.skipped[0]}")
        return [list(ends) for ends in sharing.values() if min(ends) in self._sized]

    @contextlib.contextmanager
    def _refusals(self, indices: list[int]) -> Iterator[None]:
        try:
            yield
        except TooLong as error:
            self.skipped |= dict.fromkeys(indices, str(error))
        except RequestError as error:
            raise RequestError(f"Case {indices[0] + 1}: {error}") from None

    def _key(self, task: Task, lane: int) -> str:
        more: list[object] = [trials.published_answer(self.cases[task.case])] if task.forced else []
        more += [self._sized[task.case][lane].size] * self.settings.total_bytes
        return self._lane_keys[lane] + self.case_keys[task.case] + (digest(more) if more else "")

    def record(self, task: Task, lane: int) -> Record | None:
        return self._done.get(self._key(task, lane))

    def tasks(self, index: int) -> list[Task]:
        """What the lanes are to do with a case, as far as is known."""
        case = self.cases[index]
        if not self.settings.only_right:
            return [Task(index), *[Task(index, forced=True)] * bool(case.answers)]
        full = self.record(Task(index), 0)
        return [Task(index)] * bool(case.answers and (not full or is_correct(full["text"], case)))

    def run(self) -> Steps[None]:
        """Answer this process's contexts. At the end it has every process's replies."""
        fresh: list[Record] = []
        assigned = self._prefills[self._processes.index :: self._processes.count]
        for done, indices in enumerate(assigned):
            yield Progress(f"Context {done + 1} of {len(assigned)}", done / len(assigned))
            for records in self._answer(indices):
                if self._journal:
                    self._journal.append(records)
                self._done.update({record["key"]: record for record in records})
                fresh += records
        self._done.update({record["key"]: record for record in self._processes.gather(fresh)})

    def _missing(self, indices: list[int], lanes: list[int]) -> list[Task]:
        """What some of these lanes have yet to do. A repeated question is asked once."""
        tasks = (task for index in indices for task in self.tasks(index))
        return list(
            {self._key(task, 0): task for task in tasks if not all(self.record(task, n) for n in lanes)}.values()
        )

    def _answer(self, indices: list[int]) -> Iterator[list[Record]]:
        """One prefill's missing records, a task at a time."""
        if not (lanes := [lane for lane in range(len(self.lanes)) if self._missing(indices, [lane])]):
            return
        replies = {index: trials.reply(self.model, self.cases[index], self.settings.seed) for index in indices}
        sized = self._sized[indices[0]]
        shared = SharedContext(self.model, replies[indices[0]].plan, [sized[lane] for lane in lanes], timed=True)
        first = lanes[:1] if self.settings.only_right and lanes[0] == 0 else []
        for group in (first, *in_groups(lanes[len(first) :], LANES_AT_ONCE)):
            if not (tasks := self._missing(indices, group)):
                continue
            asked = [
                trials.forced_answer(self.model, self.cases[index], replies[index].plan) if forced else replies[index]
                for index, forced in tasks
            ]
            for at, report in shared.ask([trial.plan for trial in asked], [sized[lane] for lane in group]):
                yield [
                    _record(self._key(tasks[at], lane), reply, asked[at].unscored, shared.compress_seconds(sized[lane]))
                    for lane, reply in zip(group, report.lanes, strict=True)
                    if not self.record(tasks[at], lane)
                ]


def _record(key: str, reply: LaneReport, unscored: int, compress_s: float) -> Record:
    return Record(
        key=key,
        text=reply.text,
        drift=reply.drift,
        size=reply.size,
        held_bytes=reply.held_bytes,
        bytes=reply.cache_bytes,
        logprob=sum(reply.logprobs[unscored:]),
        tokens=len(reply.logprobs) - unscored,
        compress_s=compress_s,
    )


def _open_journals(folder: Path | None, processes: Processes) -> tuple[Journal | None, list[Record]]:
    """Each process writes its own. The main one also reads those that more processes have left."""
    if folder is None:
        return None, []
    paths = [folder / (f"journal-{index}.jsonl" if index else "journal.jsonl") for index in range(processes.count)]
    ours = Journal(paths[processes.index], Record)
    left = sorted(set(folder.glob("journal-*.jsonl")) - set(paths)) if processes.is_main else []
    return ours, [record for journal in (ours, *(Journal(path, Record) for path in left)) for record in journal.records]


def strategy_digest(lane: Lane) -> str:
    """Of the code of a lane's strategy, and of its recipe's parts and formats."""
    plan = resolve_lane(lane)
    parts = [plan.lane.settings, *plan.recipe.parts, plan.recipe.encoding.keys, plan.recipe.encoding.values]
    return digest([source_code(type(part.part if isinstance(part, Guarded) else part)) for part in parts])
