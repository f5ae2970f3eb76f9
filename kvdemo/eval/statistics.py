"""Intervals and paired tests. Questions on one context are not independent, so contexts are what is resampled."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats

RESAMPLES = 4999
BATCH = 500  # resamples in memory at once
Interval = tuple[float, float] | tuple[None, None]  # 95%; there is none with a single context


def _by_context(values: Sequence[float], contexts: Sequence[int]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each context's sum, and its number of questions."""
    groups = np.unique(contexts, return_inverse=True)[1]
    return np.bincount(groups, np.asarray(values, float)), np.bincount(groups)


def mean_interval(values: Sequence[float], contexts: Sequence[int]) -> Interval:
    """Of the mean over questions, by the percentile bootstrap."""
    sums, counts = _by_context(values, contexts)
    if len(sums) < 2:
        return None, None

    def mean(sums: NDArray[Any], counts: NDArray[Any], axis: int) -> Any:
        return sums.sum(axis) / counts.sum(axis)

    found = stats.bootstrap(
        (sums, counts), mean, paired=True, n_resamples=RESAMPLES, batch=BATCH, method="percentile", rng=0
    )
    return float(found.confidence_interval.low), float(found.confidence_interval.high)


def share_interval(values: Sequence[float], contexts: Sequence[int]) -> tuple[float, float]:
    """For values of 0 or 1: Wilson's interval, widened to the bootstrap's where questions share contexts."""
    low, high = map(float, stats.binomtest(round(sum(values)), len(values)).proportion_ci(method="wilson"))
    shared = mean_interval(values, contexts) if len(set(contexts)) < len(contexts) else (None, None)
    return (low, high) if shared[0] is None else (min(low, shared[0]), max(high, shared[1]))


def paired(first: Sequence[float], second: Sequence[float], contexts: Sequence[int]) -> dict[str, float | None]:
    """The mean of first − second, with the two-sided p of swapping the two within whole contexts.

    Its interval is all the differences that this same test would accept, so it excludes 0 just when p is at most 0.05.
    Its ends are means of the swapped contexts (Hartigan, 1969). With under six contexts, it has none.
    """
    differences = np.subtract(first, second, dtype=float).tolist()
    sums, counts = _by_context(differences, contexts)
    swaps = (batch[batch.any(1)] for batch in _swaps(len(sums)))
    means = np.sort(np.concatenate([swap @ sums / (swap @ counts) for swap in swaps])).round(12)
    total = len(means) + 1  # with the outcome as it is
    p = min(1.0, 2 * (1 + min((means <= 0).sum(), (means >= 0).sum())) / total)
    low, high = (float(means[rank - 1]), float(means[-rank])) if (rank := total // 40) else (None, None)
    return {"difference": float(np.mean(differences)), "low": low, "high": high, "p": float(p)}


def _swaps(contexts: int) -> Iterator[NDArray[Any]]:
    """Rows that say which contexts are swapped: all that there are, or a sample."""
    if 2**contexts <= RESAMPLES:
        yield np.arange(2**contexts)[:, None] >> np.arange(contexts) & 1
    else:
        draw = np.random.default_rng(0)
        yield from (draw.integers(2, size=(min(BATCH, left), contexts)) for left in range(RESAMPLES, 0, -BATCH))


def adjusted(p_values: list[float]) -> list[float]:
    """For testing them all at once, by Benjamini and Hochberg."""
    return stats.false_discovery_control(p_values).tolist() if p_values else []
