"""ChunkKV (arXiv:2502.00299): keep whole chunks of the context, the same ones in all heads of a layer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvdemo.parts import (
    Allocator,
    Budget,
    Ranking,
    Recipe,
    Scorer,
    option,
    register,
)
from kvdemo.strategies.common.wrapper import Wrapper


@register
class ChunkKV(Wrapper):
    name = "chunkkv"
    title = "ChunkKV"
    idea = "Keep what the last tokens read"
    paper = "https://arxiv.org/abs/2502.00299"
    summary = "Keeps whole chunks of text, those with the best mean score, so that phrases stay in one piece."

    chunk: int = option(20, "Tokens in each chunk", low=1, high=4096)

    def recipe(self) -> Recipe:
        return Recipe(ChunkMeans(self.inner()[0], self.chunk), WholeChunks(self.chunk))


@dataclass(frozen=True)
class ChunkMeans(Scorer):
    inner: Scorer
    length: int

    @property
    def inputs(self) -> tuple[Scorer, ...]:
        return (self.inner,)

    def combine(self, inputs: list[Tensor], ratio: float) -> Tensor:
        [scores] = inputs
        if scores.shape[1] < self.length:
            return scores
        chunks = torch.arange(scores.shape[1]) // self.length
        # In float64, so that chunks of equal scores tie whatever their lengths.
        return (chunks.bincount(scores.double().sum(0)) / chunks.bincount())[chunks].float()

    def order(self, scores: Tensor, sinks: int) -> Tensor:
        """Of equal chunks the newer wins, since those that tie are usually SnapKV's window."""
        return scores.shape[1] - 1 - super().order(scores.flip(1), 0)


@dataclass(frozen=True)
class WholeChunks(Allocator):
    """The ratio is of the chunks. The last is shorter, so a layer that keeps it has fewer entries."""

    length: int

    def mean(self, n: int, budget: Budget) -> int:
        if n < self.length or (budget.entries or 0) >= n:
            return budget.per_head(n)
        chunks = max(1, budget.entries // self.length) if budget.entries else budget.per_head(-(-n // self.length))
        return chunks * self.length

    def counts(self, ranking: Ranking, budget: Budget) -> Tensor:
        room = self.mean(ranking.n, budget)
        if ranking.n < self.length or room >= ranking.n:
            return ranking.evenly(min(room, ranking.n))
        return room - (ranking.rank[..., -1] < room) * (-ranking.n % self.length)
