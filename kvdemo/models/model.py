"""A loaded model."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from kvdemo.errors import RequestError
from kvdemo.models.decoder import Decoder
from kvdemo.models.fingerprint import Fingerprint, current_fingerprint
from kvdemo.models.identity import Identity, prompts_digest, shape_in_words
from kvdemo.models.precision import Float32Reference, key_drift
from kvdemo.models.tokenizer import Tokenizer
from kvdemo.models.vision import Picture, Vision
from kvdemo.schema.request import INT8
from kvdemo.schema.spec import ModelSpec


@dataclass(eq=False)
class Model:
    name: str
    decoder: Decoder
    tokenizer: Tokenizer
    max_positions: int
    vocabulary: int
    eos: frozenset[int]
    weight_bytes: int
    weights_digest: str
    fingerprint: Fingerprint
    revision: str | None = None
    vision: Vision | None = None
    no_pictures_reason: str | None = None  # why it reads no pictures here, if it is a vision model
    float32_reference: Float32Reference | None = None  # if it runs in a lower precision
    adopted: bool = False  # whether it was given as a loaded model, and not by name
    borrowed: Any = None  # a transformers model on the same weights, if the user can still change those
    generation_settings: dict[str, Any] = field(default_factory=dict)  # its publisher's, as keywords of a chat

    @property
    def precision(self) -> str:
        """As a request's `dtype` names it."""
        return INT8 if getattr(self.decoder, "int8", False) else str(self.decoder.dtype).removeprefix("torch.")

    @cached_property
    def precision_drift(self) -> float | None:
        """Measured when it is first wanted, because a ZeroGPU Space has no GPU while it loads its models."""
        return self.float32_reference.drift(self.decoder) if self.float32_reference else None

    @cached_property
    def key_drift(self) -> float:
        return key_drift(self.decoder, self.tokenizer, self.max_positions)

    @property
    def backend(self) -> str:
        return "native" if self.decoder.reads_tables else "transformers"

    @property
    def identity(self) -> Identity:
        shape, prompts = shape_in_words(self.spec), prompts_digest(self.tokenizer)
        return Identity(
            self.name,
            self.revision,
            shape,
            self.weights_digest,
            self.fingerprint,
            prompts,
            self.tokenizer.vocabulary_digest(),
        )

    def check_unchanged(self) -> None:
        if self.borrowed is not None and not self.fingerprint.matches(current_fingerprint(self.borrowed)):
            raise RequestError(
                f"The weights of {self.name} have changed since load_model, which shares them. "
                "Call load_model again, and compress again any cache that it made."
            )

    def spec_for(self, picture: Picture | None) -> ModelSpec:
        """Tokens whose positions have several axes cannot be rotated along one."""
        several_axes = picture and self.vision and self.vision.has_position_axes
        return replace(self.spec, rotation_known=False) if several_axes else self.spec

    @property
    def spec(self) -> ModelSpec:
        return self.decoder.spec

    def cache_bytes(self, tokens: int) -> int:
        """Of the unpruned keys and values after `tokens`, in the model's own precision."""
        return self.spec.cache_bytes(tokens, self.decoder.dtype.itemsize)
