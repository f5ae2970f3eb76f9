"""What an evaluation is asked to do. It is read and checked before any model is loaded."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kvdemo.errors import RequestError, brief
from kvdemo.eval.advice import TOLERANCE
from kvdemo.eval.datasets import needles
from kvdemo.eval.datasets.case import AGREEMENT, PERPLEXITY, Case
from kvdemo.eval.datasets.layouts import read_cases
from kvdemo.eval.grid import expand
from kvdemo.eval.metrics import METRICS
from kvdemo.limits import MAX_NEW_TOKENS
from kvdemo.schema.lane import Lane
from kvdemo.validation import Ids, Record, build, option, record

# The one that is left out needs a row's classes.
GENERAL_METRICS = (*(name for name in METRICS if name != "first_line_class"), AGREEMENT, PERPLEXITY)


@record(kw_only=True, noun="setting")
class Settings(Record):
    """Each is a flag of `kvdemo eval`, and a keyword of `kvdemo.evaluate`."""

    name = "evaluate"

    max_new_tokens: int | None = option(None, "by default the data set's own, or 12", low=1, high=MAX_NEW_TOKENS)
    metric: str | None = option(None, "in place of the data set's own", choices=GENERAL_METRICS)
    whole_articles: bool = option(False, "join the paragraphs that share a title into one context")
    contexts: str | None = option(None, "only these, counted from 1, such as 21-40")
    max_questions: int | None = option(None, "ask only the first so many questions of each context", low=1)
    answer_prefix: str | None = option(None, "how every reply starts, such as 'Answer:', in place of the rows' own")
    total_bytes: bool = option(False, "sizes count the question and the reply too, so that lanes hold equal bytes")
    system: str | None = option(None, "the system prompt")
    question_visible: bool = option(False, "compress each question with its context, as SnapKV's authors do")
    only_right: bool = option(False, "ask the lanes only what the full cache gets right")
    tolerance: float = option(
        TOLERANCE, "the share of the full cache's score that the verdict may give up", low=0, high=1
    )
    seed: int = option(0, "of generated tasks, and of strategies that draw lots")
    cases: int = option(48, "how many tasks to generate, if there is no data", low=1)
    lengths: Ids | None = option(None, "of generated contexts, in tokens; by default 300 600")


@dataclass(frozen=True)
class Study:
    name: str  # of the data
    given: list[Case] | None  # None if they are to be generated
    lanes: list[Lane]
    settings: Settings

    @classmethod
    def of(
        cls,
        data: Any,
        strategies: Any,
        ratios: Sequence[Any] | None,
        sizes: Sequence[Any] | None,
        settings: dict[str, Any],
    ) -> "Study":
        checked, lanes = build(Settings, settings, "settings"), expand(strategies, ratios, sizes)
        _refuse_unused(checked, lanes, data is None)
        if data is None:
            return cls("generated retrieval tasks", None, lanes, checked)
        for unused in sorted(settings.keys() & {"cases", "lengths"}):
            raise RequestError(f"{unused} is for generated tasks. To take a part of your data, use contexts.")
        name = Path(data).name if isinstance(data, str | os.PathLike) else "rows from Python"
        name += ", whole articles" * checked.whole_articles + (
            f", contexts {checked.contexts}" if checked.contexts else ""
        )
        cases = _chosen(read_cases(data, checked.whole_articles, checked.metric == PERPLEXITY), checked.contexts)
        if not any(case.answers for case in cases) and (checked.only_right or checked.metric in METRICS):
            raise RequestError(f"{checked.metric or 'only_right'} needs answers, and no row of the data has one.")
        return cls(name, cases, lanes, checked)

    def cases(self, measure: Callable[[str], int]) -> list[Case]:
        """`measure` counts a text's tokens."""
        settings = self.settings
        cases = self.given or _chosen(
            needles.generate(settings.cases, settings.seed, measure, settings.lengths or needles.LENGTHS),
            settings.contexts,
        )
        cases = _first_questions(cases, settings.max_questions)
        agreement = settings.metric == AGREEMENT or not any(case.answers or case.metric == PERPLEXITY for case in cases)
        return [
            replace(
                case,
                answers=() if agreement else case.answers,
                metric=AGREEMENT if agreement else settings.metric or case.metric,
                answer_prefix=case.answer_prefix if settings.answer_prefix is None else settings.answer_prefix,
                system=settings.system,
                question_visible=settings.question_visible,
                max_new_tokens=settings.max_new_tokens or case.max_new_tokens,
            )
            for case in cases
        ]


def _refuse_unused(settings: Settings, lanes: list[Lane], generated: bool) -> None:
    if generated and settings.whole_articles:
        raise RequestError("whole_articles joins the paragraphs of a data set, and there is no data.")
    if settings.total_bytes and not any(lane.size for lane in lanes):
        raise RequestError("total_bytes says what a size counts, and no lane has one. Give sizes.")
    if settings.metric == AGREEMENT and settings.only_right:
        raise RequestError(f"only_right cannot go with {AGREEMENT}, which knows no right answers.")
    if settings.metric == PERPLEXITY and generated:
        raise RequestError(f"{PERPLEXITY} needs texts of your own. Give data.")
    for name in ("system", "question_visible", "only_right", "answer_prefix") if settings.metric == PERPLEXITY else ():
        if getattr(settings, name):
            raise RequestError(f"{name} cannot go with {PERPLEXITY}, which reads plain texts and asks nothing.")


def _first_questions(cases: list[Case], most: int | None) -> list[Case]:
    asked = defaultdict[str, Iterator[int]](itertools.count)
    return [case for case in cases if most is None or next(asked[case.context]) < most]


def _chosen(cases: list[Case], stretch: str | None) -> list[Case]:
    if stretch is None:
        return cases
    contexts, ends = list(dict.fromkeys(case.context for case in cases)), re.fullmatch(r"(\d{1,9})-(\d{1,9})", stretch)
    if not (ends and 1 <= int(ends[1]) <= int(ends[2]) <= len(contexts)):
        raise RequestError(f"contexts must be a range within 1-{len(contexts)}, not {brief(stretch)}.")
    chosen = set(contexts[int(ends[1]) - 1 : int(ends[2])])
    return [case for case in cases if case.context in chosen]
