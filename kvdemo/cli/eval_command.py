"""`kvdemo eval` and `kvdemo check`."""

import argparse
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvdemo.cli import output
from kvdemo.eval.grid import RATIOS, parse_lanes
from kvdemo.eval.settings import Settings, Study
from kvdemo.models.catalogue import CPU_MODELS
from kvdemo.schema.rows import Row

_KINDS: dict[str, dict[str, Any]] = {
    **{name: {"type": int} for name in ("max_new_tokens", "max_questions", "seed", "cases")},
    **{
        name: {"action": "store_true", "default": None}
        for name in ("whole_articles", "total_bytes", "question_visible", "only_right")
    },
    "tolerance": {"type": float},
    "lengths": {"type": int, "nargs": "+", "action": "extend"},
}


def add_commands(commands: Any) -> None:
    evaluate = commands.add_parser("eval", help="score strategies on a benchmark, your own data or generated tasks")
    evaluate.set_defaults(handler=eval_command)
    evaluate.add_argument("--model", default=CPU_MODELS[0])
    evaluate.add_argument("--data", help="SQuAD, LongBench, RULER, or a table with context, question and any answer")
    evaluate.add_argument(
        "--strategy", action="append", help="as for run, or a grid: 'snapkv:window=16|32'; all by default"
    )
    evaluate.add_argument(
        "--ratios", nargs="+", action="extend", help=f"shares removed; by default {' '.join(map(str, RATIOS))}"
    )
    evaluate.add_argument(
        "--sizes", nargs="+", action="extend", help="shares of the full cache's memory, such as 0.25 or 1/16"
    )
    for setting in dataclasses.fields(Settings):
        flag, kind = f"--{setting.name.replace('_', '-')}", _KINDS.get(setting.name, {})
        evaluate.add_argument(flag, help=setting.metadata["description"], **kind)
    evaluate.add_argument("--out", type=Path, default=Path("kvdemo-eval"), help="a folder; run again to resume")

    check = commands.add_parser("check", help="test a strategy against the contract that every strategy keeps")
    check.set_defaults(handler=check_command)
    check.add_argument("strategy", help="NAME or NAME:option=value,…")
    check.add_argument("--model", help="by default a tiny one with random weights")


def eval_command(arguments: argparse.Namespace) -> None:
    ratios, sizes = (
        [part for text in texts or () for part in text.split(",")] for texts in (arguments.ratios, arguments.sizes)
    )
    given = {setting.name: getattr(arguments, setting.name) for setting in dataclasses.fields(Settings)}
    settings = {name: value for name, value in given.items() if value is not None}
    study = Study.of(arguments.data, arguments.strategy, ratios, sizes, settings)
    from kvdemo.eval.evaluate import run_study
    from kvdemo.eval.output import chart, result_files
    from kvdemo.eval.output.results_page import amount_of, interval, likelihood
    from kvdemo.eval.processes import Processes

    with output.stages() as notify:
        results = run_study(arguments.model, study, arguments.out, notify)
    if not Processes().is_main:
        return
    columns: dict[str, tuple[str, Callable[[Row], str]]] = {  # each with the field that it needs
        "removed": (
            "name",
            lambda row: amount_of(row, study.settings.total_bytes).removesuffix(" removed").replace("nothing", "0%"),
        ),
        "perplexity": ("perplexity", lambda row: f"{row['perplexity']:.2f}"),
        f"{chart.score_title(results.data)} (95%)": (
            "score",
            lambda row: f"{100 * row['score']:.1f}{interval(row, 'score', 100, 0)}",
        ),
        "lost, gained": ("lost", lambda row: f"{row['lost']}, {row['gained']}" if row["lane"] else ""),
        "p against full": ("change_p", lambda row: f"{row['change_p']:.2g}" if row["lane"] else ""),
        "answer's log-probability": ("logprob", lambda row: f"{row['logprob']:.2f}"),
        "its change from full": ("logprob_change", lambda row: likelihood(row) if row["lane"] else ""),
        "drift (95%)": ("drift", lambda row: f"{row['drift']:.3f}{interval(row, 'drift', 1, 3)}"),
        "compress, s": ("compress_s", lambda row: f"{row['compress_s']:.2f}" if "compress_s" in row else ""),
    }
    cells = {title: cell for title, (needed, cell) in columns.items() if needed in results[0]}
    rows = [
        [
            output.printable(
                row["strategy"]
                + (f":{options}" if (options := ",".join(f"{k}={v}" for k, v in lane.options.items())[:60]) else "")
            ),
            *(cell(row) for cell in cells.values()),
            *output.memory_cells(row["held_bytes"], row["held_share"], row["size"]),
        ]
        for row, lane in zip(results, study.lanes, strict=True)
    ]
    print(output.table(["strategy", *cells, *output.MEMORY_COLUMNS], rows))
    print(
        f"\n{output.SIZE_NOTE}\n{output.printable(chart.origin(results.data))}\n\n{output.printable(results.verdict)}"
    )
    output.note(f"Wrote {', '.join(result_files.FILES)} in {arguments.out}")


def check_command(arguments: argparse.Namespace) -> None:
    lanes = parse_lanes(arguments.strategy)
    from kvdemo.api.contract import check_strategy

    for lane in lanes:
        for rule in check_strategy(lane["strategy"], arguments.model, **lane.get("options", {})):
            print(f"{lane['strategy']} passes: {rule}")
