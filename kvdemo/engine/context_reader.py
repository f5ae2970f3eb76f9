"""What parts can do with a whole context besides probing it: watch its prefill, and have the model read it again."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from kvdemo.attention import sdpa
from kvdemo.attention.eager import differentiable_rows
from kvdemo.attention.layer import Layer, TokenText
from kvdemo.cache.memory import Memory
from kvdemo.cache.state import State
from kvdemo.cache.transfer import upload
from kvdemo.engine.checkpoint import Checkpoint
from kvdemo.engine.controls import Controls
from kvdemo.engine.phrases import Phrases
from kvdemo.engine.probe_reader import ProbeReader
from kvdemo.engine.protected import Protected
from kvdemo.engine.read import Tokens, Visit, embed, forward, is_unread, read
from kvdemo.engine.stretch import Stretch
from kvdemo.errors import RequestError
from kvdemo.models.decoder import Positioning
from kvdemo.models.model import Model
from kvdemo.models.prompt import Prompt
from kvdemo.models.text_stream import pieces
from kvdemo.parts import KV, Replay
from kvdemo.parts.probes import before_questions
from kvdemo.parts.reader import GRADIENT_CHUNK, LOGITS_AT_ONCE, REPLAY_CHUNK
from kvdemo.parts.recipes import UNKNOWN_ROTATION
from kvdemo.schema.events import Progress
from kvdemo.steps import Steps

CUE = 8  # tokens of the previous chunk that tell the model where to go on


class ContextReader(ProbeReader):
    def __init__(self, model: Model, prompt: Prompt, phrases: Phrases, controls: Controls, needs: set[str]) -> None:
        decoder, position_ids = model.decoder, None
        if prompt.picture and model.vision:
            x, position_ids = model.vision.embed(prompt.context, prompt.picture, decoder)
        else:
            x = embed(decoder, prompt.context)
        self._tokens = replace(Tokens.at(x, 0), position_ids=position_ids)
        self._empty = Checkpoint(
            model.spec, Positioning.of(decoder, prompt.length, position_ids), Protected(prompt.protected)
        )
        unread = replace(self._empty, ids=prompt.context)
        super().__init__(decoder, Stretch(unread, 0, len(prompt.context)), phrases, before_questions(0))
        self.spec, self._controls, self._needs = model.spec_for(prompt.picture), controls, needs
        self._text = TokenText(prompt.context, functools.partial(pieces, model.tokenizer))
        self._replays: dict[bool, list[Replay]] = {}  # by whether they have gradients

    def embeddings(self) -> Tensor:
        return self._tokens.x

    def prefill(self, visit: Visit, memory: Memory) -> Steps[None]:
        """Fill `layers`, and show each layer to `visit` as it passes."""
        logprobs = (
            (yield from self.stopwatch.timed("logprobs", self._logprobs())) if "logprobs" in self._needs else None
        )

        def show(layer: Layer) -> Steps[None]:
            layer.text = self._text
            if logprobs is not None:
                layer.declared["logprobs"] = logprobs
            if "output_projection" in self._needs:
                layer.declared["output_projection"] = self.output_projection(layer.index)
            return visit(self._equipped(layer))

        ids, hidden = self.layers.checkpoint.ids, "hidden_states" in self._needs
        steps = read(
            self._decoder, self._empty, ids, self._tokens, show, "Prefill", hidden_states=hidden, memory=memory
        )
        self.layers = Stretch((yield from steps), 0, self.n)

    def _logprobs(self) -> Steps[Tensor]:
        """[n]. They need every layer, and a scorer is called before the last, so they take a pass of their own."""
        ids, checkpoint, device = self.layers.checkpoint.ids, self._empty, self._decoder.device
        found = [torch.zeros(1, dtype=torch.float32, device=device)]

        def note(logits: Tensor) -> None:
            following = upload(ids[len(checkpoint.ids) + 1 :][: len(logits)], device)
            found.append(-F.cross_entropy(logits, following, reduction="none"))

        for start in range(0, self.n - 1, LOGITS_AT_ONCE):
            part = ids[start : min(start + LOGITS_AT_ONCE, self.n - 1)]
            checkpoint = yield from read(self._decoder, checkpoint, part, on_logits=note)
            yield Progress("Predicting each token", (start + len(part)) / self.n)
        return torch.cat(found)

    def output_projection(self, layer: int) -> Tensor:
        spec = self.spec.layers[layer]
        return self._decoder.output_projection(layer).unflatten(0, (spec.kv_heads, spec.group, -1))

    def replays(self) -> Steps[list[Replay]]:
        return (yield from self.stopwatch.timed("replay", self._replay_all(gradients=False)))

    def gradient_replays(self) -> Steps[list[Replay]]:
        return (yield from self.stopwatch.timed("gradients", self._replay_all(gradients=True)))

    def _replay_all(self, gradients: bool) -> Steps[list[Replay]]:
        if gradients not in self._replays:
            n, phrases, x, replays = self.n, self._phrases, self._tokens.x, list[Replay]()
            size, replay = (GRADIENT_CHUNK, self._replay_backward) if gradients else (REPLAY_CHUNK, self._replay)
            if self.spec.learned_positions:
                size = min(
                    size, max(1, phrases.max_positions - n - len(phrases.repeat_from) - CUE - len(phrases.closing))
                )
            starts = range(min(phrases.opening, n - 1), n, size)
            for number, start in enumerate(starts, 1):
                parts = [embed(self._decoder, phrases.repeat)]
                if replays:
                    parts = [embed(self._decoder, phrases.repeat_from), x[max(0, start - CUE) : start]]
                parts += [embed(self._decoder, phrases.closing), x[start : start + size]]
                stage = "Replaying the context" + f", part {number} of {len(starts)}" * (len(starts) > 1)
                replays.append(Replay(start, min(start + size, n), [], [], [], []))
                yield from replay(Tokens.at(torch.cat(parts), n), replays[-1], stage)
            self._replays[gradients] = replays
        return self._replays[gradients]

    def reread(self, cache: list[KV]) -> Steps[list[KV]]:
        fresh = []

        def keep(layer: Layer) -> Steps[None]:
            first = layer.n - layer.spec.visible(self.n)
            keys = layer.keys[:, first:]
            if rope := self._empty.positioning.rope:
                back = torch.full((keys.shape[1],), -self.n, device=keys.device)
                keys = rope.rotate(layer.index, keys, back, gain_power=0)
            fresh.append(KV(keys.clone(), layer.values[:, first:].clone()))
            yield

        yield from self._read_behind(cache, Tokens.at(self._tokens.x, self.n), keep, "Replaying the context")
        return fresh

    def read_through(self, alter: Callable[[Layer], KV], stage: str) -> Steps[tuple[list[KV], State]]:
        def altered(layer: Layer) -> Steps[None]:
            entries = alter(self._equipped(layer))
            layer.keys, layer.values = entries.keys, entries.values
            yield

        ids, hidden = self.layers.checkpoint.ids, "hidden_states" in self._needs
        fresh = yield from read(self._decoder, self._empty, ids, self._tokens, altered, stage, hidden_states=hidden)
        return list(Stretch(fresh, 0, self.n)), fresh.state

    def branches(self, sequences: list[list[int]], behind: list[KV], last: int) -> Steps[Tensor]:
        """Logits [sequence, last, vocabulary] of the `last` tokens of sequences that each follow `behind` alone."""
        lengths, decoder = list(map(len, sequences)), self._decoder

        def attend(index: int, projected: Tensor, _: Tensor | None) -> Steps[Tensor]:
            results = []
            for part in projected.split(lengths):
                results.append((yield from self._layer(index, part, behind).rows()))
            return torch.cat(results)

        positions = torch.cat([torch.arange(self.n, self.n + length) for length in lengths])[None]
        tokens = Tokens(embed(decoder, [token for sequence in sequences for token in sequence]), positions)
        wanted = upload((torch.tensor(lengths).cumsum(0)[:, None] + torch.arange(-last, 0)).flatten(), decoder.device)
        logits, _ = yield from forward(decoder, self.layers.checkpoint, tokens, attend, wanted=wanted)
        return logits.unflatten(0, (-1, last))

    def _replay(self, tokens: Tokens, replay: Replay, stage: str) -> Steps[None]:
        def keep(layer: Layer) -> Steps[None]:
            _note(replay, layer)
            wanted, last = "over_context" in self._needs, layer.index + 1 == len(self.layers)
            # Unlike SDPA, tiled attention is as quick in two parts as in one. The last layer's output is never read.
            if wanted or not (last or sdpa.serves(layer.spec, tokens.x.device, tokens.x.dtype)):
                earlier, current = yield from layer.in_two_parts("peak" if wanted else None)
                replay.own_normalisers[layer.index] = current
                if wanted:
                    replay.over_context.append(earlier)

        yield from self._read_behind(self.layers, tokens, keep, stage)

    def _replay_backward(self, tokens: Tokens, replay: Replay, stage: str) -> Steps[None]:
        def attend(index: int, projected: Tensor) -> Tensor:
            layer = self._layer(index, projected, self.layers)
            if index == len(replay.queries):
                _note(replay, layer)
            return differentiable_rows(layer)

        def with_progress(steps: Steps[list[Tensor]]) -> Steps[None]:
            replay.gradients.extend((yield from steps))

        steps = with_progress(self._decoder.gradients(tokens.behind(self.layers.checkpoint), attend))
        for number, _ in enumerate(steps, 1):  # it pauses at each layer, on the way there and on the way back
            yield Progress(f"{stage}, with gradients", min(1.0, number / (2 * len(self.layers))))

    def _read_behind(self, behind: Sequence[KV], tokens: Tokens, visit: Visit, stage: str) -> Steps[None]:
        """Show `visit` each layer of tokens that follow the entries `behind`, and keep nothing of them."""

        def attend(index: int, projected: Tensor, hidden: Tensor | None) -> Steps[Tensor]:
            layer = self._layer(index, projected, behind)
            if hidden is not None:
                layer.declared["hidden_states"] = hidden
            yield from visit(layer)
            return projected if is_unread(self._empty, index) else (yield from layer.rows())

        hidden = "hidden_states" in self._needs
        yield from forward(self._decoder, self.layers.checkpoint, tokens, attend, stage, hidden_states=hidden)

    def _layer(self, index: int, projected: Tensor, behind: Sequence[KV]) -> Layer:
        earlier = behind[index]
        return self._equipped(
            Layer.from_projected(self.spec.layers[index], index, projected, (earlier.keys, earlier.values))
        )

    def _equipped(self, layer: Layer) -> Layer:
        layer.rotate = functools.partial(self._rotate, layer.index, 1)
        layer.unrotate = functools.partial(self._rotate, layer.index, -1)
        layer.seed, layer.check_stop = self._phrases.seed, self._controls.check
        return layer

    def _rotate(self, layer: int, sign: int, vectors: Tensor, positions: Tensor) -> Tensor:
        if not self.spec.rotation_known:  # only a plug-in gets this far
            raise RequestError(f"A plug-in's strategy cannot run here. {UNKNOWN_ROTATION}")
        rope = self._empty.positioning.rope
        return rope.rotate(layer, vectors, sign * positions, gain_power=sign) if rope else vectors


def _note(replay: Replay, layer: Layer) -> None:
    replay.queries.append(layer.queries.detach().contiguous())
    replay.keys.append(layer.keys.detach()[:, -layer.queries.shape[2] :].clone())
    if "hidden_states" in layer.declared:
        replay.hidden_states.append(layer.hidden_states)
