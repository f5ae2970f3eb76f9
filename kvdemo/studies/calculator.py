"""Cache bytes at deployment scale. Computed from a config's shape, not measured."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from kvdemo import fields
from kvdemo.errors import RequestError, brief
from kvdemo.fields import option
from kvdemo.request import Lane
from kvdemo.sizes import GROUP, Storage
from kvdemo.strategies import Budget, Strategy, attention_matching
from kvdemo.strategies.base import BITS
from kvdemo.strategies.prefixkv import PrefixKV

MAX_TOKENS = 1_000_000_000
MAX_BATCH = 1_000_000
MAX_DIMENSION = 1_000_000  # any number that a config states of its shape

# Layers, KV heads and head width, from the publishers' configs.
SHAPES = {
    "Llama 3.1 8B": (32, 8, 128),
    "Llama 3.1 70B": (80, 8, 128),
    "Mistral 7B": (32, 8, 128),
    "Qwen2.5 7B": (28, 4, 128),
    "Qwen2.5 1.5B": (28, 2, 128),
    "Baichuan 2 13B": (40, 40, 128),
    "SmolLM2 135M": (30, 3, 64),
}


def shape_of(config: dict[str, Any]) -> tuple[int, int, int]:
    """Layers, KV heads and head width, under any of the names that publishers give them."""
    config = fields.convert(config.get("text_config") or config, dict, "text_config")

    def number(*names: str) -> int:
        name = next((name for name in names if config.get(name) is not None), None)
        return _count(config[name], name, MAX_DIMENSION) if name else 0

    if config.get("kv_lora_rank"):
        raise RequestError("The model caches a latent vector (kv_lora_rank), not keys and values per head.")
    layers, heads = number("num_hidden_layers", "n_layer"), number("num_attention_heads", "n_head")
    width = number("head_dim", "kv_channels") or (heads and number("hidden_size", "n_embd") // heads)
    if not (layers and heads and width):
        raise RequestError("The config does not state its layers, heads and hidden size.")
    if config.get("multi_query") and not config.get("new_decoder_architecture"):  # Falcon 7B, StarCoder
        return layers, 1, width
    return layers, number("num_key_value_heads", "num_kv_heads", "multi_query_group_num") or heads, width


def _count(value: object, name: str, limit: int) -> int:
    """A whole number from 1 to `limit`. A config, a flag or a form may give anything."""
    if isinstance(value, int | float) and not isinstance(value, bool) and 1 <= value <= limit and value == int(value):
        return int(value)
    given = "blank" if value in (None, "") else brief(value)
    raise RequestError(f"{name} must be a whole number from 1 to {limit:,}, not {given}.")


@dataclass(frozen=True)
class Deployment:
    """`batch` contexts of `tokens` each, just after compression, counted as a report's `size` is."""

    layers: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    tokens: int = 32_768
    batch: int = 1
    ratio: float = option(0.0, low=0, high=1)
    bits: int | None = option(None, choices=BITS)
    budget: int | None = option(None, low=1)  # entries per head at any length, in place of the ratio
    protected: int = option(0, low=0)  # entries per head that stay whatever the ratio or budget
    biased: bool = False  # each entry also has a bias

    def __post_init__(self) -> None:
        limits = {"tokens": MAX_TOKENS, "batch": MAX_BATCH}
        for name in ("layers", "kv_heads", "head_dim", "tokens", "batch"):
            _count(getattr(self, name), name, limits.get(name, MAX_DIMENSION))
        fields.check(self)

    @property
    def kept(self) -> int:
        """Entries per head; their mean, where heads or layers share a budget."""
        allowed = Budget(self.ratio, self.budget).per_head(self.tokens)
        return min(self.tokens, max(allowed, self.protected))

    @property
    def full_bytes(self) -> int:
        """With 16-bit keys and values, every layer holding every token."""
        return self._heads * Storage(self.head_dim).nbytes(self.tokens)

    @property
    def lane_bytes(self) -> int:
        """The newest tokens of a quantised lane wait unquantised for their group to fill. They are taken to be kept."""
        storage = Storage(self.head_dim, self.bits, self.biased)
        whole = min(self.kept, self.tokens - storage.boundary(self.tokens))
        packed = self.kept - whole
        return self._heads * storage.nbytes(whole, packed, key_groups=math.ceil(packed / GROUP))

    @property
    def _heads(self) -> int:
        return self.batch * self.layers * self.kv_heads

    def __str__(self) -> str:
        pruning = f"{100 * self.ratio:.3g}% removed" if self.budget is None else f"{self.kept:,} kept per head"
        quantising = f", at {self.bits} bits" if self.bits else ""
        return (
            f"{size(self.lane_bytes)} against {size(self.full_bytes)} for the full 16-bit cache, "
            f"with {self.batch:,} × {self.tokens:,} tokens and {pruning}{quantising}. "
            "Computed, not measured: it says nothing of quality at that scale."
        )


def scale_lane(lane: Lane, shape: tuple[int, int, int], tokens: Any, batch: Any) -> Deployment:
    """The lane on a model of `shape`: layers, KV heads and head width. `tokens` and `batch` are checked here."""
    if not isinstance(shape, list | tuple) or len(shape) != 3:
        raise RequestError(f"A shape is three numbers (layers, KV heads and head width), not {brief(shape)}.")
    strategy = lane.build()
    ratio, budget = (lane.ratio or 0.0, lane.budget) if strategy.follows_ratio else (0.0, None)
    if isinstance(strategy, PrefixKV) and strategy.profile:
        ratio = fmean(strategy.profile)  # which also serves a model with another number of layers
    storage = strategy.storage(shape[2])
    return Deployment(*shape, tokens, batch, ratio, storage.bits, budget, _protected(strategy), storage.biased)


def _protected(strategy: Strategy) -> int:
    """The sinks, and for PrefixKV the last token too."""
    if isinstance(strategy, attention_matching.AttentionMatching):
        return attention_matching.SINKS
    return getattr(strategy, "sinks", 0) + isinstance(strategy, PrefixKV)


def size(count: float) -> str:
    """Bytes in words."""
    if count >= 1e9:
        return f"{count / 1e9:,.2f} GB"
    return f"{count / 1e6:,.1f} MB" if count >= 1e5 else f"{count / 1e3:.1f} kB"
