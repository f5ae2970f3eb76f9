"""What a strategy is written with. It is public, and the built-in strategies use nothing else: see docs/plugins.md."""

from kvdemo.attention.eager import attention_weights
from kvdemo.attention.layer import Layer
from kvdemo.attention.logits import attention_logits
from kvdemo.attention.probe_attention import LOWEST_LOGIT, head_mask
from kvdemo.attention.tiled import Attended, attend
from kvdemo.cache.encoding import MIXED_BITS, Encoding
from kvdemo.cache.entries import KV
from kvdemo.cache.formats.base import NUMBER_BYTES, Format, TokenFormat
from kvdemo.cache.formats.bits import pack_bits, packed_bytes, read_halves, unpack_bits
from kvdemo.cache.formats.codebook import Codebook
from kvdemo.cache.formats.fp8 import E4M3
from kvdemo.cache.formats.ggml import KEY_ROTATION, VALUE_ROTATION, Q4Blocks, Q8Blocks
from kvdemo.cache.formats.kivi import KiviKeys, KiviValues
from kvdemo.cache.formats.mixed_bits import Grid, MixedBits
from kvdemo.cache.formats.rotation import Hadamard, RandomRotation
from kvdemo.cache.transfer import upload
from kvdemo.errors import RequestError
from kvdemo.parts.allocator import Allocator
from kvdemo.parts.compaction import Compaction
from kvdemo.parts.policy import Policy, Quota, Slots
from kvdemo.parts.probes import PROBE_STRIDE, probe_tokens
from kvdemo.parts.ranking import Budget, Ranking, round_down
from kvdemo.parts.reader import Chunk, Probed, Reader, Replay
from kvdemo.parts.recipes import Recipe
from kvdemo.parts.rescoring import Rescoring
from kvdemo.parts.resolve import recipe
from kvdemo.parts.rewrite import Replaced, Rewrite, Rewriter
from kvdemo.parts.scorer import Scorer
from kvdemo.schema.registry import Evicting, Strategy, available, register
from kvdemo.schema.spec import LayerSpec, ModelSpec
from kvdemo.steps import Steps
from kvdemo.validation import option, record

__all__ = [
    "E4M3",
    "KEY_ROTATION",
    "KV",
    "LOWEST_LOGIT",
    "MIXED_BITS",
    "NUMBER_BYTES",
    "PROBE_STRIDE",
    "VALUE_ROTATION",
    "Allocator",
    "Attended",
    "Budget",
    "Chunk",
    "Codebook",
    "Compaction",
    "Encoding",
    "Evicting",
    "Format",
    "Grid",
    "Hadamard",
    "KiviKeys",
    "KiviValues",
    "Layer",
    "LayerSpec",
    "MixedBits",
    "ModelSpec",
    "Policy",
    "Probed",
    "Q4Blocks",
    "Q8Blocks",
    "Quota",
    "RandomRotation",
    "Ranking",
    "Reader",
    "Recipe",
    "Replaced",
    "Replay",
    "RequestError",
    "Rescoring",
    "Rewrite",
    "Rewriter",
    "Scorer",
    "Slots",
    "Steps",
    "Strategy",
    "TokenFormat",
    "attend",
    "attention_logits",
    "attention_weights",
    "available",
    "head_mask",
    "option",
    "pack_bits",
    "packed_bytes",
    "probe_tokens",
    "read_halves",
    "recipe",
    "record",
    "register",
    "round_down",
    "unpack_bits",
    "upload",
]
