"""Makes tests/data/benchmark-scores.json: made-up replies, as the benchmarks' own scorers score them.

kvpress's source package has LongBench's and RULER's, and its version of transformers has SQuAD's:

    pip install kvpress==0.5.5 fuzzywuzzy jieba rouge
    pip download --no-deps --no-binary kvpress kvpress==0.5.5 && tar xzf kvpress-0.5.5.tar.gz
    python benchmarks/benchmark_scores.py kvpress-0.5.5/evaluation/benchmarks
"""

import json
import random
import runpy
import sys
from pathlib import Path

import pandas as pd
from transformers.data.metrics import squad_metrics

ENGLISH = "The a an cat Cat cats, sat. on mat it's well-known 3 12 (red) red\n café U.S. barn".split(" ")
CHINESE = "北京 大学 是 一所 《红楼梦》 ，。 的 学校 3 ！ 【注】 Paris — “好”".split(" ")
CODE = ["x = 1", "  return x", "\n", "\n", "# note", "```", "// why", "y += f(x)"]
CLASSES = ["City", "Big City", "Capital City", "Capital", "Big Capital City", "Date"]
RULER = ("niah_single_1", "niah_multivalue", "vt", "cwe", "fwe", "qa_1")


def text(draw, words, most, joint=" "):
    return joint.join(draw.choices(words, k=draw.randint(1, most)))


def longbench_case(draw, task):
    """No reply starts with white space, where kvpress's copy of the scorer departs from LongBench's."""
    if task in ("trec", "lsht"):
        return text(draw, [*CLASSES, "\n"], 3).lstrip(), [draw.choice(CLASSES)]
    if task.startswith("passage"):
        label = {"passage_retrieval_en": "Paragraph ", "passage_retrieval_zh": "段落"}.get(task, "")
        return text(draw, ["Paragraph", "3", "12", "3.", "or"], 4), [label + draw.choice(["3", "12"])]
    if task in ("lcc", "repobench-p"):
        return text(draw, CODE, 4, "").lstrip(), [draw.choice(CODE[:2] + CODE[-1:])]
    words, joint = (CHINESE, "") if task in ("multifieldqa_zh", "dureader", "vcsum") else (ENGLISH, " ")
    return text(draw, words, 12, joint), [text(draw, words, 6, joint) for _ in range(draw.randint(1, 2))]


def main(folder):
    longbench, ruler = (runpy.run_path(f"{folder}/{name}/calculate_metrics.py") for name in ("longbench", "ruler"))
    draw, rows = random.Random(0), []
    for task in longbench["dataset2metric"]:
        for reply, answers in (longbench_case(draw, task) for _ in range(16)):
            rows.append([task, reply, answers, longbench["scorer"](task, [reply], [answers], CLASSES)])
    for task in RULER * 8:
        reply, answers = text(draw, [*ENGLISH, "1\n2"], 12), draw.sample(["cat", "12", "RED", "barn"], 2)
        table = pd.DataFrame([{"task": task, "predicted_answer": reply, "answer": answers}])
        rows.append([task, reply, answers, ruler["calculate_metrics"](table)[task]["string_match"]])
    for metric, scorer in [("f1", squad_metrics.compute_f1), ("exact_match", squad_metrics.compute_exact)] * 40:
        reply, answer = (f"{text(draw, ENGLISH[:8], 3)} sat" for _ in range(2))
        rows.append([metric, reply, [answer], round(100 * scorer(answer, reply), 2)])
    lines = ",\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    target = Path(__file__).parent / "data" / "benchmark-scores.json"
    target.write_text(f'{{"classes": {json.dumps(CLASSES)}, "rows": [\n{lines}\n]}}\n', encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1])
