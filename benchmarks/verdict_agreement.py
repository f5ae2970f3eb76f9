"""How often the verdict, with no `expected`, agrees with XQuAD's published answers. See docs/results.md.

    python benchmarks/verdict_agreement.py collect xquad-en-40.json answers/   # runs the model; resumes
    python benchmarks/verdict_agreement.py score answers/

XQuAD (Artetxe, Ruder and Yogatama, 2019; CC BY-SA 4.0) holds questions and answers by SQuAD 1.1's crowd workers
(Rajpurkar et al., 2016). The saved reports quote it, so keep their folder out of the repository.
"""

import argparse
import gzip
import json
import re
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import kvdemo
from kvdemo import Lane, Report, Request
from kvdemo.engine.decode import Run
from kvdemo.engine.plan import resolve
from kvdemo.engine.scheduler import Scheduler, stream_together
from kvdemo.engine.shared_context import SharedContext
from kvdemo.schema.events import Finished
from kvdemo.steps import finish

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FULL = Lane("full")
LANES = [
    Lane("snapkv", 0.6),
    Lane("h2o", 0.5),
    Lane("expected_attention", 0.6),
    Lane("kvzip", 0.9),
    Lane("turboquant", options={"bits": 3}),
]
NEW_TOKENS = 48


def words(text):
    return re.findall(r"\w+", text.casefold())


def is_right(reply, answers):
    """The yardstick, which shares no code with the verdict: the reply holds a published answer word for word."""
    return any(f" {' '.join(words(answer))} " in f" {' '.join(words(reply))} " for answer in answers)


def overlap(quote, answer):
    return bool(set(words(quote)) & set(words(answer)) - {"a", "an", "and", "in", "of", "the", "to"})


def run_together(model, requests, context):
    runs = [Run(model, resolve(model, request), start=context) for request in requests]
    events = stream_together(Scheduler(model, slots=max(1, len(requests))), runs)
    reports = {run: event.report for run, event in events if isinstance(event, Finished)}
    return [reports[run] for run in runs]


def answer_article(model, article, count):
    """One record for each of `count` evenly spaced questions: its published answers, and a report with no masks."""
    questions = [question for paragraph in article["paragraphs"] for question in paragraph["qas"]]
    questions = questions[:: max(1, len(questions) // count)][:count]
    settings = {"context": text_of(article), "lanes": [FULL, *LANES], "max_new_tokens": NEW_TOKENS, "drift": False}
    requests = [Request(question=question["question"], **settings) for question in questions]
    context = finish(SharedContext(model, resolve(model, requests[0]), LANES).read())
    records = []
    for question, report in zip(questions, run_together(model, requests, context), strict=True):
        unmasked = replace(report, lanes=[replace(lane, kept=[], final_kept=[]) for lane in report.lanes])
        records.append({"answers": [answer["text"] for answer in question["answers"]], "report": unmasked.to_dict()})
    return records


def text_of(article):
    return "\n\n".join(paragraph["context"] for paragraph in article["paragraphs"])


def collect(source, folder, articles, questions):
    folder.mkdir(parents=True, exist_ok=True)
    model = kvdemo.load_model(MODEL, "cpu")
    shortest_first = sorted(json.loads(source.read_text(encoding="utf-8"))["data"], key=lambda one: len(text_of(one)))
    for number, article in enumerate(shortest_first[:articles]):
        path = folder / f"{number:02}.json.gz"
        if not path.exists():
            records = answer_article(model, article, questions)
            path.write_bytes(gzip.compress(json.dumps(records).encode(), compresslevel=1))
            print(path, flush=True)


def judged(paths):
    """For each question: its published answers, the report, and the verdict without `expected`."""
    for path in paths:
        for record in json.loads(gzip.decompress(path.read_bytes())):
            report = Report.from_dict(record["report"])
            yield record["answers"], report, kvdemo.verdict(report)


def count(paths):
    """Counts for each strategy and for "all", and for the questions that the full cache gets right or wrong."""
    counts = defaultdict(Counter)
    for answers, report, verdict in judged(paths):
        full_cache = "right" if is_right(report.lanes[0].text, answers) else "wrong"
        counts[full_cache].update(questions=1, doubted=verdict.caveat is not None, compared=len(report.lanes) > 1)
        if "“" in verdict.text:
            counts[full_cache].update(
                blames=1, wrong_words=not any(overlap(verdict.place.text, published) for published in answers)
            )
        for lane, judgement in zip(report.lanes[1:], verdict.lanes[1:], strict=True):
            right = is_right(lane.text, answers)
            for row in (lane.strategy, "all"):
                counts[row].update(
                    lanes=1,
                    fail=not right,
                    agree=judgement.outcome == ("kept" if right else "lost"),
                    unsure=judgement.outcome == "unsure",
                    wrongly_kept=judgement.outcome == "kept" and not right,
                    wrongly_lost=judgement.outcome == "lost" and right,
                    same_words=(lane.text == report.lanes[0].text) == right,
                )
    return counts


def score(folder):
    paths = sorted(folder.glob("*.json.gz"))
    for half, articles in (("Even articles, for tuning", paths[::2]), ("Odd articles, held out", paths[1::2])):
        counts = count(articles)
        print(f"\n{half}: {len(articles)} articles, {counts['right']['compared']} questions compared\n")
        print("| Lane | Answers | Fail | Agrees | Unsure | Wrongly kept | Wrongly lost | Word for word agrees |")
        print("|---" * 8 + "|")
        for name in [*(lane.strategy for lane in LANES), "all"]:
            row = counts[name]
            fail, agree, same_words = (f"{row[key] / row['lanes']:.1%}" for key in ("fail", "agree", "same_words"))
            errors = f"{row['unsure']} | {row['wrongly_kept']} | {row['wrongly_lost']}"
            print(f"| {name} | {row['lanes']} | {fail} | {agree} | {errors} | {same_words} |")
        print()
        for full_cache in ("right", "wrong"):
            row = counts[full_cache]
            print(f"The full cache is {full_cache} on {row['questions']} questions; {row['doubted']} get a caveat.")
        print(
            "Of {blames} verdicts that blame words, {wrong_words} quote none of the answer's.".format_map(
                counts["right"]
            )
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    collecting = commands.add_parser("collect")
    collecting.add_argument("source", type=Path)
    collecting.add_argument("--articles", type=int, default=30, help="how many, shortest first")
    collecting.add_argument("--questions", type=int, default=6, help="for each article")
    for command in (collecting, commands.add_parser("score")):
        command.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    if arguments.command == "collect":
        collect(arguments.source, arguments.folder, arguments.articles, arguments.questions)
    else:
        score(arguments.folder)
