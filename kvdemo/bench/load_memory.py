"""The peak memory of a whole process that loads the model, in float32 and in int8."""

import subprocess
import sys

from kvdemo import kernels
from kvdemo.bench.baseline import RANDOM_SHAPES
from kvdemo.bench.targets import Bench, target
from kvdemo.schema.request import INT8
from kvdemo.schema.rows import Row

PROGRAM = """
import sys, kvdemo
from kvdemo.bench.peak_memory import process_peak
kvdemo.load_model(sys.argv[1], "cpu", sys.argv[2])
print(process_peak())
"""


def measure(bench: Bench) -> list[Row]:
    model = bench.model
    if sys.platform != "linux" or model.name in RANDOM_SHAPES or model.backend != "native" or not kernels.load():
        return []

    def peak(dtype: str) -> int:
        loaded = subprocess.run([sys.executable, "-c", PROGRAM, model.name, dtype], check=True, capture_output=True)
        bench.note(f"Loading in {dtype}: a peak of {int(loaded.stdout) / 1e6:,.0f} MB")
        return int(loaded.stdout)

    ratios = [peak(INT8) / peak("float32") for _ in range(bench.repeats)]
    return target("A process's peak memory, loading in int8 / in float32", ratios, "≤", 1.0, each=True)
