"""Fills in what reports of earlier releases lack. The rules here are those of the release that wrote the report."""

import math
from bisect import bisect_left

GROUP = 32
Positions = list[list[list[int]]]


def first_release_sizes(
    kept: Positions, final_kept: Positions, context: int, seen: int, width: int, bits: int | None, biased: bool
) -> tuple[float, int]:
    """A lane's `size` and `held_bytes`, from its masks after `context` and after `seen` tokens.

    That release quantised keys and values alike up to the last multiple of 32, and held sliding layers whole.
    """
    built, held = ([head for layer in table for head in layer] for table in (kept, final_kept))
    first, last = (tokens // GROUP * GROUP if bits else 0 for tokens in (context, seen))
    whole_entry = 2 * width * 2
    value_groups = 1 if width < GROUP else width // math.gcd(width, GROUP)
    packed_entry = 2 * math.ceil(width * (bits or 0) / 8) + 4 * value_groups

    def nbytes(heads: list[list[int]], boundary: int, key_groups: int) -> int:
        entries, packed = sum(map(len, heads)), sum(bisect_left(head, boundary) for head in heads)
        return (entries - packed) * whole_entry + packed * packed_entry + key_groups * 4 * width + 2 * biased * entries

    groups = sum(math.ceil(bisect_left(head, first) / GROUP) for head in built)
    size = nbytes(built, first, groups) / (len(built) * context * whole_entry) if context else 1.0
    return size, nbytes(held, last, groups + len(held) * (last - first) // GROUP)
