"""What the refits' ridge regressions share. All is float32, because many GPUs are very slow in float64."""

import torch
from torch import Tensor

STRIP = 64  # the fewest columns in one product
ROUNDING = 1e-5  # on the diagonal, so that float32's rounding cannot make the system indefinite


def gram_of(matrix: Tensor) -> Tensor:
    """matrixᵀ × matrix. It is symmetric, so most of its upper half is copied and not computed."""
    width = matrix.shape[1]
    gram, size = matrix.new_zeros((width, width)), max(STRIP, -(-width // 4))
    halves = matrix.unflatten(0, (2 - len(matrix) % 2, -1))  # one for each of two threads
    for start in range(0, width, size):
        strip = slice(start, start + size)
        gram[strip, : strip.stop] = torch.bmm(halves[..., strip].mT, halves[..., : strip.stop]).sum(0)
    return gram.tril() + gram.tril(-1).T


def ridged(gram: Tensor, ridge: float) -> Tensor:
    """In place."""
    gram.diagonal().mul_(1 + ROUNDING).add_(ridge)
    return gram
