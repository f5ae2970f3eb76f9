"""`kvdemo compress` and `kvdemo chat`."""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from kvdemo.cli import output
from kvdemo.cli.run import CONTEXT_FILE_HELP, amount_flags, read_context_file, with_flags_added
from kvdemo.errors import RequestError
from kvdemo.eval.grid import parse_lanes
from kvdemo.io.files import check_output, mark_input
from kvdemo.models.folder import mark_model_files
from kvdemo.schema.lane import Lane, read_lane
from kvdemo.schema.request import DEFAULT_MODEL, ContextSpec, Query, with_profiles_read

if TYPE_CHECKING:
    from kvdemo.api.cache import Cache

DEFAULT_STRATEGY = "kvzip"
_DECODING = {"max_new_tokens": int, "temperature": float, "top_p": float, "seed": int}
_COMPRESSING = ("context", "context_file", "image", "system", "strategy", "ratio", "size")


def add_commands(commands: Any) -> None:
    compress = commands.add_parser("compress", help="compress a text once, and save its cache")
    compress.set_defaults(handler=compress_command)
    compress.add_argument("--out", "-o", required=True, help="the file to write, such as doc.safetensors")
    compress.add_argument("--seed", type=int, help="for strategies that draw at random")
    chat = commands.add_parser("chat", help="ask a saved cache, or a text that is compressed first")
    chat.set_defaults(handler=chat_command)
    chat.add_argument("cache", nargs="?", help="a file from kvdemo compress")
    chat.add_argument("--question", action="append", help="repeat for more; without it, each line of input is one")
    chat.add_argument("--forget", action="store_true", help="answer each question without the earlier turns")
    for name, kind in _DECODING.items():
        chat.add_argument(f"--{name.replace('_', '-')}", type=kind)
    for parser in (compress, chat):
        parser.add_argument("--model", help=f"by default the saved cache's, or {DEFAULT_MODEL}")
        parser.add_argument("--json", action="store_true", help="print JSON in place of text")
        group = parser.add_argument_group("what to compress")
        group.add_argument("--context")
        group.add_argument("--context-file", action="append", help=CONTEXT_FILE_HELP)
        group.add_argument("--image")
        group.add_argument("--system", help="a system prompt, which is never pruned")
        group.add_argument("--strategy", help=f"NAME or NAME:option=value,…; by default {DEFAULT_STRATEGY}")
        group.add_argument("--ratio", help="the share removed, such as 0.75 or 75%%")
        group.add_argument("--size", help="in place of --ratio: the share of the memory that stays, such as 1/16")


def compress_command(arguments: argparse.Namespace) -> None:
    out, job = Path(arguments.out).expanduser(), _read_job(arguments)
    mark_input(job.spec.image or "")
    mark_model_files(job.model)
    check_output(out)
    cache = _compress(job)
    cache.save(out)
    tokens = len(cache.context_ids)
    if arguments.json:
        print(json.dumps({"path": str(out), "tokens": tokens, "size": cache.size, "nbytes": cache.nbytes}))
    else:
        print(
            f"Saved {tokens:,} tokens to {output.printable(str(out))}: {cache.nbytes / 1e6:,.2f} MB, "
            f"where the full cache takes {cache.model.cache_bytes(tokens) / 1e6:,.2f} MB. Its size is {cache.size:.1%}."
        )
        if choice := cache.details.get("choice"):
            print(output.printable(choice))


class _Job(NamedTuple):
    model: str
    spec: ContextSpec
    lane: Lane
    seed: int


def _read_job(arguments: argparse.Namespace) -> _Job:
    read_context_file(arguments)
    if not ((arguments.context or "").strip() or arguments.image):
        saved = "a saved cache, " * (arguments.command == "chat")
        raise RequestError(f"There is nothing to compress. Give {saved}--context, --context-file or --image.")
    lanes = parse_lanes(arguments.strategy or DEFAULT_STRATEGY)
    if len(lanes) > 1:
        raise RequestError("A cache has one strategy. Use kvdemo run to compare several.")
    spec = ContextSpec(context=arguments.context or "", image=arguments.image, system=arguments.system)
    [lane] = with_profiles_read([read_lane(with_flags_added(lanes[0], amount_flags(arguments)), 0)])
    return _Job(arguments.model or DEFAULT_MODEL, spec, lane, Query(seed=arguments.seed or 0).seed)


def _compress(job: _Job) -> "Cache":
    from kvdemo.api.compression import compress_context

    with output.stages() as notify:
        return compress_context(*job, notify)


def _load(arguments: argparse.Namespace) -> "Cache":
    for name in (name for name in _COMPRESSING if getattr(arguments, name) is not None):
        raise RequestError(f"--{name.replace('_', '-')} cannot go with a saved cache, which is already compressed.")
    from kvdemo.api.cache_file import read_header
    from kvdemo.api.compression import load_cache
    from kvdemo.models.load import load_model

    made_with = read_header(arguments.cache).model  # type: ignore[union-attr]
    name, revision = (arguments.model, None) if arguments.model else (made_with.name, made_with.revision)
    with output.stages() as notify:
        return load_cache(arguments.cache, load_model(name, notify=notify, revision=revision))


def chat_command(arguments: argparse.Namespace) -> int:
    keywords = {name: getattr(arguments, name) for name in _DECODING if getattr(arguments, name) is not None}
    Query(**keywords)  # refuses before any work
    cache = _load(arguments) if arguments.cache else _compress(_read_job(arguments))
    asked, failed = cache if arguments.forget else cache.chat(), False
    for question in arguments.question or _typed_questions():
        try:
            answer = asked.ask(question, on_text=None if arguments.json else _show, **keywords)
        except RequestError as error:  # the conversation goes on
            failed = True
            output.note(f"kvdemo: {error}")
            if arguments.json:
                print(json.dumps({"question": question, "error": str(error)}), flush=True)
            continue
        fields = {name: getattr(answer, name) for name in ("text", "token_ids", "finish", "held_bytes")}
        print(json.dumps({"question": question, **fields}) if arguments.json else "", flush=True)
        if answer.finish == "length" and not arguments.json:
            output.note("(Cut off at --max-new-tokens.)")
    return 2 if failed else 0


def _typed_questions() -> Iterator[str]:
    typing = sys.stdin.isatty()
    if typing:
        output.note("Ask a question. Ctrl-D ends the chat.")
    while True:
        print("> " * typing, end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if question := line.removeprefix("\ufeff").strip():
            yield question


def _show(text: str) -> None:
    print("\n".join(map(output.printable, text.split("\n"))), end="", flush=True)
