"""Runs the Triton kernel under its interpreter, and prints what it found as JSON. Triton reads TRITON_INTERPRET as it
is imported, so test_triton.py starts this as a process of its own."""

import json
import sys

import tiny
import torch
from oracle import ids

import kvdemo
from kvdemo.attention import gpu_check, gpu_step
from kvdemo.schema.spec import LayerSpec

CPU = torch.device("cpu")
SHAPES = {
    "one query in a head": (LayerSpec(2, 1, 64, 64, 0.125), torch.float32),
    "a window, and a width that is no power of two": (LayerSpec(2, 3, 96, 96, 0.1, window=100), torch.float32),
    "ALiBi in float16": (LayerSpec(2, 1, 80, 80, 0.1, slopes=(0.1, 0.02)), torch.float16),
    "bfloat16": (LayerSpec(1, 2, 32, 32, 0.2), torch.bfloat16),
}
LANES = [{"strategy": "h2o"}, {"strategy": "kivi"}, {"strategy": "q4_0", "options": {"values": "fp8"}}]


def written(spec, dtype):
    """The share of the caches' bytes that differ from torch's, after each has stored a step's entries."""
    (buffers, ours), (_, theirs) = (gpu_check._trial(spec, dtype, CPU) for _ in range(2))
    step = gpu_step.GpuStep(buffers)
    scratch, before = step.load(ours), _bytes(ours)
    for part in (*ours, *theirs):
        part.begin(torch.tensor([gpu_check.TOKENS]))
    for attender in (step, *theirs):
        attender.attend(0)
    del scratch
    return float((_bytes(ours) != _bytes(theirs)).sum() / (_bytes(theirs) != before).sum())


def _bytes(parts):
    stores = [store for part in parts[1:] for store in part.cache.stores]
    return torch.cat(
        [one.flatten().view(torch.uint8) for store in stores for one in store.tensors.values() if one.numel()]
    )


def main(folder):
    gpu_check.TOKENS, gpu_step.MOST_PIECES = 140, 2  # a program takes a tenth of a second here
    found = {name: gpu_check.largest_error(*shape, CPU) for name, shape in SHAPES.items()}
    gpu_check.TOKENS = 9
    with torch.inference_mode():
        found["bytes"] = written(LayerSpec(2, 1, 64, 64), torch.float32)
    tiny.save("llama-wide", folder, num_hidden_layers=1)
    model, gpu_step.MOST_PIECES = kvdemo.load_model(folder, "cpu"), 1
    request = {"context_ids": ids(40), "question_ids": ids(2, 1), "forced_ids": ids(3, 2), "lanes": LANES}
    in_torch, gpu_check.DEVICES = kvdemo.run(request, model), ("cpu",)
    found["runs"] = [report.to_dict() for report in (kvdemo.run(request, model), in_torch)]
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
