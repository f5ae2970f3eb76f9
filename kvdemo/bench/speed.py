"""kvdemo against transformers, interleaved in one run, so that a busy machine slows both alike."""

import functools
import time
from collections import defaultdict
from typing import Any

import torch

from kvdemo.api.batcher import Batcher
from kvdemo.api.runs import run, stream
from kvdemo.bench.baseline import token_times
from kvdemo.bench.peak_memory import Peak
from kvdemo.bench.targets import Bench, spread, target
from kvdemo.models.model import Model
from kvdemo.schema.events import Finished, Step
from kvdemo.schema.lane import Lane
from kvdemo.schema.request import Request
from kvdemo.schema.rows import Row

GENERATE, STATIC = "transformers", "transformers, static cache"
ONE, FOUR, SMALL = "1 lane, full", "4 lanes with drift", "1 lane, 90% removed"
# Contenders that a target compares run one after the other.
LANES: dict[str, dict[str, Any]] = {
    FOUR: {},
    ONE: {"lanes": [Lane("full")], "drift": False},
    SMALL: {"lanes": [Lane("snapkv", 0.9)], "drift": False},
}
SHORT_RUN, LONG_RUN = 64, 200  # new tokens; the shortest context gets both
BATCH_REQUESTS = 16

Samples = dict[tuple[str, int, str], list[float]]  # (contender, context, measure) → one value per repeat


def our_times(model: Model, name: str, ids: list[int], steps: int) -> list[float]:
    """When the context had been read and scored, and then when each new token arrived."""
    request = Request(context_ids=ids, max_new_tokens=steps, ignore_eos=True, **LANES[name])
    times, events = [0.0], stream(request, model)
    began = time.perf_counter()
    for event in events:
        if isinstance(event, Step):
            times.append(time.perf_counter())
        elif isinstance(event, Finished):
            times[0] = began + event.report.timing["prefill_s"]
    return times


def _hf_times(hf_model: Any, static: bool, ids: list[int], steps: int) -> list[float]:
    """Transformers' prefill ends with its first token."""
    times = token_times(hf_model, ids, steps, static)
    return [times[0], *times]


def measure(bench: Bench) -> tuple[dict[str, Any], list[Row]]:
    """Every contender's figures, and the targets that follow from them."""
    model, hf_model, contexts, repeats, steps = bench.model, bench.hf_model, bench.contexts, bench.repeats, bench.steps
    device, samples = model.decoder.device, defaultdict(list)
    contenders = {name: functools.partial(_hf_times, hf_model, name == STATIC) for name in (STATIC, GENERATE)}
    contenders |= {name: functools.partial(our_times, model, name) for name in LANES}
    for contender in contenders.values():
        contender(bench.ids(64), 4)
    short = steps or SHORT_RUN
    for context in contexts:
        count = steps or (LONG_RUN if context == min(contexts) else SHORT_RUN)
        for repeat in range(repeats):
            for name, contender in contenders.items():
                peak, began = Peak(device), time.perf_counter()
                read, *times = contender(bench.ids(context), count)
                ended = time.perf_counter()
                first, step = times[0] - began, 1000 * (times[-1] - times[0]) / (len(times) - 1)
                samples[name, context, "prefill_s"].append(read - began)
                samples[name, context, "first_token_s"].append(first)
                samples[name, context, "step_ms"].append(step)
                bench.note(
                    f"{context:,} tokens, round {repeat + 1} of {repeats}, {name}: {first:.2f} s, then {step:.1f} ms"
                )
                if (used := peak.read()) is not None:
                    samples[name, context, "peak_mb"].append(used / 1e6)
                if name in (GENERATE, FOUR) and context == min(contexts):
                    again = functools.partial(contender, bench.ids(context), short)
                    samples[name, context, "whole_s"].append(ended - began if count == short else bench.seconds(again))
    bench.note("continuous batching")
    weights = [weight for weight in hf_model.parameters() if weight.dim() == 2]
    with torch.inference_mode():
        reading = [1000 * bench.seconds(lambda: [weight.sum() for weight in weights]) for _ in range(9)]
    batching = [_batching(bench, min(contexts), short) for _ in range(repeats)]
    return {
        "read_weights_ms": spread(reading),
        "stored_weight_share": model.decoder.linear_bytes / sum(weight.nbytes for weight in weights),
        "measures": [
            {"contender": name, "context": context, "measure": measure, **spread(values)}
            for (name, context, measure), values in samples.items()
        ],
    }, _targets(bench, samples, short, batching)


def _batching(bench: Bench, longest: int, steps: int) -> float:
    """How many times faster mixed-length requests run together than in turn."""
    model = bench.model
    lengths = [max(2, longest * (index + 1) // BATCH_REQUESTS) for index in range(BATCH_REQUESTS)]
    requests = [
        Request(context_ids=bench.ids(n, n), max_new_tokens=steps, ignore_eos=True, **LANES[ONE]) for n in lengths
    ]
    room = BATCH_REQUESTS * model.cache_bytes(longest + steps)
    batcher = Batcher(model, BATCH_REQUESTS, room / 1e6 + 1)
    for request in requests:
        batcher.submit(request)
    together = bench.seconds(lambda: list(batcher.results()))
    return bench.seconds(lambda: [run(request, model) for request in requests]) / together


def _targets(bench: Bench, samples: Samples, steps: int, batching: list[float]) -> list[Row]:
    def ratio(first: str, second: str, context: int, measure: str) -> list[float]:
        return [a / b for a, b in zip(samples[first, context, measure], samples[second, context, measure], strict=True)]

    short, middle, long = bench.contexts[0], bench.middle, bench.contexts[-1]
    full_mb = bench.model.cache_bytes(long + steps) / 1e6
    rows: list[Any] = [
        (
            f"Four-lane step / transformers' step, {short:,} tokens",
            ratio(FOUR, GENERATE, short, "step_ms"),
            "≤",
            bench.goal(0.8, 0.25),
        ),
        (f"Four-lane run / transformers' run, {steps} new tokens", ratio(FOUR, GENERATE, short, "whole_s"), "≤", 0.9),
        (f"One-lane step / transformers' step, {short:,} tokens", ratio(ONE, GENERATE, short, "step_ms"), "≤", 0.55),
        (
            f"Prefill with statistics / transformers, {middle:,} tokens",
            ratio(FOUR, GENERATE, middle, "prefill_s"),
            "≤",
            1.0,
        ),
        (f"Full-cache step / step with 90% removed, {long:,} tokens", ratio(ONE, SMALL, long, "step_ms"), "≥", 1.7),
        (
            f"Four-lane peak memory / full cache, {long:,} tokens",
            [mb / full_mb for mb in samples[FOUR, long, "peak_mb"]],
            "≤",
            4,
        ),
        (f"Throughput of {BATCH_REQUESTS} requests batched / in turn", batching, "≥", 2),
    ]
    return [row for given in rows for row in target(*given)]
