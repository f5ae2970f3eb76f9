"""The full cache, reading one or more continuations of the same context.

Every row shares the context's keys and values, read once per step, and owns only its tail. The `full`
lane is one such row; drift needs another for each lane that has gone its own way.
"""

import torch
from torch import Tensor

from kvdemo.cache.memory import Memory
from kvdemo.geometry import Geometry, Visibility


class ReferenceCache:
    def __init__(
        self, geometry: Geometry, keys: Tensor, values: Tensor, room: int, most_rows: int, memory: Memory, record: bool
    ) -> None:
        """`keys` is [layer, kv_head, d, n] and `values` [layer, kv_head, n, d]; `room` more tokens may follow."""
        self.geometry = geometry
        self.keys, self.values = keys, values
        self.n, self.room, self.rows, self.record = values.shape[2], room, 1, record
        layers, heads, device = geometry.layers, geometry.kv_heads, memory.device
        self.tails = memory.zeros((layers, 2, most_rows, heads, room, geometry.head_dim), values.dtype)
        self.visibility = Visibility(geometry, device, values.dtype)
        self._positions = torch.arange(self.n + room, device=device)[None]
        # [layer, row, kv_head, position]: the newest query's attention, summed over each group.
        self.latest = torch.zeros((layers, most_rows if record else 0, heads, self.n + room), device=device)

    @property
    def row_bytes(self) -> int:
        """Bytes that one row reads as its cache: the context and a tail."""
        return self.keys.nbytes + self.values.nbytes + self.tails[:, :, 0].nbytes

    def regroup(self, sources: list[int]) -> bool:
        """Let row i carry on from the old row `sources[i]`. Returns whether the number of rows changed."""
        moved = [(row, self.tails[:, :, source].clone()) for row, source in enumerate(sources) if row != source]
        for row, tail in moved:
            self.tails[:, :, row] = tail
        changed, self.rows = self.rows != len(sources), len(sources)
        return changed

    def bind(self, projected: Tensor, out: Tensor) -> None:
        """Attach to a pass's buffers: [layer, row, query heads + 2 kv_heads, length, d] and [row, query heads, …]."""
        geometry, rows, length = self.geometry, self.rows, out.shape[2]
        grouped = (rows, geometry.kv_heads, geometry.group * length, geometry.head_dim)
        self._length = length
        self._slots = torch.zeros(length, dtype=torch.long, device=out.device)
        self._out = out.view(grouped)
        # [layer, kv_head, row, query, position]. A block's mask is too large to hold for all layers.
        self._mask = out.new_zeros(
            (geometry.layers, geometry.kv_heads if geometry.slopes else 1, 1, 1, self.n + self.room)
        )
        tails = self.tails[:, :, :rows]
        self._bound = list(
            zip(
                projected[:, :, : geometry.query_heads].view(-1, *grouped),
                projected[:, :, geometry.query_heads :].unflatten(2, (2, -1)).transpose(1, 2),
                self.keys,
                self.values,
                tails,
                tails[:, 0].flatten(1, 2).mT,
                tails[:, 1].flatten(1, 2),
                self._mask,
                self.latest[:, :rows].transpose(1, 2),
                strict=True,
            )
        )

    def begin(self, positions: Tensor, first: int) -> None:
        self._queries = positions
        torch.sub(positions, self.n, out=self._slots)
        if self._length == 1:
            self._mask[:, :, 0] = self.visibility.mask(positions, self._positions)

    def attend(self, layer: int) -> None:
        queries, fresh, keys, values, tail, tail_keys, tail_values, mask, latest = self._bound[layer]
        rows, heads, count, dim = queries.shape
        n, room = self.n, self.room
        tail.index_copy_(3, self._slots, fresh)
        queries = queries * self.geometry.scales[layer]
        shared = torch.bmm(queries.transpose(0, 1).reshape(heads, -1, dim), keys).view(heads, rows, count, n)
        own = torch.bmm(queries.view(-1, count, dim), tail_keys).view(rows, heads, count, room)
        logits = torch.cat([shared, own.transpose(0, 1)], 3)
        if self._length > 1:
            mask = self.visibility.mask(self._queries, self._positions, layer)
            mask = mask.repeat(1, self.geometry.group, 1)[:, None]
        weights = logits.add_(mask).softmax(3, dtype=torch.float32)
        if self.record:
            torch.sum(weights[:, :, self._length - 1 :: self._length], 2, out=latest)
        shared, own = weights.to(values.dtype).split_with_sizes([n, room], 3)
        shared = torch.bmm(shared.flatten(1, 2), values).view(heads, rows, count, dim)
        own = torch.bmm(own.transpose(0, 1).reshape(-1, count, room), tail_values).view(rows, heads, count, dim)
        torch.add(own, shared.transpose(0, 1), out=self._out)
