"""What the parts of the benchmark share: their settings, their clock and their rows."""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, Literal

from kvdemo.engine.timer import wait_for
from kvdemo.models.model import Model
from kvdemo.schema.rows import Row


@dataclass(frozen=True)
class Bench:
    model: Model
    hf_model: Any  # the same weights in transformers' own class
    contexts: Sequence[int]  # ascending
    repeats: int
    steps: int | None  # replaces the usual numbers of new tokens
    note: Callable[[str], None]  # hears of progress
    load: Callable[[str], Model]  # the model again, in another dtype
    llama_cpp: Sequence[str] | None = None  # its llama-batched-bench, and the weights for it

    @property
    def middle(self) -> int:
        return self.contexts[len(self.contexts) // 2]

    def goal(self, on_cpu: float, on_gpu: float) -> float:
        return on_gpu if self.model.decoder.device.type == "cuda" else on_cpu

    def ids(self, count: int, seed: int = 0) -> list[int]:
        return random.Random(seed).choices(range(100, min(self.model.vocabulary, 30_000)), k=count)

    def seconds(self, work: Callable[[], object]) -> float:
        began = time.perf_counter()
        work()
        wait_for(self.model.decoder.device)
        return time.perf_counter() - began


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": median(values), "low": min(values), "high": max(values)}


def target(name: str, values: Sequence[float], sign: Literal["≤", "≥"], goal: float, each: bool = False) -> list[Row]:
    """A row, unless nothing could be measured. The median must meet the goal, or with `each`, every value."""
    if not values:
        return []
    judged = values if each else [median(values)]
    met = max(judged) <= goal if sign == "≤" else min(judged) >= goal
    return [{"name": name, "goal": f"{sign} {goal}", "met": met, **spread(values)}]
