"""Quantised storage, through eviction and growth, against the formats' slow and obvious versions."""

from dataclasses import dataclass

import pytest
import torch

from kvdemo.attention.buffers import Buffers
from kvdemo.attention.cached import bind
from kvdemo.cache.encoding import Encoding
from kvdemo.cache.entries import KV
from kvdemo.cache.formats.base import TokenFormat
from kvdemo.cache.group import CacheGroup
from kvdemo.cache.layout import Layout
from kvdemo.cache.memory import Memory
from kvdemo.schema.spec import LayerGroup, LayerSpec
from kvdemo.schema.storage import Storage

CPU = Memory(torch.device("cpu"))
LOADED, GROWN, END = 70, 100, 140


def feed(encoding, keys, values, evicting):
    """Load 70 entries of one head and feed the rest, growing once. Returns what the last pass read, by position."""
    layers = LayerGroup(LayerSpec(1, 1, keys.shape[1], values.shape[1]), (0,), (1.0,))
    layout = Layout(torch.tensor([[LOADED + 1 if evicting else GROWN]]), GROWN, torch.tensor([[LOADED]]), LOADED)
    cache = CacheGroup(layers, encoding, layout, torch.float32, CPU)
    cache.load(0, torch.ones(1, LOADED, dtype=torch.bool), KV(keys[None, :LOADED], values[None, :LOADED]))
    buffers = Buffers.new(layers, 1, 1, torch.float32, CPU.device)
    for position in range(LOADED, END):
        if position == GROWN:
            cache = cache.fork(torch.tensor([[0 if evicting else END]]), END, CPU)
        if position in (LOADED, GROWN):
            attention = bind(cache, buffers, record=False)
        buffers.projected[0, 0, 0] = torch.cat([keys[0], keys[position], values[position]])
        attention.begin(torch.tensor([position]))
        attention.attend(0)
        positions, read = cache.positions[0, 0].clone(), [store.read(0)[0][0].clone() for store in cache.stores]
        cache.commit()
        if evicting:
            cache.evict(cache.positions, torch.tensor([[LOADED]]))
    assert sorted(positions.tolist()) == list(range(END - LOADED - 1 if evicting else 0, END))
    return cache, positions, *read


def quantised(x, bits, dim):
    low, top = x.amin(dim, keepdim=True), 2**bits - 1
    step, low = ((x.amax(dim, keepdim=True) - low) / top).half().float(), low.half().float()
    return ((x - low) / step).round().clamp(0, top) * step + low


def random_entries(key_width, value_width):
    return torch.randn(END, key_width + value_width, generator=torch.Generator().manual_seed(0)).split(
        [key_width, value_width], 1
    )


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("evicting", [False, True])
def test_kivi_keeps_its_unfilled_group_of_keys_and_its_newest_32_values_whole(bits, evicting):
    keys, values = random_entries(48, 64)
    cache, positions, read_keys, read_values = feed(Encoding.of(Storage("kivi", "kivi", bits)), keys, values, evicting)
    keys[:128] = quantised(keys[:128].reshape(4, 32, 48), bits, 1).flatten(0, 1)
    values[:-32] = quantised(values[:-32].reshape(-1, 2, 32), bits, 2).flatten(1)
    torch.testing.assert_close(read_keys, keys[positions], atol=1e-5, rtol=0)
    torch.testing.assert_close(read_values, values[positions], atol=1e-5, rtol=0)
    assert cache.keys.tensors["codes"].nbytes == (len(positions) + 1) * 48 * bits // 8


@dataclass(frozen=True)
class Tenths(TokenFormat):
    def vector_bytes(self, width):
        return width

    def encode(self, vectors):
        return (10 * vectors).round().to(torch.int8).view(torch.uint8)

    def decode(self, codes, width):
        return codes.view(torch.int8) / 10


@pytest.mark.parametrize("evicting", [False, True])
def test_keys_and_values_take_a_format_each(evicting):
    keys, values = random_entries(16, 8)
    cache, positions, read_keys, read_values = feed(Encoding(keys=Tenths()), keys, values, evicting)
    torch.testing.assert_close(read_keys, (10 * keys[positions]).round() / 10)
    assert torch.equal(read_values, values[positions])
    assert cache.held_bytes_from(0) == (LOADED if evicting else END) * (16 + 2 * 8)
