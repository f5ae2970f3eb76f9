"""The entries that a cache is loaded with."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from kvdemo.cache.formats.mixed_bits import Grid


@dataclass(frozen=True)
class KV:
    """One layer's entries: keys and values [kv_head, entry, head_dim], with an optional logit bias [kv_head, entry].

    They are the newest of the context: all of it, or as many as the layer's window reaches.
    """

    keys: Tensor
    values: Tensor
    bias: Tensor | None = None
    grids: tuple[Grid, ...] = ()  # of the keys and the values, if they were rounded to bits of their own
    channels: Tensor | None = None  # [kv_head, head_dim]: the keys' channels from best to worst, if some are to go
    # [kv_head, entry], for those of a compressed cache. They ascend, and a head with fewer ends in ABSENT.
    positions: Tensor | None = None

    def at(self, index: Tensor) -> "KV":
        """The entries `index` [kv_head, entry]."""
        keys, values = (
            part[torch.arange(len(part), device=index.device)[:, None], index] for part in (self.keys, self.values)
        )
        bias, positions = (None if table is None else table.gather(1, index) for table in (self.bias, self.positions))
        return KV(keys, values, bias, tuple(grid.of_entries(index) for grid in self.grids), self.channels, positions)

    def followed_by(self, fresh: "KV", first: int) -> "KV":
        """With the entries of the tokens from position `first` on."""
        assert self.positions is not None and self.bias is not None
        heads, count, _ = fresh.keys.shape
        later = torch.arange(first, first + count, dtype=torch.int32, device=self.positions.device).expand(heads, -1)
        joined = replace(
            self,
            keys=torch.cat([self.keys, fresh.keys], 1),
            values=torch.cat([self.values, fresh.values], 1),
            bias=F.pad(self.bias, (0, count)),
            positions=(positions := torch.cat([self.positions, later], 1)),
        )
        return joined.at(positions.argsort(1))
