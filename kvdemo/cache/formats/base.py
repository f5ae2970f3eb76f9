"""What a format is. A cache has one for its keys and one for its values."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvdemo.cache.formats.rotation import Rotation

NUMBER_BYTES = 2  # an unquantised number counts as 16 bits in every size, whatever the machine computes in

Counts = NDArray[np.int64]  # [layer, kv_head]


@dataclass(frozen=True)
class Format:
    """Unquantised, in the model's own precision."""

    rotation: Rotation | None = field(default=None, kw_only=True)  # a store applies it around `encode` and `decode`

    def rotated(self, vectors: Tensor) -> Tensor:
        return self.rotation.apply(vectors) if self.rotation else vectors

    def unrotated(self, vectors: Tensor) -> Tensor:
        return self.rotation.undo(vectors) if self.rotation else vectors

    @property
    def residual(self) -> int:
        """How many of the newest positions can be held unquantised."""
        return 0

    def nbytes(self, counts: Counts, head_dim: int) -> int:
        """Of heads that hold `counts` encoded vectors of `head_dim` numbers."""
        return int(counts.sum()) * head_dim * NUMBER_BYTES

    def residual_start(self, seen: int) -> int:
        """After `seen` tokens, the entries from this position on are still unquantised."""
        return seen


@dataclass(frozen=True)
class TokenFormat(Format):
    """Encodes each vector on its own."""

    def vector_bytes(self, head_dim: int) -> int:
        raise NotImplementedError

    def encode(self, vectors: Tensor) -> Tensor:
        """[n, head_dim] of any precision → uint8 [n, vector_bytes]."""
        raise NotImplementedError

    def decode(self, codes: Tensor, head_dim: int) -> Tensor:
        """uint8 [n, vector_bytes] → float32 [n, head_dim]. Bytes that are all 0 must give finite numbers."""
        raise NotImplementedError

    def round_trip(self, vectors: Tensor) -> Tensor:
        """Vectors […, head_dim] as a store would give them back."""
        decoded = self.decode(self.encode(self.rotated(vectors.flatten(0, -2))), vectors.shape[-1])
        return self.unrotated(decoded).view(vectors.shape).to(vectors.dtype)

    def nbytes(self, counts: Counts, head_dim: int) -> int:
        return int(counts.sum()) * self.vector_bytes(head_dim)

    def residual_start(self, seen: int) -> int:
        return max(0, seen - self.residual)
