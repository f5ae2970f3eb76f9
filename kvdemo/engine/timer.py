"""The report's `timing`."""

import statistics
import time
from typing import Any

import torch

from kvdemo.models.model import Model


def wait_for(device: torch.device) -> None:
    """Until it has done all the work that it was given."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


class Timing:
    def __init__(self, model: Model, prefill_reused: bool) -> None:
        self._model, self._decoder = model, model.decoder
        self._fields: dict[str, Any] = {"prefill_reused": prefill_reused, "mode": "eager", "shared_with": 0}
        self._fields["kernel"] = self._decoder.kernel
        self._steps: list[float] = []

    def start(self) -> None:
        self._began = time.perf_counter()

    def mark(self, name: str) -> None:
        """Note the seconds since the start."""
        wait_for(self._decoder.device)
        self._fields[name] = time.perf_counter() - self._began

    def add_step(self, seconds: float, mode: str, kernel: str | None, others: int) -> None:
        """A decoding step: how it ran, what attended if the decoder's kernel did not, and how many other
        requests shared it.
        """
        self._steps.append(seconds)
        if mode != "eager":
            self._fields["mode"] = mode
        self._fields["kernel"] = kernel or self._fields["kernel"]
        self._fields["shared_with"] = max(others, self._fields["shared_with"])

    def summary(self) -> dict[str, Any]:
        self.mark("total_s")
        return self._fields | {
            "decode_s": sum(self._steps),
            "step_ms": 1000 * statistics.median(self._steps) if self._steps else None,
            "device": self._decoder.device.type,
            "dtype": self._model.precision,
            "precision_drift": self._model.precision_drift,
        }
