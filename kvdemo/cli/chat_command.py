"""`kvdemo chat`: questions from the terminal, or from OpenAI's clients."""

import argparse
import json
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvdemo.cli import compress_command, output
from kvdemo.errors import RequestError
from kvdemo.io.files import check_output, mark_input, writing_alone
from kvdemo.io.json import parse_json
from kvdemo.io.text import decode, logged
from kvdemo.schema.messages import Asked

if TYPE_CHECKING:
    from kvdemo.api.cache import Cache
    from kvdemo.api.chat import Chat

UNDO = "/undo"
_NUMBERS = {
    **dict.fromkeys(("max_new_tokens", "top_k", "seed"), int),
    **dict.fromkeys(("temperature", "top_p", "repetition_penalty", "presence_penalty", "frequency_penalty"), float),
}
_DECODING = (*_NUMBERS, "stop", "chat_template_kwargs")


def add_commands(commands: Any) -> None:
    chat = commands.add_parser("chat", help="talk about a saved cache or a text, or serve it to OpenAI's clients")
    chat.set_defaults(handler=chat_command)
    chat.add_argument("cache", nargs="?", help="a saved cache or chat")
    chat.add_argument("--question", action="append", help="repeat for more; without it, each line of input is one")
    chat.add_argument("--forget", action="store_true", help="answer each question without the earlier turns")
    chat.add_argument("--save", help="write the chat to this file after every turn")
    chat.add_argument("--memory-mb", type=float, help="the most that the chat may hold when a turn has ended")
    for name, kind in _NUMBERS.items():
        chat.add_argument(compress_command.flag(name), type=kind)
    chat.add_argument("--stop", action="append", help="a text before which the answer ends; repeat for more")
    chat.add_argument("--chat-template-kwargs", help='JSON, such as {"enable_thinking": true}')
    compress_command.add_flags(chat)
    serving = chat.add_argument_group("serving")
    serving.add_argument("--port", type=int, help="answer /v1/chat/completions on this port")
    serving.add_argument("--host", help="by default 127.0.0.1; any other machine's needs a key")
    serving.add_argument("--api-key", help="by default KVDEMO_API_KEY")
    serving.add_argument(
        "--allow-origin", action="append", help="a page or desktop app that may call it; repeat for more"
    )


def chat_command(arguments: argparse.Namespace) -> int:
    if arguments.port is not None:
        return _serve(arguments)
    compress_command.refuse(arguments, ("host", "api_key", "allow_origin"), "needs --port")
    compress_command.refuse(arguments, ("save", "memory_mb") if arguments.forget else (), "cannot go with --forget")
    keywords = {name: getattr(arguments, name) for name in _DECODING if getattr(arguments, name) is not None}
    if arguments.chat_template_kwargs is not None:
        keywords["chat_template_kwargs"] = parse_json(arguments.chat_template_kwargs, "--chat-template-kwargs")
    Asked(**keywords)  # refuses before any work
    if not arguments.save:
        return _talk(arguments, keywords)
    with writing_alone(arguments.save):
        return _talk(arguments, keywords)


def _talk(arguments: argparse.Namespace, keywords: dict[str, Any]) -> int:
    opened, failed = _open(arguments), False
    asked: Any = opened if arguments.forget else _as_chat(opened, arguments)
    for question in arguments.question or _typed_lines():
        history = asked.history if arguments.save else None
        try:
            question = question if isinstance(question, str) else logged(decode(question, "The question")).strip()
            if question or arguments.question:
                _take_turn(asked, question, keywords, arguments)
        except RequestError as error:  # the conversation goes on
            failed = True
            output.note(f"kvdemo: {error}")
            if arguments.json:
                shown = question if isinstance(question, str) else None
                print(json.dumps({"question": shown, "error": str(error)}), flush=True)
        finally:  # also after an interrupt: a turn that the chat remembers is saved
            if arguments.save and asked.history is not history:
                failed |= not _saved(asked, arguments.save)
    return 2 if failed else 0


def _take_turn(asked: Any, question: str, keywords: dict[str, Any], arguments: argparse.Namespace) -> None:
    if question == UNDO and not arguments.forget:
        asked.undo()
        output.note("(The last turn is forgotten.)")
        return
    answer = asked.ask(question, on_text=None if arguments.json else _show, **keywords)
    fields = {name: getattr(answer, name) for name in ("text", "token_ids", "finish", "held_bytes")}
    print(json.dumps({"question": question, **fields}) if arguments.json else "", flush=True)
    if answer.finish == "length" and not arguments.json:
        output.note("(Cut off at --max-new-tokens.)")


def _saved(chat: "Chat", path: str) -> bool:
    try:
        chat.save(path)
    except RequestError as error:
        output.note(f"kvdemo: {error} The chat goes on, and the next save that works will hold this turn too.")
        return False
    return True


def _open(arguments: argparse.Namespace) -> "Cache | Chat":
    if not arguments.cache:
        job = compress_command.read_job(arguments, may_be_empty=True)
        _check_save(arguments, resumed=False)
        return compress_command.compressed(job, bounded=arguments.memory_mb is not None)
    compress_command.refuse(
        arguments,
        (*compress_command.TEXT, *compress_command.SETTINGS),
        "cannot go with a saved cache, which is compressed",
    )
    saved = compress_command.Saved(arguments)
    if saved.is_chat:
        compress_command.refuse(arguments, ("forget", "memory_mb"), "cannot go with a saved chat")
    else:
        mark_input(arguments.cache)
    _check_save(arguments, resumed=saved.is_chat)
    return saved.load()


def _check_save(arguments: argparse.Namespace, resumed: bool) -> None:
    """A chat may replace its own file, and no other."""
    if not arguments.save:
        return
    check_output(arguments.save, is_chat=True)
    target = Path(arguments.save).expanduser()
    if (
        target.is_file()
        and target.stat().st_size
        and not (resumed and target.samefile(Path(arguments.cache).expanduser()))
    ):
        raise RequestError(f"{arguments.save} exists, and is not this chat. Resume that file, or choose another name.")


def _as_chat(opened: "Cache | Chat", arguments: argparse.Namespace) -> "Chat":
    from kvdemo.api.chat import Chat

    return opened if isinstance(opened, Chat) else opened.chat(arguments.memory_mb)


def _serve(arguments: argparse.Namespace) -> int:
    names = ("question", "forget", "save", "json", *_DECODING)
    compress_command.refuse(arguments, names, "cannot go with --port, where each request has its own settings")
    from kvdemo.server.openai.endpoints import listen, log, read_origins, server_for

    host, key = arguments.host or "127.0.0.1", arguments.api_key or os.environ.get("KVDEMO_API_KEY")
    origins = read_origins(arguments.allow_origin or [], key)
    with listen(host, arguments.port, key) as listener:
        server = server_for(_as_chat(_open(arguments), arguments), key, origins)
        log.addHandler(logging.StreamHandler())
        log.setLevel(logging.INFO)
        output.note(f"Serving http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1")
        server.run([listener])
    return 0


def _typed_lines() -> Iterator[bytes]:
    """As bytes, whose encoding is found as a document's is."""
    typing = sys.stdin.isatty()
    if typing:
        output.note(f"Ask a question. {UNDO} forgets the last turn, and Ctrl-D ends the chat.")
    while True:
        print("> " * typing, end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.buffer.readline()):
            return
        yield line


def _show(text: str) -> None:
    print("\n".join(map(output.printable, text.split("\n"))), end="", flush=True)
