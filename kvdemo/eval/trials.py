"""What is put to the model for a case: its question, to be answered, or a given text, to be scored."""

from typing import Any, NamedTuple

from kvdemo.engine.plan import Plan, resolve
from kvdemo.errors import RequestError
from kvdemo.eval.datasets.case import ABSTENTION, PERPLEXITY, Case
from kvdemo.limits import MAX_NEW_TOKENS, MAX_TOKENS
from kvdemo.models.model import Model
from kvdemo.models.prompt import refuse_huge
from kvdemo.models.provenance import digest
from kvdemo.models.writer import Writer
from kvdemo.schema.lane import Lane
from kvdemo.schema.request import Request

START = "Answer:"  # before a published answer, unless its row has a prefix


class Trial(NamedTuple):
    plan: Plan
    unscored: int = 0  # the forced tokens that only lead up to those that count


def case_key(case: Case) -> str:
    """Of all that decides its reply."""
    unusual = [case.system, case.question_visible, case.metric == PERPLEXITY]
    given = case.context, case.question, case.answer_prefix, case.max_new_tokens
    return digest(*given, *unusual * (unusual != [None, False, False]))


def published_answer(case: Case) -> str:
    return ", ".join(case.answers) if case.metric == "all_strings" else case.answers[0] or ABSTENTION


def reply(model: Model, case: Case, seed: int) -> Trial:
    """A text with no question has its own end forced."""
    fields: dict[str, Any] = {"lanes": [Lane("full")], "seed": abs(seed)}
    if case.metric != PERPLEXITY:
        names = ("system", "context", "question", "question_visible", "answer_prefix", "max_new_tokens")
        return Trial(resolve(model, Request(**fields, **{name: getattr(case, name) for name in names})))
    refuse_huge(model, "text", case.context, min(model.max_positions, MAX_TOKENS))
    ids = [*model.tokenizer.bos, *model.tokenizer.encode(case.context, literal=True)]
    if not (scored := min(case.max_new_tokens, len(ids) // 2)):
        raise RequestError("A text needs two tokens to have a perplexity.")
    return Trial(resolve(model, Request(**fields, context_ids=ids[:-scored], forced_ids=ids[-scored:])))


def forced_answer(model: Model, case: Case, plan: Plan) -> Trial:
    """In place of the reply of `plan`. At the model's limit, the start gives way first and then the answer's end."""
    text = Writer(model.tokenizer, case.answer_prefix or "\n")
    start = [] if case.answer_prefix else text.add(START)
    answer = published_answer(case)
    ids = text.add(answer if text.before[-1].isspace() or answer[0].isspace() else f" {answer}", literal=True)
    room = min(min(model.max_positions, MAX_TOKENS) - plan.prompt.length, MAX_NEW_TOKENS)
    start = start if len(start + ids) <= room else []
    return Trial(plan.vary(forced_ids=(start + ids)[:room], drift=False), len(start))
