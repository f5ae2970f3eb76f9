"""What the refits' ridge regressions share. All is float32, because many GPUs are very slow in float64."""

import torch
from torch import Tensor

STRIP = 64  # the fewest columns in one product
ROUNDING = 1e-5  # on the diagonal, so that float32's rounding cannot make the system indefinite


def gram_of(matrix: Tensor) -> Tensor:
    """matrixᵀ × matrix, for [head, row, width]. It is symmetric, so most of its upper half is copied, not computed."""
    heads, rows, width = matrix.shape
    gram, size = matrix.new_zeros((heads, width, width)), max(STRIP, -(-width // 4))
    parts = 2 if heads == 1 and not rows % 2 else 1  # so that two threads have one each
    halves = matrix.unflatten(1, (parts, -1)).flatten(0, 1)
    for start in range(0, width, size):
        strip = slice(start, start + size)
        products = torch.bmm(halves[..., strip].mT, halves[..., : strip.stop])
        gram[:, strip, : strip.stop] = products if parts == 1 else products.sum(0)
    return gram.tril() + gram.tril(-1).mT


def ridged(gram: Tensor, ridge: float | Tensor) -> Tensor:
    """In place, for [head, width, width]."""
    gram.diagonal(0, 1, 2).mul_(1 + ROUNDING).add_(ridge)
    return gram


def factor_of(gram: Tensor) -> Tensor:
    """The lower Cholesky factor.

    Checking it would wait for the device, and a ridge makes every matrix here definite.
    """
    return torch.linalg.cholesky_ex(gram).L


def solved(factor: Tensor, right: Tensor) -> Tensor:
    """x in factor × factorᵀ × x = right."""
    half = torch.linalg.solve_triangular(factor, right, upper=False)
    return torch.linalg.solve_triangular(factor.mT, half, upper=True)
