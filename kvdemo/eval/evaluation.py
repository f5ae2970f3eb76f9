"""Has many lanes answer many cases, one context after another."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import NotRequired

from typing_extensions import TypedDict

import kvdemo
from kvdemo.engine.lane_plan import resolve_lane
from kvdemo.engine.plan import Plan, resolve
from kvdemo.engine.shared_context import SharedContext, in_groups
from kvdemo.errors import RequestError, TooLong
from kvdemo.eval.datasets.case import Case
from kvdemo.eval.metrics import is_correct
from kvdemo.eval.processes import Processes
from kvdemo.io.journal import Journal
from kvdemo.models.model import Model
from kvdemo.models.provenance import digest, model_digest
from kvdemo.parts.guard import Guarded
from kvdemo.schema.events import Progress
from kvdemo.schema.lane import Lane
from kvdemo.schema.plugins import source_code
from kvdemo.schema.report import LaneReport
from kvdemo.schema.request import Request
from kvdemo.steps import Steps

LANES_AT_ONCE = 16


class Record(TypedDict):
    """A reply, as it is journalled. The first release's have no sizes, and their keys match no longer."""

    key: str
    text: str
    drift: float | None
    bytes: int
    size: NotRequired[float | None]
    held_bytes: NotRequired[int | None]


class Evaluation:
    """Each reply is journalled under a key of all that decides it, so a rerun does only what is missing."""

    def __init__(
        self,
        model: Model,
        cases: list[Case],
        lanes: list[Lane],
        folder: Path | None,
        processes: Processes,
        only_right: bool = False,
        seed: int = 0,
    ) -> None:
        """The first lane is the full cache. With `only_right`, the others answer only what it has got right."""
        self.model, self.cases, self.lanes, self.only_right, self.seed = model, cases, lanes, only_right, seed
        self.skipped: dict[int, str] = {}  # cases that do not fit the model, by their index
        self._processes = processes
        setting = digest(kvdemo.__version__, model.name, model_digest(model), model.weights_digest, seed)
        code = {lane.settings: strategy_digest(lane) for lane in {lane.settings: lane for lane in lanes}.values()}
        self._lane_keys = [digest(setting, code[lane.settings], dataclasses.asdict(lane)) for lane in lanes]
        self.case_keys = [digest(c.context, c.question, c.answer_prefix, c.max_new_tokens) for c in cases]
        self.contexts = self._check()
        self._journal, earlier = _open_journals(folder, processes)
        self._done: dict[str, Record] = {
            record["key"]: record for record in processes.gather(earlier) if {"size", "held_bytes"} <= record.keys()
        }

    def _plan(self, index: int) -> Plan:
        case = self.cases[index]
        texts = {"context": case.context, "question": case.question, "answer_prefix": case.answer_prefix}
        request = Request(lanes=[Lane("full")], max_new_tokens=case.max_new_tokens, seed=abs(self.seed), **texts)  # type: ignore[arg-type]
        return resolve(self.model, request)

    def _check(self) -> list[list[int]]:
        """The indices of the cases that fit, by context. Every refusal comes from here, before any work."""
        contexts: dict[str, list[int]] = {}
        for index, case in enumerate(self.cases):
            try:
                plan = self._plan(index)
                if case.context not in contexts:
                    SharedContext(self.model, plan, self.lanes)
            except TooLong as error:
                self.skipped[index] = str(error)
            except RequestError as error:
                raise RequestError(f"Case {index + 1}: {error}") from None
            else:
                contexts.setdefault(case.context, []).append(index)
        if not contexts:
            raise RequestError(f"No case fits. Case 1: {self.skipped[0]}")
        return list(contexts.values())

    def _key(self, index: int, lane: int) -> str:
        return self._lane_keys[lane] + self.case_keys[index]

    def record(self, index: int, lane: int) -> Record | None:
        return self._done.get(self._key(index, lane))

    def counts(self, index: int) -> bool:
        """Whether the lanes are to answer this case, as far as is known."""
        full = self.record(index, 0)
        return not (self.only_right and full) or is_correct(full["text"], self.cases[index])

    @property
    def own_contexts(self) -> list[list[int]]:
        return self.contexts[self._processes.index :: self._processes.count]

    def run(self) -> Steps[None]:
        """Answer this process's contexts. At the end it has every process's replies."""
        fresh: list[Record] = []
        for done, indices in enumerate(contexts := self.own_contexts):
            yield Progress(f"Context {done + 1} of {len(contexts)}", done / len(contexts))
            for records in self._answer(indices):
                if self._journal:
                    self._journal.append(records)
                self._done.update({record["key"]: record for record in records})
                fresh += records
        self._done.update({record["key"]: record for record in self._processes.gather(fresh)})

    def _missing(self, indices: list[int], lanes: list[int]) -> list[int]:
        """The cases that some of these lanes have yet to answer. A repeated question is asked once."""
        lacking = (
            index for index in indices if self.counts(index) and not all(self.record(index, lane) for lane in lanes)
        )
        return list({self.case_keys[index]: index for index in lacking}.values())

    def _answer(self, indices: list[int]) -> Iterator[list[Record]]:
        """One context's missing records, a question at a time."""
        if not (lanes := [lane for lane in range(len(self.lanes)) if self._missing(indices, [lane])]):
            return
        plans = {index: self._plan(index) for index in indices}
        shared = SharedContext(self.model, plans[indices[0]], [self.lanes[lane] for lane in lanes])
        first = lanes[:1] if self.only_right and lanes[0] == 0 else []
        for group in (first, *in_groups(lanes[len(first) :], LANES_AT_ONCE)):
            if asked := self._missing(indices, group):
                for at, report in shared.ask([plans[index] for index in asked], [self.lanes[lane] for lane in group]):
                    replies = zip(group, report.lanes, strict=True)
                    yield [
                        _record(self._key(asked[at], lane), reply)
                        for lane, reply in replies
                        if not self.record(asked[at], lane)
                    ]


def _record(key: str, reply: LaneReport) -> Record:
    return Record(
        key=key,
        text=reply.text,
        drift=reply.drift,
        size=reply.size,
        held_bytes=reply.held_bytes,
        bytes=reply.cache_bytes,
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
