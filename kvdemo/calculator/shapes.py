"""What the calculator needs to know of a model, and the shapes that it has built in."""

from dataclasses import dataclass
from typing import Any, Literal

from kvdemo.errors import RequestError, brief
from kvdemo.schema.spec import LayerSpec
from kvdemo.validation import convert

MAX_LAYERS = 10_000
MAX_DIMENSION = 1_000_000  # any other number that a config states of its shape
MAX_STATE = 10**12

Kind = Literal["full", "sliding", "latent", "recurrent", "shared"]


@dataclass(frozen=True)
class Layers:
    """Layers of one kind and shape. A layer that has both attention and a recurrent state is counted under each."""

    kind: Kind
    count: int
    kv_heads: int = 0
    key_width: int = 0  # of a latent layer, its one vector
    value_width: int = 0
    window: int | None = None
    state: int = 0  # the numbers that one recurrent layer carries

    @property
    def head(self) -> LayerSpec | None:
        """One of their KV heads, if they have any."""
        latent = self.kind == "latent"
        spec = LayerSpec(1, 1, self.key_width, self.value_width, window=self.window, latent=latent)
        return spec if self.kv_heads else None

    def __str__(self) -> str:
        widths = "/".join(map(str, dict.fromkeys([self.key_width, self.value_width])))
        held = {
            "latent": f"one vector of {self.key_width:,}",
            "recurrent": f"a state of {self.state:,} numbers",
            "shared": "reading another layer's entries",
        }.get(self.kind, f"{self.kv_heads} × {widths}")
        window = f", window {self.window:,}" if self.window else ""
        return f"{self.count} {self.kind} {'layer' if self.count == 1 else 'layers'} ({held}{window})"


Shape = list[Layers]


def _attention(count: int, kv_heads: int, width: int, window: int | None = None) -> Layers:
    return Layers("sliding" if window else "full", count, kv_heads, width, width, window)


# From the publishers' configs.
SHAPES: dict[str, Shape] = {
    "Llama 3.1 8B": [_attention(32, 8, 128)],
    "Llama 3.1 70B": [_attention(80, 8, 128)],
    "Mistral 7B": [_attention(32, 8, 128)],
    "Qwen2.5 7B": [_attention(28, 4, 128)],
    "Qwen2.5 1.5B": [_attention(28, 2, 128)],
    "Qwen3 8B": [_attention(36, 8, 128)],
    "Qwen3.5 9B": [Layers("recurrent", 24, state=32 * 128 * 128 + 4 * 8192), _attention(8, 4, 256)],
    "gpt-oss 20B": [_attention(12, 8, 64, 128), _attention(12, 8, 64)],
    "gpt-oss 120B": [_attention(18, 8, 64, 128), _attention(18, 8, 64)],
    "Gemma 3 4B": [_attention(29, 4, 256, 1024), _attention(5, 4, 256)],
    "Gemma 3 27B": [_attention(52, 16, 128, 1024), _attention(10, 16, 128)],
    "Gemma 3n E4B": [_attention(16, 2, 256, 512), _attention(4, 2, 256), Layers("shared", 15)],
    "DeepSeek V3": [Layers("latent", 61, 1, 512 + 64, 512)],
    "Baichuan 2 13B": [_attention(40, 40, 128)],
    "SmolLM2 135M": [_attention(30, 3, 64)],
}


def built_in(name: str) -> Shape | None:
    """Case, spaces and hyphens do not matter."""

    def key(text: str) -> str:
        return "".join(text.lower().replace("-", " ").split())

    return next((shape for known, shape in SHAPES.items() if key(known) == key(name)), None)


def whole_number(value: object, name: str, limit: int) -> int:
    """From 1 to `limit`. A config, a flag or a form may give anything."""
    if isinstance(value, int | float) and not isinstance(value, bool) and 1 <= value <= limit and value == int(value):
        return int(value)
    given = "blank" if value in (None, "") else brief(value)
    raise RequestError(f"{name} must be a whole number from 1 to {limit:,}, not {given}.")


def read_shape(data: Any) -> Shape:
    """From the page, which holds shapes as JSON."""
    shape: Shape = convert(data, Shape, "shape", strict=False)
    whole_number(len(shape), "The number of kinds of layer", MAX_LAYERS)
    for layers in shape:
        names = {"recurrent": ["state"], "shared": []}.get(layers.kind, ["kv_heads", "key_width", "value_width"])
        for name in ("count", *names, *(["window"] if layers.window is not None else [])):
            whole_number(getattr(layers, name), name, MAX_STATE if name == "state" else MAX_DIMENSION)
    return shape
