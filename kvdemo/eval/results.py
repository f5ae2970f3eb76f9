"""A finished evaluation as plain data: what results.json holds. docs/evaluation.md describes every field."""

import math
from collections import defaultdict
from statistics import fmean
from typing import Any

from kvdemo.errors import RequestError, brief
from kvdemo.eval import metrics, statistics
from kvdemo.eval.advice import TOLERANCE, advice
from kvdemo.eval.datasets.case import AGREEMENT, PERPLEXITY
from kvdemo.eval.evaluation import Evaluation, Task
from kvdemo.models.provenance import provenance
from kvdemo.schema.migrations import results_from_format_1
from kvdemo.schema.rows import Row, lane_fields

FORMAT = 2
MUCH = math.log(2)  # an answer counts as less or more likely if it is half or twice as likely


def results_of(evaluation: Evaluation, data: str) -> dict[str, Any]:
    """`data` names the data set."""
    cases, contexts, settings = evaluation.cases, evaluation.contexts, evaluation.settings
    asked = sorted(
        (index, number) for number, group in enumerate(contexts, 1) for index in group if evaluation.tasks(index)
    )
    if not asked:
        raise RequestError("The full cache gets no question right, so there is none for the other lanes to keep.")
    answers = [[_answer(evaluation, lane, *place) for place in asked] for lane in range(len(evaluation.lanes))]
    if not (titles := {metrics.title(cases[one["case"] - 1]) for one in _with(answers[0], "score")}):
        raise RequestError("No row that has an answer fits the model.")
    summary = [_summary(evaluation, answer) for answer in answers]
    for row in summary:
        row["held_share"] = row["held_bytes"] / summary[0]["held_bytes"]
    results = {
        "format": FORMAT,
        **provenance(evaluation.model),
        "data": data,
        "metric": titles.pop() if len(titles) == 1 else "Mean score",
        **{
            name: getattr(settings, name)
            for name in ("seed", "only_right", "total_bytes", "system", "question_visible")
        },
        "questions": sum(map(len, contexts)),
        "cases": len(asked),
        "contexts": len({context for _, context in asked}),
        "max_new_tokens": max(cases[index].max_new_tokens for index, _ in asked),
        "skipped": [{"case": at + 1, "id": cases[at].id, "reason": why} for at, why in evaluation.skipped.items()],
        "comparisons": add_statistics(summary, answers),
        "summary": summary,
        "answers": [answer for group in answers for answer in group],
    }
    return results | {"verdict": advice(results, settings.tolerance)}


def _answer(evaluation: Evaluation, lane: int, index: int, context: int) -> Row:
    case, record, spec = evaluation.cases[index], evaluation.record(Task(index), lane), evaluation.lanes[lane]
    assert record
    return {
        "case": index + 1,
        "id": case.id,
        "prompt_digest": evaluation.case_keys[index],
        "context": context,
        "kind": case.kind,
        "lane": lane,
        "strategy": spec.strategy,
        "ratio": spec.ratio or 0.0,
        "target_size": spec.size,
        "question": case.question,
        "answer": next(iter(case.answers), None),
        "accepted": list(case.answers),
        "text": record["text"],
        **_measures(evaluation, lane, index),
        "drift": record["drift"],
        "size": record["size"],
        "held_bytes": record["held_bytes"],
        "cache_bytes": record["bytes"],
    }


def _measures(evaluation: Evaluation, lane: int, index: int) -> Row:
    """Among rows with answers, one without has no score."""
    case, record, full = evaluation.cases[index], *(evaluation.record(Task(index), which) for which in (lane, 0))
    assert record and full
    if case.metric == PERPLEXITY:
        mean = record["logprob"] / record["tokens"]
        return {"correct": None, "score": math.exp(mean), "perplexity": _perplexity(mean), "tokens": record["tokens"]}
    text, agrees = record["text"], float(record["text"] == full["text"])
    if not case.answers:
        return {"correct": None, "score": agrees if case.metric == AGREEMENT else None, "agreement": agrees}
    found = {"correct": metrics.is_correct(text, case), "score": metrics.score(text, case), "agreement": agrees}
    if case.kind == "squad":
        found["exact_match"] = metrics.METRICS["exact_match"].score(text, case)
    forced = not evaluation.settings.only_right and evaluation.record(Task(index, forced=True), lane)
    return found | ({"logprob": forced["logprob"]} if forced else {})


def _perplexity(mean_logprob: float) -> float:
    return math.exp(min(700.0, -mean_logprob))


def _with(answers: list[Row], name: str) -> list[Row]:
    return [answer for answer in answers if answer.get(name) is not None]


def _summary(evaluation: Evaluation, answers: list[Row]) -> Row:
    lane, judged, scored = answers[0]["lane"], _with(answers, "correct"), _with(answers, "score")
    summary: Row = {"lane": lane, **lane_fields(evaluation.lanes[lane]), "cases": len(scored)}
    if evaluation.settings.total_bytes:
        summary["name"] = summary["name"].replace(" at size ", " at total size ")
    if judged:
        summary |= {"correct": sum(one["correct"] for one in judged), "accuracy": fmean(_column(judged, "correct"))}
    for name in ("score", "exact_match", "agreement", "logprob", "drift", "size", "held_bytes", "cache_bytes"):
        if having := _with(answers, name):
            summary[name] = fmean(_column(having, name))
    if seconds := _compress_seconds(evaluation, lane, answers):
        summary["compress_s"] = fmean(seconds)
    if "perplexity" in answers[0]:
        losses = [math.log(answer["perplexity"]) for answer in answers]
        summary["perplexity"] = _perplexity(-fmean(losses, _column(answers, "tokens")))
    for name in ("depth", "length", "kind"):
        groups = _grouped(evaluation, judged, name).items()
        summary[f"by_{name}"] = {key: [sum(one["correct"] for one in group), len(group)] for key, group in groups}
    kinds = _grouped(evaluation, scored, "kind").items()
    return summary | {"score_by_kind": {kind: fmean(_column(group, "score")) for kind, group in kinds}}


