"""Cache bytes at deployment scale. Computed from a config's shape, not measured."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from kvdemo.cache.formats.base import NUMBER_BYTES, Counts
from kvdemo.engine.plan import resolve_lane
from kvdemo.errors import RequestError, brief
from kvdemo.schema.lane import Lane
from kvdemo.schema.spec import LayerSpec, ModelSpec
from kvdemo.strategies.prefixkv import LayerImportance, Profile
from kvdemo.strategies.ranking import Budget
from kvdemo.strategies.recipe import Recipe
from kvdemo.validation import convert

MAX_TOKENS = 1_000_000_000
MAX_BATCH = 1_000_000
MAX_DIMENSION = 1_000_000  # any number that a config states of its shape


class Shape(NamedTuple):
    layers: int
    kv_heads: int
    head_dim: int
    sliding_layers: int = 0  # how many of the layers see only a window
    window: int = 0


# From the publishers' configs.
SHAPES = {
    "Llama 3.1 8B": Shape(32, 8, 128),
    "Llama 3.1 70B": Shape(80, 8, 128),
    "Mistral 7B": Shape(32, 8, 128),
    "Qwen2.5 7B": Shape(28, 4, 128),
    "Qwen2.5 1.5B": Shape(28, 2, 128),
    "Baichuan 2 13B": Shape(40, 40, 128),
    "SmolLM2 135M": Shape(30, 3, 64),
}


def shape_of(config: dict[str, Any]) -> Shape:
    """Read under any of the names that publishers give these numbers."""
    config = convert(config.get("text_config") or config, dict, "text_config")
    if config.get("kv_lora_rank"):
        raise RequestError("The model caches a latent vector (kv_lora_rank), not keys and values per head.")
    layers, heads = _number(config, "num_hidden_layers", "n_layer"), _number(config, "num_attention_heads", "n_head")
    width = _number(config, "head_dim", "kv_channels") or (heads and _number(config, "hidden_size", "n_embd") // heads)
    if not (layers and heads and width):
        raise RequestError("The config does not state its layers, heads and hidden size.")
    if config.get("multi_query") and not config.get("new_decoder_architecture"):  # Falcon 7B, StarCoder
        kv_heads = 1
    else:
        kv_heads = _number(config, "num_key_value_heads", "num_kv_heads", "multi_query_group_num") or heads
    sliding = _sliding_layers(config, layers)
    return Shape(layers, kv_heads, width, sliding, sliding and _number(config, "sliding_window"))


def _sliding_layers(config: dict[str, Any], layers: int) -> int:
    family = config.get("model_type")
    if not config.get("sliding_window") or config.get("use_sliding_window") is False:
        return 0
    if isinstance(kinds := config.get("layer_types"), list):
        return kinds[:layers].count("sliding_attention")
    if config.get("use_sliding_window"):  # Qwen
        return max(0, layers - convert(config.get("max_window_layers", 28), int, "max_window_layers"))
    # Every so many layers, one is global.
    period = _number(config, "sliding_window_pattern") or (6 if family == "gemma3_text" else 2 * (family == "gemma2"))
    return layers - layers // period if period else layers


def _number(config: dict[str, Any], *names: str) -> int:
    name = next((name for name in names if config.get(name) is not None), None)
    return _count(config[name], name, MAX_DIMENSION) if name else 0


def _count(value: object, name: str, limit: int) -> int:
    """A whole number from 1 to `limit`. A config, a flag or a form may give anything."""
    if isinstance(value, int | float) and not isinstance(value, bool) and 1 <= value <= limit and value == int(value):
        return int(value)
    given = "blank" if value in (None, "") else brief(value)
    raise RequestError(f"{name} must be a whole number from 1 to {limit:,}, not {given}.")


@dataclass(frozen=True)
class Deployment:
    """`batch` contexts of `tokens` each, just after compression, counted as a report's `size` is."""

    shape: Shape
    tokens: int
    batch: int
    recipe: Recipe
    budget: Budget
    bits: int | None

    def kept(self, layer: LayerSpec) -> int:
        """Entries per head; their mean, where heads or layers share a budget."""
        visible, scorer = layer.visible(self.tokens), self.recipe.scorer
        if not scorer:
            return visible
        sinks = max(0, scorer.sinks - layer.first_visible(self.tokens))
        protected = sinks + scorer.newest * isinstance(scorer, LayerImportance)  # only PrefixKV insists on its newest
        return min(visible, max(self.budget.per_head(visible), protected))

    @property
    def _heads(self) -> dict[LayerSpec, int]:
        """One head of each kind of layer, and how many there are like it."""
        layers, kv_heads, width, sliding, window = self.shape
        kinds = ((None, layers - sliding), (window, sliding))
        return {
            LayerSpec(1, 1, width, width, window=own): self.batch * kv_heads * count for own, count in kinds if count
        }

    @property
    def full_bytes(self) -> int:
        """With 16-bit keys and values. A sliding layer holds only its window."""
        return sum(
            count * ModelSpec((head,)).cache_bytes(self.tokens, NUMBER_BYTES) for head, count in self._heads.items()
        )

    @property
    def lane_bytes(self) -> int:
        return sum(count * self._head_bytes(head) for head, count in self._heads.items())

    def _head_bytes(self, head: LayerSpec) -> int:
        kept, scorer = self.kept(head), self.recipe.scorer

        def held_from(first: int) -> Counts:
            """The newest tokens are kept where the recipe favours them, and elsewhere as often as any others."""
            newest = self.tokens - first
            if not scorer or newest >= head.visible(self.tokens):
                return np.array([[min(kept, newest)]])
            if self.recipe.policy or scorer.newest >= newest:
                return np.array([[min(newest, kept - min(kept, scorer.sinks))]])
            return np.array([[newest * kept // head.visible(self.tokens)]])

        return self.recipe.encoding.nbytes(ModelSpec((head,)), held_from, self.tokens)

    def __str__(self) -> str:
        pruning = f"{100 * self.budget.ratio:.3g}% removed"
        if self.budget.entries:
            pruning = f"{max(map(self.kept, self._heads)):,} kept per head"
        quantising = f", at {self.bits} bits" if self.bits else ""
        sliding, window = self.shape.sliding_layers, self.shape.window
        windows = f"{sliding} sliding layers hold only their window of {window:,} tokens. " if sliding else ""
        return (
            f"{size(self.lane_bytes)} against {size(self.full_bytes)} for the full 16-bit cache, "
            f"with {self.batch:,} × {self.tokens:,} tokens and {pruning}{quantising}. {windows}"
            "Computed, not measured: it says nothing of quality at that scale."
        )


def scale_lane(lane: Lane, shape: Any, tokens: Any, batch: Any) -> Deployment:
    """The lane on a model of `shape`. That, `tokens` and `batch` are checked here."""
    plan = resolve_lane(lane)
    budget = plan.budget if plan.recipe.scorer else Budget()
    if isinstance(plan.recipe.allocator, Profile):
        budget = Budget(fmean(plan.recipe.allocator.ratios))  # which also serves a model with another number of layers
    tokens, batch = _count(tokens, "tokens", MAX_TOKENS), _count(batch, "batch", MAX_BATCH)
    return Deployment(_checked(shape), tokens, batch, plan.recipe, budget, lane.bits)


def _checked(shape: Any) -> Shape:
    if not isinstance(shape, list | tuple) or len(shape) not in (3, 5):
        raise RequestError(f"A shape is three numbers (layers, KV heads and head width), not {brief(shape)}.")
    numbers = shape if any(shape[3:]) else shape[:3]
    checked = Shape(*(_count(value, name, MAX_DIMENSION) for name, value in zip(Shape._fields, numbers, strict=False)))
    return checked._replace(sliding_layers=min(checked.sliding_layers, checked.layers))


def size(count: float) -> str:
    """Bytes in words."""
    if count >= 1e9:
        return f"{count / 1e9:,.2f} GB"
    return f"{count / 1e6:,.1f} MB" if count >= 1e5 else f"{count / 1e3:.1f} kB"
