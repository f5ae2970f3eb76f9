"""Each strategy's peak memory, against the estimate that a server admits it by."""

from collections.abc import Iterator

from kvdemo.api.runs import run
from kvdemo.bench.peak_memory import Peak
from kvdemo.bench.targets import Bench, target
from kvdemo.engine.peak_bytes import cache_bytes, peak_bytes
from kvdemo.engine.plan import resolve
from kvdemo.schema.lane import Lane
from kvdemo.schema.registry import available
from kvdemo.schema.request import Request
from kvdemo.schema.rows import Row

STEPS = 8


def measure(bench: Bench) -> list[Row]:
    ratios = []
    for name in available():
        request = Request(context_ids=bench.ids(bench.middle), lanes=[Lane(name)], max_new_tokens=bench.steps or STEPS)
        run(request.replace(context_ids=bench.ids(min(64, bench.middle))), bench.model)  # loads the code that it needs
        estimate, peak = peak_bytes(bench.model, resolve(bench.model, request)), Peak(bench.model.decoder.device)
        run(request, bench.model)
        if (used := peak.read()) is not None:
            ratios.append(used / estimate)
            bench.note(f"{name}: a peak of {used / 1e6:,.0f} MB, estimated at {estimate / 1e6:,.0f}")
    return target(f"Each strategy's peak memory / its estimate, {bench.middle:,} tokens", ratios, "≤", 1.25, each=True)


def admitting(bench: Bench) -> Iterator[Row]:
    """By the room that each request reserves in a Batcher's block."""

    def reserved(ratio: float) -> int:
        request = Request(context_ids=bench.ids(bench.middle), lanes=[Lane("snapkv", ratio)], drift=False)
        return cache_bytes(bench.model, resolve(bench.model, request))

    name = f"Requests that fit one Batcher with 90% removed / with none, {bench.middle:,} tokens"
    yield from target(name, [reserved(0) / reserved(0.9)], "≥", 5)
