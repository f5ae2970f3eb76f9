"""`kvdemo run`, `sweep` and `strategies`."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvdemo.cli import output
from kvdemo.errors import KVDemoError, RequestError
from kvdemo.eval.grid import AMOUNTS, parse_lanes
from kvdemo.io.document import read_document
from kvdemo.io.files import check_output, mark_input, read_bytes
from kvdemo.io.json import json_text, numbered_lines, parse_json, parse_values
from kvdemo.limits import MAX_REPORT_BYTES
from kvdemo.models.folder import mark_model_files
from kvdemo.schema.groups import grouped
from kvdemo.schema.lane import Lane
from kvdemo.schema.registry import FULL, STORAGE_OPTIONS, Strategy
from kvdemo.schema.request import DEFAULT_STRATEGIES, FORMAT, Request, request_part, with_profiles_read
from kvdemo.validation import parse_ratio, parse_size, plain

if TYPE_CHECKING:
    from kvdemo.api.reader import Suggestion
    from kvdemo.schema.report import Report

CONTEXT_FILE_HELP = "text, Markdown, PDF, Word, RTF or HTML; repeat it to join several by a blank line"
_TEXTS = ("model", "dtype", "system", "context", "question", "answer_prefix", "image")
_NUMBERS = {"max_new_tokens": int, "temperature": float, "top_p": float, "seed": int}
_SWITCHES = ("question_visible", "ignore_eos", "drift")


def add_commands(commands: Any) -> None:
    run = commands.add_parser("run", help="run a request, or a JSON-lines file of them")
    sweep = commands.add_parser("sweep", help="find the smallest cache that keeps the answer")
    for parser, handler in ((run, run_command), (sweep, sweep_command)):
        parser.set_defaults(handler=handler)
        parser.add_argument("file", nargs="?", help="a request or a saved report; - reads standard input")
        parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
        group = parser.add_argument_group("request fields, which override the file's")
        for name in _TEXTS:
            if parser is sweep and name == "question":
                group.add_argument("--question", action="append", help="repeat for more; with none, some are made up")
            else:
                group.add_argument(f"--{name.replace('_', '-')}")
        group.add_argument("--context-file", action="append", help=CONTEXT_FILE_HELP)
        group.add_argument(
            "--expected", action="append", help="the right answer, or else one is found in the text; repeat for several"
        )
        group.add_argument("--strategy", action="append", help="a lane: NAME or NAME:option=value,…; repeat for more")
        group.add_argument("--ratio", help="the share removed, such as 0.5 or 50%%")
        group.add_argument(
            "--size", help="in place of --ratio: the share of the memory that stays, such as 25%% or 1/16"
        )
        for name, kind in _NUMBERS.items():
            group.add_argument(f"--{name.replace('_', '-')}", type=kind)
        for name in _SWITCHES:
            group.add_argument(f"--{name.replace('_', '-')}", action=argparse.BooleanOptionalAction)
    run.add_argument("--html", type=Path, help="also write the run as one web page, with its maps")
    run.add_argument("--slots", type=int, default=16, help="requests of a JSON-lines file that decode at once")
    run.add_argument("--memory-mb", type=float, default=2000, help="the static cache for a JSON-lines file")
    commands.add_parser("strategies", help="list the strategies and their options").set_defaults(handler=list_command)


def read_context_file(arguments: argparse.Namespace) -> None:
    """Put the files' text in place of `--context`, once for all the requests of a command."""
    if not arguments.context_file:
        return
    if arguments.context is not None:
        raise RequestError("Give either --context or --context-file, not both.")
    documents = [read_document(read_bytes(path), path) for path in arguments.context_file]
    for warning in (warning for document in documents for warning in document.warnings):
        output.note(f"kvdemo: {output.printable(warning)}")
    arguments.context = "\n\n".join(document.text for document in documents)


def _read_requests(arguments: argparse.Namespace) -> str:
    return json_text(read_bytes(arguments.file, MAX_REPORT_BYTES), arguments.file) if arguments.file else "{}"


