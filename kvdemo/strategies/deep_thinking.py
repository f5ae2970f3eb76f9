"""Deep-Thinking (arXiv:2305.13016): refine the cache of few-shot demonstrations by reading them again."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvdemo.parts import (
    KV,
    ModelSpec,
    Reader,
    Recipe,
    Replaced,
    RequestError,
    Rewrite,
    Rewriter,
    Steps,
    Strategy,
    option,
    register,
)


@register
class DeepThinking(Strategy):
    name = "deep_thinking"
    title = "Deep-Thinking"
    idea = "Refine, removing nothing"
    paper = "https://arxiv.org/abs/2305.13016"
    summary = "Removes nothing: it rereads the context several times and nudges its keys and values, with momentum."

    steps: int = option(5, "Passes over the context; 1 is a plain prefill", low=1, high=50)
    step_size: float = option(0.01, "How far each pass moves the cache", low=0, high=1)
    momentum: float = option(0.9, "Share of the last move that carries over", low=0, high=1)

    def recipe(self) -> Recipe:
        return Recipe(rewrite=MomentumUpdate(self.steps, self.step_size, self.momentum))


Norms = dict[str, list[float]]  # per layer: the norms of keys and values, and of their last moves


@dataclass(frozen=True)
class MomentumUpdate(Rewrite):
    needs = ("rotation",)

    steps: int
    step_size: float
    momentum: float

    @property
    def passes(self) -> int:
        return 2 * (self.steps - 1)

    def check(self, spec: ModelSpec, n: int, limit: int) -> None:
        if spec.state_shapes:
            raise RequestError(
                "It refines keys and values by reading the context again, and this model's recurrent or "
                "convolution layers hold a state that it cannot refine. Choose another strategy."
            )
        if self.steps > 1 and 2 * n > limit:
            raise RequestError(
                f"deep_thinking feeds the context twice, so with this model's {limit:,} positions "
                f"the limit is {limit // 2:,} tokens; the context has {n:,}."
            )

    def working_bytes(self, spec: ModelSpec, n: int) -> int:
        """The state, its velocity and the reread entries."""
        return 3 * spec.cache_bytes(n, 4)

    def analyse(self, reader: Reader, observed: list[Any]) -> Steps[Rewriter]:
        refinement, norms = Refinement(self, reader), []
        for _ in range(self.steps):
            norms.append((yield from refinement.step()))
        return Replaced(refinement.cache, {"steps": norms})


class Refinement:
    """Step 1 leaves the cache as the prefill made it. Each later one moves it towards a rereading, with momentum."""

    def __init__(self, settings: MomentumUpdate, reader: Reader) -> None:
        self._settings, self._reader, self.cache = settings, reader, list(reader.layers)
        self._states: list[Tensor] = []  # float32: the first layer's keys, its values, the second's keys and so on
        self._velocities: list[Tensor] = []

    def step(self) -> Steps[Norms]:
        size, momentum = self._settings.step_size, self._settings.momentum
        if not self._states:
            for tensor in _flat(self.cache):
                self._states.append(tensor.to(torch.float32, copy=True))
                self._velocities.append(torch.zeros_like(self._states[-1]))
                yield
        else:
            fresh = _flat((yield from self._reader.reread(self.cache)))
            for state, velocity, reread in zip(self._states, self._velocities, fresh, strict=True):
                state.add_(size * velocity.mul_(momentum).add_(reread - state))
                yield
            rounded = [state.to(fresh[0].dtype) for state in self._states]
            self.cache = list(map(KV, rounded[::2], rounded[1::2]))
        norms, moves = [], []
        for state, velocity in zip(self._states, self._velocities, strict=True):
            norms.append(_norm(state))
            moves.append(size * _norm(velocity))
            yield
        return {"key_norm": norms[::2], "value_norm": norms[1::2], "key_move": moves[::2], "value_move": moves[1::2]}


def _norm(vectors: Tensor) -> float:
    """In two stages, as one long sum in float32 would lose digits."""
    return float(vectors.norm(dim=-1).cpu().double().norm())


def _flat(cache: list[KV]) -> list[Tensor]:
    return [tensor for layer in cache for tensor in (layer.keys, layer.values)]
