"""The full cache, reading one or more continuations of the same context.

Every row shares the context's keys and values, read once per step, and owns only its tail. The `full`
lane is one such row; drift needs another for each lane that has gone its own way.
"""

import torch
from torch import Tensor

from kvdemo.cache.memory import Memory
from kvdemo.geometry import Geometry, Visibility
from kvdemo.kernels.tasks import Tasks, addresses, row_step
from kvdemo.logits import attention_logits

SPARE = 24  # steps between two widenings


class ReferenceCache:
    def __init__(
        self,
        geometry: Geometry,
        keys: Tensor,
        values: Tensor,
        room: int,
        most_rows: int,
        memory: Memory,
        record: bool,
        fixed: bool,
    ) -> None:
        """`keys` is [layer, kv_head, d, n] and `values` [layer, kv_head, n, d]; `room` more tokens may follow.

        Unless shapes must stay `fixed`, a pass reads little more of the tails than has been written.
        """
        self._fixed = fixed
        self.geometry = geometry
        self.keys, self.values = keys, values
        self.n, self.room, self.rows, self.record = values.shape[2], room, 1, record
        layers, heads, device = geometry.layers, geometry.kv_heads, memory.device
        self.tails = memory.zeros((layers, 2, most_rows, heads, geometry.head_dim, room), values.dtype).mT
        self.visibility = Visibility(geometry, device)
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
        self._projected, self._length = projected, out.shape[2]
        self._slots = torch.zeros(self._length, dtype=torch.long, device=out.device)
        self._out = out.view(self.rows, self.geometry.kv_heads, -1, self.geometry.head_dim)
        self._width = 0

    def describe(self, tasks: Tasks) -> bool:
        """Leave the bound pass to the fused kernel."""
        self._widen(self.room)
        tasks["shared_keys"], tasks["shared_values"] = addresses(self.keys), addresses(self.values)
        tasks["keys"], tasks["values"] = addresses(self.tails[:, 0, 0]), addresses(self.tails[:, 1, 0])
        tasks["shared"], tasks["capacity"], tasks["own_step"] = self.n, self.room, row_step(self.tails, 2)
        tasks["slot"], tasks["in_order"], tasks["mask"] = self._slots.data_ptr(), True, addresses(self._mask)
        if self.record:
            tasks["attention"], tasks["attention_step"] = addresses(self.latest[:, 0]), row_step(self.latest, 1)
        return True

    def _widen(self, width: int) -> None:
        """Make every view that `attend` needs, for the first `width` entries of each tail."""
        geometry, projected, n = self.geometry, self._projected, self.n
        rows, heads, count, dim = self._out.shape
        self._width = width
        # [layer, kv_head, row, query, position]. A block's mask is too large to hold for all layers.
        self._mask = self.latest.new_zeros((geometry.layers, heads if geometry.slopes else 1, 1, 1, n + width))
        tails = self.tails[:, :, :rows]
        self._bound = list(
            zip(
                projected[:, :, : geometry.query_heads].view(-1, *self._out.shape),
                projected[:, :, geometry.query_heads :].unflatten(2, (2, -1)).transpose(1, 2),
                self.keys,
                self.values,
                tails,
                tails[:, 0, :, :, :width].flatten(1, 2).mT,
                tails[:, 1, :, :, :width].flatten(1, 2),
                self._mask,
                self.latest[:, :rows, :, : n + width].transpose(1, 2),
                strict=True,
            )
        )
        self._shared = _Part(projected, rows, heads, count, dim, n, tails=False)
        self._own = _Part(projected, rows, heads, count, dim, width, tails=True)
        self._logits = self.latest.new_empty((heads, rows, count, n + width))
        self._weights = self._logits.split([n, width], 3)
        self._newest = self._logits[:, :, self._length - 1 :: self._length]

    def begin(self, positions: Tensor, first: int) -> None:
        needed = first + self._length - self.n
        if needed > self._width:
            self._widen(self.room if self._fixed else min(self.room, needed + SPARE))
        self._queries = positions
        torch.sub(positions, self.n, out=self._slots)
        if self._length == 1:
            self._mask[:, :, 0] = self.visibility.mask(positions, self._positions[:, : self.n + self._width])

    def attend(self, layer: int) -> None:
        queries, fresh, keys, values, tail, tail_keys, tail_values, mask, latest = self._bound[layer]
        shared, own, logits = self._shared, self._own, self._logits
        tail.index_copy_(3, self._slots, fresh)
        for part, part_keys in ((shared, keys), (own, tail_keys)):
            part.vectors_by_row.copy_(queries)
            attention_logits(part.vectors, part_keys, self.geometry.scales[layer], out=part.scores)
        torch.cat([shared.scores_by_head, own.scores_by_head], 3, out=logits)
        if self._length > 1:
            mask = self.visibility.mask(self._queries, self._positions[:, : self.n + self._width], layer)
            mask = mask.repeat(1, self.geometry.group, 1)[:, None]
        torch.softmax(logits.add_(mask), 3, out=logits)
        if self.record:
            torch.sum(self._newest, 2, out=latest)
        own.scores_by_head.copy_(self._weights[1])
        torch.bmm(self._weights[0].flatten(1, 2).to(values.dtype), values, out=shared.vectors)
        torch.bmm(own.scores.to(values.dtype), tail_values, out=own.vectors)
        torch.add(own.vectors_by_row, shared.vectors_by_row, out=self._out)


class _Part:
    """Scratch space for the products with the context, batched by head, or with the tails, by row and head."""

    def __init__(self, like: Tensor, rows: int, heads: int, count: int, dim: int, width: int, tails: bool) -> None:
        batch, shape = (rows * heads, (rows, heads, count)) if tails else (heads, (heads, rows, count))
        vectors, scores = like.new_empty((*shape, dim)), like.new_empty((*shape, width), dtype=torch.float32)
        self.vectors = vectors.view(batch, rows * heads * count // batch, dim)  # queries, and then results
        self.scores = scores.view(*self.vectors.shape[:2], width)
        self.vectors_by_row = vectors if tails else vectors.transpose(0, 1)
        self.scores_by_head = scores.transpose(0, 1) if tails else scores
