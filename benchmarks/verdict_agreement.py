"""How often the verdict, by the answer that `find_answer` suggests, agrees with published ones. See docs/results.md.

    python benchmarks/verdict_agreement.py collect xquad-en-40.json answers/   # runs the model; resumes
    python benchmarks/verdict_agreement.py score answers/

The source is a file in SQuAD's layout. XQuAD (Artetxe, Ruder and Yogatama, 2019; CC BY-SA 4.0) holds questions and
answers by SQuAD 1.1's crowd workers (Rajpurkar et al., 2016). FairytaleQA (Xu et al., 2022; Apache-2.0) holds those of
education experts. The saved reports quote the source, so keep their folder out of the repository.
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
from kvdemo.cli.output import table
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
        unmasked = replace(report, lanes=[replace(lane, kept=[[[]]], final_kept=[[[]]]) for lane in report.lanes])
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


def count(paths):
    """Counts over all questions, and over those that the full cache gets right or wrong."""
    counts = defaultdict(Counter)
    for record in (record for path in paths for record in json.loads(gzip.decompress(path.read_bytes()))):
        answers, report = record["answers"], Report.from_dict(record["report"])
        report.suggested = kvdemo.find_answer(report.request.context, report.request.question)
        verdict = kvdemo.verdict(report)
        full_cache = "right" if is_right(report.lanes[0].text, answers) else "wrong"
        for row in (counts["All"], counts[f"The full cache is {full_cache}"]):
            row.update(
                questions=1,
                abstains=not report.suggested,
                elsewhere=bool(report.suggested) and not any(overlap(report.suggested, one) for one in answers),
                says_full_cache_misses=verdict.caveat == "full cache wrong",
            )
            for lane, judgement in zip(report.lanes[1:], verdict.lanes[1:], strict=True):
                right = is_right(lane.text, answers)
                # With no answer, "kept" means only that a reply is the full cache's. That is no verdict on it.
                outcome = judgement.outcome if report.suggested else "unsure"
                row.update(
                    replies=1,
                    right=right,
                    agrees=outcome == ("kept" if right else "lost"),
                    unsure=outcome == "unsure",
                    wrongly_kept=outcome == "kept" and not right,
                    wrongly_lost=outcome == "lost" and right,
                )
    return counts


def score(folder):
    paths = sorted(folder.glob("*.json.gz"))
    of_questions = "questions", "abstains", "elsewhere", "says_full_cache_misses", "replies"
    of_replies = "right", "agrees", "unsure", "wrongly_kept", "wrongly_lost"
    for half, articles in (("Even articles, for tuning", paths[::2]), ("Odd articles, held out", paths[1::2])):
        rows = [
            [
                name,
                *(str(row[key]) for key in of_questions),
                *(f"{row[key] / row['replies']:.1%}" for key in of_replies),
            ]
            for name, row in sorted(count(articles).items())
        ]
        header = [name.replace("_", " ") for name in ("", *of_questions, *of_replies)]
        print(f"\n{half}: {len(articles)} articles\n\n{table(header, rows)}")
    print("\nA suggestion is elsewhere if it has no word of a published answer.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    collecting = commands.add_parser("collect")
    collecting.add_argument("source", type=Path)
    collecting.add_argument("--articles", type=int, default=16, help="how many, shortest first")
    collecting.add_argument("--questions", type=int, default=6, help="for each article")
    for command in (collecting, commands.add_parser("score")):
        command.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    if arguments.command == "collect":
        collect(arguments.source, arguments.folder, arguments.articles, arguments.questions)
    else:
        score(arguments.folder)
