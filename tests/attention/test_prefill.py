"""The prefill's attention statistics, computed in tiles, against the whole matrix at once."""

import random

import pytest
import torch

from kvdemo.attention import prefill
from kvdemo.schema.spec import LayerSpec
from kvdemo.steps import finish


@pytest.mark.parametrize("lone_head", [0, 2**40], ids=["head by head", "all heads"])
@pytest.mark.parametrize("seed", range(12))
def test_tiles_give_the_statistics_of_the_whole_matrix(seed, lone_head, monkeypatch):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    monkeypatch.setattr(prefill, "LONE_HEAD", lone_head)
    monkeypatch.setattr(prefill, "FEWEST_ROWS", rng.choice([1, 7, 24]))
    monkeypatch.setitem(prefill.FUSED_WORK, "cpu", rng.choice([1, 2**32]))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1 + seed % 4)
    heads, n, window, alibi = rng.randint(1, 3), rng.randint(1, 150), rng.choice([None, 9]), seed % 3 == 0
    group, length = 1 if alibi else rng.randint(1, 3), rng.choice([n, rng.randint(1, n)])
    slopes = tuple(0.1 * (head + 1) for head in range(heads)) if alibi else None
    spec = LayerSpec(heads, group, 8, 8, 0.3, window, slopes)
    queries = torch.randn(heads, group, length, 8, generator=generator)
    keys, values = torch.randn(2, heads, n, 8, generator=generator)
    layer = prefill.Layer(spec, 0, queries, keys, values)

    distance = torch.arange(n - length, n)[:, None] - torch.arange(n)
    logits = 0.3 * queries @ keys[:, None].mT - torch.tensor(slopes or [0.0]).view(-1, 1, 1, 1) * distance
    weights = logits.masked_fill((distance < 0) | (distance >= (window or n)), -torch.inf).softmax(-1)
    torch.testing.assert_close(finish(layer.output()), weights @ values[:, None])  # from the fused kernel
    torch.testing.assert_close(layer.received, weights.sum(2).mean(1))
    torch.testing.assert_close(finish(layer.output()), weights @ values[:, None])
    torch.testing.assert_close(layer.recent_attention(20), weights[:, :, -20:].mean(2))
