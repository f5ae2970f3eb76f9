"""A head whose slots are shared among several tasks, as in Flash-Decoding, so that more threads than heads have work.

Each piece attends over its own slots. The last to finish weighs their results together, always in the same order.
Their shared memory holds a count of the finished, and then for each piece and query its peak, its mass and its result.
"""

from typing import Any

from kvdemo.kernels import simd
from kvdemo.kernels.maths import F32, compiled, fill, inlined, widen
from kvdemo.kernels.simd import FLOAT, floats
from kvdemo.kernels.tasks import LOWEST, MASS, PEAK, RESULT


@inlined
def _place(task: Any, piece: int, query: int) -> int:
    return int(task.partial + FLOAT * (1 + (piece * task.group + query) * (RESULT + task.dim)))


@inlined
def note_softmax(task: Any, query: int, peak: float, mass: float) -> None:
    partial = floats(_place(task, task.piece, query))
    partial[PEAK], partial[MASS] = peak, mass


@compiled
def merge(task: Any, results: int) -> bool:
    """Hand in this piece's `results` [query, d]. If it is the last, they become the whole head's."""
    dim = task.dim
    for query in range(task.group):
        widen(results + FLOAT * query * dim, FLOAT, _place(task, task.piece, query) + FLOAT * RESULT, dim)
    if simd.count_up(task.partial) + 1 < task.pieces:
        return False
    simd.ints(task.partial)[0] = 0
    fill(results, task.group * dim, F32(0))
    for query in range(task.group):
        out, peak, mass = floats(results + FLOAT * query * dim), F32(LOWEST), F32(0)
        for piece in range(task.pieces):
            peak = max(peak, floats(_place(task, piece, query))[PEAK])
        for piece in range(task.pieces):
            partial = floats(_place(task, piece, query))
            weight = partial[MASS] * simd.exp(partial[PEAK] - peak)
            mass += weight
            for at in range(dim):
                out[at] += weight * partial[RESULT + at]
        for at in range(dim):
            out[at] /= mass
    return True
