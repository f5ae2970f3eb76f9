"""Attention of many queries, computed in tiles, against the whole matrix at once."""

import random

import pytest
import torch

from kvdemo.attention import sdpa, tiled
from kvdemo.attention.layer import Layer
from kvdemo.schema.spec import LayerSpec
from kvdemo.steps import finish


@pytest.fixture(params=["numba", "plain"])
def draw(request, seed, monkeypatch):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    monkeypatch.setenv("KVDEMO_KERNELS", request.param)
    monkeypatch.setattr(tiled, "FEWEST_ROWS", rng.choice([1, 7, 24]))
    monkeypatch.setattr(tiled, "STEP_WORK", rng.choice([1, 2**32]))
    monkeypatch.setitem(sdpa.STEP_WORK, "cpu", rng.choice([1, 2**32]))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1 + seed % 4)
    return rng


@pytest.mark.parametrize("seed", range(12))
def test_a_layer_gives_the_statistics_of_the_whole_matrix(seed, draw):
    heads, n, window, alibi = draw.randint(1, 3), draw.randint(1, 150), draw.choice([None, 9]), seed % 3 == 0
    group, length = 1 if alibi else draw.randint(1, 3), draw.choice([n, draw.randint(1, n)])
    slopes = tuple(0.1 * (head + 1) for head in range(heads)) if alibi else None
    spec = LayerSpec(heads, group, 8, 8, 0.3, window, slopes)
    queries, (keys, values) = torch.randn(heads, group, length, 8), torch.randn(2, heads, n, 8)
    layer = Layer(spec, 0, queries, keys, values)

    distance = torch.arange(n - length, n)[:, None] - torch.arange(n)
    logits = 0.3 * queries @ keys[:, None].mT - torch.tensor(slopes or [0.0]).view(-1, 1, 1, 1) * distance
    weights = logits.masked_fill((distance < 0) | (distance >= (window or n)), -torch.inf).softmax(-1)
    torch.testing.assert_close(finish(layer.output()), weights @ values[:, None])
    finish(layer.weigh())
    torch.testing.assert_close(layer.received, weights.sum(2).mean(1))
    torch.testing.assert_close(finish(layer.output()), weights @ values[:, None])  # now from the weighing
    torch.testing.assert_close(layer.recent_attention(20), weights[:, :, -20:].mean(2))


@pytest.mark.parametrize("seed", range(36))
def test_tiled_attention_of_any_shape(seed, draw):
    """Positions have gaps, queries come in any order, and some see no key at all."""
    heads, group, length, n = draw.randint(1, 2), draw.randint(1, 3), draw.randint(1, 130), draw.randint(1, 260)
    width, value_width, window = draw.randint(1, 40), draw.choice([0, 5, 64]), draw.choice([None, 3, 90])
    sinks = tuple(torch.randn(heads * group).tolist()) if seed % 4 == 0 else None
    spec = LayerSpec(heads, group, width, value_width, draw.choice([0.1, 3]), window, sink_logits=sinks)
    queries = torch.randn(length, width, heads, group).permute(2, 3, 0, 1)
    keys, values = torch.randn(heads, n, width), torch.randn(heads, n, value_width)
    asking, seen = torch.randint(0, 2 * n + 9, (length,)), torch.randperm(2 * n)[:n].sort().values
    asking = asking.sort().values if seed % 5 else asking
    factors, beyond = torch.rand(length), torch.randn(heads, group, length) if seed % 2 else None
    statistic = ["sum", "squares", "peak"][seed % 3]
    given = spec, queries, keys, values if value_width else None, asking, seen, statistic
    found = finish(tiled.attend(*given, factors=factors, beyond=beyond))

    distance = asking[:, None] - seen
    logits = spec.scale * queries.double() @ keys[:, None].double().mT
    logits = logits.masked_fill((distance < 0) | (distance >= (window or 10**6)), -torch.inf)
    normalisers = logits.logsumexp(3)
    for more in (beyond, sinks and torch.tensor(sinks).view(heads, group, 1)):
        normalisers = normalisers if more is None else normalisers.logaddexp(more)
    weights = (logits - normalisers[..., None]).exp().nan_to_num().float()
    own = weights * factors[:, None]
    expected = {"sum": own.sum(2), "squares": own.square().sum(2), "peak": own.amax(2)}[statistic]
    torch.testing.assert_close(found.normalisers, normalisers.float(), atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(found.outputs, weights @ values[:, None], atol=1e-4, rtol=0)
    torch.testing.assert_close(found.gathered, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.kernels
def test_tensors_that_do_not_fit_never_reach_the_kernel():
    spec, queries, keys = LayerSpec(1, 1, 8, 8), torch.zeros(1, 1, 4, 8), torch.zeros(1, 6, 8)
    with pytest.raises(ValueError, match="do not fit"):
        finish(tiled.attend(spec, queries, keys, keys[:, :5], torch.arange(4), torch.arange(6)))


def test_masked_attention_gives_torch_no_heads_that_share_their_memory(monkeypatch):
    """With such heads, CUDA's memory-efficient kernel gives a last block of one query the mask's first row."""
    given, attention = [], torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        sdpa.F,
        "scaled_dot_product_attention",
        lambda *parts, **more: given.extend(parts[:3]) or attention(*parts, **more),
    )
    queries, keys, values = torch.randn(2, 3, 65, 8), torch.randn(2, 70, 8), torch.randn(2, 70, 8)
    mask = torch.randn(65, 70)
    expected = (queries @ keys[:, None].mT * 0.3 + mask).softmax(-1) @ values[:, None]
    torch.testing.assert_close(sdpa.fused(queries, keys, values, mask, 0.3), expected)
    assert len(given) == 3 and all(part.stride(1) for part in given)
