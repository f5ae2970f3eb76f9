"""Accuracy, drift, ROUGE-L and sizes of many lanes over many cases."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import kvdemo
from kvdemo.engine.plan import Plan, resolve
from kvdemo.errors import RequestError
from kvdemo.eval.datasets import Case
from kvdemo.eval.fingerprint import digest, model_digest, strategy_digest
from kvdemo.eval.journal import Journal
from kvdemo.eval.metrics import contains_answer, rouge_l, wilson
from kvdemo.eval.shared_context import SharedContext, in_groups
from kvdemo.models.model import Model
from kvdemo.schema.lane import Lane
from kvdemo.schema.request import FORMAT, Request
from kvdemo.steps import finish

Record = dict[str, Any]

LANES_AT_ONCE = 15


class Evaluation:
    """Each result is journalled under a key of all that decides it, so a rerun does only what is missing."""

    def __init__(self, model: Model, cases: list[Case], lanes: list[Lane], max_new_tokens: int, folder: Path) -> None:
        self._model, self._cases, self._steps = model, cases, max_new_tokens
        self._lanes = [Lane("full"), *(lane for lane in lanes if lane.strategy != "full")]
        self._plans = [self._prepare(number, case) for number, case in enumerate(cases, 1)]
        self._journal = Journal(folder / "journal.jsonl")
        self._done: dict[str, Record] = {record["key"]: record for record in self._journal.records}
        self._setting = digest(kvdemo.__version__, model.name, model_digest(model), max_new_tokens)
        self._code = {lane.strategy: strategy_digest(lane) for lane in self._lanes}

    def _prepare(self, number: int, case: Case) -> Plan:
        request = Request(context=case.context, question=case.question, answer_prefix=case.answer_prefix)
        try:
            plan = resolve(self._model, request.replace(max_new_tokens=self._steps))
            SharedContext(self._model, plan, self._lanes)
        except RequestError as error:
            raise RequestError(f"Case {number}: {error}") from None
        return plan

    def _key(self, case: Case, lane: Lane) -> str:
        return digest(self._setting, self._code[lane.strategy], dataclasses.asdict(case), dataclasses.asdict(lane))

    def run(self) -> Iterator[None]:
        """Yield after each case."""
        for case, plan in zip(self._cases, self._plans, strict=True):
            missing = [lane for lane in self._lanes if self._key(case, lane) not in self._done]
            shared = SharedContext(self._model, plan, missing)
            for group in in_groups(missing, LANES_AT_ONCE):
                records = [
                    {
                        "key": self._key(case, lane),
                        "text": result.text,
                        "drift": result.drift,
                        "size": result.size,
                        "held_bytes": result.held_bytes,
                        "bytes": result.cache_bytes,
                    }
                    for lane, result in zip(group, finish(shared.run(group)).lanes, strict=True)
                ]
                self._journal.append(records)
                self._done.update({str(record["key"]): record for record in records})
            yield

    def results(self) -> dict[str, Any]:
        answers = [
            [self._answer(number, case, lane) for number, case in enumerate(self._cases, 1)] for lane in self._lanes
        ]
        return {
            "format": FORMAT,
            "model": self._model.name,
            "cases": len(self._cases),
            "max_new_tokens": self._steps,
            "summary": list(map(self._summary, self._lanes, answers)),
            "answers": [answer for lane in answers for answer in lane],
        }

    def _answer(self, number: int, case: Case, lane: Lane) -> Record:
        own, full = self._done[self._key(case, lane)], self._done[self._key(case, self._lanes[0])]
        return {
            "case": number,
            "strategy": lane.strategy,
            "ratio": lane.ratio or 0.0,
            "target_size": lane.size,
            "answer": case.answer,
            "text": own["text"],
            "correct": contains_answer(own["text"], case.answer),
            "drift": own["drift"],
            "rouge_l": rouge_l(own["text"], full["text"]),
            "size": own["size"],
            "held_bytes": own["held_bytes"],
            "cache_bytes": own["bytes"],
            "bytes_share": own["bytes"] / full["bytes"],
        }

    def _summary(self, lane: Lane, answers: list[Record]) -> Record:
        right = sum(answer["correct"] for answer in answers)
        low, high = wilson(right, len(answers))
        summary: Record = {
            "strategy": lane.strategy,
            "ratio": lane.ratio or 0.0,
            "target_size": lane.size,
            "correct": right,
            "cases": len(answers),
        }
        summary |= {"accuracy": right / len(answers), "accuracy_low": low, "accuracy_high": high}
        for name in ("drift", "rouge_l", "size", "held_bytes", "cache_bytes", "bytes_share"):
            summary[name] = fmean(answer[name] for answer in answers)
        for name in ("depth", "length", "kind"):
            groups = defaultdict(list)
            for case, answer in zip(self._cases, answers, strict=True):
                if getattr(case, name) is not None:
                    groups[getattr(case, name)].append(answer["correct"])
            summary[f"by_{name}"] = {str(key): [sum(groups[key]), len(groups[key])] for key in sorted(groups)}
        return summary
