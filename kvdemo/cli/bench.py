"""`kvdemo bench`."""

import argparse
import functools
import json
from typing import Any

from kvdemo.bench.parts import PARTS
from kvdemo.cli import output
from kvdemo.errors import RequestError
from kvdemo.models.catalogue import CPU_MODELS

LINE = "{:4} {:18} {:7} {}"
COLUMNS = {
    "prefill_s": "prefill, s",
    "first_token_s": "first token, s",
    "step_ms": "step, ms",
    "peak_mb": "peak above weights, MB",
}


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("bench", help="measure speed and memory against transformers")
    parser.set_defaults(handler=bench_command)
    parser.add_argument("--model", default=CPU_MODELS[0], help="also random-1.5b, random-1.7b or random-7b")
    parser.add_argument("--contexts", nargs="+", type=int, default=[512, 2048, 8000])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--steps", type=int, help="new tokens; by default 200 at the shortest context and 64 at the others"
    )
    listed = f"what to measure; speed by default. Any of {', '.join(PARTS)}"
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS[:1], metavar="PART", help=listed)
    parser.add_argument(
        "--llama-cpp",
        nargs=2,
        metavar=("PROGRAM", "GGUF"),
        help="llama-batched-bench and the model as Q8_0, for that part",
    )
    parser.add_argument("--json", action="store_true")


def bench_command(arguments: argparse.Namespace) -> None:
    if arguments.repeats < 1 or min(arguments.contexts) < 2 or (arguments.steps is not None and arguments.steps < 2):
        raise RequestError("--repeats must be at least 1, and --contexts and --steps at least 2.")
    if "llama.cpp" in arguments.parts and not arguments.llama_cpp:
        raise RequestError("The part llama.cpp needs --llama-cpp, with its llama-batched-bench and a Q8_0 GGUF file.")
    from kvdemo.bench.baseline import load_pair
    from kvdemo.bench.suite import benchmark, setting
    from kvdemo.bench.targets import Bench

    bench = Bench(
        *load_pair(arguments.model),
        sorted(arguments.contexts),
        arguments.repeats,
        arguments.steps,
        output.note,
        lambda dtype: load_pair(arguments.model, dtype)[0],
        arguments.llama_cpp,
    )
    say, found = output.note if arguments.json else functools.partial(print, flush=True), setting(bench)
    say("{model} on {device}; {dtype}, {kernel} kernel, {mode}. Median (lowest-highest).\n".format(**found))
    say(LINE.format("met", "measured", "target", "ratio"))
    found |= benchmark(
        bench,
        arguments.parts,
        lambda row: say(LINE.format("yes" if row["met"] else "NO", _spread(row), row["goal"], row["name"])),
    )
    if arguments.json:
        print(json.dumps(found))
    elif "measures" in found:
        print("", *_contenders(found), sep="\n\n")


def _spread(values: dict[str, Any] | None) -> str:
    if not values:
        return ""
    digits = 0 if values["median"] >= 10 else 2
    return "{:.{d}f} ({:.{d}f}-{:.{d}f})".format(values["median"], values["low"], values["high"], d=digits)


def _contenders(results: dict[str, Any]) -> list[str]:
    cells = {(row["context"], row["contender"], row["measure"]): row for row in results["measures"]}
    measures = [
        [f"{context:,}", name, *(_spread(cells.get((context, name, measure))) for measure in COLUMNS)]
        for context, name in dict.fromkeys(key[:2] for key in cells)
    ]
    return [
        output.table(["context", "contender", *COLUMNS.values()], measures),
        f"Reading the transformers model's weights once: {_spread(results['read_weights_ms'])} ms. "
        f"kvdemo stores them in {results['stored_weight_share']:.0%} of those bytes.",
    ]
