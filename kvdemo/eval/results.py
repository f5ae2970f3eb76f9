"""A finished evaluation as plain data: what results.json holds. docs/evaluation.md describes every field."""

import json
from collections import defaultdict
from statistics import fmean
from typing import Any

from kvdemo.errors import RequestError, brief
from kvdemo.eval import metrics, statistics
from kvdemo.eval.advice import TOLERANCE, advice
from kvdemo.eval.evaluation import Evaluation
from kvdemo.models.provenance import provenance
from kvdemo.schema.lane import ForeignLane
from kvdemo.schema.rows import Row, lane_fields

FORMAT = 2


def results_of(evaluation: Evaluation, data: str, tolerance: float) -> dict[str, Any]:
    """`data` names the data set."""
    cases, contexts = evaluation.cases, evaluation.contexts
    asked = sorted(
        (index, number) for number, group in enumerate(contexts, 1) for index in group if evaluation.counts(index)
    )
    if not asked:
        raise RequestError("The full cache gets no question right, so there is none for the other lanes to keep.")
    answers = [[_answer(evaluation, lane, *place) for place in asked] for lane in range(len(evaluation.lanes))]
    summary = [_summary(evaluation, answer) for answer in answers]
    titles = {metrics.METRICS[cases[index].metric].title for index, _ in asked}
    results = {
        "format": FORMAT,
        **provenance(evaluation.model),
        "data": data,
        "seed": evaluation.seed,
        "metric": titles.pop() if len(titles) == 1 else "Mean score",
        "only_right": evaluation.only_right,
        "questions": sum(map(len, contexts)),
        "cases": len(asked),
        "contexts": len({context for _, context in asked}),
        "max_new_tokens": max(cases[index].max_new_tokens for index, _ in asked),
        "skipped": [{"case": at + 1, "id": cases[at].id, "reason": why} for at, why in evaluation.skipped.items()],
        "comparisons": add_statistics(summary, answers),
        "summary": summary,
        "answers": [answer for group in answers for answer in group],
    }
    return results | {"verdict": advice(results, tolerance)}


def _answer(evaluation: Evaluation, lane: int, index: int, context: int) -> Row:
    case, record = evaluation.cases[index], evaluation.record(index, lane)
    assert record
    spec = evaluation.lanes[lane]
    exact = {"exact_match": metrics.METRICS["exact_match"].score(record["text"], case)} if case.kind == "squad" else {}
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
        "answer": case.answers[0],
        "accepted": list(case.answers),
        "text": record["text"],
        "correct": metrics.is_correct(record["text"], case),
        "score": metrics.score(record["text"], case),
        **exact,
        "drift": record["drift"],
        "size": record["size"],
        "held_bytes": record["held_bytes"],
        "cache_bytes": record["bytes"],
    }


def _summary(evaluation: Evaluation, answers: list[Row]) -> Row:
    lane, right = answers[0]["lane"], sum(answer["correct"] for answer in answers)
    summary: Row = {"lane": lane, **lane_fields(evaluation.lanes[lane]), "correct": right, "cases": len(answers)}
    summary["accuracy"] = right / len(answers)
    for name in ("score", "exact_match", "drift", "size", "held_bytes", "cache_bytes"):
        if all(name in answer for answer in answers):
            summary[name] = fmean(answer[name] for answer in answers)
    groups: dict[str, dict[Any, list[Row]]] = {name: defaultdict(list) for name in ("depth", "length", "kind")}
    for answer in answers:
        for name, group in groups.items():
            if (key := getattr(evaluation.cases[answer["case"] - 1], name)) is not None:
                group[key].append(answer)
    for name, group in groups.items():
        summary[f"by_{name}"] = {
            str(key): [sum(one["correct"] for one in group[key]), len(group[key])] for key in sorted(group)
        }
    return summary | {
        "score_by_kind": {kind: fmean(one["score"] for one in group) for kind, group in groups["kind"].items()}
    }