def with_flags(data: Any, arguments: argparse.Namespace) -> Request:
    request = _with_flags(request_part(data), arguments)
    mark_input(request.image or "")
    if amount_flags(arguments) and not any(lane.follows_ratio for lane in request.lanes):
        output.note("kvdemo: --ratio and --size have no effect here, as no lane removes anything.")
    return request.replace(lanes=with_profiles_read(request.lanes))


def _with_flags(data: Any, arguments: argparse.Namespace) -> Request:
    if not isinstance(data, Mapping):
        return Request.from_dict(data)
    given = {name: getattr(arguments, name) for name in (*_TEXTS, *_NUMBERS, *_SWITCHES, "expected")}
    given = {name: value for name, value in given.items() if value is not None}
    replaced_ids = {f"{name}_ids": None for name in ("context", "question") if name in given}  # they would win
    data = {**data, **given, **replaced_ids} | (
        {"format": FORMAT} if arguments.strategy else {}
    )  # its lanes are today's
    amount = amount_flags(arguments)
    if arguments.strategy or (amount and "lanes" not in data):
        lanes = [lane for text in arguments.strategy or DEFAULT_STRATEGIES for lane in parse_lanes(text)]
        request = Request.from_dict({**data, "lanes": lanes})
        has_amount = [any(name in lane for name in AMOUNTS) for lane in lanes]
    else:
        request = Request.from_dict(data)
        has_amount = [False] * len(request.lanes)
    return request.replace(
        lanes=[
            lane if has_own else _with_amount(lane, amount)
            for lane, has_own in zip(request.lanes, has_amount, strict=True)
        ]
    )


def amount_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    """`--ratio` or `--size`, as a lane's field."""
    if arguments.ratio is not None and arguments.size is not None:
        raise RequestError("Give either --ratio or --size, not both.")
    if arguments.size is not None:
        return {"size": parse_size(arguments.size)}
    return {} if arguments.ratio is None else {"ratio": parse_ratio(arguments.ratio)}


def with_flags_added(lane: dict[str, Any], amount: dict[str, Any]) -> dict[str, Any]:
    """For a command with one lane, where a flag can have no other use."""
    if amount and any(name in lane for name in AMOUNTS):
        raise RequestError(f"--{next(iter(amount))} cannot go with a strategy that has an amount of its own.")
    return lane | amount


def _with_amount(lane: Lane, amount: dict[str, Any]) -> Lane:
    """Beside the lanes that take the size, those that remove nothing stay as they are."""
    if not amount or ("size" in amount and not lane.follows_ratio):
        return lane
    return dataclasses.replace(lane, ratio=amount.get("ratio"), budget=None, size=amount.get("size"))


def run_command(arguments: argparse.Namespace) -> int:
    read_context_file(arguments)
    text = _read_requests(arguments)
    if (
        str(arguments.file).lower().endswith((".jsonl", ".ndjson"))
        or len(values := parse_values(text, arguments.file)) > 1
    ):
        if arguments.html:
            raise RequestError("--html goes with one request, not with a file of several.")
        return _run_lines(text, arguments)
    request = with_flags(values[0], arguments)
    if arguments.html:
        mark_model_files(request.model)
        check_output(arguments.html)
    from kvdemo.api import reader, runs

    model = runs.models.get(request.model, output.note if sys.stderr.isatty() else None, request.dtype)
    events = runs.stream(request, model, attention=bool(arguments.html))
    suggestion = reader.suggest_meanwhile(request)
    report = _with_suggestion(runs.final_report(output.follow(events, request.steps)), suggestion.result())
    print(report.to_json() if arguments.json else output.report_table(report))
    if arguments.html:
        from kvdemo.viz.html_export import export_html

        export_html(report, arguments.html)
        output.note(f"Wrote {arguments.html}")
    return 0


