"""One order from two, for the strategies that give each half of their budget to another score."""

from collections.abc import Sequence


def interleave(first: Sequence[int], second: Sequence[int]) -> list[int]:
    """Order entries so that, for every m, the best m are the best m // 2 of `first` and the best others of `second`."""
    taken = [False] * len(second)
    untaken = (entry for entry in second if not taken[entry])
    order = []
    for m in range(1, len(second) + 1):
        entry = first[m // 2 - 1]
        if m % 2 or taken[entry]:
            entry = next(untaken)
        taken[entry] = True
        order.append(entry)
    return order
