"""A loaded model."""

from dataclasses import dataclass

from kvdemo.models.native.decoder import Decoder
from kvdemo.models.tokenizer import Tokenizer
from kvdemo.models.vision import Vision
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
    vision: Vision | None = None

    @property
    def spec(self) -> ModelSpec:
        return self.decoder.spec

    def cache_bytes(self, tokens: int) -> int:
        """Of the unpruned keys and values after `tokens`, in the model's own precision."""
        return self.spec.cache_bytes(tokens, self.decoder.dtype.itemsize)
