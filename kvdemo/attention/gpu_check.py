"""Whether the GPU's kernel may attend for a cache. At its first use on a device, it is compared with torch there."""

import functools
import importlib.util
import logging
from collections.abc import Iterator

import torch
from torch import Tensor

from kvdemo import kernels
from kvdemo.attention.buffers import Buffers
from kvdemo.attention.cached import Attention, bind
from kvdemo.attention.gpu_step import KINDS, GpuStep
from kvdemo.attention.step_tasks import is_readable
from kvdemo.cache.compressed import CompressedCache
from kvdemo.cache.encoding import Encoding
from kvdemo.cache.entries import KV
from kvdemo.cache.formats import ggml, mixed_bits
from kvdemo.cache.formats.fp8 import E4M3
from kvdemo.cache.group import CacheGroup
from kvdemo.cache.memory import Memory
from kvdemo.cache.shared_prefix import Prefix, PrefixGroup
from kvdemo.cache.transfer import upload
from kvdemo.schema.spec import LayerSpec, ModelSpec

DEVICES = ("cuda",)
WIDEST = 256  # of a head
TOKENS = 300  # in the trial, which is more than one piece
# Of an output or a weight, as a share of the largest. Torch rounds weights and decoded values to the model's precision.
TOLERANCES = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}
ENCODINGS = (  # a side in each format
    Encoding(biased=True),
    Encoding(ggml.Q8Blocks(rotation=ggml.KEY_ROTATION), ggml.Q4Blocks(rotation=ggml.VALUE_ROTATION)),
    Encoding(ggml.Q4Blocks(), E4M3()),
    Encoding(mixed_bits.KEYS, mixed_bits.VALUES, biased=True),
)


def serves(cache: CacheGroup | PrefixGroup, dtype: torch.dtype, device: torch.device) -> bool:
    spec = cache.layers.spec
    return (
        device.type in DEVICES
        and kernels.allowed("triton")
        and spec.key_width <= WIDEST
        and is_readable(cache, KINDS)
        and _works(spec.group, spec.key_width, dtype, device)
    )


@functools.cache
def _works(group: int, head_dim: int, dtype: torch.dtype, device: torch.device) -> bool:
    if not importlib.util.find_spec("triton"):
        return False
    try:
        if (
            error := largest_error(LayerSpec(2, group, head_dim, head_dim, head_dim**-0.5), dtype, device)
        ) <= TOLERANCES[dtype]:
            return True
        reason = f"it differs from torch by {error:.2g}"
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # such as a missing C compiler, which Triton needs
        reason = repr(failure)
    logging.getLogger(__name__).warning("Torch attends on %s in place of the Triton kernel: %s", device, reason)
    return False


@torch.inference_mode()
def largest_error(spec: LayerSpec, dtype: torch.dtype, device: torch.device) -> float:
    """Between the kernel and torch, in one step over a cache of each kind, with random entries and uneven heads."""
    (buffers, ours), (_, theirs) = (_trial(spec, dtype, device) for _ in range(2))
    step, positions = GpuStep(buffers), upload([TOKENS], device)
    scratch = step.load(ours)
    for part in (*ours, *theirs):
        part.begin(positions)
    step.attend(0)
    for part in theirs:
        part.attend(0)
    pairs = zip(_results(ours), _results(theirs), strict=True)
    error = float(torch.stack([(found - wanted).abs().max() / wanted.abs().max() for found, wanted in pairs]).max())
    del scratch
    return error


def _results(parts: list[Attention]) -> Iterator[Tensor]:
    for part in parts:
        assert part.cache.peak is not None
        yield from (part.buffers.out.float(), part.cache.latest, part.cache.peak)


def _trial(spec: LayerSpec, dtype: torch.dtype, device: torch.device) -> tuple[Buffers, list[Attention]]:
    """Always the same. The full cache comes first, with two rows."""
    model, memory, generator = ModelSpec((spec,)), Memory(device), torch.Generator().manual_seed(0)
    [layers], shape = model.groups, (spec.kv_heads, TOKENS, spec.key_width)

    def random(*shape: int) -> Tensor:
        return upload(torch.randn(shape, generator=generator, dtype=torch.float32), device)

    prefix = Prefix.empty(layers, TOKENS, dtype, memory)
    for vectors in (prefix.keys, prefix.values):
        vectors.copy_(random(*vectors.shape))
    caches: list[CacheGroup | PrefixGroup] = [PrefixGroup(prefix, 2, 4, memory)]
    held = torch.arange(TOKENS) % torch.arange(1, 8 * spec.kv_heads, 8)[:, None] == 0
    room = (lambda layers, counts, seen: counts + 2), TOKENS + 2
    for encoding in ENCODINGS:
        entries, bits = KV(random(*shape), random(*shape), random(*shape[:2])), None
        if encoding.has_mixed_bits:
            bits = torch.randint(2, 9, shape[:2], generator=generator) * held
            grid = mixed_bits.Grid(upload(bits, device), upload(4 / 2.0 ** bits.float(), device), random(*shape[::2]))
            grids = grid, mixed_bits.Grid(grid.bits, grid.steps, torch.zeros_like(grid.centres))
            entries, bits = KV(entries.keys, entries.values, entries.bias, grids), bits[None]
        cache = CompressedCache.empty(model, encoding, held.sum(1)[None], TOKENS, room, dtype, memory, TOKENS, bits)
        cache.load(0, held, entries)
        caches += filter(lambda group: is_readable(group, KINDS), cache.groups)
    rows = [2] + [1] * (len(caches) - 1)
    buffers = Buffers.new(layers, sum(rows), 1, dtype, device)
    buffers.projected.copy_(random(*buffers.projected.shape))
    return buffers, [bind(cache, share, True, True) for cache, share in zip(caches, buffers.split(rows), strict=True)]
