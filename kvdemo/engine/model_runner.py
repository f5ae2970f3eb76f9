"""One forward pass for many caches, from buffers that never move.

The pass has fixed shapes, reads only its own tensors and never waits for the device, so on a GPU it
is captured once and replayed. Slots, masks and eviction are updated in place between passes.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvdemo.attention import fused, gpu_check
from kvdemo.attention.buffers import Buffers
from kvdemo.attention.cached import Attention, bind
from kvdemo.attention.gpu_step import GpuStep
from kvdemo.cache.compressed import CompressedCache
from kvdemo.cache.shared_prefix import SharedPrefixCache
from kvdemo.engine.graphs import Workspace, captures
from kvdemo.models.decoder import Batch, Decoder, Positioning
from kvdemo.steps import Steps

LONGEST_PASS = 128  # tokens of a question

Cache = CompressedCache | SharedPrefixCache
Attender = Attention | fused.FusedAttention | GpuStep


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
    source: "Forward"  # the tensors above are its buffers, which must not go to another pass yet


def _shape_of(feeds: list[Feed]) -> list[tuple[object, ...]]:
    return [(cache, cache.rows, *cache.groups) for feed in feeds for cache in feed.caches]


class Forward:
    def __init__(self, decoder: Decoder, feeds: list[Feed], logits: int = 1) -> None:
        """`logits` are wanted of that many of each row's last tokens."""
        self._decoder, self._logits, self._shape = decoder, logits, _shape_of(feeds)
        caches = [cache for feed in feeds for cache in feed.caches]
        recording = [(record or feed.traced, feed.traced) for feed in feeds for record in feed.recording]
        rows, length, rope = [cache.rows for cache in caches], len(feeds[0].tokens[0]), feeds[0].positioning.rope
        groups = [group for cache in caches for group in cache.groups]
        on_gpu = [group for group in groups if length == 1 and gpu_check.serves(group, decoder.dtype, decoder.device)]
        if len(on_gpu) == len(groups) and logits == 1 and captures(decoder):
            self._workspace = workspace = Workspace.kept(decoder, sum(rows), rope, self)
        else:
            self._workspace = workspace = Workspace(decoder, sum(rows), length, rope)
        self.kernel = "triton" if on_gpu else None
        self._padding, self._scratch = workspace.rows - sum(rows), list[Tensor]()
        self._bound: dict[Cache, list[Attention]] = {cache: [] for cache in caches}
        self._layers: dict[int, _LayerWork] = {}
        for number, buffers in enumerate(workspace.buffers):
            for cache, share, record in zip(caches, buffers.split([*rows, self._padding]), recording, strict=False):
                self._bound[cache].append(bind(cache.groups[number], share, *record))
            parts = [bound[number] for bound in self._bound.values()]
            attenders = self._attenders(number, parts, [part for part in parts if part.cache in on_gpu])
            for index, layer in enumerate(buffers.layers.layers):
                self._layers[layer] = _LayerWork(index, buffers, attenders)
        views = {cache: [part.buffers.views() for part in bound] for cache, bound in self._bound.items()}
        self._entries = {cache: [(keys[:, 0], values[:, 0]) for _, keys, values in views[cache]] for cache in caches}
        self._queries = {cache: [queries[:, 0] for queries, _, _ in views[cache]] for cache in caches}

    def _attenders(self, group: int, parts: list[Attention], on_gpu: list[Attention]) -> list[Attender]:
        """A kernel for all the parts that it can read, and torch for each of the others."""
        kernels: list[Attender] = []
        if on_gpu:
            kernels.append(step := self._workspace.gpu_steps[group])
            self._scratch.append(step.load(on_gpu))
        elif not self._workspace.capture and (served := list(filter(fused.serves, parts))):
            kernels.append(fused.FusedAttention(served))
        return [*(part for part in parts if part.in_torch), *kernels]

    @property
    def mode(self) -> str:
        return self._workspace.mode

    def fits(self, feeds: list[Feed]) -> bool:
        """Whether these feeds have the caches and rows that the pass was built for."""
        return _shape_of(feeds) == self._shape

    def run(self, feeds: list[Feed]) -> Steps[list[Output]]:
        """A pass of one token does not pause. The outputs are valid until the next pass."""
        self._begin(feeds)
        logits = yield from self._workspace.run(lambda: self._compute(feeds))
        sizes = [len(feed.tokens) * self._logits for feed in feeds]
        shares = logits[: sum(sizes)].split(sizes) if self._logits else [logits] * len(feeds)
        return [Output(len(feeds[0].tokens[0]), share, self._entries, self._queries, self) for share in shares]

    def _begin(self, feeds: list[Feed]) -> None:
        inputs, tables = self._workspace.inputs, self._workspace.tables
        length, row = inputs.shape[2], 0
        padding = [[0] * length] * self._padding
        tokens = [row for feed in feeds for row in feed.tokens]
        positions = [list(range(feed.first, feed.first + length)) for feed in feeds for _ in feed.tokens]
        inputs.copy_(torch.tensor([tokens + padding, positions + padding]), non_blocking=inputs.is_cuda)
        for feed in feeds:
            fed = inputs[1, row : row + len(feed.tokens)]
            if (rope := feed.positioning.rope) and tables is not None:
                tables[:, :, row * length : (row + len(fed)) * length] = rope.tables(fed.flatten(), tables.dtype)
            for attention in (attention for cache in feed.caches for attention in self._bound[cache]):
                attention.begin(fed[0])
            row += len(fed)

    def _compute(self, feeds: list[Feed]) -> Steps[Tensor]:
        tokens, positions = self._workspace.inputs.flatten(1)
        positionings = [feed.positioning for feed in feeds for _ in feed.tokens] + [
            feeds[0].positioning
        ] * self._padding
        states = [state for cache in self._bound for state in cache.states] + [{}] * self._padding
        batch = Batch(self._decoder.tokens(tokens), positions, positionings, states, self._workspace.tables)
        wanted = slice(-self._logits, None) if self._logits else None
        logits = yield from self._decoder.forward(batch, self._attend, wanted)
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

    def __init__(self, index: int, buffers: Buffers, attenders: list[Attender]) -> None:
        self.index, self.buffers, self.attenders = index, buffers, attenders  # the index is within the group
        self.projected = buffers.projected[index].flatten(0, 1)
        self.result = buffers.result() if buffers.length == 1 else None
