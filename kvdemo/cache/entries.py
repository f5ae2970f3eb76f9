"""The entries that a cache is loaded with."""

from dataclasses import dataclass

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
