"""R-KV (arXiv:2505.24133), with the rules and defaults of its authors' code."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kvdemo.parts import Evicting, Layer, Recipe, RequestError, Rescoring, Scorer, option, register

ALIKE = 0.5  # the cosine above which two keys count as near duplicates
ROWS = 512  # of the table of cosines at a time


@register
class RKV(Evicting):
    name = "rkv"
    title = "R-KV"
    idea = "Score again while writing"
    paper = "https://arxiv.org/abs/2505.24133"
    summary = "Made for long reasoning: every so often, it drops the keys that repeat others and draw little attention."

    window: int = option(8, "Last tokens that vote, and stay", low=1, high=4096)
    kernel: int = option(7, "Neighbours that share votes (odd)", low=1, high=255)
    mix: float = option(0.07, "The weight of attention against redundancy", low=0, high=1)
    interval: int = option(128, "Entries over the budget at which it scores again", low=1, high=4096)

    def __post_init__(self) -> None:
        if self.kernel % 2 == 0:
            raise RequestError(f"kernel must be odd, not {self.kernel}.")

    def recipe(self) -> Recipe:
        scorer = Redundancy(self.kernel, self.mix, newest=self.window)
        return Recipe(scorer, policy=Rescoring(scorer=scorer, interval=self.interval, queries=self.window))


@dataclass(frozen=True)
class Redundancy(Scorer):
    kernel: int
    mix: float

    def score(self, layer: Layer) -> Tensor:
        keys, past = layer.keys.float(), layer.n - self.newest
        if past <= 0:
            return layer.positions
        logits = layer.queries[:, :, -self.newest :].float() @ keys[:, None, :past].mT * layer.scale
        votes = F.max_pool1d(logits.amax(1).softmax(2).mean(1), self.kernel, stride=1, padding=self.kernel // 2)
        return F.pad(self.mix * votes - (1 - self.mix) * _redundancy(keys, layer)[:, :past], (0, self.newest))


def _redundancy(keys: Tensor, layer: Layer) -> Tensor:
    """The softmax of each key's mean cosine with the others. No key is held against its newest near duplicate."""
    directions, sums = F.normalize(keys, dim=2), torch.zeros_like(keys[..., 0])
    for rows in layer.positions.split(ROWS):
        cosines = (directions[:, rows] @ directions.mT).masked_fill_(rows[:, None] == layer.positions, 0)
        spared = ((cosines > ALIKE) * layer.positions.int()).amax(2, keepdim=True)  # with none, the first key
        sums += cosines.scatter_(2, spared.long(), 0).sum(1)
        layer.check_stop()
    return (sums / layer.n).softmax(1)
