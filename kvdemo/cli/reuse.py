"""`kvdemo compress` and `kvdemo chat`."""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvdemo.cli import output
from kvdemo.cli.run import amount_flags, read_context_file
from kvdemo.errors import RequestError
from kvdemo.eval.grid import AMOUNTS, parse_lanes
from kvdemo.schema.request import DEFAULT_MODEL, Request

if TYPE_CHECKING:
    from kvdemo.reuse.cache import Cache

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
        group.add_argument("--context-file", help="text, Markdown, PDF, Word, RTF or HTML")
        group.add_argument("--image")
        group.add_argument("--system", help="a system prompt, which is never pruned")
        group.add_argument("--strategy", help=f"NAME or NAME:option=value,…; by default {DEFAULT_STRATEGY}")
        group.add_argument("--ratio", help="the share removed, such as 0.75 or 75%%")
        group.add_argument("--size", help="in place of --ratio: the share of the memory that stays, such as 1/16")


def compress_command(arguments: argparse.Namespace) -> None:
    out = Path(arguments.out).expanduser()
    if out.is_dir() or not out.parent.is_dir():
        raise RequestError(f"--out must name a file in a folder that exists, and {arguments.out} does not.")
    if out.exists() and any(given and out.samefile(given) for given in (arguments.context_file, arguments.image)):
        raise RequestError(f"--out would overwrite the input {arguments.out}. Choose another name.")
    cache = _compress(arguments)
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


def _compress(arguments: argparse.Namespace) -> "Cache":
    read_context_file(arguments)
    if not ((arguments.context or "").strip() or arguments.image):
        saved = "a saved cache, " * (arguments.command == "chat")
        raise RequestError(f"There is nothing to compress. Give {saved}--context, --context-file or --image.")
    lanes = parse_lanes(arguments.strategy or DEFAULT_STRATEGY)
    if len(lanes) > 1:
        raise RequestError("A cache has one strategy. Use kvdemo run to compare several.")
    given = {name: getattr(arguments, name) for name in ("model", "context", "image", "system", "seed")}
    lane = lanes[0] if any(name in lanes[0] for name in AMOUNTS) else lanes[0] | amount_flags(arguments)
    request = Request.from_dict({**given, "lanes": [lane]})
    from kvdemo.reuse.compressing import compress_request

    with output.stages() as notify:
        return compress_request(request, notify=notify)


def _load(arguments: argparse.Namespace) -> "Cache":
    for name in (name for name in _COMPRESSING if getattr(arguments, name) is not None):
        raise RequestError(f"--{name.replace('_', '-')} cannot go with a saved cache, which is already compressed.")
    from kvdemo.api import models
    from kvdemo.reuse.compressing import load_cache
    from kvdemo.reuse.saving import read_header

    made_with = read_header(arguments.cache).model.name
    with output.stages() as notify:
        return load_cache(arguments.cache, models.get(arguments.model or made_with, notify))


def chat_command(arguments: argparse.Namespace) -> int:
    keywords = {name: getattr(arguments, name) for name in _DECODING if getattr(arguments, name) is not None}
    Request(context="checked before any work", **keywords)
    cache = _load(arguments) if arguments.cache else _compress(arguments)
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
