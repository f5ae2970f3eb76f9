"""`kvdemo bench`."""

import argparse
import json
from typing import Any

from kvdemo.cli import output
from kvdemo.errors import RequestError
from kvdemo.models.catalogue import CPU_MODELS

PARTS = ("speed", "memory", "waiting", "reuse")
COLUMNS = {
    "prefill_s": "prefill, s",
    "first_token_s": "first token, s",
    "step_ms": "step, ms",
    "peak_mb": "peak above weights, MB",
}


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("bench", help="measure speed and memory against stock transformers")
    parser.set_defaults(handler=bench_command)
    parser.add_argument("--model", default=CPU_MODELS[0], help="also random-1.5b or random-7b, which need no download")
    parser.add_argument("--contexts", nargs="+", type=int, default=[512, 2048, 8000])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--steps", type=int, help="new tokens; by default 200 at the shortest context and 64 at the others"
    )
    parser.add_argument(
        "--parts", nargs="+", choices=PARTS, default=PARTS[:1], help="what to measure; speed by default"
    )
    parser.add_argument("--json", action="store_true")


def bench_command(arguments: argparse.Namespace) -> None:
    if arguments.repeats < 1 or min(arguments.contexts) < 2 or (arguments.steps is not None and arguments.steps < 2):
        raise RequestError("--repeats must be at least 1, and --contexts and --steps at least 2.")
    from kvdemo.bench.stock import load_pair
    from kvdemo.bench.suite import benchmark
    from kvdemo.bench.targets import Bench

    model, stock = load_pair(arguments.model)
    bench = Bench(model, stock, sorted(arguments.contexts), arguments.repeats, arguments.steps, output.note)
    results = benchmark(bench, arguments.parts)
    print(json.dumps(results) if arguments.json else _tables(results))


def _spread(values: dict[str, Any] | None) -> str:
    if not values:
        return ""
    digits = 0 if values["median"] >= 10 else 2
    return "{:.{d}f} ({:.{d}f}-{:.{d}f})".format(values["median"], values["low"], values["high"], d=digits)


def _tables(results: dict[str, Any]) -> str:
    targets = [[row["name"], _spread(row), row["goal"], "yes" if row["met"] else "NO"] for row in results["targets"]]
    return "\n\n".join(
        [
            "{model} on {device}; {dtype}, {kernel} kernel, {mode}. Median (lowest-highest).".format(**results),
            *(_contenders(results) if "measures" in results else []),
            output.table(["ratio", "measured", "target", "met"], targets),
        ]
    )


def _contenders(results: dict[str, Any]) -> list[str]:
    cells = {(row["context"], row["contender"], row["measure"]): row for row in results["measures"]}
    measures = [
        [f"{context:,}", name, *(_spread(cells.get((context, name, measure))) for measure in COLUMNS)]
        for context, name in dict.fromkeys(key[:2] for key in cells)
    ]
    return [
        output.table(["context", "contender", *COLUMNS.values()], measures),
        f"Reading the stock model's weights once: {_spread(results['read_weights_ms'])} ms. "
        f"kvdemo stores them in {results['stored_weight_share']:.0%} of those bytes.",
    ]
