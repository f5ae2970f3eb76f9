"""The `kvdemo` command. Heavy modules are imported by the command that needs them, so bad input fails fast."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any

from kvdemo import __version__
from kvdemo.cli import bench, chat_command, compress_command, eval_command, run, serve, site, size, studies
from kvdemo.errors import KVDemoError, RequestError, explain
from kvdemo.io.files import mark_input, protecting_inputs
from kvdemo.schema.plugins import load_plugins
from kvdemo.schema.request import DTYPES


class _StoreOnce(argparse.Action):
    """argparse's own would let a second value drop the first."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        if vars(namespace).setdefault("given", {}).setdefault(self.dest, values) != values:
            parser.error(f"{option_string} is given twice, and takes one value")
        setattr(namespace, self.dest, values)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.register("action", None, _StoreOnce)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="kvdemo", description="See what KV-cache compression does to a language model.")
    parser.add_argument("--version", action="version", version=f"kvdemo {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="command")
    for module in (serve, site, run, compress_command, chat_command, eval_command, studies, size, bench):
        module.add_commands(commands)
    for name, command in commands.choices.items():
        # The first two have a request's precision, and the others no model.
        if name not in ("run", "sweep", "site", "size", "strategies"):
            command.add_argument("--dtype", dest="default_dtype", choices=DTYPES, help="the model's precision")
        command.add_argument(
            "--plugin", action="append", default=[], help="a Python file or module that adds strategies"
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    if arguments.plugin:
        os.environ["KVDEMO_PLUGINS"] = ",".join([os.environ.get("KVDEMO_PLUGINS", ""), *arguments.plugin])
    if dtype := getattr(arguments, "default_dtype", None):
        os.environ["KVDEMO_DTYPE"] = dtype
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        load_plugins()  # so that one which fails is named, whatever the command
        with protecting_inputs():
            for plugin in os.environ.get("KVDEMO_PLUGINS", "").split(","):
                mark_input(plugin.strip())
            return int(arguments.handler(arguments) or 0)
    except KeyboardInterrupt:
        print("kvdemo: interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:
        return 141
    except OSError as error:
        print(f"kvdemo: {error}", file=sys.stderr)
        return 2
    except (KVDemoError, MemoryError, RuntimeError) as error:
        print(f"kvdemo: {explain(error)}", file=sys.stderr)
        return 2 if isinstance(error, RequestError) else 1
