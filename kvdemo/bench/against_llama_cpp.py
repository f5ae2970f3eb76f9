"""Four answers to one prompt, against llama.cpp's own benchmark on the same weights."""

import json
import subprocess
from collections.abc import Iterator
from statistics import median

import torch

from kvdemo.api.runs import run
from kvdemo.bench.targets import Bench, target
from kvdemo.errors import KVDemoError, brief
from kvdemo.schema.request import Request
from kvdemo.schema.rows import Row

STEPS, ANSWERS = 64, 4


def measure(bench: Bench) -> Iterator[Row]:
    """llama.cpp gets whichever of its settings is the fastest here. Loading counts on neither side."""
    assert bench.llama_cpp
    (program, weights), tokens, steps = bench.llama_cpp, bench.contexts[0], bench.steps or STEPS
    sizes = f"-c {tokens + ANSWERS * steps} -npp {tokens} -ntg {steps} -npl {ANSWERS} -pps -kvu --output-format jsonl"

    def theirs(settings: str) -> float:
        command = [program, "-m", weights, *sizes.split(), *settings.split()]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        rows = [json.loads(line) for line in result.stdout.splitlines() if line.startswith('{"n_kv_max"')]
        if not rows:
            raise KVDemoError(f"{program} gave no result: {brief(result.stderr.strip()[-200:], 200)}")
        bench.note(
            f"llama.cpp {settings}: {rows[0]['t_pp']:.2f} s for the prompt and {rows[0]['t_tg']:.2f} s for the answers"
        )
        return float(rows[0]["t"])

    threads = dict.fromkeys([torch.get_num_threads(), max(1, torch.get_num_threads() // 2)])
    choices = [
        f"-t {n} -fa {fused} -ctk {kind} -ctv {kind}"
        for n in threads
        for fused in ("on", "off")
        for kind in ("f16", "f32")
    ]
    # Two settings can be close, so the best two get two more trials each.
    best, model = min(sorted(choices, key=theirs)[:2] * 2, key=theirs), bench.load("int8")
    request = Request(context_ids=bench.ids(tokens), max_new_tokens=steps, ignore_eos=True, drift=False)
    run(request, model)
    rounds = [(bench.seconds(lambda: run(request, model)), theirs(best)) for _ in range(bench.repeats)]
    bench.note("kvdemo {:.2f} s, llama.cpp {:.2f} s".format(*map(median, zip(*rounds, strict=True))))
    name = f"Four answers with int8 weights / llama.cpp's ({best}), {tokens:,} + {steps} tokens"
    yield from target(name, [ours / other for ours, other in rounds], "≤", 1.0)
