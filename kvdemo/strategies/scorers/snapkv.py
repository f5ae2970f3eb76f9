"""SnapKV (arXiv:2404.14469), with average pooling and one mask per KV head."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from kvdemo.parts import Layer, Scorer


@dataclass(frozen=True)
class SnapKV(Scorer):
    """The `newest` tokens vote, and `kernel` neighbours share their votes."""

    kernel: int

    def score(self, layer: Layer) -> Tensor:
        votes = layer.recent_attention(self.newest).mean(1)
        votes[:, -self.newest :] = 0  # the voters' own columns must not spill onto their neighbours
        return F.avg_pool1d(votes, self.kernel, stride=1, padding=self.kernel // 2)
