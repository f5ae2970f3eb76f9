"""The peak memory of a whole process that loads a model and answers the lighthouse text with the default lanes."""

import subprocess
import sys
from pathlib import Path

MODELS = [
    "openai-community/gpt2",
    *(f"HuggingFaceTB/{name}-Instruct" for name in ("SmolLM2-135M", "SmolVLM-256M", "SmolLM2-360M", "SmolLM2-1.7B")),
]
PRECISIONS = ("float32", "bfloat16", "int8")
TEXT = Path(__file__).parents[1] / "examples/lighthouse.txt"
PROGRAM = """
import pathlib, sys, kvdemo
from kvdemo.bench.peak_memory import process_peak
request = kvdemo.Request(context=pathlib.Path(sys.argv[3]), question="Who calls?", max_new_tokens=4)
kvdemo.run(request, kvdemo.load_model(sys.argv[1], "cpu", sys.argv[2]))
print(process_peak())
"""


def peak(model: str, precision: str) -> int:
    command = [sys.executable, "-c", PROGRAM, model, precision, str(TEXT)]
    return int(subprocess.run(command, check=True, capture_output=True).stdout)


if __name__ == "__main__":
    for model in MODELS:
        cells = [f"{peak(model, precision) / 1e9:.1f}" for precision in PRECISIONS]
        print(f"| {model.rpartition('/')[2].removesuffix('-Instruct')} | {' | '.join(cells)} |", flush=True)
