"""Untouched transformers, as the benchmark's baseline, and real model shapes with random weights."""

import time
from typing import Any

import torch
import transformers

from kvdemo.errors import unknown
from kvdemo.models import backends, hub
from kvdemo.models.load import load_model, placement, quantised
from kvdemo.models.model import Model
from kvdemo.models.shared_weights import sharing_weights
from kvdemo.models.tokenizer import Tokenizer
from kvdemo.schema.request import INT8

# The family, and the `_FIELDS` of its config. 1.7b is SmolLM2's shape, and the others are Qwen2.5's.
RANDOM_SHAPES = {
    "random-tiny": ("qwen2", 64, 128, 2, 4, 2, 512),
    "random-1.5b": ("qwen2", 1536, 8960, 28, 12, 2, 151_936),
    "random-1.7b": ("llama", 2048, 8192, 24, 32, 32, 49_152),
    "random-7b": ("qwen2", 3584, 18_944, 28, 28, 4, 152_064),
}
_FIELDS = (
    "model_type",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)


def load_pair(name: str, precision: str | None = None) -> tuple[Model, Any]:
    """The same weights twice: in kvdemo's decoder, and in transformers' class."""
    device, dtype = placement(None, precision)
    loader: Any = transformers.AutoModelForCausalLM
    if not name.startswith("random-"):
        model = load_model(name, dtype=precision)
        return model, loader.from_pretrained(hub.fetch(name, lambda *_: None), dtype=dtype).to(device)
    if name not in RANDOM_SHAPES:
        raise unknown("random shape", name, RANDOM_SHAPES)
    settings: dict[str, Any] = dict(zip(_FIELDS, RANDOM_SHAPES[name], strict=True))
    config = transformers.AutoConfig.for_model(**settings, max_position_embeddings=32_768)
    torch.manual_seed(0)
    with device:
        hf_model = loader.from_config(config, dtype=dtype).eval()
    model = backends.build(name, lambda: sharing_weights(hf_model), Tokenizer(), device)
    return quantised(model) if precision == INT8 else model, hf_model


class Clock:
    """A streamer: `generate` hands it the prompt and then each token, already on the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def token_times(hf_model: Any, ids: list[int], steps: int, static: bool) -> list[float]:
    """When each new token of one greedy `generate` arrived."""
    # The publisher's settings would end it early, and add work that no lane does, such as a repetition penalty.
    hf_model.generation_config = transformers.GenerationConfig()
    clock, prompt = Clock(), torch.tensor([ids], device=hf_model.device)
    hf_model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=steps,
        do_sample=False,
        pad_token_id=0,
        streamer=clock,
        cache_implementation="static" if static else None,
        disable_compile=True,
    )
    hf_model.__dict__.pop("_cache", None)  # so that the next run's memory is its own
    return clock.times[1:]
