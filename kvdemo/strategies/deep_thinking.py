"""Deep-Thinking (arXiv:2305.13016): refine the cache of few-shot demonstrations by reading them again."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kvdemo.errors import RequestError
from kvdemo.fields import option
from kvdemo.geometry import Geometry
from kvdemo.strategies.base import KV, Analysis, Reader, Strategy
from kvdemo.strategies.registry import register


@register
class DeepThinking(Strategy):
    name = "deep_thinking"
    title = "Deep-Thinking"
    paper = "https://arxiv.org/abs/2305.13016"
    summary = "Removes nothing: it rereads the context several times and nudges its keys and values, with momentum."

    steps: int = option(5, "Passes over the context; 1 is a plain prefill", low=1, high=50)
    step_size: float = option(0.01, "How far each pass moves the cache", low=0, high=1)
    momentum: float = option(0.9, "Share of the last move that carries over", low=0, high=1)

    def check(self, geometry: Geometry, n: int, limit: int, rotary: bool) -> None:
        if self.steps > 1 and 2 * n > limit:
            raise RequestError(
                f"deep_thinking feeds the context twice, so with this model's {limit:,} positions "
                f"the limit is {limit // 2:,} tokens; the context has {n:,}."
            )

    def passes(self) -> int:
        return 2 * (self.steps - 1)

    def think(self, reader: Reader) -> Iterator[tuple[list[KV], dict[str, list[float]]]]:
        """Yield the cache after each step, with each layer's norms and the norms of its last move."""
        state = torch.stack([torch.stack([layer.keys, layer.values]) for layer in reader.layers]).float()
        velocity = torch.zeros_like(state)
        cache = reader.layers
        for step in range(self.steps):
            if step:
                fresh = torch.stack([torch.stack([layer.keys, layer.values]) for layer in reader.reread(cache)])
                velocity = fresh - state + self.momentum * velocity
                state = state + self.step_size * velocity
                cache = [KV(keys, values) for keys, values in state.to(fresh.dtype)]
            (key_norm, value_norm), (key_move, value_move) = _norms(state), _norms(self.step_size * velocity)
            yield (
                cache,
                {"key_norm": key_norm, "value_norm": value_norm, "key_move": key_move, "value_move": value_move},
            )

    def analyse(self, scores: Tensor, reader: Reader) -> Analysis:
        analysis = Analysis(self.rank(scores), reader.layers, details={"steps": []})
        for cache, norms in self.think(reader):
            analysis.layers = cache
            analysis.details["steps"].append(norms)
        return analysis


def _norms(state: Tensor) -> list[list[float]]:
    """Frobenius norms of [layer, 2, ...], as the keys' list and the values'."""
    return state.flatten(2).double().norm(dim=-1).T.tolist()
