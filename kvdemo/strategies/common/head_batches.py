"""Heads with unequal numbers of survivors, padded into batches that one product serves.

How many go together is all that differs between devices. A CPU wants a batch that fits its cache and has little
padding. On a GPU a launch costs more than the padding does.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from kvdemo.parts import LayerSpec, upload

CPU_FILL = 0.7  # the least share of a batch's width that one of its heads uses


def in_batches(counts: Sequence[int], most: Callable[[int], int], device: torch.device) -> Iterator[list[int]]:
    """The heads that have any survivors, those with more first. A batch of some width has up to `most(width)` heads."""
    heads = sorted((head for head, count in enumerate(counts) if count), key=lambda head: -counts[head])
    while heads:
        width = counts[heads[0]]
        fewest = CPU_FILL * width - 16 if device.type == "cpu" else 0
        batch = [head for head in heads[: max(1, most(width))] if counts[head] >= fewest]
        yield batch
        heads = heads[len(batch) :]


def padded_places(mask: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """For a mask [head, entry] on the host: the indices [head, width] that it selects, and which are not padding."""
    counts = mask.sum(1, keepdim=True)
    width = int(counts.max())
    return upload((~mask).argsort(dim=1, stable=True)[:, :width], device), upload(torch.arange(width) < counts, device)


def distance_bias(spec: LayerSpec, heads: Sequence[int], asking: Tensor, seen: Tensor) -> Tensor:
    """[head, query, entry]: what a window and ALiBi add to logits, for positions [head, query] and [head, entry]."""
    distances = asking[..., None] - seen[:, None]
    slopes = upload([spec.slopes[head] if spec.slopes else 0 for head in heads], seen.device, torch.float32)
    bias = -slopes[:, None, None] * distances
    return bias.masked_fill_(distances >= spec.window, -torch.inf) if spec.window else bias
