"""ThinK (arXiv:2407.21018): keep every entry, and remove the keys' channels that add least to the logits."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from kvdemo.parts import (
    KV,
    Allocator,
    Budget,
    Encoding,
    Evicting,
    Layer,
    ModelSpec,
    Ranking,
    Reader,
    Recipe,
    Rewrite,
    Rewriter,
    Scorer,
    Steps,
    option,
    register,
)
from kvdemo.strategies.common.latent import refuse_latent


@register
class ThinK(Evicting):
    name = "think_keys"
    title = "ThinK"
    idea = "Store fewer bits or channels"
    paper = "https://arxiv.org/abs/2407.21018"
    summary = "Keeps every token, and removes the weakest channels of the keys. Its ratio is of those channels."
    takes_budget = lends_scores = False

    window: int = option(32, "Last tokens whose queries rate the channels", low=1, high=4096)

    def recipe(self) -> Recipe:
        return Recipe(Scorer(), KeyChannels(), rewrite=ChannelRanking(self.window))


@dataclass(frozen=True)
class KeyChannels(Allocator):
    def counts(self, ranking: Ranking, budget: Budget) -> Tensor:
        return ranking.evenly(ranking.n)

    def mean(self, n: int, budget: Budget) -> int:
        return n

    def key_ratio(self, budget: Budget) -> float:
        return budget.ratio

    def check(self, spec: ModelSpec, n: int, limit: int) -> None:
        refuse_latent(spec)

    def details(self, spec: ModelSpec, n: int, budget: Budget, kept: int, planes: list[int]) -> dict[str, Any]:
        if not (ratio := self.key_ratio(budget)):
            return {}
        head_dim = spec.layers[0].key_width
        channels = Encoding(key_ratio=ratio).key_channels(head_dim)
        choice = f"Each key of the context keeps {channels} of its {head_dim} channels."
        return {"choice": choice, "key_channels": channels}


@dataclass(frozen=True)
class ChannelRanking(Rewrite):
    window: int  # the last tokens, whose queries stand for those to come

    def observe(self, layer: Layer) -> Tensor:
        queries = layer.queries[:, :, -self.window :].float().square().mean((1, 2))
        return (queries * layer.keys.float().square().mean(1)).argsort(dim=1, descending=True, stable=True)

    def analyse(self, reader: Reader, observed: list[Any]) -> Steps[Rewriter]:
        yield
        return _Ranked(
            [replace(layer, channels=channels) for layer, channels in zip(reader.layers, observed, strict=True)]
        )

    def working_bytes(self, spec: ModelSpec, n: int) -> int:
        """One layer's keys, as they are taken apart and put together."""
        return 12 * max(layer.numbers(n) for layer in spec.layers)


class _Ranked(Rewriter):
    def __init__(self, layers: list[KV]) -> None:
        self._layers = layers

    def entries(self, layer: int, keep: Tensor, bits: Tensor | None = None) -> Steps[KV]:
        yield
        return self._layers[layer]
