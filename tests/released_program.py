"""A user's program, written against kvdemo 0.1.0. Edit it only for an upgrade step that CHANGELOG.md lists.

    python tests/released_program.py PART TEXT_MODEL VISION_MODEL

PART is `library` (Python and the command line) or `server`. The models are folders of any small Llama with a chat
template and one token per byte, and of any small LLaVA. Only what 0.1.0 documents is used, and nothing is asserted
that a later release may improve, such as the wording of a message or the absence of a field.
"""

import base64
import contextlib
import csv
import io
import json
import math
import os
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from PIL import Image

import kvdemo
from kvdemo.cli import main as kvdemo_command  # the entry point of the `kvdemo` script

CONTEXT = "The spare key is under the third flowerpot. The gate squeaks, and the bins go out on Friday."
QUESTION = "Where is the spare key?"
IDS = [10 + 37 * index % 200 for index in range(80)]
BY_IDS = {"context_ids": IDS, "question_ids": [11, 12, 13], "max_new_tokens": 4, "ignore_eos": True}
BY_TEXT = {"context": CONTEXT, "question": QUESTION, "max_new_tokens": 4, "ignore_eos": True}
FULL, HALF = {"strategy": "full"}, {"strategy": "keydiff", "ratio": 0.5}

REQUEST_DEFAULTS = {
    "format": 2,
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "question": "",
    "answer_prefix": "",
    "question_visible": False,
    "context_ids": None,
    "question_ids": None,
    "image": None,
    "max_new_tokens": 64,
    "ignore_eos": False,
    "temperature": 0,
    "top_p": 1,
    "seed": 0,
    "drift": True,
    "forced_ids": None,
    "ratio_changes": [],
}
REPORT_KEYS = "format request context_ids question_ids prompt_pieces full_cache_bytes context_bytes timing view lanes"
TIMING_KEYS = "prefill_s first_token_s decode_s total_s step_ms prefill_reused shared_with device dtype kernel mode"
LANE_KEYS = (
    "strategy ratio achieved_ratio token_ids text pieces logprobs kl first_divergence attention_lost kept final_kept "
    "cache_bytes index_bytes finish details"
)
KIVI = {"keys": "kivi", "values": "kivi"}
ROLLING = {"while_decoding": False, "bits": 8, **KIVI}
SNAPKV = {"window": 8, "kernel": 3, "bits": 8, **KIVI}
EVICTING_OPTIONS: dict[str, dict[str, Any]] = {
    "window": ROLLING,
    "streaming_llm": ROLLING | {"sinks": 2},
    "h2o": ROLLING,
    "tova": ROLLING,
    "prefixkv": ROLLING | {"sinks": 2, "exact_budget": True},
    "snapkv": SNAPKV,
    "pyramidkv": SNAPKV,
    "adakv": SNAPKV,
    "observed_attention": {"bits": 2, **KIVI},
    "expected_attention": {"sinks": 2, "bits": 4, **KIVI},
    "knorm": {"bits": 8, **KIVI},
    "keydiff": {"bits": 8, **KIVI},
    "kvzip": {"sinks": 2, "bits": 8, **KIVI},
    "attention_matching": {"bits": 8, **KIVI},
    "random": {"bits": 8, **KIVI},
}
PLUGIN = """
import torch

import kvdemo


@kvdemo.register
class ValueNorm(kvdemo.Evicting):
    name = "NAME"
    title = "Value norm"
    summary = "Keeps the entries with the longest values."

    sinks: int = kvdemo.option(4, "First tokens that always stay", low=0)

    def score(self, layer: kvdemo.Layer) -> torch.Tensor:
        scores = layer.values.float().norm(dim=-1)  # [kv_head, n]: higher stays longer
        scores[:, : self.sinks] = torch.inf
        return scores
"""


class Models:
    def __init__(self, text: str, vision: str) -> None:
        self.text, self.vision = text, vision
        config = json.loads(Path(text, "config.json").read_text())
        self.layers, self.kv_heads = config["num_hidden_layers"], config["num_key_value_heads"]
        self.group = config["num_attention_heads"] // self.kv_heads
        self.head_dim = config["hidden_size"] // config["num_attention_heads"]
        self.numbers_per_token = 2 * self.layers * self.kv_heads * self.head_dim

    def run(self, request: dict[str, Any], *lanes: dict[str, Any], **fields: Any) -> Any:
        return kvdemo.run({"model": self.text, **request, "lanes": list(lanes or [FULL]), **fields})


def assert_keys(record: dict[str, Any], names: str) -> None:
    missing = set(names.split()) - set(record)
    assert not missing, f"missing keys: {sorted(missing)}"


