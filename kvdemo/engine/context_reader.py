"""Passes of many tokens over an unpruned cache: the prefill, and the second looks that some parts take."""

from collections.abc import Callable

import torch
from torch import Tensor

from kvdemo.attention import sdpa
from kvdemo.attention.eager import differentiable_rows
from kvdemo.attention.layer import Layer
from kvdemo.cache.shared_prefix import Prefix
from kvdemo.cache.state import State
from kvdemo.engine.controls import Controls
from kvdemo.engine.probe_runner import ProbeFrame, read_probes
from kvdemo.errors import RequestError
from kvdemo.models.decoder import Batch, Positioning
from kvdemo.models.model import Model
from kvdemo.models.prompt import Prompt
from kvdemo.parts import KV, Probed, Replay
from kvdemo.parts.probes import before_questions, make_probes
from kvdemo.parts.reader import GRADIENT_CHUNK, REPLAY_CHUNK
from kvdemo.parts.recipes import UNKNOWN_ROTATION
from kvdemo.schema.events import Progress
from kvdemo.steps import Steps

FIRST_INSTRUCTION = "\n\nRepeat the previous context exactly."
LATER_INSTRUCTION = "\n\nRepeat the part of the previous context exactly, starting with"
CUE = 8  # tokens of the previous chunk that follow the later instruction

Visit = Callable[[Layer], Steps[None]]


