"""`kvdemo eval`, `profile` and `think`."""

import argparse
import json
from pathlib import Path
from typing import Any

from kvdemo.cli import output
from kvdemo.cli.run import parse_lanes
from kvdemo.errors import RequestError
from kvdemo.eval import datasets
from kvdemo.io.text import read_text
from kvdemo.models.catalogue import CPU_MODELS
from kvdemo.schema.lane import Lane
from kvdemo.schema.plugins import available
from kvdemo.schema.request import with_profiles_read
from kvdemo.validation import build, parse_ratio, parse_size, plain

RATIOS = ("0.5", "0.75", "0.9")


def add_commands(commands: Any) -> None:
    evaluate = commands.add_parser("eval", help="score strategies on generated retrieval tasks or on your own data")
    evaluate.set_defaults(handler=eval_command)
    evaluate.add_argument("--data", help="JSON lines or CSV with context, question and answer")
    evaluate.add_argument("--strategy", action="append", help="as for run; all strategies by default")
    evaluate.add_argument("--ratios", nargs="+", help=f"shares removed; by default {' '.join(RATIOS)}")
    evaluate.add_argument("--sizes", nargs="+", help="shares of the full cache's memory, such as 0.25 or 1/16")
    evaluate.add_argument("--cases", type=int, default=48, help="how many tasks to generate")
    evaluate.add_argument(
        "--lengths", nargs="+", type=int, default=datasets.LENGTHS, help="of generated contexts, in tokens"
    )
    evaluate.add_argument("--max-new-tokens", type=int, default=12)
    evaluate.add_argument("--out", type=Path, default=Path("kvdemo-eval"), help="a folder; run again to resume")

    profile = commands.add_parser("profile", help="search PrefixKV budgets over prompts and write a budget file")
    profile.set_defaults(handler=profile_command)
    profile.add_argument("prompts", help="JSON lines or CSV with a context column, or a .txt file with one per line")
    profile.add_argument("--ratio", default="0.5")
    profile.add_argument("--sinks", type=int, default=4)
    profile.add_argument("--out", type=Path, default=Path(), help="a folder")

    think = commands.add_parser("think", help="measure Deep-Thinking's accuracy step by step")
    think.set_defaults(handler=think_command)
    think.add_argument("--data", help="JSON lines or CSV with text and label; built-in reviews by default")
    think.add_argument("--demonstrations", help="a text file; by default one example per label is drawn")
    think.add_argument("--steps", type=int, default=15)
    think.add_argument("--step-size", type=float, default=0.01)
    think.add_argument("--momentum", type=float, default=0.9)
    think.add_argument("--json", action="store_true")

    for parser in (evaluate, profile, think):
        parser.add_argument("--model", default="openai-community/gpt2" if parser is think else CPU_MODELS[0])
    for parser in (evaluate, think):
        parser.add_argument("--seed", type=int, default=0)


def _eval_lanes(arguments: argparse.Namespace) -> list[Lane]:
    """Each strategy at each ratio and size, unless it has a size of its own or removes nothing."""
    ratios, sizes = (
        [part for text in texts or () for part in text.split(",")] for texts in (arguments.ratios, arguments.sizes)
    )
    amounts: list[dict[str, Any]] = [
        {"ratio": one} for one in sorted(set(map(parse_ratio, ratios or RATIOS * (not sizes))))
    ]
    amounts += [{"size": size} for size in sorted(set(map(parse_size, sizes)), reverse=True)]
    lanes: list[Lane] = []
    for given in (lane for text in arguments.strategy or available() for lane in parse_lanes(text)):
        lane = with_profiles_read([build(Lane, given, "lane")])[0]
        if "ratio" in given or "budget" in given or any(other.strategy == lane.strategy for other in lanes):
            raise RequestError(
                f"Name {lane.strategy} once, and give its ratios with --ratios or its sizes with --sizes."
            )
        varied = lane.follows_ratio and "size" not in given
        lanes += [Lane(lane.strategy, options=lane.options, **amount) for amount in amounts] if varied else [lane]
    return lanes


def eval_command(arguments: argparse.Namespace) -> None:
    lanes = _eval_lanes(arguments)
    cases = datasets.read_cases(arguments.data) if arguments.data else None
    if arguments.cases < 1:
        raise RequestError(f"--cases must be at least 1, not {arguments.cases}.")
    from kvdemo.api import models
    from kvdemo.eval import export
    from kvdemo.eval.evaluate import Evaluation

    model = models.get(arguments.model)
    if cases is None:
        encode = model.tokenizer.encode
        cases = datasets.generate(arguments.cases, arguments.seed, lambda text: len(encode(text)), arguments.lengths)
    evaluation = Evaluation(model, cases, lanes, arguments.max_new_tokens, arguments.out)
    list(output.progress(evaluation.run(), len(cases), "case"))
    results = evaluation.results()
    export.write_all(results, arguments.out)
    rows = [
        [
            row["strategy"],
            export.amount_of(row).removesuffix(" removed"),
            f"{row['accuracy']:.0%} ({row['accuracy_low']:.0%}-{row['accuracy_high']:.0%})",
            f"{row['drift']:.3f}",
            f"{row['rouge_l']:.3f}",
            f"{row['size']:.1%}",
            f"{row['held_bytes'] / 1e6:.2f} MB",
        ]
        for row in results["summary"]
    ]
    print(output.table(["strategy", "removed", "accuracy (95%)", "drift", "ROUGE-L", "size", "held"], rows))
    print(f"\n{output.SIZE_NOTE}")
    output.note(f"Wrote results.html, results.json, summary.csv and answers.csv in {arguments.out}")


def profile_command(arguments: argparse.Namespace) -> None:
    from kvdemo.api import models
    from kvdemo.eval.prefixkv_profile import Profiler, read_prompts

    lane, prompts = (
        Lane("prefixkv", arguments.ratio, options={"sinks": arguments.sinks}),
        read_prompts(arguments.prompts),
    )
    profiler = Profiler(models.get(arguments.model), prompts, lane, arguments.out)
    list(output.progress(profiler.run(), len(prompts), "prompt"))
    output.note(f"Averaged the {len(profiler.log.records)} lines of {profiler.log.path}")
    print(profiler.budget_file)


def think_command(arguments: argparse.Namespace) -> None:
    from kvdemo.api import models
    from kvdemo.engine.controls import Controls
    from kvdemo.eval import deep_thinking

    lane = Lane(
        "deep_thinking", options={name: getattr(arguments, name) for name in ("steps", "step_size", "momentum")}
    )
    data = arguments.data
    examples = deep_thinking.parse_examples(read_text(data), data) if data else deep_thinking.built_in_examples()
    demonstrations = read_text(arguments.demonstrations) if arguments.demonstrations else ""
    model = models.get(arguments.model)
    study = deep_thinking.design(model, examples, lane, arguments.seed, demonstrations)
    thoughts = list(
        output.progress(filter(None, deep_thinking.think(model, study, Controls())), arguments.steps, "step")
    )
    verdict = deep_thinking.verdict(thoughts, len(study.truth))
    rows = [[str(t.step), *(f"{share:.0%}" for share in (t.accuracy, t.choosing, t.reporting))] for t in thoughts]
    table = output.table(["step", "all", "choosing half", "reporting half"], rows)
    print(json.dumps({"steps": plain(thoughts), "verdict": verdict}) if arguments.json else f"{table}\n\n{verdict}")
