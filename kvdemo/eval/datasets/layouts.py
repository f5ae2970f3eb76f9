"""Data sets as they are published, and the user's own tables, read as cases. docs/evaluation.md lists the layouts."""

import os
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from kvdemo.errors import RequestError, brief, unknown
from kvdemo.eval.datasets import longbench
from kvdemo.eval.datasets.answer_columns import ANSWER_COLUMNS, warn_of_unused_answers
from kvdemo.eval.datasets.case import ABSTENTION, PERPLEXITY, Case
from kvdemo.io.table import Cells, Record, as_records, as_text, cell, read_records, text_cell
from kvdemo.limits import MAX_DATA_BYTES, MAX_NEW_TOKENS

COLUMNS = {
    "context": ["context"],
    "question": ["question", "input"],
    "answer": ANSWER_COLUMNS,
    "answer_prefix": ["answer_prefix"],
}
SQUAD_TOKENS, RULER_TOKENS, CHOICE_TOKENS, SCORED_TOKENS = 32, 128, 128, 128
MAY_ABSTAIN = f'If the text above does not say, reply with "{ABSTENTION}" alone.'
CHOOSE = 'Reply in the form "The correct answer is (X)", with the letter of your choice for X.'
# RULER's own files do not name their task. These words of its question do, and any other question is a qa.
_RULER_QUESTIONS = {"special magic": "niah", "all variables": "vt", "common words": "cwe", "coded text": "fwe"}
_PRINTED_ANSWERS = re.compile(r"\{.text.:|\[['\"]")  # as a list or a dict comes out in CSV
_RULER_TASK = re.compile(r"(niah|vt|cwe|fwe|qa)(_\w+)?")


def read_cases(data: Any, whole_articles: bool = False, texts_alone: bool = False) -> list[Case]:
    """From a file's path, a pandas DataFrame, or any rows that are dicts.

    With `whole_articles`, rows that have one title share one context: all their paragraphs. With `texts_alone`, each
    context is one case, for its perplexity.
    """
    if isinstance(data, str | os.PathLike):
        optional = ["answer", "answer_prefix", *["question"] * texts_alone]
        name, records = str(data), read_records(data, COLUMNS, optional, MAX_DATA_BYTES)
    else:
        name, records = "the data", as_records(_python_rows(data), "the data")
    rows = [_Row(cells, f"{place} of {name}") for place, cells in _flattened(records, name)]
    if not rows:
        raise RequestError(f"{name} has no rows.")
    cases = [row.text() if texts_alone else row.case() for row in rows]
    if any(case.answers == ("",) for case in cases):  # SQuAD 2.0
        cases = [replace(case, question=f"{case.question}\n{MAY_ABSTAIN}") for case in cases]
    if whole_articles:
        cases = _joined(cases, [row.required("title", "to join paragraphs into whole articles") for row in rows])
    if texts_alone:
        return list({case.context: case for case in cases}.values())
    warn_of_unused_answers([row.cells for row in rows], any(case.answers for case in cases), name)
    return [replace(case, depth=_depth(case)) for case in cases]


def _python_rows(data: Any) -> list[Any]:
    if hasattr(data, "notna"):  # a DataFrame, whose empty cells are NaN
        data = data.astype(object).where(data.notna(), None).to_dict("records")
    try:
        return [data] if isinstance(data, dict) else list(data)
    except TypeError:
        raise RequestError(f"data must be a file's path or a list of rows, not {brief(data)}.") from None


def _flattened(records: list[Record], name: str) -> Iterator[Record]:
    """SQuAD nests questions in paragraphs, those in articles, and those under `data`. Each gets its parents' cells."""
    for place, cells in records:
        for key, noun in (("data", "Article"), ("paragraphs", f"{place}, paragraph"), ("qas", f"{place}, question")):
            if isinstance(children := _listed(dict(cells).get(key)), list) and "question" not in dict(cells):
                inherited = [(header, value) for header, value in cells if header in ("title", "context")]
                inner = enumerate(as_records(children, f"the {key} in {place.lower()} of {name}"), 1)
                yield from _flattened(
                    [(f"{noun} {number}", inherited + child_cells) for number, (_, child_cells) in inner], name
                )
                break
        else:
            yield place, cells


def _listed(value: Any) -> Any:
    """pandas holds a list as an array."""
    return value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, tuple) else value