def assert_report_keys(report: dict[str, Any]) -> None:
    assert_keys(report, REPORT_KEYS)
    assert_keys(report["request"], " ".join([*REQUEST_DEFAULTS, "context", "lanes"]))
    assert_keys(report["timing"], TIMING_KEYS)
    for asked, lane in zip(report["request"]["lanes"], report["lanes"], strict=True):
        assert_keys(asked, "strategy ratio budget options pinned")
        assert_keys(lane, LANE_KEYS)


def close(first: list[float], second: list[float]) -> bool:
    return all(math.isclose(a, b, abs_tol=1e-3) for a, b in zip(first, second, strict=True))


def tokens(report: Any) -> list[list[int]]:
    return [lane.token_ids for lane in report.lanes]


def counts(kept: list[list[list[int]]]) -> set[int]:
    return {len(head) for layer in kept for head in layer}


def refusal(action: Callable[[], object], kind: type[Exception] = kvdemo.RequestError) -> str:
    try:
        action()
    except kind as error:
        return str(error)
    raise AssertionError("it was not refused")


@contextlib.contextmanager
def environment(**variables: str) -> Iterator[None]:
    """Also undoes whatever a command sets."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def command(*arguments: object, status: int = 0) -> str:
    """Run `kvdemo …`. Returns its stdout, or for a failure that printed nothing there, its stderr."""
    out, errors = io.StringIO(), io.StringIO()
    with environment(), contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors):
        try:
            ended = kvdemo_command([str(argument) for argument in arguments])
        except SystemExit as stop:
            ended = stop.code
    assert ended == status, f"{arguments} ended with {ended}: {errors.getvalue()}"
    return out.getvalue() or errors.getvalue()


def picture(colour: str) -> str:
    """Saves `<colour>.png`, and returns the same as a data: URI."""
    Image.new("RGB", (40, 30), colour).save(f"{colour}.png")
    return "data:image/png;base64," + base64.b64encode(Path(f"{colour}.png").read_bytes()).decode()


# Python


def requests_and_lanes(models: Models) -> None:
    request = kvdemo.Request(context=CONTEXT)
    assert {name: getattr(request, name) for name in REQUEST_DEFAULTS} == REQUEST_DEFAULTS
    assert [lane.strategy for lane in request.lanes] == ["full", "streaming_llm", "snapkv", "prefixkv"]
    lane = kvdemo.Lane(strategy="Snap-KV", ratio="25%", options={"window": 16}, pinned=True)
    assert (lane.strategy, lane.ratio, lane.budget, lane.pinned) == ("snapkv", 0.25, None, True)
    assert lane.options["window"] == 16 and kvdemo.Lane("knorm").ratio == 0.5

    changed = request.replace(lanes=[lane, kvdemo.Lane("knorm", budget=9)], seed=7)
    assert (changed.seed, changed.lanes[1].budget, changed.context, request.seed) == (7, 9, CONTEXT, 0)
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
        Path("request.json").write_text(json.dumps(changed.to_dict()), encoding=encoding)
        assert kvdemo.Request.load("request.json") == kvdemo.Request.from_dict(changed.to_dict()) == changed

    assert issubclass(kvdemo.RequestError, kvdemo.KVDemoError)
    assert "snapkb" in refusal(lambda: kvdemo.Lane("snapkb"))
    assert "ratio" in refusal(lambda: kvdemo.Lane("snapkv", ratio=1.5))
    assert "budget" in refusal(lambda: kvdemo.Lane("snapkv", ratio=0.5, budget=4))
    assert "colour" in refusal(lambda: kvdemo.Request.from_dict({"context": CONTEXT, "colour": "red"}))
    assert len(request.replace(lanes=[lane] * 16, max_new_tokens=4096, context="a" * 1_000_000).lanes) == 16


def reports(models: Models) -> None:
    report = models.run(BY_IDS, FULL, HALF)
    full, half = report.lanes
    assert isinstance(report, kvdemo.Report) and isinstance(report.request, kvdemo.Request)
    assert (report.format, report.view, report.context_ids, report.question_ids) == (2, None, IDS, [11, 12, 13])
    assert len(report.prompt_pieces) == 83
    fed = 83 + 4 - 1  # the last new token is not fed back
    assert report.full_cache_bytes == full.cache_bytes == 4 * models.numbers_per_token * fed
    assert half.cache_bytes == 4 * models.numbers_per_token * (fed - 40) and half.index_bytes > 0
    assert report.context_bytes >= 4 * models.numbers_per_token * 80
    timing = report.timing
    assert 0 < timing["prefill_s"] <= timing["first_token_s"] <= timing["total_s"]
    assert 0 < timing["step_ms"] / 1000 <= timing["decode_s"] <= timing["total_s"]
    assert (timing["device"], timing["dtype"], timing["shared_with"]) == ("cpu", "float32", 0)

    assert [(lane.strategy, lane.ratio, lane.achieved_ratio) for lane in report.lanes] == [
        ("full", 0, 0),
        ("keydiff", 0.5, 0.5),
    ]
    for lane in report.lanes:
        assert {len(row) for row in (lane.token_ids, lane.pieces, lane.logprobs, lane.kl, lane.attention_lost)} == {4}
        assert lane.text == "".join(lane.pieces) and lane.finish == "length" and max(lane.logprobs) < 0
        assert math.isclose(lane.drift, sum(lane.kl) / 4)
        assert [len(layer) for layer in lane.kept] == [models.kv_heads] * models.layers
        assert lane.final_kept[-1][-1] == [*sorted(lane.kept[-1][-1]), *range(80, fed)]
    assert full.kept[0][0] == list(range(80)) and counts(half.kept) == {40}
    assert full.drift < 1e-5 < half.drift and max(full.attention_lost) < 1e-5 < min(half.attention_lost)
    differing = [step for step in range(4) if half.token_ids[step] != full.token_ids[step]]
    assert (full.first_divergence, half.first_divergence) == (None, min(differing, default=None))

    assert_report_keys(report.to_dict())
    report.save("report.json")
    saved = json.loads(report.to_json())
    assert kvdemo.Report.load("report.json").to_dict() == kvdemo.Report.from_dict(saved).to_dict() == saved
    assert tokens(kvdemo.run(kvdemo.Request.load("report.json"))) == tokens(report)


def prompt_fields(models: Models) -> None:
    hidden = models.run(BY_TEXT, answer_prefix="It is")
    prompt, cut = hidden.prompt_pieces, len(hidden.context_ids)
    assert "".join(prompt[:cut]).endswith(CONTEXT)
    assert "".join(prompt[cut:]).startswith("\n" + QUESTION) and "".join(prompt).endswith("It is")
    visible = models.run(BY_TEXT, answer_prefix="It is", question_visible=True)
    assert visible.prompt_pieces == prompt and len(visible.context_ids) == cut + 1 + len(QUESTION)
    assert models.run(BY_IDS, question_ids=None).question_ids == IDS[-1:]

    def seeing(image: str) -> list[float]:
        return models.run(BY_TEXT, model=models.vision, image=image, forced_ids=[20, 21]).lanes[0].logprobs

    assert close(seeing(picture("red")), seeing("red.png")) and not close(seeing("red.png"), seeing(picture("blue")))


def decoding_fields(models: Models) -> None:
    greedy = tokens(models.run(BY_IDS))
    drawn = [tokens(models.run(BY_IDS, FULL, FULL, temperature=5, seed=seed)) for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2] and drawn[0][0] == drawn[0][1] != greedy[0]
    assert tokens(models.run(BY_IDS, temperature=5, top_p=1e-6)) == greedy
    assert tokens(models.run(BY_IDS, FULL, HALF, forced_ids=[20, 21])) == [[20, 21]] * 2
    [plain] = models.run(BY_IDS, HALF, drift=False).lanes
    assert plain.kl is None and plain.attention_lost is None and plain.drift is None

    budget, pinned = {"strategy": "keydiff", "budget": 12}, HALF | {"pinned": True}
    moved = models.run(BY_IDS, HALF, pinned, budget, ratio_changes=[{"step": 2, "ratio": 0.75}])
    assert [counts(lane.kept) for lane in moved.lanes] == [{40}, {40}, {12}]
    assert [counts(lane.final_kept) for lane in moved.lanes] == [{20 + 6}, {40 + 6}, {12 + 6}]

    # A copy of the model for which the first greedy token ends the reply.
    Path("ending").mkdir()
    for file in Path(models.text).iterdir():
        content = file.read_bytes()
        if file.name in ("config.json", "generation_config.json"):
            content = json.dumps(json.loads(content) | {"eos_token_id": greedy[0][0]}).encode()
        Path("ending", file.name).write_bytes(content)
    ending = str(Path("ending").resolve())
    ended, ignored = (models.run(BY_IDS, model=ending, ignore_eos=ignore).lanes[0] for ignore in (False, True))
    assert (ended.finish, ended.token_ids, ignored.token_ids) == ("eos", greedy[0][:1], greedy[0])


def strategies_and_options(models: Models) -> None:
    lanes = [{"strategy": name, "ratio": 0.5, "options": options} for name, options in EVICTING_OPTIONS.items()]
    for lane in models.run(BY_IDS, *lanes, max_new_tokens=2).lanes:
        assert math.isclose(lane.achieved_ratio, 0.5, abs_tol=0.02), lane.strategy
    streaming = {"strategy": "streaming_llm", "ratio": 0.75, "options": {"sinks": 2}}
    profiled = {"strategy": "prefixkv", "options": {"profile": [0.75] * models.layers}}
    thinking = {"strategy": "deep_thinking", "options": {"steps": 2, "step_size": 0.1, "momentum": 0.5}}
    kivi = {"strategy": "kivi", "options": {"bits": 2}}
    report = models.run(BY_IDS, streaming, profiled, thinking, kivi)
    assert report.lanes[0].kept[0][0] == [0, 1, *range(62, 80)] and counts(report.lanes[1].kept) == {20}
    assert [len(step["key_norm"]) for step in report.lanes[2].details["steps"]] == [models.layers] * 2
    assert_keys(report.lanes[2].details["steps"][1], "key_norm value_norm key_move value_move")
    assert report.lanes[3].achieved_ratio == 0 and report.lanes[3].cache_bytes < report.full_cache_bytes


def loading(models: Models) -> None:
    import torch

    request = kvdemo.Request(model="replaced/by-the-loaded-one", **BY_IDS, lanes=[kvdemo.Lane("full")])
    named = kvdemo.run(request=request, model=kvdemo.load_model(name=models.text, device="cpu", dtype="bfloat16"))
    typed = kvdemo.run(request, kvdemo.load_model(models.text, torch.device("cpu"), torch.float32))
    assert (named.timing["dtype"], typed.timing["dtype"]) == ("bfloat16", "float32")
    assert 2 * named.full_cache_bytes == typed.full_cache_bytes and tokens(typed) == tokens(models.run(BY_IDS))


def streaming(models: Models) -> None:
    model, controls = kvdemo.load_model(models.text), kvdemo.Controls()
    request, events = {**BY_IDS, "lanes": [FULL, HALF], "max_new_tokens": 50}, []
    for event in kvdemo.stream(request=request, model=model, controls=controls):
        if isinstance(event, kvdemo.Progress | kvdemo.Step | kvdemo.Finished):
            events.append(event)
        if isinstance(event, kvdemo.Step) and event.index == 1:
            controls.ratio = 0.75
        if isinstance(event, kvdemo.Step) and event.index == 3:
            controls.stop()
    assert isinstance(events[0], kvdemo.Progress) and events[0].stage and 0 <= events[0].fraction <= 1
    steps, report = [event for event in events if isinstance(event, kvdemo.Step)], events[-1].report
    assert [(step.index, step.new_ratio) for step in steps] == [(0, None), (1, None), (2, 0.75), (3, None)]
    for number, lane in enumerate(report.lanes):
        own = [token for step in steps for token in step.tokens if token.lane == number]
        assert [token.id for token in own] == lane.token_ids and "".join(token.text for token in own) == lane.text
        assert [token.logprob for token in own] == lane.logprobs and [token.kl for token in own] == lane.kl
        assert [token.attention_lost for token in own] == lane.attention_lost
        assert next((step for step, token in enumerate(own) if token.departs), None) == lane.first_divergence
        assert own[-1].cache_bytes == lane.cache_bytes and lane.finish == "stopped"
    assert report.request.to_dict()["ratio_changes"] == [{"step": 2, "ratio": 0.75}]
    assert tokens(kvdemo.run(report.request.replace(max_new_tokens=4), model)) == tokens(report)


def batching(models: Models) -> None:
    import torch

    model = kvdemo.load_model(models.text)
    batcher = kvdemo.Batcher(model=model, slots=2, memory_mb=50)
    requests = [{**BY_IDS, "context_ids": IDS[:length], "lanes": [FULL, HALF]} for length in (20, 50, 80)]
    tickets = [batcher.submit(requests[0]), batcher.submit(request=requests[1], controls=kvdemo.Controls())]
    results = {}
    for ticket, result in batcher.results():
        results[ticket] = result
        if len(tickets) == 2:
            tickets.append(batcher.submit(requests[2]))
    assert [tokens(results[ticket]) for ticket in tickets] == [tokens(kvdemo.run(r, model)) for r in requests]
    assert results[tickets[0]].timing["shared_with"] == 1

    stopped = kvdemo.Controls()
    ticket = batcher.submit(requests[0], stopped)
    stopped.stop()
    [(ended, error)] = batcher.results()
    assert ended == ticket and isinstance(error, kvdemo.KVDemoError)

    fields = {"max_new_tokens": 3, "ignore_eos": True}
    listed = batcher.generate([IDS[:5], IDS[:7], IDS[2:7]], **fields)
    padded = torch.tensor([[0, 0, *IDS[:5]], IDS[:7], [*IDS[2:7], 0, 0]])
    masked = batcher.generate(prompts=padded, attention_mask=(padded > 0).long(), **fields)
    assert list(map(tokens, listed)) == list(map(tokens, masked))
    assert [(lane.strategy, lane.kl, len(lane.token_ids)) for lane in listed[0].lanes] == [("full", None, 3)]
    texts = kvdemo.Batcher(model).generate([CONTEXT, QUESTION], lanes=[HALF], **fields)
    assert [(r.request.context, r.lanes[0].strategy) for r in texts] == [(CONTEXT, "keydiff"), (QUESTION, "keydiff")]


def a_strategy_of_ones_own(models: Models) -> None:
    import torch

    seen = {}

    @kvdemo.register
    class Oldest(kvdemo.Evicting):
        name = "released_oldest"
        title = "Oldest"
        summary = "Keeps the oldest entries, from a start on."
        paper = "https://example.org/oldest"
        needs = ("received",)

        start: int = kvdemo.option(0, "The first position that stays", low=0)

        def score(self, layer: kvdemo.Layer) -> torch.Tensor:
            tensors = (layer.keys, layer.values, layer.queries, layer.received, layer.recent_attention(4))
            seen[layer.index] = (layer.n, layer.positions.tolist(), [tuple(tensor.shape) for tensor in tensors])
            assert close(layer.received.sum(-1).div(layer.n).tolist(), [1.0] * models.kv_heads)
            return -((layer.positions - self.start) % layer.n).float().expand(models.kv_heads, -1)

    [lane] = models.run(BY_IDS, {"strategy": "released_oldest", "ratio": 0.75, "options": {"start": 5}}).lanes
    assert lane.kept == [[list(range(5, 25))] * models.kv_heads] * models.layers
    heads, group, width = models.kv_heads, models.group, models.head_dim
    shapes = [(heads, 80, width), (heads, 80, width), (heads, group, 80, width), (heads, 80), (heads, group, 80)]
    assert seen == dict.fromkeys(range(models.layers), (80, list(range(80)), shapes))
    refusal(lambda: kvdemo.Lane("released_oldest", options={"start": -1}))
    assert Oldest.paper in command("strategies")


def the_library_needs_no_page(models: Models) -> None:
    assert models.run(BY_IDS).lanes and not {"gradio", "plotly"} & set(sys.modules)


# The command line


def run_flags(models: Models) -> None:
    Path("context.txt").write_text(CONTEXT + " Café “Zoë”.", encoding="cp1252")
    texts = ["--model", models.text, "--context-file", "context.txt", "--question", QUESTION, "--answer-prefix", "It"]
    numbers = ["--max-new-tokens", 3, "--temperature", 0.5, "--top-p", 0.9, "--seed", 4, "--ratio", "75%"]
    lanes = ["--strategy", "full,knorm", "--strategy", "snapkv:window=4,ratio=0.25", "--strategy", "h2o:budget=9"]
    switches = ["--question-visible", "--ignore-eos", "--no-drift"]
    report = json.loads(command("run", *texts, *numbers, *lanes, *switches, "--json"))
    assert_report_keys(report)
    request = report["request"]
    asked = {"context": CONTEXT + " Café “Zoë”.", "question": QUESTION, "answer_prefix": "It", "max_new_tokens": 3}
    asked |= {"temperature": 0.5, "top_p": 0.9, "seed": 4, "question_visible": True, "ignore_eos": True, "drift": False}
    assert {name: request[name] for name in asked} == asked
    assert [(lane["ratio"], lane["budget"]) for lane in request["lanes"][1:]] == [(0.75, None), (0.25, None), (None, 9)]
    assert request["lanes"][2]["options"]["window"] == 4

    written = [lane["token_ids"] for lane in report["lanes"]]
    assert tokens(kvdemo.run(request)) == written
    for saved in (report, request):
        Path("saved.json").write_text(json.dumps(saved))
        assert [lane["token_ids"] for lane in json.loads(command("run", "saved.json", "--json"))["lanes"]] == written
    opposites = ["--no-question-visible", "--no-ignore-eos", "--drift", "--context", "Other text."]
    overridden = json.loads(command("run", "saved.json", *opposites, "--json"))["request"]
    asked |= {"context": "Other text.", "question_visible": False, "ignore_eos": False, "drift": True}
    assert {name: overridden[name] for name in asked} == asked
    table = command("run", "saved.json")
    assert all(name in table.lower() for name in ("full", "knorm", "snapkv", "h2o"))

    picture("red")
    seeing = ["--model", models.vision, "--image", "red.png", "--question", "What?", "--max-new-tokens", 1]
    assert "<image>" in json.loads(command("run", *seeing, "--json"))["prompt_pieces"]
    assert "snapkb" in command("run", "saved.json", "--strategy", "snapkb", status=2)


def run_many(models: Models) -> None:
    good = {**BY_IDS, "model": models.text, "lanes": [HALF]}
    Path("many.jsonl").write_text("\n".join([json.dumps(good), "{oops", json.dumps(good)]))
    for slots in (1, 2):
        out = command("run", "many.jsonl", "--json", "--slots", slots, "--memory-mb", 50, status=2)
        first, bad, last = map(json.loads, out.splitlines())
        assert [result["line"] for result in (first, bad, last)] == [1, 2, 3] and bad["error"]
        assert_report_keys(last)
        assert first["lanes"][0]["token_ids"] == last["lanes"][0]["token_ids"] == tokens(kvdemo.run(good))[0]
        assert first["timing"]["shared_with"] == slots - 1
    out = command("run", "many.jsonl", "--json", "--memory-mb", 0.001, status=2)
    assert all(json.loads(line)["error"] for line in out.splitlines())


def run_as_a_module_from_standard_input(models: Models) -> None:
    def module(*arguments: str, given: str = "") -> subprocess.CompletedProcess[str]:
        return subprocess.run([sys.executable, "-m", "kvdemo", *arguments], input=given, capture_output=True, text=True)

    assert module("--version").stdout == command("--version") and command("--version").startswith("kvdemo ")
    refused = module("run", "-", given=json.dumps({"context": CONTEXT, "colour": "red"}))
    assert (refused.returncode, refused.stdout) == (2, "") and "colour" in refused.stderr
    for name in ("serve", "run", "sweep", "eval", "size", "profile", "think", "strategies", "bench"):
        assert name in command("--help") and "--plugin" in command(name, "--help")


def sweep(models: Models) -> None:
    Path("context.txt").write_text(CONTEXT)
    Path("request.json").write_text(json.dumps({"model": models.text, "question": QUESTION}))
    flags = ["request.json", "--context-file", "context.txt", "--strategy", "knorm", "--max-new-tokens", 2]
    flags += ["--answer-prefix", "It", "--ignore-eos", "--question-visible", "--drift", "--ratio", 0.5]
    result = json.loads(command("sweep", *flags, "--temperature", 0, "--top-p", 1, "--seed", 1, "--json"))
    assert_keys(result, "answer full points fraction recommendation")
    request = {**BY_TEXT, "answer_prefix": "It", "question_visible": True, "max_new_tokens": 2}
    [full] = models.run(request).lanes
    assert result["answer"] == full.text and result["fraction"] == 1 and result["recommendation"]
    assert math.isclose(result["full"]["perplexity"], math.exp(-sum(full.logprobs) / 2), rel_tol=1e-3)
    assert result["full"]["text"] == full.text and {0.25, 0.5, 0.95} <= {p["lane"]["ratio"] for p in result["points"]}
    for point in [result["full"], *result["points"]]:
        assert_keys(point, "lane achieved_ratio drift perplexity held_bytes text")
    [point] = [point for point in result["points"] if point["lane"]["ratio"] == 0.5]
    [lane] = models.run(request, point["lane"]).lanes
    assert (point["achieved_ratio"], point["held_bytes"]) == (lane.achieved_ratio, lane.held_bytes)
    assert point["drift"] > 0

    picture("red")
    flags = ["--model", models.vision, "--image", "red.png", "--context", CONTEXT, "--question", QUESTION]
    flags += ["--no-question-visible", "--no-ignore-eos", "--no-drift", "--max-new-tokens", 1, "--strategy", "window"]
    assert "95%" in command("sweep", *flags)


def evaluate(models: Models) -> None:
    flags = ["--model", models.text, "--strategy", "knorm", "--ratios", 0.25, "75%", "--max-new-tokens", 2]

    def generated(seed: int, out: str) -> dict[str, Any]:
        assert "knorm" in command("eval", *flags, "--cases", 2, "--lengths", 90, "--seed", seed, "--out", out).lower()
        return json.loads(Path(out, "results.json").read_text())

    results = generated(1, "first")
    assert (results["format"], results["model"], results["cases"], results["max_new_tokens"]) == (2, models.text, 2, 2)
    summary, answers = results["summary"], results["answers"]
    assert [(row["strategy"], row["ratio"]) for row in summary] == [("full", 0), ("knorm", 0.25), ("knorm", 0.75)]
    summary_keys = "strategy ratio correct cases accuracy accuracy_low accuracy_high drift cache_bytes"
    answer_keys = "case strategy ratio answer text correct drift cache_bytes held_bytes"
    for row in summary:
        assert_keys(row, f"{summary_keys} held_share by_depth by_length by_kind")
        assert row["accuracy_low"] <= row["accuracy"] == row["correct"] / row["cases"] <= row["accuracy_high"]
        assert row["by_length"] == {"90": [row["correct"], 2]}
    assert 1 == summary[0]["held_share"] > summary[1]["held_share"] > summary[2]["held_share"]
    assert len(answers) == 6
    assert_keys(answers[0], answer_keys)
    for name, keys, count in (("summary.csv", f"{summary_keys} held_share", 3), ("answers.csv", answer_keys, 6)):
        with Path("first", name).open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file))
        assert len(rows) == count
        assert_keys(rows[0], keys)
    assert "<table" in Path("first", "results.html").read_text(encoding="utf-8")
    assert generated(1, "first")["answers"] == answers != generated(2, "second")["answers"]

    Path("cases.csv").write_text(f'Context;Question;Answer;answer_prefix\n"{CONTEXT}";{QUESTION};flowerpot;It is\n')
    command("eval", *flags, "--data", "cases.csv")
    own = json.loads(Path("kvdemo-eval", "results.json").read_text())["answers"][0]
    reply = models.run(BY_TEXT, answer_prefix="It is", max_new_tokens=2, ignore_eos=False).lanes[0].text
    assert (own["answer"], own["text"]) == ("flowerpot", reply)


def profile(models: Models) -> None:
    Path("prompts.jsonl").write_text("\n".join(json.dumps({"context": text}) for text in (CONTEXT, CONTEXT[::-1])))
    flags = ["--model", models.text, "--ratio", 0.75, "--sinks", 2, "--out", "budgets"]
    file = Path(command("profile", "prompts.jsonl", *flags).strip())
    assert file == Path("budgets", f"prefixkv_{Path(models.text).name}_0.75.json")
    removed = json.loads(file.read_text())
    assert len(removed) == models.layers and math.isclose(sum(removed) / models.layers, 0.75, abs_tol=0.03)
    assert len(file.with_suffix(".jsonl").read_text().splitlines()) == 2
    flags = ["--model", models.text, "--context", CONTEXT, "--max-new-tokens", 1]
    report = json.loads(command("run", *flags, "--strategy", f"prefixkv:profile={file}", "--json"))
    length = len(report["context_ids"])
    for share, layer in zip(removed, report["lanes"][0]["kept"], strict=True):
        assert abs(len(layer[0]) - length * (1 - share)) <= 1


def think(models: Models) -> None:
    rows = [f"sample number {number},{'yes' if number % 2 else 'no'}" for number in range(10)]
    Path("examples.csv").write_text("\n".join(["text,label", *rows]))
    Path("shown.txt").write_text("a good one: yes\na bad one: no\n")

    def steps(*more: object) -> list[dict[str, Any]]:
        flags = ["--model", models.text, "--data", "examples.csv", "--steps", 3, "--json"]
        result = json.loads(command("think", *flags, *more))
        assert result["verdict"] and [step["step"] for step in result["steps"]] == [1, 2, 3]
        return result["steps"]

    usual = steps()
    assert_keys(usual[0], "step norms probabilities accuracy choosing reporting logprobs")
    assert set(usual[0]["probabilities"]) == {"no", "yes"} and len(usual[0]["logprobs"]) == 10 - 2
    assert math.isclose(usual[0]["accuracy"], (usual[0]["choosing"] + usual[0]["reporting"]) / 2)
    assert len(steps("--demonstrations", "shown.txt")[0]["logprobs"]) == 10
    assert steps("--seed", 5)[0]["norms"] != usual[0]["norms"]
    assert max(steps("--step-size", 0)[1]["norms"]["value_move"]) == 0 < max(usual[1]["norms"]["value_move"])
    assert max(steps("--momentum", 0)[2]["norms"]["value_move"]) < max(usual[2]["norms"]["value_move"])
    assert "%" in command("think", "--model", models.text, "--steps", 1)


def size(models: Models) -> None:
    flags = ["--model", "Llama 3.1 8B", "--tokens", 8192, "--batch", 8, "--ratio", "75%", "--new-tokens", 0]
    plain, packed = (
        command("size", *flags, "--strategy", lane) for lane in ("knorm", "knorm:keys=kivi,values=kivi,bits=4")
    )
    assert "2.15 GB" in plain and "8.59 GB" in plain
    assert "2.15 GB" not in packed and "8.59 GB" in packed and " MB" in packed
    expected = f"{2 * models.numbers_per_token * 1_000_000 / 1e6:,.1f} MB"
    assert expected in command("size", "--model", models.text, "--tokens", 1_000_000)


def bench(models: Models) -> None:
    flags = ["--model", models.text, "--contexts", 16, "--repeats", 1, "--steps", 3]
    result = json.loads(command("bench", *flags, "--json"))
    assert_keys(result, "model device dtype kernel mode read_weights_ms stored_weight_share measures targets")
    for row in result["measures"]:
        assert_keys(row, "contender context measure median low high")
        assert row["context"] == 16 and row["low"] == row["median"] == row["high"]  # of one repeat
    assert {"prefill_s", "first_token_s", "step_ms"} <= {row["measure"] for row in result["measures"]}
    assert_keys(result["targets"][0], "name goal met median low high")


def plugins(models: Models) -> None:
    for name in ("by_flag", "by_variable"):
        Path(f"{name}.py").write_text(PLUGIN.replace("NAME", name))
    listed = command("strategies")
    assert all(name in listed for name in ("full", "kivi", "deep_thinking", *EVICTING_OPTIONS))
    assert "window=64" in listed and "by_flag" not in listed and "by_variable" not in listed
    flags = ["--model", models.text, "--context", CONTEXT, "--max-new-tokens", 1, "--strategy", "by_flag:sinks=7"]
    [lane] = json.loads(command("run", "--plugin", "by_flag.py", *flags, "--json"))["lanes"]
    assert lane["kept"][0][0][:7] == list(range(7)) and math.isclose(lane["achieved_ratio"], 0.5, abs_tol=0.02)
    with environment(KVDEMO_PLUGINS="by_variable.py"):
        assert "by_variable" in command("strategies")


def variables(models: Models) -> None:
    def timing(**settings: str) -> dict[str, Any]:
        with environment(**settings):
            return kvdemo.run({**BY_IDS, "lanes": [FULL]}, kvdemo.load_model(models.text)).timing

    assert timing(KVDEMO_DTYPE="bfloat16")["dtype"] == "bfloat16"
    assert timing(KVDEMO_KERNELS="plain")["kernel"] == "plain"
    assert "abacus" in refusal(lambda: timing(KVDEMO_DEVICE="abacus"), kvdemo.KVDemoError)
    Path("another").symlink_to(models.text)
    with environment(KVDEMO_MODEL_MB="plenty"):
        assert "KVDEMO_MODEL_MB" in refusal(lambda: models.run(BY_IDS, model="./another"), kvdemo.KVDemoError)


# The server

LONG = {"context_ids": IDS * 40, "lanes": [FULL, HALF], "max_new_tokens": 1}  # some megabytes of cache


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def served(port: int, flags: list[str], **settings: str) -> Iterator[Callable[[object], dict[str, Any]]]:
    """Start `kvdemo serve`, and give a function that calls its /run."""
    from gradio_client import Client

    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 180
    server = subprocess.Popen([sys.executable, "-m", "kvdemo", "serve", *flags], env=os.environ | settings)
    try:
        while True:
            assert server.poll() is None and time.monotonic() < deadline, "the server did not start"
            with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/config", timeout=10):
                break
            time.sleep(0.1)
        client = Client(url, verbose=False, analytics_enabled=False)
        yield lambda request: client.predict(request, api_name="/run")
        client.close()
    finally:
        server.kill()
        server.wait()


def serve_by_flags(models: Models) -> None:
    Path("served.py").write_text(PLUGIN.replace("NAME", "served"))
    port = free_port()
    flags = ["--host", "127.0.0.1", "--port", str(port), "--models", f"{models.text},{models.vision}"]
    overridden = {"GRADIO_SERVER_NAME": "127.0.0.2", "KVDEMO_MODELS": models.vision}
    with served(port, [*flags, "--plugin", "served.py"], **overridden) as run:
        profiled = {"strategy": "prefixkv", "options": {"profile": [0.75] * models.layers}}
        request = {**BY_IDS, "lanes": [FULL, HALF, profiled, {"strategy": "served", "budget": 9}]}
        report, from_text = run(request), run(json.dumps(request))
        assert_report_keys(report)
        assert report["request"]["model"] == models.text
        assert [counts(lane["kept"]) for lane in report["lanes"]] == [{80}, {40}, {20}, {9}]
        for lane, again in zip(report["lanes"], from_text["lanes"], strict=True):
            assert len(lane["token_ids"]) == 4 and lane["token_ids"] == again["token_ids"]
        assert "<image>" in run({**BY_TEXT, "model": models.vision, "image": picture("red")})["prompt_pieces"]
        assert len(run(LONG)["context_ids"]) == len(LONG["context_ids"]) - 1
        assert "image" in refusal(lambda: run({**BY_TEXT, "model": models.vision, "image": "red.png"}), Exception)


def serve_by_variables(models: Models) -> None:
    port = free_port()
    with served(port, [], GRADIO_SERVER_PORT=str(port), KVDEMO_MODELS=models.text, KVDEMO_RUN_MB="1") as run:
        assert models.text in refusal(lambda: run({**BY_IDS, "model": models.vision}), Exception)
        assert "MB" in refusal(lambda: run(LONG), Exception)


PARTS = {
    "library": [
        requests_and_lanes,
        reports,
        prompt_fields,
        decoding_fields,
        strategies_and_options,
        loading,
        streaming,
        batching,
        a_strategy_of_ones_own,
        the_library_needs_no_page,
        run_flags,
        run_many,
        run_as_a_module_from_standard_input,
        sweep,
        evaluate,
        profile,
        think,
        size,
        bench,
        plugins,
        variables,
    ],
    "server": [serve_by_flags, serve_by_variables],
}


def main(part: str, text_model: str, vision_model: str) -> int:
    """Run each check in an empty folder, and go on after a failure."""
    models, failed = Models(os.path.abspath(text_model), os.path.abspath(vision_model)), False
    os.environ["KVDEMO_DEVICE"] = "cpu"
    for check in PARTS[part]:
        began, outcome = time.monotonic(), "ok"
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            try:
                check(models)
            except Exception:
                traceback.print_exc()
                failed, outcome = True, "FAILED"
        print(f"{outcome} {check.__name__} ({time.monotonic() - began:.1f} s)", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
