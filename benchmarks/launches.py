"""GPU launches and waits on SmolLM2-1.7B's shape, counted with no GPU on the tests' pretend device.

It runs the first example's text and lanes. A CUDA graph counts as the launches in it. The weights are random, and the
hidden size is small, which changes no count. `--real` uses the model's own weights, and takes far longer.
"""

import argparse
import collections
import dataclasses
import json
import statistics
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

import pretend_cuda  # noqa: E402
import torch  # noqa: E402
import transformers as hf  # noqa: E402

import kvdemo  # noqa: E402
from kvdemo.engine.decode import Run  # noqa: E402
from kvdemo.engine.plan import Plan, resolve  # noqa: E402
from kvdemo.engine.scheduler import stream_run  # noqa: E402
from kvdemo.engine.tracer import Tracer  # noqa: E402
from kvdemo.models.model import Model  # noqa: E402
from kvdemo.server.tasks.slider_runs import RATIOS, SliderRuns  # noqa: E402
from kvdemo.strategies.common.probe_fitter import ProbeFitter  # noqa: E402

NAME, TOKENIZER = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLE = json.loads((ROOT / "kvdemo/data/examples/1-buried-fact.json").read_text("utf-8"))["request"]
STEPS = 6
Counts = collections.Counter[str]


def save_shape(folder: Path, heads: int, layers: int = 24) -> Path:
    tokenizer = hf.AutoTokenizer.from_pretrained(TOKENIZER)
    shape = {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": heads, "head_dim": 64}
    small = {"hidden_size": 64, "intermediate_size": 64, "initializer_range": 0.15, "tie_word_embeddings": True}
    torch.manual_seed(0)
    config = hf.LlamaConfig(**shape, **small, vocab_size=len(tokenizer), max_position_embeddings=8192)
    hf.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def by_token(events: Iterable[object]) -> list[Counts]:
    """What each new token took."""
    counts, before = [], pretend_cuda.counts.copy()
    for event in events:
        if isinstance(event, kvdemo.Step):
            counts.append(pretend_cuda.counts - before)
            before = pretend_cuda.counts.copy()
    return counts


def plan_of(model: Model, strategies: list[str] | None = None, steps: int = STEPS) -> Plan:
    lanes = [{"strategy": name} for name in strategies] if strategies else EXAMPLE["lanes"]
    request = kvdemo.Request.from_dict(EXAMPLE | {"lanes": lanes, "max_new_tokens": steps, "ignore_eos": True})
    return resolve(model, request, on_slider=True)


def skip_fit(fitter: ProbeFitter, table, chunk: int) -> Iterable[None]:
    """The fit decides only the numbers in `auto`'s cache, so no step's count. It would take a minute for each ratio."""
    table.steps.fill_(1.0)
    yield


def step_of(model: Model, plan: Plan) -> Counts:
    """With drift and the page's maps, once the step has settled."""
    with mock.patch.object(ProbeFitter, "_fit_chunk", skip_fit):
        steps = by_token(stream_run(Run(model, plan, tracer=Tracer(model.spec, plan, previews=False))))[3:-1]
    return Counts({name: round(statistics.median(step[name] for step in steps)) for name in ("launches", "waits")})


def first_token(model: Model, strategy: str) -> Counts:
    return by_token(stream_run(Run(model, plan_of(model, [strategy], steps=1))))[0]


def transformers_step(folder: Path | str, ids: list[int]) -> int:
    model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to("cuda")

    def launches(tokens: int) -> int:
        before, inputs = pretend_cuda.counts["launches"], torch.tensor([ids], device="cuda")
        model.generate(
            inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=tokens, do_sample=False, eos_token_id=None
        )
        return pretend_cuda.counts["launches"] - before

    return launches(3) - launches(2)


def measure(folder: Path | str, fewer_heads: Path) -> dict[str, float]:
    model, found = kvdemo.load_model(folder), dict[str, float]()

    def note(name: str, value: float) -> None:
        found[name] = value
        print(f"{name}: {value:,}", flush=True)

    plan = dataclasses.replace(plan_of(model), adjustable=True)
    note("transformers_step", transformers_step(folder, plan.prompt.context + plan.prompt.question))
    four = step_of(model, plan)
    note("four_lanes_step", four["launches"])
    note("four_lanes_step_waits", four["waits"])
    mixed = dataclasses.replace(plan_of(model, ["full", "streaming_llm", "q4_0", "auto"]), adjustable=True)
    note("q4_0_and_auto_step", step_of(model, mixed)["launches"])
    note(
        "slider_step", step_of(model, SliderRuns(plan, frozenset()).next_batch(model, RATIOS, 10**12).plan)["launches"]
    )
    note("full_first_token", first_token(model, "full")["launches"])
    note("snapkv_first_token", first_token(model, "snapkv")["launches"])
    auto = first_token(model, "auto")
    note("auto_first_token", auto["launches"])
    note("auto_first_token_waits", auto["waits"])
    note(
        "auto_32_heads_against_4",
        round(auto["launches"] / first_token(kvdemo.load_model(fewer_heads), "auto")["launches"], 2),
    )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real", action="store_true", help=f"use the weights of {NAME}")
    real = parser.parse_args().real
    with tempfile.TemporaryDirectory() as folder:
        folders = NAME if real else save_shape(Path(folder, "32"), 32), save_shape(Path(folder, "4"), 4)
        pretend_cuda.install()
        found = measure(*folders)
    if pretend_cuda.faults:
        pretend_cuda.report()
        raise SystemExit("The pretend device found faults.")
    print(json.dumps(found))


if __name__ == "__main__":
    main()
