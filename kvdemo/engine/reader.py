"""Passes of many tokens over an unpruned cache: the prefill, and the second looks that some strategies take."""

from collections import deque
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from kvdemo.engine.controls import Controls
from kvdemo.engine.prompt import Job
from kvdemo.geometry import Visibility
from kvdemo.models.decoder import Attend
from kvdemo.models.model import Model
from kvdemo.models.rope import Rope
from kvdemo.strategies import Layer
from kvdemo.strategies.base import KV, Replay

REPLAY_CHUNK = 2048
FIRST_INSTRUCTION = "\n\nRepeat the previous context exactly."
LATER_INSTRUCTION = "\n\nRepeat the part of the previous context exactly, starting with"
CUE = 8  # tokens of the previous chunk that follow the later instruction


class ContextReader:
    def __init__(self, model: Model, job: Job, layers: list[KV], rope: Rope | None, controls: Controls) -> None:
        self.geometry, self.layers = model.geometry, layers
        self._model, self._job, self._rope, self._controls = model, job, rope, controls
        self._visibility = Visibility(model.geometry, model.decoder.device)
        self._replays: list[Replay] | None = None
        self.embeddings = self.embed(job.prompt.context)
        if (picture := job.prompt.picture) and model.vision:
            self.embeddings[picture.positions] = model.vision.embed(picture, model.decoder)

    def embed(self, ids: list[int]) -> Tensor:
        return self._model.decoder.tokens(torch.tensor(ids, dtype=torch.long, device=self._model.decoder.device))

    def feed(self, x: Tensor, behind: list[KV] | None, visit: Callable[[Layer], None]) -> Iterator[Tensor]:
        """Show each layer of embeddings [T, hidden] to `visit`, after the cache `behind`. Yields after each."""

        def attend(index: int, projected: Tensor) -> Tensor:
            layer = self._layer(index, projected, behind)
            visit(layer)
            return projected if index + 1 == self.geometry.layers else _rows(layer)  # nothing reads the last

        return self._layers(x, [len(x)], behind, attend, last=False)

    def branches(self, sequences: list[list[int]], behind: list[KV]) -> tuple[Tensor, ...]:
        """The last layer's output for several sequences, each following `behind` on its own."""
        lengths = list(map(len, sequences))

        def attend(index: int, projected: Tensor) -> Tensor:
            return torch.cat([_rows(self._layer(index, part, behind)) for part in projected.split(lengths)])

        x = self.embed([token for sequence in sequences for token in sequence])
        return deque(self._layers(x, lengths, behind, attend, last=True), maxlen=1)[0].split(lengths)

    def _layers(
        self, x: Tensor, lengths: list[int], behind: list[KV] | None, attend: Attend, last: bool
    ) -> Iterator[Tensor]:
        start, rope = behind[0].keys.shape[1] if behind else 0, self._rope
        positions = torch.cat([torch.arange(start, start + length, device=x.device) for length in lengths])
        tables = rope.tables(positions, x.dtype) if rope else None
        return self._model.decoder.layers(x, positions, tables, rope.kinds if rope else (), attend, last)

    def _layer(self, index: int, projected: Tensor, behind: list[KV] | None) -> Layer:
        self._controls.check()
        geometry, rope = self.geometry, self._rope
        queries, keys, values = projected.transpose(0, 1).split([geometry.query_heads, *[geometry.kv_heads] * 2])
        if behind:
            keys, values = torch.cat([behind[index].keys, keys], 1), torch.cat([behind[index].values, values], 1)
        return Layer(
            geometry,
            self._visibility,
            index,
            queries.unflatten(0, (geometry.kv_heads, -1)),
            keys.contiguous(),
            values.contiguous(),
            rotate=lambda vectors, at: rope.rotate(index, vectors, at) if rope else vectors,
            unrotate=lambda vectors, at: rope.rotate(index, vectors, -at, gain_power=-1) if rope else vectors,
            seed=self._job.request.seed,
        )

    def reread(self, cache: list[KV]) -> list[KV]:
        n, fresh = len(self.embeddings), []

        def visit(layer: Layer) -> None:
            keys = layer.keys[:, n:]
            if self._rope:
                keys = self._rope.rotate(layer.index, keys, torch.full((n,), -n, device=keys.device), gain_power=0)
            fresh.append(KV(keys, layer.values[:, n:].clone()))

        for _ in self.feed(self.embeddings, cache, visit):
            pass
        return fresh

    def replays(self) -> list[Replay]:
        if self._replays is None:
            n, prompt = len(self.embeddings), self._job.prompt
            later = self._instruction(LATER_INSTRUCTION)
            size = REPLAY_CHUNK
            if self._model.decoder.learned_positions is not None:  # its table of positions ends
                size = min(size, max(1, self._model.max_positions - n - len(later) - CUE - len(prompt.closing)))
            self._replays = []
            for start in range(min(prompt.opening, n - 1), n, size):
                parts = [self.embed(self._instruction(FIRST_INSTRUCTION))]
                if self._replays:
                    parts = [self.embed(later), self.embeddings[max(0, start - CUE) : start]]
                parts += [self.embed(prompt.closing), self.embeddings[start : start + size]]
                self._replays.append(self._replay(torch.cat(parts), start, min(start + size, n)))
        return self._replays

    def _instruction(self, text: str) -> list[int]:
        tokenizer = self._model.tokenizer
        return tokenizer.encode(text) if tokenizer.reads_text else []

    def _replay(self, x: Tensor, start: int, stop: int) -> Replay:
        replay = Replay(start, stop, [], [])

        def visit(layer: Layer) -> None:
            replay.queries.append(layer.queries.contiguous())
            replay.keys.append(layer.keys[:, -len(x) :].clone())

        for _ in self.feed(x, self.layers, visit):
            pass
        return replay


def _rows(layer: Layer) -> Tensor:
    """The attention's result as [T, query heads × d]."""
    return layer.output().permute(2, 0, 1, 3).flatten(1)