class ContextReader:
    def __init__(
        self, model: Model, prompt: Prompt, seed: int, prefixes: list[Prefix], controls: Controls, needs: set[str]
    ) -> None:
        self.spec, self.n, self.protected = model.spec_for(prompt.picture), len(prompt.context), prompt.protected
        places = (model.spec.places[layer] for layer in range(len(model.spec.layers)))
        self.layers = [KV(prefixes[group].keys[index], prefixes[group].values[index]) for group, index in places]
        self._model, self._prompt, self._seed = model, prompt, seed
        self._controls, self._needs = controls, needs
        self.state: State = {}  # after the context
        self._replays: dict[bool, list[Replay]] = {}  # by whether they have gradients
        self._probed: list[Probed] | None = None
        if (picture := prompt.picture) and model.vision:
            self._embeddings, self._position_ids = model.vision.embed(prompt.context, picture, model.decoder)
        else:
            self._embeddings, self._position_ids = self._embed(prompt.context), None
        self.positioning = Positioning.of(model.decoder, prompt.length, self._position_ids)

    def prefill(self, visit: Visit) -> Steps[None]:
        """Fill `layers`, and show each layer to `visit` as it passes."""

        def store(layer: Layer) -> Steps[None]:
            stored, first = self.layers[layer.index], layer.spec.first_visible(self.n)
            stored.keys.copy_(layer.keys[:, first:])
            stored.values.copy_(layer.values[:, first:])
            if "output_projection" in self._needs:
                layer.declared["output_projection"] = self.output_projection(layer.index)
            yield from visit(layer)

        self.state = yield from self._feed(self._embeddings, None, store, "Prefill")

    def output_projection(self, layer: int) -> Tensor:
        spec = self.spec.layers[layer]
        return self._model.decoder.output_projection(layer).unflatten(0, (spec.kv_heads, spec.group, -1))

    def replays(self) -> Steps[list[Replay]]:
        return (yield from self._replay_all(gradients=False))

    def gradient_replays(self) -> Steps[list[Replay]]:
        return (yield from self._replay_all(gradients=True))

    def _replay_all(self, gradients: bool) -> Steps[list[Replay]]:
        if gradients not in self._replays:
            n, prompt, later = self.n, self._prompt, self._instruction(LATER_INSTRUCTION)
            size, read = (GRADIENT_CHUNK, self._replay_backward) if gradients else (REPLAY_CHUNK, self._replay)
            replays = list[Replay]()
            if self.spec.learned_positions:
                size = min(size, max(1, self._model.max_positions - n - len(later) - CUE - len(prompt.closing)))
            starts = range(min(prompt.opening, n - 1), n, size)
            for number, start in enumerate(starts, 1):
                parts = [self._embed(self._instruction(FIRST_INSTRUCTION))]
                if replays:
                    parts = [self._embed(later), self._embeddings[max(0, start - CUE) : start]]
                parts += [self._embed(prompt.closing), self._embeddings[start : start + size]]
                stage = "Replaying the context" + f", part {number} of {len(starts)}" * (len(starts) > 1)
                replays.append(Replay(start, min(start + size, n), [], [], [], []))
                yield from read(torch.cat(parts), replays[-1], stage)
            self._replays[gradients] = replays
        return self._replays[gradients]

    def probes(self) -> Steps[list[Probed]]:
        if self._probed is None:
            frame = ProbeFrame.of(self._model, self._prompt, self._seed)
            first = min(self.protected, self.n - 1)
            probes = make_probes(first, self.n, self._seed, before_questions(0), frame.opening)
            behind = self.n, self.layers, self.state, self.positioning
            self._probed = yield from read_probes(self._model.decoder, frame, probes, self._embeddings, 0, *behind)
        return self._probed

    def reread(self, cache: list[KV]) -> Steps[list[KV]]:
        fresh = []

        def keep(layer: Layer) -> Steps[None]:
            first = layer.n - layer.spec.visible(self.n)
            keys = layer.keys[:, first:]
            if rope := self.positioning.rope:
                back = torch.full((keys.shape[1],), -self.n, device=keys.device)
                keys = rope.rotate(layer.index, keys, back, gain_power=0)
            fresh.append(KV(keys.clone(), layer.values[:, first:].clone()))
            yield

        yield from self._feed(self._embeddings, cache, keep, "Replaying the context")
        return fresh

    def read_through(self, alter: Callable[[Layer], KV], stage: str) -> Steps[tuple[list[KV], State]]:
        fresh = []

        def keep(layer: Layer) -> Steps[None]:
            first = layer.spec.first_visible(self.n)
            fresh.append(KV(layer.keys[:, first:].clone(), layer.values[:, first:].clone()))
            altered = alter(layer)
            layer.keys, layer.values = altered.keys, altered.values
            yield

        state = yield from self._feed(self._embeddings, None, keep, stage)
        return fresh, state

    def branches(self, sequences: list[list[int]], behind: list[KV], last: int) -> Steps[Tensor]:
        """Logits [sequence, last, vocabulary] of the `last` tokens of sequences that each follow `behind` alone."""
        lengths = list(map(len, sequences))

        def attend(index: int, projected: Tensor) -> Steps[Tensor]:
            results = []
            for part in projected.split(lengths):
                results.append((yield from self._layer(index, part, behind).rows()))
            yield
            return torch.cat(results)

        x = self._embed([token for sequence in sequences for token in sequence])
        wanted = (torch.tensor(lengths).cumsum(0)[:, None] + torch.arange(-last, 0)).flatten().to(x.device)
        logits = yield from self._model.decoder.forward(self._batch(x, lengths, self.n), attend, wanted)
        return logits.unflatten(0, (-1, last))

    def _embed(self, ids: list[int]) -> Tensor:
        return self._model.decoder.tokens(torch.tensor(ids, dtype=torch.long, device=self._model.decoder.device))

    def _instruction(self, text: str) -> list[int]:
        tokenizer = self._model.tokenizer
        return tokenizer.encode(text) if tokenizer.reads_text else []

    def _replay(self, x: Tensor, replay: Replay, stage: str) -> Steps[None]:
        def keep(layer: Layer) -> Steps[None]:
            _note(replay, layer)
            wanted, last = "over_context" in self._needs, layer.index + 1 == len(self.layers)
            # Unlike SDPA, tiled attention is as quick in two parts as in one. The last layer's output is never read.
            if wanted or not (last or sdpa.serves(layer.spec, x.device, x.dtype)):
                earlier, current = yield from layer.in_two_parts("peak" if wanted else None)
                replay.own_normalisers[layer.index] = current
                if wanted:
                    replay.over_context.append(earlier)

        yield from self._feed(x, self.layers, keep, stage)

    def _replay_backward(self, x: Tensor, replay: Replay, stage: str) -> Steps[None]:
        def attend(index: int, projected: Tensor) -> Tensor:
            layer = self._layer(index, projected, self.layers)
            if index == len(replay.queries):
                _note(replay, layer)
            return differentiable_rows(layer)

        def with_progress(steps: Steps[list[Tensor]]) -> Steps[None]:
            replay.gradients.extend((yield from steps))

        steps = with_progress(self._model.decoder.gradients(self._batch(x, [len(x)], self.n), attend))
        for number, _ in enumerate(steps, 1):  # it pauses at each layer, on the way there and on the way back
            yield Progress(f"{stage}, with gradients", min(1.0, number / (2 * len(self.layers))))

    def _feed(self, x: Tensor, behind: list[KV] | None, visit: Visit, stage: str) -> Steps[State]:
        """Show each layer of the tokens `x` to `visit`, after the context's cache `behind` if one is given."""
        count, inputs = len(self.layers), list[Tensor]()

        def attend(index: int, projected: Tensor) -> Steps[Tensor]:
            layer = self._layer(index, projected, behind)
            if inputs:
                layer.declared["hidden_states"] = inputs.pop()
            yield from visit(layer)
            unread = index + 1 == count and not self.spec.state_shapes
            result = projected if unread else (yield from layer.rows())
            yield Progress(stage, (index + 1) / count)
            return result

        batch = self._batch(x, [len(x)], self.n if behind else 0)
        batch.on_hidden_states = inputs.append if "hidden_states" in self._needs else None
        yield from self._model.decoder.forward(batch, attend, None)
        return batch.states[0]

    def _batch(self, x: Tensor, lengths: list[int], start: int) -> Batch:
        positions = torch.cat([torch.arange(start, start + length, device=x.device) for length in lengths])
        state, position_ids = (self.state, None) if start else ({}, self._position_ids)
        return Batch(x, positions, [self.positioning], [state], position_ids=position_ids)

    def _layer(self, index: int, projected: Tensor, behind: list[KV] | None) -> Layer:
        earlier = (behind[index].keys, behind[index].values) if behind else None
        layer = Layer.from_projected(self.spec.layers[index], index, projected, earlier)
        layer.rotate = lambda vectors, at: self._rotate(index, vectors, at, gain_power=1)
        layer.unrotate = lambda vectors, at: self._rotate(index, vectors, -at, gain_power=-1)
        layer.seed, layer.check_stop = self._seed, self._controls.check
        return layer

    def _rotate(self, layer: int, vectors: Tensor, positions: Tensor, gain_power: int) -> Tensor:
        if not self.spec.rotation_known:  # only a plug-in gets this far
            raise RequestError(f"A plug-in's strategy cannot run here. {UNKNOWN_ROTATION}")
        rope = self.positioning.rope
        return rope.rotate(layer, vectors, positions, gain_power) if rope else vectors


def _note(replay: Replay, layer: Layer) -> None:
    replay.queries.append(layer.queries.detach().contiguous())
    replay.keys.append(layer.keys.detach()[:, -layer.queries.shape[2] :].clone())
    if "hidden_states" in layer.declared:
        replay.hidden_states.append(layer.hidden_states)
