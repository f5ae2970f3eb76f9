"""The wait for the first token: under the strategies that read the context again, and in lower precision."""

from collections.abc import Iterator

from kvdemo import kernels
from kvdemo.api.runs import run
from kvdemo.bench.baseline import token_times
from kvdemo.bench.targets import Bench, target
from kvdemo.models.model import Model
from kvdemo.schema.lane import Lane
from kvdemo.schema.request import Request
from kvdemo.schema.rows import Row


def _seconds(bench: Bench, strategy: str, tokens: int, model: Model | None = None) -> float:
    request = Request(context_ids=bench.ids(tokens), lanes=[Lane(strategy)], drift=False, max_new_tokens=1)
    seconds = float(run(request, model or bench.model).timing["first_token_s"])
    bench.note(f"{tokens:,} tokens, {strategy}: {seconds:.2f} s")
    return seconds


def against_prefill(strategy: str, goals: tuple[float, float], bench: Bench) -> Iterator[Row]:
    """At the strategy's default ratio or size. A plain prefill is that of kvdemo's `full` lane."""
    _seconds(bench, strategy, min(256, bench.middle))  # loads its code and compiles its kernels
    ratios = [
        _seconds(bench, strategy, bench.middle) / _seconds(bench, "full", bench.middle) for _ in range(bench.repeats)
    ]
    name = f"First token under {strategy} / plain prefill, {bench.middle:,} tokens"
    yield from target(name, ratios, "≤", bench.goal(*goals))


def growth(bench: Bench) -> Iterator[Row]:
    short, long = bench.middle, bench.contexts[-1]

    def grows(strategy: str) -> float:
        return _seconds(bench, strategy, long) / _seconds(bench, strategy, short)

    ratios = [grows("auto") / grows("full") for _ in range(bench.repeats if short < long else 0)]
    yield from target(f"Growth of auto's time / of a plain prefill's, {short:,} to {long:,} tokens", ratios, "≤", 1.0)


def in_bfloat16(bench: Bench) -> Iterator[Row]:
    if bench.model.decoder.device.type != "cpu":
        return
    model, ratios = bench.load("bfloat16"), []
    _seconds(bench, "full", min(256, bench.middle), model)
    for _ in range(bench.repeats):
        hf_model = bench.seconds(lambda: token_times(bench.hf_model, bench.ids(bench.middle), 1, False))
        ratios.append(_seconds(bench, "full", bench.middle, model) / hf_model)
    lacking = "" if kernels.multiplies_bfloat16() else ", on a CPU with no instructions for it"
    yield from target(f"Prefill in bfloat16 / transformers', {bench.middle:,} tokens{lacking}", ratios, "≤", 0.45)