def add_totals(summary: list[Row], answers: list[list[Row]]) -> None:
    """Against the full cache: all the bytes that each lane holds, and the answers that it lost and gained."""
    held = "held_bytes" if "held_bytes" in summary[0] else "cache_bytes"  # some of format 1 have only the latter
    for row, replies in zip(summary, answers, strict=True):
        changes = [one["correct"] - full["correct"] for one, full in zip(replies, answers[0], strict=True)]
        row |= {"held_share": row[held] / summary[0][held], "lost": changes.count(-1), "gained": changes.count(1)}


def add_statistics(summary: list[Row], answers: list[list[Row]]) -> list[Row]:
    """Give each row its intervals and its test against the full cache. Return the tests between lanes."""
    add_totals(summary, answers)
    contexts, full = [answer["context"] for answer in answers[0]], _column(answers[0], "score")
    binary = all(answer["score"] == answer["correct"] for replies in answers for answer in replies)
    for row, replies in zip(summary, answers, strict=True):
        row["accuracy_low"], row["accuracy_high"] = found = statistics.share_interval(
            _column(replies, "correct"), contexts
        )
        row["score_low"], row["score_high"] = (
            found if binary else statistics.mean_interval(_column(replies, "score"), contexts)
        )
        row["drift_low"], row["drift_high"] = statistics.mean_interval(_column(replies, "drift"), contexts)
        row |= _prefixed("change", statistics.paired(_column(replies, "score"), full, contexts))
    for row, p in zip(summary, [1.0, *statistics.adjusted([row["change_p"] for row in summary[1:]])], strict=True):
        row["change_p_adjusted"] = p
    alike = defaultdict(list)
    for row in summary:
        if row["ratio"] or row.get("target_size") or row.get("budget"):
            alike[row["ratio"], row.get("target_size"), row.get("budget")].append(row)
    ranked = [sorted(rows, key=lambda row: (-row["score"], row["drift"])) for rows in alike.values()]
    return [comparison(summary, answers, row["lane"], best["lane"]) for best, *others in ranked for row in others]


def comparison(summary: list[Row], answers: list[list[Row]], lane: int, against: int) -> Row:
    contexts = [answer["context"] for answer in answers[lane]]
    found: Row = {
        "lane": lane,
        "name": summary[lane]["name"],
        "against": against,
        "against_name": summary[against]["name"],
    }
    for name in ("score", "drift"):
        tested = statistics.paired(_column(answers[lane], name), _column(answers[against], name), contexts)
        found |= _prefixed(f"{name}_change", tested)
    return found


def _prefixed(name: str, tested: Row) -> Row:
    return {name if key == "difference" else f"{name}_{key}": value for key, value in tested.items()}


def _column(rows: list[Row], name: str) -> list[float]:
    return [float(row[name]) for row in rows]


def by_lane(results: dict[str, Any]) -> list[list[Row]]:
    return [
        results["answers"][first : first + results["cases"]]
        for first in range(0, len(results["answers"]), results["cases"])
    ]


def upgraded(results: dict[str, Any]) -> dict[str, Any]:
    """Results of format 1 keep all their fields, and gain today's. In the earliest, each case had its own context."""
    if results["format"] == FORMAT:
        return results
    if results["format"] != 1:
        raise RequestError(f"These results have format {brief(results['format'])}. A newer file needs an upgrade.")
    results = json.loads(json.dumps(results)) | {"format": FORMAT}
    summary, answers = results["summary"], by_lane(results)
    if "verdict" in results:
        add_totals(summary, answers)
        return results
    for lane, (row, own) in enumerate(zip(summary, answers, strict=True)):
        fields = lane_fields(
            ForeignLane(row["strategy"], None if row.get("target_size") else row["ratio"], size=row.get("target_size"))
        )
        fields["name"] = fields["name"] if row["ratio"] or row.get("target_size") else row["strategy"]
        row |= fields | {"lane": lane, "score": row["accuracy"], "size": row["bytes_share"], "options": {}} | row
        for answer in own:
            answer |= {"lane": lane, "context": answer["case"], "score": float(answer["correct"]), "question": ""}
    results |= {"metric": "Answers found", "only_right": False, "contexts": results["cases"], "skipped": []}
    saved = list(map(dict, summary))
    results["comparisons"] = add_statistics(summary, answers)
    results["summary"] = [row | kept for row, kept in zip(summary, saved, strict=True)]
    return results | {"verdict": advice(results, TOLERANCE)}
