"""How soon the commands that need no model answer."""

import subprocess
import sys
from collections.abc import Iterator

from kvdemo.bench.targets import Bench, target
from kvdemo.schema.rows import Row

# Each with the most that it may take. The strategies' own code needs torch.
COMMANDS = ((["--help"], 0.3), (["strategies"], 1.5), (["size", "--model", "Llama 3.1 8B", "--strategy", "q4_0"], 1.5))


def measure(bench: Bench) -> Iterator[Row]:
    def seconds(*arguments: str) -> float:
        return bench.seconds(lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True))

    for command, most in COMMANDS:
        ratios = [seconds("-m", "kvdemo", *command) / seconds("-c", "import torch") for _ in range(bench.repeats)]
        yield from target(f"kvdemo {command[0]} / import torch", ratios, "≤", most)
