"""Tells models apart, so that a cache is only ever used with the model that made it."""

import contextlib
import hashlib
import json
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvdemo.errors import RequestError
from kvdemo.models.fingerprint import Fingerprint
from kvdemo.models.tokenizer import Tokenizer
from kvdemo.models.weight_sketch import plain_weights
from kvdemo.schema.spec import LayerSpec, ModelSpec

SAMPLES = 256  # from each tensor of weights; reading all of a large model would take seconds


@dataclass(frozen=True)
class Identity:
    name: str
    revision: str | None  # the Hub's commit
    shape: list[str]  # each kind of layer, in words
    weights: str  # a digest, by which a cache that was saved without the next two is checked
    fingerprint: Fingerprint | None = None
    prompts: str | None = None  # a digest of how it writes a conversation; None without a tokenizer
    vocabulary: str | None = None  # a digest of the tokenizer's

    def require(self, other: "Identity", subject: str) -> None:
        """Refuse to use what this model made with `other`, which may have another name, revision or precision."""
        made = f"{subject} was made with {self.name}"
        if self.shape != other.shape:
            raise RequestError(
                f"{made}, and {other.name} has another shape: {'; '.join(other.shape)}, "
                f"where the cache has {'; '.join(self.shape)}."
            )
        ours, theirs = self.fingerprint, other.fingerprint
        if not (ours.matches(theirs) if ours and theirs else self.weights == other.weights):
            difference = "other weights, adapters or settings"
        elif _differ(self.prompts, other.prompts) or _differ(self.vocabulary, other.vocabulary):
            difference = "another tokenizer or chat template"
        else:
            return
        which = "it has changed since: it now has" if self.name == other.name else f"{other.name} is another model:"
        earlier = f", or load the model with revision={self.revision!r}" * (self.revision not in (None, other.revision))
        raise RequestError(f"{made}, and {which} {difference}. Compress the text again{earlier}.")


def _differ(ours: str | None, theirs: str | None) -> bool:
    return bool(ours and theirs and ours != theirs)


def shape_in_words(spec: ModelSpec) -> list[str]:
    shape = [f"{len(group.layers)} layers of {_in_words(group.spec)}" for group in spec.groups]
    return shape + [f"a recurrent state of {spec.state_numbers:,} numbers"] * bool(spec.state_shapes)


def prompts_digest(tokenizer: Tokenizer) -> str | None:
    if not tokenizer.reads_text:
        return None
    template, text = tokenizer.template, "Where is the 3rd key, Zoë?\n\n  鍵 (31.5%)"
    turns = [
        {"role": role, "content": content}
        for role, content in (("user", text), ("assistant", "Here."), ("user", "Thanks."))
    ]
    with contextlib.suppress(RequestError):  # a template may allow only one turn
        text = tokenizer.chat.render(turns) if tokenizer.chat else text
    ids = [*template.opening_ids, *tokenizer.encode(template.opening + text + template.closing), *template.closing_ids]
    return hashlib.sha256(json.dumps(ids).encode()).hexdigest()


def _in_words(layer: LayerSpec) -> str:
    words = f"{layer.query_heads} query and {layer.kv_heads} KV heads, {layer.key_width} and {layer.value_width} wide"
    return words + f", with a window of {layer.window}" * bool(layer.window) + ", with ALiBi" * bool(layer.slopes)


def weights_digest(hf_model: Any) -> str:
    """Of a sample of every weight, and of the rotary settings. It is the same in float32 and in bfloat16."""
    rotary = getattr(hf_model.config.get_text_config(decoder=True), "rope_parameters", None)
    weights = plain_weights(hf_model).values()
    parts = sorted(hashlib.sha256(_sample(weight)).digest() for weight in weights)
    return hashlib.sha256(b"".join(parts) + json.dumps(rotary, sort_keys=True, default=str).encode()).hexdigest()


def _sample(weight: Tensor) -> bytes:
    flat = weight.data.flatten()
    stride = max(1, len(flat) // SAMPLES) | 1  # odd, so that it does not stay in one column
    return flat[::stride].to("cpu", torch.bfloat16).half().numpy().tobytes()