class _Row:
    def __init__(self, cells: Cells, place: str) -> None:
        self.cells, self._place = [(header, _listed(value)) for header, value in cells], place

    def _value(self, *headers: str) -> Any:
        return cell(self.cells, headers, self._place)

    def _text(self, *headers: str) -> str:
        return text_cell(self.cells, headers, self._place)

    def required(self, column: str, purpose: str = "to be compressed") -> str:
        if not (text := self._text(*COLUMNS.get(column, [column]))):
            raise self._lacks(column, purpose)
        return text

    def _lacks(self, column: str, purpose: str) -> RequestError:
        return RequestError(f"{self._place} has no {column}. It needs one {purpose}.")

    def _texts(self, values: Any, column: str) -> tuple[str, ...]:
        texts = [as_text(one, column, self._place) for one in (values if isinstance(values, list) else [values])]
        return tuple(filter(None, texts))

    @property
    def _id(self) -> str:
        return "" if (name := self._value("id", "_id")) is None else str(name)

    def text(self) -> Case:
        return Case(self.required("context"), "", (), metric=PERPLEXITY, max_new_tokens=SCORED_TOKENS, id=self._id)

    def case(self) -> Case:
        if self._value("context") is None and isinstance(self._value("outputs"), list):
            self.cells = self._as_kvpress_has_ruler()
        context, answers = self.required("context"), self._value(*COLUMNS["answer"])
        if isinstance(answers, str) and _PRINTED_ANSWERS.match(answers) and self._text("title", "task", "dataset"):
            raise RequestError(
                f"{self._place} has its answers printed as one text, {brief(answers)}. "
                "Save the data set as JSON or Parquet."
            )
        squad = isinstance(answers, dict) or self._value("is_impossible") is not None
        if isinstance(answers, dict) and "text" in answers:
            answers = _listed(answers["text"])
        elif isinstance(answers, list) and answers and all(isinstance(one, dict) and "text" in one for one in answers):
            squad, answers = True, [one["text"] for one in answers]
        accepted = self._texts(answers, "answer")
        case = Case(context, self._text(*COLUMNS["question"]), accepted, self._text("answer_prefix"), id=self._id)
        if squad:  # in SQuAD 2.0, a question with no answer has an empty one
            case = replace(case, answers=accepted or ("",), kind="squad", metric="f1", max_new_tokens=SQUAD_TOKENS)
        elif isinstance(answers, list):
            case = self._benchmark(case)
        elif self._text("choice_a"):
            case = self._multiple_choice(case)
        if not case.answers and case.metric != Case.metric:
            raise self._lacks("answer", "for its benchmark's metric")
        if not (case.question or longbench.find(case.kind)):  # some of its tasks are all in the context
            raise self._lacks("question", f"unless the metric is {PERPLEXITY}")
        return replace(case, max_new_tokens=self._max_new_tokens() or case.max_new_tokens)

    def _as_kvpress_has_ruler(self) -> Cells:
        """RULER's `input` is a whole prompt. Its question is on the last line that asks anything."""
        prompt = self._text("input")
        start = prompt.rfind("\n", 0, max(prompt.rfind("Question:"), prompt.rfind("?"), 0)) + 1
        if not start:
            raise RequestError(f"{self._place} has outputs, as RULER's rows do, but its input ends with no question.")
        task = next((name for words, name in _RULER_QUESTIONS.items() if words in prompt[start:]), "qa")
        split = {"context": prompt[:start], "question": prompt[start:], "answer": self._value("outputs"), "task": task}
        return list((dict(self.cells) | split).items())

    def _multiple_choice(self, case: Case) -> Case:
        """LongBench v2. kvpress's copy has the choices and the instruction in its questions already."""
        choices = {letter: self.required(f"choice_{letter.lower()}", "for each of four letters") for letter in "ABCD"}
        if len(case.answers) != 1 or case.answers[0] not in choices:
            raise RequestError(f"{self._place} has choices, so its answer must be A, B, C or D.")
        if "The correct answer is" in case.question:
            case = self._verbatim(case)
        else:
            listed = "".join(f"({letter}) {text}\n" for letter, text in choices.items())
            case = replace(case, question=f"{case.question}\n{listed}{CHOOSE}")
        return replace(case, kind=self._text("domain") or "choice", metric="choice", max_new_tokens=CHOICE_TOKENS)

    def _verbatim(self, case: Case) -> Case:
        """A published prompt keeps its spaces and newlines. The engine adds the last newline before a question."""
        columns = ("context", "question", "answer_prefix")
        context, question, prefix = (str(self._value(*COLUMNS[column]) or "") for column in columns)
        if asked := question.lstrip("\n"):
            context, question = (context + question.removesuffix(asked)).removesuffix("\n"), asked
        return replace(case, context=sys.intern(context), question=question, answer_prefix=prefix)

    def _benchmark(self, case: Case) -> Case:
        name, published = self._text("dataset", "task"), self._value("input") is not None
        if task := longbench.find(name):
            # kvpress's copy of LongBench has the instructions in its rows already.
            case = self._verbatim(case)
            question = "\n".join(filter(None, [case.question, task.instruction * published]))
            classes = self._texts(self._value("all_classes"), "all_classes")
            if task.metric == "first_line_class" and not classes:
                raise self._lacks("all_classes", "for its metric")
            answers = tuple(map(str, self._value(*COLUMNS["answer"])))  # with their spaces, which count in code
            return replace(
                case,
                question=question,
                answers=answers,
                kind=name,
                metric=task.metric,
                max_new_tokens=task.max_new_tokens,
                classes=classes,
            )
        if ruler := _RULER_TASK.fullmatch(name):
            metric = "any_string" if ruler[1] == "qa" else "all_strings"
            return replace(self._verbatim(case), kind=name, metric=metric, max_new_tokens=RULER_TOKENS)
        if name and published and any(header == "all_classes" for header, _ in self.cells):
            raise RequestError(f"{self._place}: {unknown('LongBench task', name, longbench.TASKS)}")
        return replace(case, kind=name or case.kind)

    def _max_new_tokens(self) -> int | None:
        if not (text := self._text("max_new_tokens")):
            return None
        if not (text.isdecimal() and len(text) < 9 and 1 <= int(text) <= MAX_NEW_TOKENS):
            raise RequestError(
                f"{self._place} must give max_new_tokens from 1 to {MAX_NEW_TOKENS:,}, not {brief(text)}."
            )
        return int(text)


def _joined(cases: list[Case], titles: list[str]) -> list[Case]:
    paragraphs: dict[str, dict[str, None]] = {}
    for case, title in zip(cases, titles, strict=True):
        paragraphs.setdefault(title, {})[case.context] = None
    articles = {title: "\n\n".join(texts) for title, texts in paragraphs.items()}
    return [replace(case, context=articles[title]) for case, title in zip(cases, titles, strict=True)]


def _depth(case: Case) -> float | None:
    """The middle of the quarter in which the first answer lies."""
    found = (
        case.context.lower().find(case.answers[0].lower()) if any(case.answers[:1]) and case.metric != "choice" else -1
    )
    return None if found < 0 else (4 * found // len(case.context) + 0.5) / 4