def _with_suggestion(report: "Report", suggestion: "Suggestion") -> "Report":
    if suggestion.failure:
        output.note(f"kvdemo: {output.printable(suggestion.failure)}")
    report.suggested = suggestion.answer
    return report


def _run_lines(text: str, arguments: argparse.Namespace) -> int:
    """Print one result per line, in the file's order, each as soon as those before it are out."""
    lines = dict(numbered_lines(text))
    if not lines:
        raise RequestError(f"{arguments.file} holds no requests.")
    results: dict[int, Report | KVDemoError] = {}
    pending, failed = list(reversed(lines)), False
    for number, result in _results(lines, arguments):
        results[number] = result
        while pending and pending[-1] in results:
            line = pending.pop()
            if not isinstance(outcome := results.pop(line), KVDemoError):
                shown = (
                    json.dumps({"line": line, **outcome.to_dict()}) if arguments.json else output.report_table(outcome)
                )
                print(shown if arguments.json else f"Line {line}\n{shown}\n", flush=True)
                continue
            failed = True
            output.note(f"kvdemo: line {line}: {outcome}")
            if arguments.json:
                print(json.dumps({"line": line, "error": str(outcome)}), flush=True)
    return 2 if failed else 0


def _results(lines: dict[int, str], arguments: argparse.Namespace) -> "Iterator[tuple[int, Report | KVDemoError]]":
    by_model: dict[tuple[str, str | None], dict[int, Request]] = {}
    for number, line in lines.items():
        try:
            request = with_flags(parse_json(line, "The line"), arguments)
            by_model.setdefault((request.model, request.dtype), {})[number] = request
        except KVDemoError as error:
            yield number, error
    from kvdemo.api.batcher import Batcher
    from kvdemo.api.reader import suggest
    from kvdemo.api.runs import as_model

    for model, requests in by_model.items():
        try:
            batcher = Batcher(as_model(*model), arguments.slots, arguments.memory_mb)
        except KVDemoError as error:
            yield from ((number, error) for number in requests)
            continue
        tickets = {}
        for number, request in requests.items():
            try:
                tickets[batcher.submit(request)] = number
            except KVDemoError as error:
                yield number, error
        for ticket, result in output.progress(batcher.results(), len(tickets), "request"):
            if not isinstance(result, KVDemoError):
                result = _with_suggestion(result, suggest(result.request))
            yield tickets[ticket], result


def sweep_command(arguments: argparse.Namespace) -> None:
    read_context_file(arguments)
    arguments.question, *more = arguments.question or [None]
    request = with_flags(parse_json(_read_requests(arguments), arguments.file), arguments)
    from kvdemo.api.runs import models
    from kvdemo.models.provenance import provenance
    from kvdemo.studies.sweep import Sweep
    from kvdemo.studies.sweep_rows import questions_of, sweep_events

    questions = questions_of(request, more)
    if request.temperature:
        output.note("kvdemo: the temperature has no effect here, as a sweep always decodes greedily.")
    model = models.get(request.model, dtype=request.dtype)
    *_, result = output.follow(sweep_events(model, request, questions), request.steps)
    assert isinstance(result, Sweep)
    print(json.dumps(plain(result) | provenance(model)) if arguments.json else output.sweep_table(result))


def list_command(arguments: argparse.Namespace) -> None:
    group = None
    for strategy, own_group in grouped().items():
        if group != (group := own_group):
            print(f"\n# {group}")
        particular = [field for field in dataclasses.fields(strategy) if field.name not in STORAGE_OPTIONS]
        options = ", ".join(f"{field.name}={json.dumps(field.default, default=repr)}" for field in particular)
        print(f"{strategy.name}  {strategy.paper}".rstrip(), f"\n    {strategy.summary}")
        if options and strategy.name != FULL:
            print(f"    options: {options}")
    formats = ", ".join(Strategy.choices()["keys"])
    print(f"\nEach also takes keys and values, which name a format ({formats}), and rotate.")
