"""What keeping a cache saves, and what the general backend costs."""

import gc
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from kvdemo.api.compression import compress, load_cache
from kvdemo.api.runs import run
from kvdemo.bench.baseline import Clock, token_times
from kvdemo.bench.speed import FOUR, SHORT_RUN, our_times
from kvdemo.bench.targets import Bench, target
from kvdemo.engine.plan import resolve
from kvdemo.engine.shared_context import SharedContext
from kvdemo.models.load import load_model
from kvdemo.schema.lane import Lane
from kvdemo.schema.request import Request
from kvdemo.schema.rows import Row

QUESTIONS, QUESTION_TOKENS, ANSWER_TOKENS = 10, 16, 16
RATIO = 0.75
ARTICLE, EVAL_TOKENS = 800, 12


def asking(bench: Bench) -> list[Row]:
    """Once, as the ten runs take minutes. Compressing counts, and the questions are asked one by one."""
    bench.note("ten questions")
    context, questions = bench.ids(bench.middle), [bench.ids(QUESTION_TOKENS, seed) for seed in range(QUESTIONS)]
    decoding: dict[str, Any] = {"max_new_tokens": bench.steps or ANSWER_TOKENS, "ignore_eos": True}

    def ask() -> None:
        cache = compress(bench.model, context, "kvzip", RATIO)
        for question in questions:
            cache.ask(question, **decoding)

    def run_each() -> None:
        lanes = [Lane("kvzip", RATIO)]
        for question in questions:
            run(Request(context_ids=context, question_ids=question, lanes=lanes, drift=False, **decoding), bench.model)

    before, runs, after = map(bench.seconds, (ask, run_each, ask))
    name = f"Ten runs / compress and ten questions, KVzip, {bench.middle:,} tokens"
    return target(name, [runs / before, runs / after], "≥", 6)


def evaluating(bench: Bench) -> list[Row]:
    """What `kvdemo eval` does with one context: the full cache and KVzip answer, with drift."""
    bench.note("an evaluation")
    tokens, lanes = min(ARTICLE, bench.middle), [Lane("full"), Lane("kvzip", RATIO)]
    request = Request(context_ids=bench.ids(tokens), max_new_tokens=bench.steps or EVAL_TOKENS, ignore_eos=True)
    plans = [resolve(bench.model, request.replace(question_ids=bench.ids(QUESTION_TOKENS, seed))) for seed in range(12)]

    def seconds(count: int) -> float:
        return bench.seconds(lambda: list(SharedContext(bench.model, plans[0], lanes).ask(plans[:count], lanes)))

    ratios = [seconds(12) / seconds(1) for _ in range(bench.repeats)]
    return target(f"Evaluating twelve questions / one, KVzip, {tokens:,} tokens", ratios, "≤", 2)


def loading(bench: Bench) -> list[Row]:
    bench.note("loading")
    context = bench.ids(bench.middle)
    prefill = Request(context_ids=context, lanes=[Lane("full")], drift=False, max_new_tokens=1)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "cache.safetensors"
        compress(bench.model, context, "adakv", RATIO).save(path)
        ratios = [
            run(prefill, bench.model).timing["prefill_s"] / bench.seconds(lambda: load_cache(path, bench.model))
            for _ in range(bench.repeats)
        ]
    return target(f"Prefill / loading a saved cache with 75% removed, {bench.middle:,} tokens", ratios, "≥", 20)


def _step(times: list[float]) -> float:
    return (times[-1] - times[0]) / (len(times) - 1)


def generating(bench: Bench) -> list[Row]:
    bench.note("generate")
    context, steps, ratios = bench.ids(bench.contexts[-1]), bench.steps or SHORT_RUN, []
    cache = compress(bench.model, context, "adakv", 0.9)
    for _ in range(bench.repeats):
        hf_model, clock = token_times(bench.hf_model, context, steps, static=False), Clock()
        with cache.for_generate(bench.hf_model, context[:1]) as inputs:
            settings = transformers.GenerationConfig(max_new_tokens=steps, pad_token_id=0)
            bench.hf_model.generate(**inputs, generation_config=settings, streamer=clock)
        ratios.append(_step(hf_model) / _step(clock.times[1:]))
    return target(
        f"Transformers' step / step through for_generate with 90% removed, {len(context):,} tokens", ratios, "≥", 1.3
    )


def general_backend(bench: Bench) -> list[Row]:
    bench.note("the general backend")
    general = load_model(bench.hf_model, backend="transformers")
    context, steps = bench.ids(bench.contexts[0]), bench.steps or SHORT_RUN
    ratios = [
        _step(our_times(general, FOUR, context, steps)[1:]) / _step(token_times(bench.hf_model, context, steps, False))
        for _ in range(bench.repeats)
    ]
    return target(
        f"Four-lane step on the general backend / transformers' step, {len(context):,} tokens", ratios, "≤", 2
    )


def holding(bench: Bench) -> list[Row]:
    bench.note("memory held")
    ratios, lanes = [], [("full", {}), ("h2o", {}), ("adakv", {"keys": "kivi", "values": "kivi"}), ("kvzip", {})]
    for name, options in lanes:
        before = live_tensor_bytes()
        cache = compress(bench.model, bench.ids(bench.middle), name, 0.9, **options)  # type: ignore[arg-type]
        ratios.append((live_tensor_bytes() - before) / cache.nbytes)
        del cache
    return target("Tensor memory held after compress / nbytes", ratios, "≤", 1.1, each=True)


def live_tensor_bytes() -> int:
    """Of the storage behind every tensor that Python can still reach."""
    gc.collect()
    storages = [item.untyped_storage() for item in gc.get_objects() if type(item) is torch.Tensor and not item.is_meta]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
