"""A pass's fixed tensors, and on a GPU the CUDA graph that replays its work on them.

A step in which the Triton kernel attends for every cache depends only on its number of rows. Such a step is kept with
its decoder, so that a change of ratio, a longer answer or another question captures nothing new.
"""

import functools
import os
import weakref
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from kvdemo.attention.buffers import Buffers
from kvdemo.attention.gpu_step import GpuStep
from kvdemo.models.decoder import Decoder
from kvdemo.models.rope import Rope
from kvdemo.steps import Steps, finish

Replay = Callable[[], Tensor]
Capture = Callable[[Replay], Replay]

BUCKET = 16  # rows are padded to a power of two up to this, and beyond it to a multiple

_idle: weakref.WeakKeyDictionary[Decoder, defaultdict[int, list["Workspace"]]] = weakref.WeakKeyDictionary()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Torch's own belongs to whichever device captured first."""
    return torch.cuda.Stream(device)


def capture_cuda(device: torch.device, function: Replay) -> Replay:
    """Record `function` without running it."""
    with torch.cuda.device(device):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        try:
            with torch.cuda.graph(graph, stream=_capture_stream(device), capture_error_mode="thread_local"):
                result = function()
        finally:
            torch.cuda.set_stream(stream)  # after a failure, torch leaves the capture's own stream current

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def capturer(device: torch.device) -> Capture | None:
    """How to capture a step on this device, if it can be."""
    wanted = device.type == "cuda" and os.environ.get("KVDEMO_GRAPHS") != "0"
    return functools.partial(capture_cuda, device) if wanted else None


def captures(decoder: Decoder) -> Capture | None:
    return capturer(decoder.device) if decoder.reads_tables else None


class Workspace:
    def __init__(self, decoder: Decoder, rows: int, length: int, rope: Rope | None) -> None:
        dtype, device = decoder.dtype, decoder.device
        self.rows, self.capture = rows, captures(decoder) if length == 1 else None
        self.inputs = torch.zeros((2, rows, length), dtype=torch.long, device=device)  # tokens and positions
        self.tables = rope.tables(self.inputs[1].flatten(), dtype) if rope and decoder.reads_tables else None
        self.buffers = [Buffers.new(group, rows, length, dtype, device) for group in decoder.spec.groups]
        self.mode = "eager"
        self._replay: Replay | None = None
        self._calls = 0

    @classmethod
    def kept(cls, decoder: Decoder, rows: int, rope: Rope | None, user: object) -> "Workspace":
        """For steps of at least so many rows. Nobody else gets it for as long as `user` lives."""
        rows = 1 << (rows - 1).bit_length() if rows < BUCKET else -(-rows // BUCKET) * BUCKET
        idle = _idle.setdefault(decoder, defaultdict(list))[rows]
        try:
            workspace = idle.pop()
        except IndexError:  # asking first would race with other threads
            workspace = cls(decoder, rows, 1, rope)
        weakref.finalize(user, idle.append, workspace)
        return workspace

    @functools.cached_property
    def gpu_steps(self) -> list[GpuStep]:
        """For each group of layers."""
        return list(map(GpuStep, self.buffers))

    def run(self, compute: Callable[[], Steps[Tensor]]) -> Steps[Tensor]:
        """`compute` must do the same work on the same tensors each time."""
        self._calls += 1
        if self.capture and self._calls == 2:  # the first call warmed the kernels up
            try:
                self._replay, self.mode = self.capture(lambda: finish(compute())), "cuda graph"
            except RuntimeError as error:
                self.mode = f"eager, because graph capture failed: {str(error).splitlines()[0]}"
        return self._replay() if self._replay else (yield from compute())
