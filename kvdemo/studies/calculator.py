"""Cache bytes at deployment scale. Computed from a config's shape, not measured."""

from dataclasses import dataclass
from typing import Any

from kvdemo import fields
from kvdemo.cache.packed import GROUP
from kvdemo.errors import RequestError
from kvdemo.fields import option
from kvdemo.strategies.base import BITS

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
        if name and (value := fields.convert(config[name], int, name)) < 1:
            raise RequestError(f"{name} must be at least 1, not {value}.")
        return value if name else 0

    if config.get("kv_lora_rank"):
        raise RequestError("The model caches a latent vector (kv_lora_rank), not keys and values per head.")
    layers, heads = number("num_hidden_layers", "n_layer"), number("num_attention_heads", "n_head")
    width = number("head_dim", "kv_channels") or (heads and number("hidden_size", "n_embd") // heads)
    if not (layers and heads and width):
        raise RequestError("The config does not state its layers, heads and hidden size.")
    if config.get("multi_query") and not config.get("new_decoder_architecture"):  # Falcon 7B, StarCoder
        return layers, 1, width
    return layers, number("num_key_value_heads", "num_kv_heads", "multi_query_group_num") or heads, width


@dataclass(frozen=True)
class Deployment:
    layers: int = option(32, low=1)
    kv_heads: int = option(8, low=1)
    head_dim: int = option(128, low=1)
    tokens: int = option(32_768, low=1)
    batch: int = option(1, low=1)
    ratio: float = option(0.0, low=0, high=1)
    bits: int | None = option(None, choices=BITS)

    def __post_init__(self) -> None:
        fields.check(self)

    @property
    def full_bytes(self) -> int:
        """With 16-bit keys and values, every layer holding every token."""
        return 2 * self.layers * self.kv_heads * self.head_dim * self.tokens * self.batch * 2

    @property
    def lane_bytes(self) -> int:
        """Quantised numbers also pay for a 16-bit scale and minimum per group, and the newest group stays whole."""
        kept = self.tokens * (1 - self.ratio)
        whole = kept if self.bits is None else min(kept, GROUP)
        packed = (kept - whole) * ((self.bits or 0) + 32 / GROUP) / 16
        return round(self.full_bytes / self.tokens * (whole + packed))

    def __str__(self) -> str:
        return (
            f"{size(self.lane_bytes)} against {size(self.full_bytes)} for the full 16-bit cache, with {self.batch:,} × "
            f"{self.tokens:,} tokens and {self.ratio:.0%} removed{f', at {self.bits} bits' if self.bits else ''}. "
            "Computed, not measured: it says nothing of quality at that scale."
        )


def size(count: float) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
