"""How much each value would add to the hidden state."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvdemo.parts import Layer, Scorer

ROWS = 1024  # values at a time, since each becomes as wide as the hidden state for every query head


def projected_norms(values: Tensor, projection: Tensor, order: int) -> Tensor:
    """[kv_head, group, n]: the norms of values [kv_head, n, head_dim] after each query head's output projection."""

    def of_head(vectors: Tensor, matrices: Tensor) -> Tensor:
        return torch.cat([torch.linalg.vector_norm(part @ matrices, order, dim=2) for part in vectors.split(ROWS)], 1)

    return torch.stack(list(map(of_head, values.float(), projection.float())))


@dataclass(frozen=True)
class ProjectedValues(Scorer):
    needs = ("output_projection",)

    def score(self, layer: Layer) -> Tensor:
        return projected_norms(layer.values, layer.output_projection, 1).mean(1)