def _compress_seconds(evaluation: Evaluation, lane: int, answers: list[Row]) -> list[float]:
    """One time for each context that was compressed. Replies in an earlier release's journal have none."""
    by_prefill = {}
    for answer in answers:
        case, record = evaluation.cases[answer["case"] - 1], evaluation.record(Task(answer["case"] - 1), lane)
        if record and "compress_s" in record:
            by_prefill[answer["context"], case.question * case.question_visible] = record["compress_s"]
    return list(by_prefill.values())


def _grouped(evaluation: Evaluation, answers: list[Row], name: str) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for answer in answers:
        if (key := getattr(evaluation.cases[answer["case"] - 1], name)) is not None:
            groups[key].append(answer)
    return {str(key): groups[key] for key in sorted(groups)}


def add_changes(summary: list[Row], answers: list[list[Row]]) -> None:
    """The answers that each lane lost and gained, against the full cache."""
    for row, replies in zip(summary, answers, strict=True):
        if changes := _changes(replies, answers[0], "correct"):
            row |= {"lost": changes.count(-1), "gained": changes.count(1)}
        if changes := _changes(replies, answers[0], "logprob"):
            row |= {
                "less_likely": sum(one < -MUCH for one in changes),
                "more_likely": sum(one > MUCH for one in changes),
            }


def _changes(replies: list[Row], others: list[Row], name: str) -> list[float]:
    return [ours - theirs for ours, theirs in zip(_column(replies, name), _column(others, name), strict=True)]


def add_statistics(summary: list[Row], answers: list[list[Row]]) -> list[Row]:
    """Give each row its intervals and its test against the full cache. Return the tests between lanes."""
    add_changes(summary, answers)
    binary = all(score in (0, 1) for replies in answers for score in _column(replies, "score"))
    for row, replies in zip(summary, answers, strict=True):
        if "accuracy" in row:
            row["accuracy_low"], row["accuracy_high"] = statistics.share_interval(*_sample(replies, "correct"))
        interval = statistics.share_interval if binary else statistics.mean_interval
        row["score_low"], row["score_high"] = interval(*_sample(replies, "score"))
        row["drift_low"], row["drift_high"] = statistics.mean_interval(*_sample(replies, "drift"))
        row |= _tested("change", replies, answers[0], "score")
        row |= _tested("logprob_change", replies, answers[0], "logprob") if "logprob" in row else {}
    for row, p in zip(summary, [1.0, *statistics.adjusted([row["change_p"] for row in summary[1:]])], strict=True):
        row["change_p_adjusted"] = p
    alike = defaultdict(list)
    for row in summary:
        if row["ratio"] or row.get("target_size") or row.get("budget"):
            alike[row["ratio"], row.get("target_size"), row.get("budget")].append(row)
    ranked = [sorted(rows, key=lambda row: (-row["score"], row["drift"])) for rows in alike.values()]
    return [comparison(summary, answers, row["lane"], best["lane"]) for best, *others in ranked for row in others]


def comparison(summary: list[Row], answers: list[list[Row]], lane: int, against: int) -> Row:
    found: Row = {
        "lane": lane,
        "name": summary[lane]["name"],
        "against": against,
        "against_name": summary[against]["name"],
    }
    for name in ("score", "drift", *["logprob"] * ("logprob" in summary[lane])):
        found |= _tested(f"{name}_change", answers[lane], answers[against], name)
    return found


def _tested(prefix: str, replies: list[Row], others: list[Row], name: str) -> Row:
    values, contexts = _sample(replies, name)
    tested = statistics.paired(values, _column(others, name), contexts)
    return {prefix if key == "difference" else f"{prefix}_{key}": value for key, value in tested.items()}


def _column(rows: list[Row], name: str) -> list[float]:
    return [float(row[name]) for row in _with(rows, name)]


def _sample(rows: list[Row], name: str) -> tuple[list[float], list[int]]:
    """With the context of each."""
    return _column(rows, name), [row["context"] for row in _with(rows, name)]


def by_lane(results: dict[str, Any]) -> list[list[Row]]:
    return [
        results["answers"][first : first + results["cases"]]
        for first in range(0, len(results["answers"]), results["cases"])
    ]


def upgraded(results: dict[str, Any]) -> dict[str, Any]:
    """Saved results with every field and figure of today's. A figure that they have stays as it was saved."""
    if results["format"] == FORMAT:
        return results
    if results["format"] != 1:
        raise RequestError(f"These results have format {brief(results['format'])}. A newer file needs an upgrade.")
    results = results_from_format_1(results) | {"format": FORMAT}
    summary, answers = results["summary"], by_lane(results)
    if "verdict" in results:
        add_changes(summary, answers)
        return results
    saved = list(map(dict, summary))
    results["comparisons"] = add_statistics(summary, answers)
    results["summary"] = [row | kept for row, kept in zip(summary, saved, strict=True)]
    return results | {"verdict": advice(results, TOLERANCE)}
