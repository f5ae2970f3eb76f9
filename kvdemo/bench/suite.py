"""The benchmark's parts, run in turn."""

from collections.abc import Sequence
from typing import Any

import torch

from kvdemo.api import run
from kvdemo.bench import admission, reuse, speed, waiting
from kvdemo.bench.targets import Bench
from kvdemo.schema.request import Request

OTHER_PARTS = {"memory": admission.measure, "waiting": waiting.measure, "reuse": reuse.measure}


def benchmark(bench: Bench, parts: Sequence[str]) -> dict[str, Any]:
    model, device = bench.model, bench.model.decoder.device
    figures, targets = speed.measure(bench) if "speed" in parts else ({}, [])
    for name, measure in OTHER_PARTS.items():
        targets += measure(bench) if name in parts else []
    timing = run(Request(context_ids=bench.ids(64), max_new_tokens=4, ignore_eos=True), model).timing
    return {
        "model": model.name,
        "device": torch.cuda.get_device_name() if device.type == "cuda" else f"cpu, {torch.get_num_threads()} threads",
        **{name: timing[name] for name in ("dtype", "kernel", "mode")},
        **figures,
        "targets": targets,
    }
