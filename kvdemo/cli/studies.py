"""`kvdemo profile` and `think`."""

import argparse
import json
from pathlib import Path
from typing import Any

from kvdemo.cli import output
from kvdemo.io.text import read_text
from kvdemo.models.catalogue import CPU_MODELS
from kvdemo.schema.lane import Lane
from kvdemo.validation import plain


def add_commands(commands: Any) -> None:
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

    for parser in (profile, think):
        parser.add_argument("--model", default="openai-community/gpt2" if parser is think else CPU_MODELS[0])
    think.add_argument("--seed", type=int, default=0)


def profile_command(arguments: argparse.Namespace) -> None:
    from kvdemo.api.runs import models
    from kvdemo.studies.prefixkv_profile import Profiler, read_prompts

    lane, prompts = (
        Lane("prefixkv", arguments.ratio, options={"sinks": arguments.sinks}),
        read_prompts(arguments.prompts),
    )
    profiler = Profiler(models.get(arguments.model), prompts, lane, arguments.out)
    list(output.progress(profiler.run(), len(prompts), "prompt"))
    output.note(f"Averaged the {len(profiler.log.records)} lines of {profiler.log.path}")
    print(profiler.budget_file)


def think_command(arguments: argparse.Namespace) -> None:
    from kvdemo.api.runs import models
    from kvdemo.engine.controls import Controls
    from kvdemo.studies import few_shot

    lane = Lane(
        "deep_thinking", options={name: getattr(arguments, name) for name in ("steps", "step_size", "momentum")}
    )
    data = arguments.data
    examples = few_shot.parse_examples(read_text(data), data) if data else few_shot.built_in_examples()
    demonstrations = read_text(arguments.demonstrations) if arguments.demonstrations else ""
    model = models.get(arguments.model)
    study = few_shot.design(model, examples, lane, arguments.seed, demonstrations)
    thoughts = list(output.progress(filter(None, few_shot.think(model, study, Controls())), arguments.steps, "step"))
    verdict = few_shot.verdict(thoughts, len(study.truth))
    rows = [[str(t.step), *(f"{share:.0%}" for share in (t.accuracy, t.choosing, t.reporting))] for t in thoughts]
    table = output.table(["step", "all", "choosing half", "reporting half"], rows)
    print(json.dumps({"steps": plain(thoughts), "verdict": verdict}) if arguments.json else f"{table}\n\n{verdict}")
