"""`kvdemo compress`, and the flags that `chat` shares with it."""

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from kvdemo.cli import output
from kvdemo.cli.run import CONTEXT_FILE_HELP, amount_flags, read_context_file, with_flags_added
from kvdemo.errors import RequestError
from kvdemo.eval.grid import parse_lanes
from kvdemo.io.files import check_output, mark_input
from kvdemo.models.folder import mark_model_files
from kvdemo.schema.lane import read_lane
from kvdemo.schema.request import DEFAULT_MODEL, ContextSpec, Query, with_profiles_read

if TYPE_CHECKING:
    from kvdemo.api.cache import Cache
    from kvdemo.api.first_checkpoint import OnFull
    from kvdemo.engine.context import Context

DEFAULT_STRATEGY, WITH_NO_TEXT = "kvzip", "auto"
TEXT, SETTINGS = ("context", "context_file"), ("image", "system", "strategy", "ratio", "size")


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("compress", help="compress texts once and save their cache, or add to a saved one")
    parser.set_defaults(handler=compress_command)
    parser.add_argument("cache", nargs="?", help="a saved cache, to be extended with the text")
    parser.add_argument("--out", "-o", required=True, help="the file to write, such as doc.safetensors")
    parser.add_argument("--seed", type=int, help="for strategies that draw at random")
    add_flags(parser)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help=f"by default the saved cache's, or {DEFAULT_MODEL}")
    parser.add_argument("--json", action="store_true", help="print JSON in place of text")
    group = parser.add_argument_group("what to compress")
    group.add_argument("--context")
    group.add_argument("--context-file", action="append", help=CONTEXT_FILE_HELP)
    group.add_argument("--image")
    group.add_argument("--system", help="a system prompt, which is held whole beside the document")
    group.add_argument("--strategy", help=f"NAME or NAME:option=value,…; by default {DEFAULT_STRATEGY}")
    group.add_argument("--ratio", help="the share removed, such as 0.75 or 75%%")
    group.add_argument("--size", help="in place of --ratio: the share of the memory that stays, such as 1/16")


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def refuse(arguments: argparse.Namespace, names: Sequence[str], why: str) -> None:
    for name in names:
        if (value := getattr(arguments, name)) is not None and value is not False:
            raise RequestError(f"{flag(name)} {why}.")


def compress_command(arguments: argparse.Namespace) -> None:
    out = Path(arguments.out).expanduser()
    full: list[Context] = []
    if arguments.cache:
        cache = _extended(arguments, out)
    else:
        job = read_job(arguments)
        check_output(out)
        cache = compressed(job, on_full=full.append)
    cache.save(out)
    from kvdemo.studies.made_up_questions import drift_on_made_up_questions

    drift = drift_on_made_up_questions(cache, arguments.context or "", full[0]) if full else None
    if arguments.json:
        fields = {name: getattr(cache, name) for name in ("size", "nbytes", "held_bytes")}
        print(json.dumps({"path": str(out), "tokens": len(cache.context_ids), **fields, "drift": drift and drift[0]}))
    else:
        print("\n".join(map(output.printable, _account(cache, out, drift))))


def _account(cache: "Cache", out: Path, drift: tuple[float, int] | None) -> Iterator[str]:
    """Every byte is counted as in a report and on the page, with an unquantised number at 16 bits."""
    from kvdemo.cache.formats.base import NUMBER_BYTES

    tokens, system = len(cache.context_ids), cache.checkpoint.protected.opening
    document = int(cache.checkpoint.unpacked().cache.held_bytes_from(system))
    full = cache.model.spec.cache_bytes(tokens - system, NUMBER_BYTES)
    yield f"Saved {tokens:,} tokens to {out}."
    yield f"The document holds {document / 1e6:,.2f} MB, or {cache.size:.1%} of the full cache's {full / 1e6:,.2f} MB."
    if system:
        beside, held = (cache.held_bytes - document) / 1e6, cache.held_bytes / 1e6
        yield f"The system prompt's {system:,} tokens hold {beside:,.2f} MB beside it, which makes {held:,.2f} MB."
    if choice := cache.details.get("choice"):
        yield choice
    if drift:
        yield f"Drift from the full cache on {drift[1]} made-up questions: {drift[0]:.3f} (0 is no change)."
    else:
        yield "The drift was not measured, as no full cache of a text was at hand. `kvdemo sweep` measures it."


def _extended(arguments: argparse.Namespace, out: Path) -> "Cache":
    refuse(arguments, (*SETTINGS, "seed"), "cannot go with a saved cache, which keeps its own")
    read_context_file(arguments)
    if not (arguments.context or "").strip():
        raise RequestError("There is nothing to add. Give --context or --context-file.")
    if (saved := Saved(arguments)).is_chat:
        raise RequestError(f"{arguments.cache} is a saved chat. Only a cache can be extended.")
    mark_input(arguments.cache)
    check_output(out)
    cache: Cache = saved.load()
    with output.stages() as notify:
        return cache.extend(arguments.context, notify=notify)


class Job(NamedTuple):
    model: str
    spec: ContextSpec
    lane: dict[str, Any]
    seed: int


def read_job(arguments: argparse.Namespace, may_be_empty: bool = False) -> Job:
    read_context_file(arguments)
    unnamed = may_be_empty and arguments.context is None and not arguments.image
    if not ((arguments.context or "").strip() or arguments.image or unnamed):
        raise RequestError("There is nothing to compress. Give --context, --context-file or --image.")
    lanes = parse_lanes(arguments.strategy or (WITH_NO_TEXT if unnamed else DEFAULT_STRATEGY))
    if len(lanes) > 1:
        raise RequestError("A cache has one strategy. Use kvdemo run to compare several.")
    spec = ContextSpec(context=arguments.context or "", image=arguments.image, system=arguments.system)
    lane, model = with_flags_added(lanes[0], amount_flags(arguments)), arguments.model or DEFAULT_MODEL
    with_profiles_read([read_lane(lane, 0)])  # refuses before any work
    mark_input(spec.image or "")
    mark_model_files(model)
    return Job(model, spec, lane, Query(seed=arguments.seed or 0).seed)


def compressed(job: Job, bounded: bool = False, on_full: "OnFull | None" = None) -> "Cache":
    from kvdemo.api.compression import compress_context, empty_cache

    if not (job.spec.context or job.spec.image):
        return empty_cache(job.model, job.spec, job.lane, bounded)
    with output.stages() as notify:
        return compress_context(job.model, job.spec, read_lane(job.lane, 0), job.seed, notify, on_full)


class Saved:
    """A saved cache or chat, of which only the header has been read."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        from kvdemo.api.cache_file import read_header
        from kvdemo.api.cache_header import ChatHeader

        self._path, header = arguments.cache, read_header(arguments.cache)
        self.is_chat = isinstance(header, ChatHeader)
        made_with = (header.states[0] if isinstance(header, ChatHeader) else header).model
        self._name: str = arguments.model or made_with.name
        self._revision = None if arguments.model else made_with.revision
        mark_model_files(self._name)

    def load(self) -> Any:
        from kvdemo.api.compression import load_cache, load_chat
        from kvdemo.models.load import load_model

        with output.stages() as notify:
            model = load_model(self._name, notify=notify, revision=self._revision)
        return (load_chat if self.is_chat else load_cache)(self._path, model)
