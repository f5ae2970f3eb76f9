"""CriticalKV (arXiv:2502.03805): half of the budget by another scorer, and half by that times what each value adds."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvdemo.parts import (
    Recipe,
    Scorer,
    register,
)
from kvdemo.strategies.common.interleaving import interleave
from kvdemo.strategies.common.projected_values import ProjectedValues
from kvdemo.strategies.common.wrapper import Wrapper

FLOOR = 1e-4  # added to the scores, so that a large value can stay even with no attention


@register
class CriticalKV(Wrapper):
    name = "criticalkv"
    title = "CriticalKV"
    idea = "Keep what the last tokens read"
    paper = "https://arxiv.org/abs/2502.03805"
    summary = "Fills half of its budget by the scores, and half by the scores times how much each value would add."

    def recipe(self) -> Recipe:
        return Recipe(TwoStages(self.inner()[0]))


@dataclass(frozen=True)
class TwoStages(Scorer):
    inner: Scorer

    @property
    def inputs(self) -> tuple[Scorer, ...]:
        return self.inner, ProjectedValues()

    def combine(self, inputs: list[Tensor], ratio: float) -> Tensor:
        """Each entry's place, counted from the worst."""
        scores, norms = inputs
        first = Scorer(newest=self.inner.newest).order(scores, 0).long()
        weighted = ((scores + FLOOR) * norms).scatter(1, first[:, :1], torch.inf)  # a budget of 1 goes to the first
        order = torch.tensor(list(map(interleave, first.tolist(), self.order(weighted, 0).tolist())))
        return order.flip(1).argsort(1).float()
