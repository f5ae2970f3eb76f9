"""Mi:dm bitext-S, read as StableLM."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import StableLmConfig, StableLmForCausalLM

from kvdemo.errors import RequestError
from kvdemo.models.chat_template import Template
from kvdemo.models.converters import weight_files
from kvdemo.models.native.native_decoder import NativeDecoder
from kvdemo.models.tokenizer import Tokenizer, load_tokenizer

_RENAMED = {
    "transformer.wte.": "model.embed_tokens.",
    "transformer.ln_f.": "model.norm.",
    "transformer.h.": "model.layers.",
    ".ln_1.": ".input_layernorm.",
    ".ln_2.": ".post_attention_layernorm.",
    ".attn.c_proj.": ".self_attn.o_proj.",
    ".attn.c_attn.": ".self_attn.c_attn.",
    ".mlp.c_proj.": ".mlp.down_proj.",
}
_DROPPED = (".attn.bias", ".attn.masked_bias", ".inv_freq")
_SPELLINGS = {"\n": "<[!newline]>", "\t": "<[!tab]>"}


def hf_config(raw: dict[str, Any]) -> Any:
    if raw.get("use_absolute_position_embedding") or not raw.get("use_rotary_position_embedding", True):
        raise RequestError("This Mi:dm config sets use_absolute_position_embedding; only rotary positions work.")
    if raw.get("activation_function") != "silu":
        raise RequestError(f"This Mi:dm config has the activation {raw.get('activation_function')!r}, not 'silu'.")
    rotary = raw.get("rotary_percentage", 1.0)
    settings = {
        "vocab_size": raw["vocab_size"],
        "hidden_size": raw["n_embd"],
        "intermediate_size": raw.get("n_inner") or 4 * raw["n_embd"],
        "num_hidden_layers": raw["n_layer"],
        "num_attention_heads": raw["n_head"],
        "num_key_value_heads": raw["n_head"],
        "max_position_embeddings": raw["n_positions"],
        "layer_norm_eps": raw.get("layer_norm_epsilon", 1e-5),
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": rotary},
        "tie_word_embeddings": raw.get("tie_word_embeddings", True),
        "eos_token_id": raw.get("eos_token_id"),
    }
    return StableLmConfig(**settings)


def load_hf_model(raw: dict[str, Any], folder: Path, dtype: torch.dtype | None) -> Any:
    def rename(name: str, tensor: Tensor) -> dict[str, Tensor]:
        if name.endswith(_DROPPED):
            return {}
        if ".ln_" in name and name.endswith(".weight") and raw.get("normalization_type") == "layernorm1p":
            tensor = tensor.float() + 1
        for old, new in _RENAMED.items():
            name = name.replace(old, new)
        if "c_attn" in name:
            return weight_files.split(name, "c_attn", ("q_proj", "k_proj", "v_proj"), tensor)
        return weight_files.split(name, "c_fc", ("gate_proj", "up_proj"), tensor) if "c_fc" in name else {name: tensor}

    return weight_files.load_renamed(StableLmForCausalLM, hf_config(raw), folder, rename, dtype)


def adjust(raw: dict[str, Any], decoder: NativeDecoder) -> None:
    """`scale_qk_by_inverse_layer_idx` cancels itself in the publisher's code; the other two flags do not."""
    scale = decoder.spec.layers[0].key_width ** -0.5 if raw.get("scale_attn_weights", True) else 1.0
    falls = raw.get("scale_attn_by_inverse_layer_idx", False)
    layers = (
        dataclasses.replace(layer, scale=scale / (number if falls else 1))
        for number, layer in enumerate(decoder.spec.layers, 1)
    )
    decoder.spec = dataclasses.replace(decoder.spec, layers=tuple(layers))


def tokenizer(raw: dict[str, Any], folder: Path) -> Tokenizer:
    result = load_tokenizer(folder, "midm_bitext_tokenizer.model", _SPELLINGS)
    result.template = Template(opening="###User;", closing="\n###Midm;")
    return result
