"""One forward pass for many caches, from buffers that never move.

The pass has fixed shapes, reads only its own tensors and never waits for the device, so on a GPU it
is captured once and replayed. Slots, masks and eviction are updated in place between passes.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from kvdemo.cache import fused
from kvdemo.kernels.tasks import Tasks
from kvdemo.models.decoder import Decoder
from kvdemo.models.rope import Rope


class Cache(Protocol):
    rows: int

    def bind(self, projected: Tensor, out: Tensor) -> None: ...
    def describe(self, tasks: Tasks) -> bool: ...
    def begin(self, positions: Tensor, first: int) -> None: ...
    def attend(self, layer: int) -> None: ...


@dataclass
class Feed:
    """One request's share of a pass. All its rows are at the same position."""

    caches: list[Cache]
    tokens: list[list[int]]  # [row][length]
    first: int
    rope: Rope | None


Replay = Callable[[], Tensor]


def capture_cuda(function: Callable[[], Tensor]) -> Replay:
    """Record `function` without running it."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        result = function()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def capturer(device: torch.device) -> Callable[[Callable[[], Tensor]], Replay] | None:
    """How to capture a step on this device, if it can be."""
    return capture_cuda if device.type == "cuda" and os.environ.get("KVDEMO_GRAPHS") != "0" else None


class Forward:
    def __init__(self, decoder: Decoder, feeds: list[Feed], logits: bool = True) -> None:
        self._decoder, self._wants_logits = decoder, logits
        geometry, device, dtype = decoder.geometry, decoder.device, decoder.dtype
        self.caches = [cache for feed in feeds for cache in feed.caches]
        self._rows = [cache.rows for cache in self.caches]
        rows, length = sum(self._rows), len(feeds[0].tokens[0])
        self._inputs = torch.zeros((2, rows, length), dtype=torch.long, device=device)  # tokens and positions
        rope = feeds[0].rope
        self._kinds = rope.kinds if rope else ()
        self._tables = rope.tables(self._inputs[1].flatten(), dtype) if rope else None
        heads = geometry.query_heads + 2 * geometry.kv_heads
        projected = torch.zeros((geometry.layers, rows, heads, length, geometry.head_dim), dtype=dtype, device=device)
        self._out = torch.zeros((rows, geometry.query_heads, length, geometry.head_dim), dtype=dtype, device=device)
        self._projected = (projected[:, :, :, 0] if length == 1 else projected.transpose(2, 3)).unbind()
        self._flat_out = self._out.view(rows, -1) if length == 1 else None
        self._capture = capturer(device) if length == 1 else None
        fusing = length == 1 and not self._capture and fused.serves(geometry, device, dtype)
        self._attenders: list[Cache | fused.FusedAttention] = []
        parts = []
        for cache, own, out in zip(
            self.caches, projected.split(self._rows, 1), self._out.split(self._rows), strict=True
        ):
            cache.bind(own, out)
            if fusing and cache.describe(tasks := fused.new_tasks(geometry, own, out)):
                parts.append(tasks)
            else:
                self._attenders.append(cache)
        if parts:
            self._attenders.append(fused.FusedAttention(parts))
        self._replay: Replay | None = None
        self._calls = 0
        self.mode = "eager"

    def fits(self, feeds: list[Feed]) -> bool:
        """Whether these feeds have the caches and rows that the pass was built for."""
        caches = [cache for feed in feeds for cache in feed.caches]
        return caches == self.caches and [cache.rows for cache in caches] == self._rows

    def __call__(self, feeds: list[Feed]) -> Tensor:
        """Logits [row, vocabulary] of each row's last token."""
        length = self._inputs.shape[2]
        tokens = [row for feed in feeds for row in feed.tokens]
        positions = [list(range(feed.first, feed.first + length)) for feed in feeds for _ in feed.tokens]
        self._inputs.copy_(torch.tensor([tokens, positions]), non_blocking=True)
        row = 0
        for feed in feeds:
            own = self._inputs[1, row : row + len(feed.tokens)]
            if feed.rope and self._tables is not None:
                tables = feed.rope.tables(own.flatten(), self._tables.dtype)
                self._tables[:, :, row * length : (row + len(own)) * length] = tables
            for cache in feed.caches:
                cache.begin(own[0], feed.first)
            row += len(own)
        self._calls += 1
        if self._capture and self._calls == 2:  # the first call warmed the kernels up
            try:
                self._replay, self.mode = self._capture(self._compute), "cuda graph"
            except RuntimeError as error:
                self.mode = f"eager, because graph capture failed: {str(error).splitlines()[0]}"
        return self._replay() if self._replay else self._compute()

    def _compute(self) -> Tensor:
        decoder = self._decoder
        tokens, positions = self._inputs.flatten(1)
        x = decoder.tokens(tokens)
        for hidden in decoder.layers(x, positions, self._tables, self._kinds, self._attend, self._wants_logits):
            x = hidden
        return decoder.logits(x.view(*self._inputs.shape[1:], -1)[:, -1]) if self._wants_logits else x

    def _attend(self, layer: int, projected: Tensor) -> Tensor:
        target = self._projected[layer]
        target.copy_(projected if self._flat_out is not None else projected.view(target.shape))
        for attender in self._attenders:
            attender.attend(layer)
        return self._flat_out if self._flat_out is not None else self._out.transpose(1, 2).reshape(len(projected), -1)
