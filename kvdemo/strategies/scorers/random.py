"""The control: any strategy worth its cost must beat this one."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvdemo.parts import Layer, Scorer


@dataclass(frozen=True)
class Random(Scorer):
    def score(self, layer: Layer) -> Tensor:
        return torch.from_numpy(np.random.default_rng([layer.seed, layer.index]).random(layer.keys.shape[:2]))
