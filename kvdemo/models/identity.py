"""Tells models apart, so that a cache is only ever used with the model that made it."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvdemo.errors import RequestError
from kvdemo.schema.spec import LayerSpec, ModelSpec

SAMPLES = 256  # from each tensor of weights; reading all of a large model would take seconds


@dataclass(frozen=True)
class Identity:
    name: str
    revision: str | None  # the Hub's commit
    shape: list[str]  # each kind of layer, in words
    weights: str  # a digest

    @classmethod
    def of(cls, name: str, revision: str | None, spec: ModelSpec, weights: str) -> "Identity":
        shape = [f"{len(group.layers)} layers of {_in_words(group.spec)}" for group in spec.groups]
        shape += [f"a recurrent state of {spec.state_numbers:,} numbers"] * bool(spec.state_shapes)
        return cls(name, revision, shape, weights)

    def require(self, other: "Identity", subject: str) -> None:
        """Refuse to use what this model made with `other`. The same weights may go by another name."""
        made = f"{subject} was made with {self.name}"
        if self.shape != other.shape:
            raise RequestError(
                f"{made}, and {other.name} has another shape: {'; '.join(other.shape)}, "
                f"where the cache has {'; '.join(self.shape)}."
            )
        if self.name == other.name and self.revision and other.revision and self.revision != other.revision:
            raise RequestError(f"{made} at revision {self.revision}, not {other.revision}. Compress the text again.")
        if self.weights != other.weights:
            which = "it has changed since: it now has" if self.name == other.name else f"{other.name} is another model:"
            raise RequestError(f"{made}, and {which} other weights or rotary settings. Compress the text again.")


def _in_words(layer: LayerSpec) -> str:
    words = f"{layer.query_heads} query and {layer.kv_heads} KV heads, {layer.key_width} and {layer.value_width} wide"
    return words + f", with a window of {layer.window}" * bool(layer.window) + ", with ALiBi" * bool(layer.slopes)


def weights_digest(stock: Any) -> str:
    """Of a sample of every weight, and of the rotary settings. It is the same in float32 and in bfloat16."""
    rotary = getattr(stock.config.get_text_config(decoder=True), "rope_parameters", None)
    # Quantised weights are left out: some kernels repack them at their first use.
    weights = (weight for weight in stock.parameters() if weight.is_floating_point() and type(weight.data) is Tensor)
    parts = sorted(hashlib.sha256(_sample(weight)).digest() for weight in weights)
    return hashlib.sha256(b"".join(parts) + json.dumps(rotary, sort_keys=True, default=str).encode()).hexdigest()


def _sample(weight: Tensor) -> bytes:
    flat = weight.data.flatten()
    stride = max(1, len(flat) // SAMPLES) | 1  # odd, so that it does not stay in one column
    return flat[::stride].to("cpu", torch.bfloat16).half().numpy().tobytes()
