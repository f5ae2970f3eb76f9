"""Baichuan and Baichuan 2, 7B and 13B, read as Llama."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

from kvdemo.io.json import read_json
from kvdemo.models.chat_template import Template
from kvdemo.models.converters import weight_files
from kvdemo.models.native.native_decoder import NativeDecoder
from kvdemo.models.tokenizer import Tokenizer, load_tokenizer
from kvdemo.schema.spec import ModelSpec

BAICHUAN_2_VOCABULARY = 125_696
USER, ASSISTANT = 195, 196


def hf_config(raw: dict[str, Any]) -> Any:
    same = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    settings: dict[str, Any] = {name: raw[name] for name in same} | {
        "max_position_embeddings": max(raw.get("max_position_embeddings", 0), raw.get("model_max_length", 0)) or 4096,
        "rms_norm_eps": raw.get("rms_norm_eps", 1e-6),
        "tie_word_embeddings": raw.get("tie_word_embeddings", False),
        "eos_token_id": raw.get("eos_token_id", 2),
    }
    return LlamaConfig(**settings)


def load_hf_model(raw: dict[str, Any], folder: Path, dtype: torch.dtype | None) -> Any:
    def rename(name: str, tensor: Tensor) -> dict[str, Tensor]:
        if "W_pack" in name:
            return weight_files.split(name, "W_pack", ("q_proj", "k_proj", "v_proj"), tensor)
        if name == "lm_head.weight" and raw["vocab_size"] == BAICHUAN_2_VOCABULARY:
            tensor = tensor.to(dtype or torch.float32)
            for rows in tensor.split(4096):  # NormHead
                rows.copy_(torch.nn.functional.normalize(rows.float()))
        return {} if "rotary_emb" in name or name.endswith("future_mask") else {name: tensor}

    return weight_files.load_renamed(LlamaForCausalLM, hf_config(raw), folder, rename, dtype)


def adjust(raw: dict[str, Any], decoder: NativeDecoder) -> None:
    """The 13B models use ALiBi. Their configs state `model_max_length` alone."""
    if raw["hidden_size"] == 5120 or "max_position_embeddings" not in raw:
        decoder.rotary = None
        slopes = alibi_slopes(raw["num_attention_heads"])
        decoder.spec = ModelSpec(tuple(dataclasses.replace(layer, slopes=slopes) for layer in decoder.spec.layers))


def alibi_slopes(heads: int) -> tuple[float, ...]:
    """A geometric series for the largest power of two, then every other term of the next finer one."""
    whole = 1 << (heads.bit_length() - 1)
    exponents = [8 * i / whole for i in range(1, whole + 1)] + [4 * j / whole for j in range(1, 2 * (heads - whole), 2)]
    return tuple(2.0**-exponent for exponent in exponents)


def tokenizer(raw: dict[str, Any], folder: Path) -> Tokenizer:
    result = load_tokenizer(folder, "tokenizer.model")
    settings = folder / "generation_config.json"
    generation = read_json(settings) if settings.is_file() else {}
    # Chat models name their turn ids; base models do not. The ids have no text form that encodes back to them.
    if "user_token_id" in generation or (not generation and raw["vocab_size"] > ASSISTANT):
        user, assistant = generation.get("user_token_id", USER), generation.get("assistant_token_id", ASSISTANT)
        result.template = Template(opening_ids=(user,), closing_ids=(assistant,))
    return result
