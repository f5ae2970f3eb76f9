"""Runs every strategy on the pretend GPU, and prints what it found as JSON. The device changes torch for good, so
test_pretend_gpu.py starts this as a process of its own."""

import json
import sys
from pathlib import Path

import pretend_cuda
import tiny
from cases import BUILT_IN, REQUEST
from oracle import ids, stock
from transformers import AutoTokenizer

import kvdemo
from kvdemo.engine import sequences
from kvdemo.engine.decode import Run
from kvdemo.engine.plan import resolve
from kvdemo.engine.scheduler import stream_run
from kvdemo.engine.tracer import Tracer

FORCED = {**REQUEST, "forced_ids": ids(5, 2), "max_new_tokens": 5, "ratio_changes": [{"step": 3, "ratio": 0.3}]}


def traced(model, **fields):
    """A run with the page's maps: its report, and what each of its tokens took on the device."""
    plan = resolve(model, kvdemo.Request.from_dict(FORCED | fields))
    tokens, before = [], pretend_cuda.counts.copy()
    for event in stream_run(Run(model, plan, tracer=Tracer(model.spec, plan, previews=False))):
        if isinstance(event, kvdemo.Step):
            tokens.append(pretend_cuda.counts - before)
            before = pretend_cuda.counts.copy()
    return event.report, tokens


def captures(model, lanes):
    """How many graphs each run of one model adds."""
    longer = {"forced_ids": ids(sequences.GROWTH + 4), "max_new_tokens": sequences.GROWTH + 4}
    other = {"context_ids": ids(200, 3), "lanes": [{"strategy": name} for name in ("q4_0", "auto", "fp8", "full")]}
    added = []
    for fields in ({}, {"question_ids": ids(9, 5)}, longer, other):
        before = pretend_cuda.counts["captures"]
        kvdemo.run(FORCED | {"lanes": lanes} | fields, model)
        added.append(pretend_cuda.counts["captures"] - before)
    return added


def already_loaded(folder):
    """A transformers model that is on the GPU before kvdemo sees it."""
    hf_model = stock(folder).to("cuda")
    model = kvdemo.load_model(hf_model, tokenizer=AutoTokenizer.from_pretrained(folder))
    report, by_name = (kvdemo.run(FORCED, one) for one in (model, kvdemo.load_model(folder, "cuda", "float32")))
    hf_model.model.layers[0].mlp.down_proj.weight.data.zero_()
    try:
        kvdemo.run(FORCED, model)
    except kvdemo.RequestError as error:
        refusal = str(error)
    return {
        "timing": report.timing,
        "logprobs": [[one for lane in run.lanes for one in lane.logprobs] for run in (report, by_name)],
        "shared": not model.decoder.blocks[0].down.weight().any(),
        "refusal": refusal,
    }


def main(folder):
    for heads in (2, 16):
        tiny.save("llama-wide", folder / str(heads), num_attention_heads=heads, num_key_value_heads=heads)
    tiny.save("llama-wide", folder / "grouped")
    on_cpu = kvdemo.load_model(folder / "grouped", "cpu")
    expected = {name: traced(on_cpu, lanes=[{"strategy": name}])[0].lanes[0] for name in BUILT_IN}
    pretend_cuda.install()
    model, found = kvdemo.load_model(folder / "grouped", "cuda", "float32"), {"strategies": {}}
    for name in BUILT_IN:
        pretend_cuda.faults.clear()
        report, _ = traced(model, lanes=[{"strategy": name}])
        found["strategies"][name] = {
            "faults": list(pretend_cuda.faults),
            "mode": report.timing["mode"],
            "kernel": report.timing["kernel"],
            "logprobs": [report.lanes[0].logprobs, expected[name].logprobs],
            "drift": [sum(report.lanes[0].kl), sum(expected[name].kl)],
        }
    lanes = [{"strategy": name} for name in ("full", "streaming_llm", "h2o", "adakv")]
    found["step"] = traced(model, lanes=lanes, ratio_changes=[])[1][-2]
    rounding = [{"strategy": name} for name in ("auto", "q4_0")]
    found["rounding_step"] = traced(model, lanes=rounding, ratio_changes=[])[1][-2]
    for name in ("auto", "attention_matching", "adakv"):
        models = (kvdemo.load_model(folder / str(heads), "cuda", "float32") for heads in (2, 16))
        found[name] = [traced(one, lanes=[{"strategy": name}], ratio_changes=[])[1][0] for one in models]
    found["captures"] = captures(kvdemo.load_model(folder / "grouped"), lanes)
    found["loaded"] = already_loaded(folder / "grouped")
    print(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
