"""One forward pass for many caches, from buffers that never move.

The pass has fixed shapes, reads only its own tensors and never waits for the device, so on a GPU it
is captured once and replayed. Slots, masks and eviction are updated in place between passes.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from kvdemo.attention import fused
from kvdemo.attention.buffers import Buffers
from kvdemo.attention.cached import Attention, bind
from kvdemo.cache.compressed import CompressedCache
from kvdemo.cache.shared_prefix import SharedPrefixCache
from kvdemo.models.decoder import Batch, Decoder, Positioning
from kvdemo.steps import Steps, finish

LONGEST_PASS = 128  # tokens of a question

Cache = CompressedCache | SharedPrefixCache
Replay = Callable[[], Tensor]


@dataclass
class Feed:
    """One run's share of a pass. All its rows are at the same position."""

    caches: list[Cache]
    tokens: list[list[int]]  # [row][length]
    first: int
    positioning: Positioning
    recording: list[bool]  # for each cache, whether it should keep the pass's attention
    traced: bool = False  # whether all should also keep its peaks


@dataclass
class Output:
    """One run's share of the result."""

    length: int  # the tokens that each row read
    logits: Tensor  # [row, vocabulary], of each row's last token
    # For each cache and group of layers, its first row's new keys and values [layer, kv_head, length, head_dim].
    entries: dict[Cache, list[tuple[Tensor, Tensor]]]
    queries: dict[Cache, list[Tensor]]  # likewise, [layer, kv_head, group, length, head_dim]


def capture_cuda(function: Callable[[], Tensor]) -> Replay:
    """Record `function` without running it."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    try:
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            result = function()
    finally:
        torch.cuda.set_stream(stream)  # after a failure, torch leaves the capture's own stream current

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def capturer(device: torch.device) -> Callable[[Callable[[], Tensor]], Replay] | None:
    """How to capture a step on this device, if it can be."""
    return capture_cuda if device.type == "cuda" and os.environ.get("KVDEMO_GRAPHS") != "0" else None


def captures(decoder: Decoder) -> Callable[[Callable[[], Tensor]], Replay] | None:
    return capturer(decoder.device) if decoder.reads_tables else None


def _shape_of(feeds: list[Feed]) -> list[tuple[object, ...]]:
    return [(cache, cache.rows, *cache.groups) for feed in feeds for cache in feed.caches]


class Forward:
    def __init__(self, decoder: Decoder, feeds: list[Feed], logits: int = 1) -> None:
        """`logits` are wanted of that many of each row's last tokens."""
        self._decoder, self._logits, self._shape = decoder, logits, _shape_of(feeds)
        caches = [cache for feed in feeds for cache in feed.caches]
        recording = [(record or feed.traced, feed.traced) for feed in feeds for record in feed.recording]
        rows, length, device = [cache.rows for cache in caches], len(feeds[0].tokens[0]), decoder.device
        self._inputs = torch.zeros((2, sum(rows), length), dtype=torch.long, device=device)  # tokens and positions
        rope = feeds[0].positioning.rope if decoder.reads_tables else None
        self._tables = rope.tables(self._inputs[1].flatten(), decoder.dtype) if rope else None
        self._capture = captures(decoder) if length == 1 else None
        self._bound: dict[Cache, list[Attention]] = {cache: [] for cache in caches}
        self._layers: dict[int, _LayerWork] = {}
        for number, group in enumerate(decoder.spec.groups):
            buffers = Buffers.new(group, sum(rows), length, decoder.dtype, device)
            for cache, share, record in zip(caches, buffers.split(rows), recording, strict=True):
                self._bound[cache].append(bind(cache.groups[number], share, *record))
            attenders = self._fuse([bound[number] for bound in self._bound.values()])
            for index, layer in enumerate(group.layers):
                self._layers[layer] = _LayerWork(index, buffers, attenders)
        views = {cache: [part.buffers.views() for part in bound] for cache, bound in self._bound.items()}
        self._entries = {
            cache: [(keys[:, 0], values[:, 0]) for _, keys, values in parts] for cache, parts in views.items()
        }
        self._queries = {cache: [queries[:, 0] for queries, _, _ in parts] for cache, parts in views.items()}
        self._replay: Replay | None = None
        self._calls = 0
        self.mode = "eager"

    def _fuse(self, parts: list[Attention]) -> list[Attention | fused.FusedAttention]:
        served = [] if self._capture else list(filter(fused.serves, parts))
        rest: list[Attention | fused.FusedAttention] = [part for part in parts if part not in served]
        return [*rest, fused.FusedAttention(served)] if served else rest

    def fits(self, feeds: list[Feed]) -> bool:
        """Whether these feeds have the caches and rows that the pass was built for."""
        return _shape_of(feeds) == self._shape

    def run(self, feeds: list[Feed]) -> Steps[list[Output]]:
        """A pass of one token does not pause. The outputs are valid until the next pass."""
        self._begin(feeds)
        self._calls += 1
        if self._capture and self._calls == 2:  # the first call warmed the kernels up
            try:
                self._replay, self.mode = self._capture(lambda: finish(self._compute(feeds))), "cuda graph"
            except RuntimeError as error:
                self.mode = f"eager, because graph capture failed: {str(error).splitlines()[0]}"
        logits = self._replay() if self._replay else (yield from self._compute(feeds))
        shares = logits.split([len(f.tokens) * self._logits for f in feeds]) if self._logits else [logits] * len(feeds)
        return [Output(self._inputs.shape[2], share, self._entries, self._queries) for share in shares]

    def _begin(self, feeds: list[Feed]) -> None:
        length = self._inputs.shape[2]
        tokens = [row for feed in feeds for row in feed.tokens]
        positions = [list(range(feed.first, feed.first + length)) for feed in feeds for _ in feed.tokens]
        self._inputs.copy_(torch.tensor([tokens, positions]), non_blocking=self._inputs.is_cuda)
        row = 0
        for feed in feeds:
            fed = self._inputs[1, row : row + len(feed.tokens)]
            if (rope := feed.positioning.rope) and self._tables is not None:
                tables = rope.tables(fed.flatten(), self._tables.dtype)
                self._tables[:, :, row * length : (row + len(fed)) * length] = tables
            for attention in (attention for cache in feed.caches for attention in self._bound[cache]):
                attention.begin(fed[0])
            row += len(fed)

    def _compute(self, feeds: list[Feed]) -> Steps[Tensor]:
        tokens, positions = self._inputs.flatten(1)
        positionings = [feed.positioning for feed in feeds for _ in feed.tokens]
        states = [state for cache in self._bound for state in cache.states]
        batch = Batch(self._decoder.tokens(tokens), positions, positionings, states, self._tables)
        logits = yield from self._decoder.forward(
            batch, self._attend, slice(-self._logits, None) if self._logits else None
        )
        new_states = iter(batch.states)
        for cache in self._bound:
            cache.states = [next(new_states) for _ in cache.states]
        return logits

    def _attend(self, layer: int, projected: Tensor) -> Steps[Tensor]:
        work = self._layers[layer]
        work.projected.copy_(projected)
        for attender in work.attenders:
            attender.attend(work.index)
            if work.result is None:
                yield
        return work.buffers.result() if work.result is None else work.result


class _LayerWork:
    """What one layer's attention needs, looked up once so that a step does no slicing."""

    def __init__(self, index: int, buffers: Buffers, attenders: list[Attention | fused.FusedAttention]) -> None:
        self.index, self.buffers, self.attenders = index, buffers, attenders  # the index is within the group
        self.projected = buffers.projected[index].flatten(0, 1)
        self.result = buffers.result() if buffers.length == 1 else None
