"""Passes of many tokens over an unpruned cache: the prefill, and the second looks that some parts take."""

from collections.abc import Callable

import torch
from torch import Tensor

from kvdemo.attention.prefill import Layer
from kvdemo.cache.shared_prefix import Prefix
from kvdemo.engine.controls import Controls
from kvdemo.engine.plan import Plan
from kvdemo.models.model import Model
from kvdemo.models.native.decoder import Attend
from kvdemo.models.native.rope import Rope
from kvdemo.schema.events import Progress
from kvdemo.steps import Steps
from kvdemo.strategies.parts import KV, Replay

REPLAY_CHUNK = 2048
FIRST_INSTRUCTION = "\n\nRepeat the previous context exactly."
LATER_INSTRUCTION = "\n\nRepeat the part of the previous context exactly, starting with"
CUE = 8  # tokens of the previous chunk that follow the later instruction

Visit = Callable[[Layer], Steps[None]]


class ContextReader:
    def __init__(self, model: Model, plan: Plan, prefixes: list[Prefix], rope: Rope | None, controls: Controls) -> None:
        self.spec, self.n = model.spec, len(plan.prompt.context)
        places = (model.spec.places[layer] for layer in range(len(model.spec.layers)))
        self.layers = [KV(prefixes[group].keys[index], prefixes[group].values[index]) for group, index in places]
        self._model, self._prompt, self._seed = model, plan.prompt, plan.decoding.seed
        self._rope, self._controls = rope, controls
        self._replays: list[Replay] | None = None
        self._embeddings = self._embed(plan.prompt.context)
        if (picture := plan.prompt.picture) and model.vision:
            self._embeddings[picture.positions] = model.vision.embed(picture, model.decoder)

    def prefill(self, visit: Visit) -> Steps[None]:
        """Fill `layers`, and show each layer to `visit` as it passes."""

        def store(layer: Layer) -> Steps[None]:
            own, first = self.layers[layer.index], layer.spec.first_visible(self.n)
            own.keys.copy_(layer.keys[:, first:])
            own.values.copy_(layer.values[:, first:])
            yield from visit(layer)

        yield from self._feed(self._embeddings, None, store, "Reading the context")

    def replays(self) -> Steps[list[Replay]]:
        if self._replays is None:
            n, prompt, later = self.n, self._prompt, self._instruction(LATER_INSTRUCTION)
            size, replays = REPLAY_CHUNK, list[Replay]()
            if self.spec.learned_positions:
                size = min(size, max(1, self._model.max_positions - n - len(later) - CUE - len(prompt.closing)))
            starts = range(min(prompt.opening, n - 1), n, size)
            for number, start in enumerate(starts, 1):
                parts = [self._embed(self._instruction(FIRST_INSTRUCTION))]
                if replays:
                    parts = [self._embed(later), self._embeddings[max(0, start - CUE) : start]]
                parts += [self._embed(prompt.closing), self._embeddings[start : start + size]]
                stage = "Reading the context again" + f", part {number} of {len(starts)}" * (len(starts) > 1)
                replays.append((yield from self._replay(torch.cat(parts), start, min(start + size, n), stage)))
            self._replays = replays
        return self._replays

    def reread(self, cache: list[KV]) -> Steps[list[KV]]:
        fresh = []

        def keep(layer: Layer) -> Steps[None]:
            first = layer.n - layer.spec.visible(self.n)
            keys = layer.keys[:, first:]
            if self._rope:
                back = torch.full((keys.shape[1],), -self.n, device=keys.device)
                keys = self._rope.rotate(layer.index, keys, back, gain_power=0)
            fresh.append(KV(keys.clone(), layer.values[:, first:].clone()))
            yield

        yield from self._feed(self._embeddings, cache, keep, "Reading the context again")
        return fresh

    def branches(self, sequences: list[list[int]], behind: list[KV]) -> Steps[tuple[Tensor, ...]]:
        """The last layer's output for several sequences, each following `behind` on its own."""
        lengths = list(map(len, sequences))

        def attend(index: int, projected: Tensor) -> Steps[Tensor]:
            results = []
            for part in projected.split(lengths):
                results.append((yield from _rows(self._layer(index, part, behind))))
            yield
            return torch.cat(results)

        x = self._embed([token for sequence in sequences for token in sequence])
        return (yield from self._forward(x, lengths, self.n, attend, last=True)).split(lengths)

    def _embed(self, ids: list[int]) -> Tensor:
        return self._model.decoder.tokens(torch.tensor(ids, dtype=torch.long, device=self._model.decoder.device))

    def _instruction(self, text: str) -> list[int]:
        tokenizer = self._model.tokenizer
        return tokenizer.encode(text) if tokenizer.reads_text else []

    def _replay(self, x: Tensor, start: int, stop: int, stage: str) -> Steps[Replay]:
        replay = Replay(start, stop, [], [])

        def keep(layer: Layer) -> Steps[None]:
            replay.queries.append(layer.queries.contiguous())
            replay.keys.append(layer.keys[:, -len(x) :].clone())
            yield

        yield from self._feed(x, self.layers, keep, stage)
        return replay

    def _feed(self, x: Tensor, behind: list[KV] | None, visit: Visit, stage: str) -> Steps[None]:
        """Show each layer of embeddings [T, hidden] to `visit`, after the context's cache `behind` if one is given."""
        count = len(self.layers)

        def attend(index: int, projected: Tensor) -> Steps[Tensor]:
            layer = self._layer(index, projected, behind)
            yield from visit(layer)
            result = projected if index + 1 == count else (yield from _rows(layer))  # nothing reads the last
            yield Progress(stage, (index + 1) / count)
            return result

        yield from self._forward(x, [len(x)], self.n if behind else 0, attend, last=False)

    def _forward(self, x: Tensor, lengths: list[int], start: int, attend: Attend, last: bool) -> Steps[Tensor]:
        rope = self._rope
        positions = torch.cat([torch.arange(start, start + length, device=x.device) for length in lengths])
        tables = rope.tables(positions, x.dtype) if rope else None
        return self._model.decoder.forward(x, positions, tables, rope.kinds if rope else (), attend, last)

    def _layer(self, index: int, projected: Tensor, behind: list[KV] | None) -> Layer:
        spec, rope = self.spec.layers[index], self._rope
        queries, keys, values = projected.split(spec.projection_widths, 1)
        keys, values = (part.unflatten(1, (spec.kv_heads, -1)).transpose(0, 1) for part in (keys, values))
        if behind:
            keys, values = torch.cat([behind[index].keys, keys], 1), torch.cat([behind[index].values, values], 1)
        return Layer(
            spec,
            index,
            queries.unflatten(1, (spec.kv_heads, spec.group, -1)).permute(1, 2, 0, 3),
            keys.contiguous(),
            values.contiguous(),
            rotate=lambda vectors, at: rope.rotate(index, vectors, at) if rope else vectors,
            unrotate=lambda vectors, at: rope.rotate(index, vectors, -at, gain_power=-1) if rope else vectors,
            seed=self._seed,
            check_stop=self._controls.check,
        )


def _rows(layer: Layer) -> Steps[Tensor]:
    """The attention's result as [T, query heads × width]."""
    return (yield from layer.output()).permute(2, 0, 1, 3).flatten(1)
