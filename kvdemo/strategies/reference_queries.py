"""The queries of a context's replay, against that context alone. Attention matching scores and fits with them."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from kvdemo.parts import LayerSpec, attention_logits, head_mask

TILE = {"cpu": 1 << 21, "cuda": 1 << 26}  # attention weights held at once


@dataclass(frozen=True)
class ReferenceQueries:
    """Of one KV head."""

    spec: LayerSpec
    head: int
    vectors: Tensor  # [query, width]
    positions: Tensor  # [query], counted from the first of `keys`
    keys: Tensor  # [entry, width]

    @classmethod
    def gather(cls, spec: LayerSpec, head: int, replayed: list[Tensor], keys: Tensor) -> "ReferenceQueries":
        """From each replay's queries [kv_head, group, length, width], those whose window still reaches the context."""
        reaching = [queries[head, :, : spec.window and spec.window - 1] for queries in replayed]
        positions = [torch.arange(part.shape[1], device=keys.device).repeat(spec.group) for part in reaching]
        vectors = torch.cat([part.flatten(0, 1) for part in reaching])
        return cls(spec, head, vectors, len(keys) + torch.cat(positions), keys)

    def logits(self, rows: slice, entries: Tensor | slice, scratch: Tensor) -> Tensor:
        """float32 [query, entry], written to the start of the flat `scratch`. Fresh memory would cost page faults."""
        spec, queries, keys = self.spec, self.vectors[None, rows], self.keys[None, entries].mT
        out = scratch[: queries.shape[1] * keys.shape[2]].view(1, queries.shape[1], -1)
        logits = attention_logits(queries, keys, spec.scale, spec.softcap, out=out)[0]
        if spec.window or spec.slopes:
            seen = torch.arange(len(self.keys), device=logits.device)[entries]
            logits += head_mask(spec, self.head, self.positions[rows], seen)
        return logits

    def tiles(self) -> Iterator[tuple[slice, Tensor]]:
        """Some queries at a time, with their logits on all entries. Each tile overwrites the one before."""
        size = max(1, TILE[self.keys.device.type] // len(self.keys))
        scratch = self.keys.new_empty(min(size, len(self.vectors)) * len(self.keys), dtype=torch.float32)
        for start in range(0, len(self.vectors), size):
            rows = slice(start, start + size)
            yield rows, self.logits(rows, slice(None), scratch)
