"""Rotations before quantising. They spread a few large channels over all, so that one scale suits them."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Rotation:
    def matrix(self, width: int) -> Tensor | None:
        """Orthogonal, in float64. None if vectors of this width are left as they are."""
        raise NotImplementedError

    def apply(self, vectors: Tensor) -> Tensor:
        matrix = _matrix(self, vectors.shape[-1], vectors.device)
        return vectors if matrix is None else vectors.float() @ matrix

    def undo(self, vectors: Tensor) -> Tensor:
        matrix = _matrix(self, vectors.shape[-1], vectors.device)
        return vectors if matrix is None else vectors @ matrix.T


@functools.cache
def _matrix(rotation: Rotation, width: int, device: torch.device) -> Tensor | None:
    matrix = rotation.matrix(width)
    return None if matrix is None else matrix.float().to(device)


@dataclass(frozen=True)
class Hadamard(Rotation):
    """Sylvester's matrix, on blocks of the largest power of two that divides the width."""

    least: int = 2  # with smaller blocks than this, nothing is rotated
    most: int | None = None

    def matrix(self, width: int) -> Tensor | None:
        size = min(width & -width, self.most or width)
        if size < self.least:
            return None
        block = torch.ones((1, 1), dtype=torch.float64)
        while len(block) < size:
            block = torch.kron(block.new_tensor([[1, 1], [1, -1]]), block)
        return torch.block_diag(*[block / size**0.5] * (width // size))


@dataclass(frozen=True)
class RandomRotation(Rotation):
    """Drawn uniformly, and always the same: saved caches depend on it, and NumPy never changes this generator."""

    def matrix(self, width: int) -> Tensor:
        orthogonal, triangle = np.linalg.qr(np.random.RandomState(0).standard_normal((width, width)))
        return torch.from_numpy(orthogonal * np.sign(triangle.diagonal()))
