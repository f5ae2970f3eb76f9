"""The control: any strategy worth its cost must beat this one."""

import numpy as np
import torch
from torch import Tensor

from kvdemo.parts import Evicting, Layer, register


@register
class Random(Evicting):
    name = "random"
    title = "Random"
    idea = "To compare with"
    summary = "Each head keeps tokens by lot, drawn from the request's seed: the control for all the others."

    def score(self, layer: Layer) -> Tensor:
        return torch.from_numpy(np.random.default_rng([layer.seed, layer.index]).random(layer.keys.shape[:2]))
