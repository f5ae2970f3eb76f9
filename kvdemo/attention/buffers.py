"""The fixed tensors through which one group of layers hands a pass's queries, keys and values to its caches."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvdemo.schema.spec import LayerGroup


@dataclass(frozen=True)
class Buffers:
    layers: LayerGroup
    projected: Tensor  # [layer, row, length, queries + keys + values]
    out: Tensor  # [row, kv_head, group × length, value width]: the result, of one layer at a time

    @classmethod
    def new(cls, layers: LayerGroup, rows: int, length: int, dtype: torch.dtype, device: torch.device) -> "Buffers":
        spec = layers.spec
        shapes = (
            (len(layers.layers), rows, length, sum(spec.projection_widths)),
            (rows, spec.kv_heads, spec.group * length, spec.value_width),
        )
        return cls(layers, *(torch.zeros(shape, dtype=dtype, device=device) for shape in shapes))

    def split(self, rows: list[int]) -> list["Buffers"]:
        parts = zip(self.projected.split(rows, 1), self.out.split(rows), strict=True)
        return [Buffers(self.layers, *part) for part in parts]

    @property
    def length(self) -> int:
        return self.projected.shape[2]

    def views(self) -> tuple[Tensor, Tensor, Tensor]:
        """Queries [layer, row, kv_head, group, length, head_dim], and keys and values without the group."""
        spec = self.layers.spec
        queries, keys, values = self.projected.split(spec.projection_widths, 3)
        return (
            queries.unflatten(3, (spec.kv_heads, spec.group, -1)).permute(0, 1, 3, 4, 2, 5),
            keys.unflatten(3, (spec.kv_heads, -1)).transpose(2, 3),
            values.unflatten(3, (spec.kv_heads, -1)).transpose(2, 3),
        )

    def result(self) -> Tensor:
        """`out` as [row × length, query heads × value width]. For a pass of one token it is a view."""
        by_token = self.out.unflatten(2, (-1, self.length)).permute(0, 3, 1, 2, 4)
        return by_token.flatten(2).flatten(0, 1)
