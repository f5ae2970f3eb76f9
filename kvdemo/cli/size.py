"""`kvdemo size`."""

import argparse
import contextlib
import json
from typing import TYPE_CHECKING, Any

from kvdemo.cli import output
from kvdemo.cli.run import amount_flags, with_flags_added
from kvdemo.errors import RequestError
from kvdemo.eval.grid import parse_lanes
from kvdemo.io.json import read_json
from kvdemo.models.catalogue import CPU_MODELS
from kvdemo.schema.lane import Lane
from kvdemo.schema.request import with_profiles_read
from kvdemo.validation import build, convert, plain

if TYPE_CHECKING:
    from kvdemo.calculator.deployment import Deployment
    from kvdemo.calculator.shapes import Shape


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "size", help="compute a cache's bytes, or what fits in a memory, from a model's config"
    )
    parser.set_defaults(handler=size_command)
    parser.add_argument("--model", default=CPU_MODELS[0], help="a built-in shape, a Hub id, a folder or a config.json")
    parser.add_argument("--list", action="store_true", help="list the built-in shapes")
    parser.add_argument("--tokens", type=_number, default=32_768, help="in each context")
    parser.add_argument(
        "--new-tokens", type=_number, help="of questions and answers after each context; by default 256"
    )
    parser.add_argument("--batch", type=_number, default=1, help="contexts at once, one for each user")
    parser.add_argument("--memory", help="such as 24GB: also say how many tokens or users fit in it")
    parser.add_argument("--strategy", help="as for run, such as q4_0 or snapkv:keys=q8_0; full by default")
    parser.add_argument("--ratio", help="the share removed; by default 0.5")
    parser.add_argument("--size", help="in place of --ratio: the share of the memory that stays")
    parser.add_argument("--keys", help="a format, such as q8_0")
    parser.add_argument("--values", help="likewise")
    parser.add_argument("--json", action="store_true", help="print full_bytes, lane_bytes and their breakdown")


def _number(text: str) -> int | float | str:
    """Anything that is not a usable count goes on to the calculator, whose refusal states the limit."""
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return text


def size_command(arguments: argparse.Namespace) -> None:
    from kvdemo.calculator.shapes import SHAPES, built_in

    if arguments.list:
        rows = [[name, ", ".join(map(str, shape))] for name, shape in SHAPES.items()]
        listed = {name: plain(shape) for name, shape in SHAPES.items()}
        print(json.dumps(listed) if arguments.json else output.table(["shape", "layers (KV heads × width)"], rows))
        return
    lane = _lane(arguments)
    from kvdemo.calculator.deployment import parse_memory, scale_lane

    memory = None if arguments.memory is None else parse_memory(arguments.memory)
    deployment = scale_lane(
        lane,
        built_in(arguments.model) or _read_shape(arguments.model),
        arguments.tokens,
        arguments.batch,
        arguments.new_tokens,
    )
    figures = deployment.figures(memory)
    print(json.dumps(figures) if arguments.json else _in_words(deployment, figures))


def _lane(arguments: argparse.Namespace) -> Lane:
    amount = amount_flags(arguments)
    if amount and not arguments.strategy:
        raise RequestError("--ratio and --size need a --strategy, such as snapkv or auto.")
    lane, *others = parse_lanes(arguments.strategy or "full")
    if others:
        raise RequestError("The calculator takes one strategy at a time.")
    options = {name: given for name in ("keys", "values") if (given := getattr(arguments, name)) is not None}
    lane = with_flags_added(lane, amount)
    for name in sorted(options.keys() & lane.get("options", {}).keys()):
        raise RequestError(f"--{name} is also an option of the strategy. Give it once.")
    return with_profiles_read([build(Lane, lane | {"options": options | lane.get("options", {})}, "lane")])[0]


def _read_shape(name: str) -> "Shape":
    from kvdemo.calculator.configs import shape_of
    from kvdemo.models.hub import read_config

    if name.lower().endswith(".json"):
        return shape_of(convert(read_json(name), dict, name))
    try:
        config = read_config(name)
    except RequestError as error:
        raise RequestError(f"{error} kvdemo size --list names the built-in shapes.") from None
    return shape_of(config)


def _in_words(deployment: "Deployment", figures: dict[str, Any]) -> str:
    lane, budget, tokens = deployment.plan.lane, deployment.budget, deployment.tokens
    removed = 1 - deployment.most_kept / tokens if lane.options.get("profile") else budget.ratio
    pruning = f"{deployment.most_kept:,} kept per head" if budget.entries else f"{100 * removed:.3g}% removed"
    stored = f", at {lane.storage}" if lane.storage.quantised else ""
    rows = [[row["name"], _bytes(row["lane_bytes"]), _bytes(row["full_bytes"])] for row in figures["breakdown"]]
    paragraphs = [
        f"{_bytes(figures['held_bytes'])} against {_bytes(figures['full_held_bytes'])} for the full 16-bit cache, "
        f"with {deployment.batch:,} × ({tokens:,} + {deployment.new_tokens:,} new) tokens and {pruning}{stored}.\n"
        f"The contexts alone take {_bytes(deployment.lane_bytes)} against {_bytes(deployment.full_bytes)}:",
        output.table(["layers (KV heads × width)", "this cache", "full cache"], rows),
    ]
    if "memory_bytes" in figures:
        names = {"tokens": f"tokens in each of {deployment.batch:,} contexts", "users": f"users with {tokens:,} tokens"}
        rows = [
            [
                name,
                *(
                    "any number" if (n := figures[which][key]) is None else f"{n:,}"
                    for which in ("lane_fits", "full_fits")
                ),
            ]
            for key, name in names.items()
        ]
        header = f"what fits in {_bytes(figures['memory_bytes'])}, weights apart"
        paragraphs.append(output.table([header, "this cache", "full cache"], rows))
    return "\n\n".join([*paragraphs, "Computed, not measured: it says nothing of quality at that scale."])


def _bytes(count: float) -> str:
    if count >= 1e9:
        return f"{count / 1e9:,.2f} GB"
    return f"{count / 1e6:,.1f} MB" if count >= 1e5 else f"{count / 1e3:.1f} kB"
