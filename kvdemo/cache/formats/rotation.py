"""Rotations before quantising. They spread a few large channels over all, so that one scale suits them."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Rotation:
    def matrix(self, head_dim: int) -> Tensor | None:
        """Orthogonal, in float64. None if vectors of this width are left as they are."""
        raise NotImplementedError

    def matrices(self, head_dim: int, device: torch.device) -> tuple[Tensor, ...]:
        """`matrix` in float32, and its inverse. They are kept for good."""
        return _matrices(self, head_dim, device)

    def apply(self, vectors: Tensor) -> Tensor:
        matrices = self.matrices(vectors.shape[-1], vectors.device)
        return vectors.float() @ matrices[0] if matrices else vectors

    def undo(self, vectors: Tensor) -> Tensor:
        matrices = self.matrices(vectors.shape[-1], vectors.device)
        return vectors @ matrices[1] if matrices else vectors


@functools.cache
def _matrices(rotation: Rotation, head_dim: int, device: torch.device) -> tuple[Tensor, ...]:
    matrix = rotation.matrix(head_dim)
    return () if matrix is None else tuple(one.float().contiguous().to(device) for one in (matrix, matrix.T))


@dataclass(frozen=True)
class Hadamard(Rotation):
    """Sylvester's matrix, on blocks of the largest power of two that divides the width."""

    least: int = 2  # with smaller blocks than this, nothing is rotated
    most: int | None = None

    def matrix(self, head_dim: int) -> Tensor | None:
        size = min(head_dim & -head_dim, self.most or head_dim)
        if size < self.least:
            return None
        block = torch.ones((1, 1), dtype=torch.float64)
        while len(block) < size:
            block = torch.kron(block.new_tensor([[1, 1], [1, -1]]), block)
        return torch.block_diag(*[block / size**0.5] * (head_dim // size))


@dataclass(frozen=True)
class RandomRotation(Rotation):
    """Drawn uniformly, and always the same: saved caches depend on it, and NumPy never changes this generator."""

    def matrix(self, head_dim: int) -> Tensor:
        orthogonal, triangle = np.linalg.qr(np.random.RandomState(0).standard_normal((head_dim, head_dim)))
        return torch.from_numpy(orthogonal * np.sign(triangle.diagonal()))
