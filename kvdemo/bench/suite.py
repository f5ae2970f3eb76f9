"""The benchmark's parts, run in turn."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch

from kvdemo.api.runs import run
from kvdemo.bench import (
    against_llama_cpp,
    first_token,
    kept_caches,
    latency,
    load_memory,
    memory_estimate,
    speed,
    startup,
    step_times,
)
from kvdemo.bench.parts import GROUPS
from kvdemo.bench.targets import Bench
from kvdemo.schema.request import Request
from kvdemo.schema.rows import Row

MEASURES: dict[str, Callable[[Bench], Iterable[Row]]] = {
    "memory": memory_estimate.measure,
    "load-memory": load_memory.measure,
    "waiting": latency.measure,
    "startup": startup.measure,
    "llama.cpp": against_llama_cpp.measure,
    "formats": step_times.formats,
    "bfloat16-step": step_times.bfloat16,
    "opening": step_times.opening,
    "kvzip": partial(first_token.against_prefill, "kvzip", (3, 3)),
    "attention_matching": partial(first_token.against_prefill, "attention_matching", (5, 5)),
    "auto": partial(first_token.against_prefill, "auto", (4, 10)),
    "auto-growth": first_token.growth,
    "bfloat16-prefill": first_token.in_bfloat16,
    "asking": kept_caches.asking,
    "evaluating": kept_caches.evaluating,
    "loading": kept_caches.loading,
    "generating": kept_caches.generating,
    "general-backend": kept_caches.general_backend,
    "holding": kept_caches.holding,
    "admitting": memory_estimate.admitting,
}


def setting(bench: Bench) -> dict[str, Any]:
    """What is measured, and where."""
    model, device = bench.model, bench.model.decoder.device
    timing = run(Request(context_ids=bench.ids(64), max_new_tokens=4, ignore_eos=True), model).timing
    names = {"cuda": torch.cuda.get_device_name, "cpu": lambda: f"cpu, {torch.get_num_threads()} threads"}
    where = names[device.type]() if device.type in names else device.type
    return {"model": model.name, "device": where, **{name: timing[name] for name in ("dtype", "kernel", "mode")}}


def benchmark(bench: Bench, parts: Sequence[str], show: Callable[[Row], None]) -> dict[str, Any]:
    """`show` gets each row as soon as it is measured."""
    figures: dict[str, Any] = {}
    targets = []
    for name in dict.fromkeys(name for part in parts for name in GROUPS.get(part, (part,))):
        rows: Iterable[Row]
        if name == "speed":
            figures, rows = speed.measure(bench)
        else:
            rows = MEASURES[name](bench)
        for row in rows:
            targets.append(row)
            show(row)
    return {**figures, "targets": targets}
