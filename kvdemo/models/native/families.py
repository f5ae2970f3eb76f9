"""Takes a transformers model apart into a NativeDecoder. Each layer is freed as it is converted."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kvdemo.models.native.linear import Linear
from kvdemo.models.native.native_decoder import Block, NativeDecoder, Norms
from kvdemo.models.native.pointwise import Function, Gate, activation, norm
from kvdemo.models.rope import Rotary
from kvdemo.models.stored_weights import StoredLinear
from kvdemo.schema.spec import LayerSpec, ModelSpec

TEXT_FAMILIES = ("llama", "qwen2", "qwen3", "mistral", "gemma3_text", "phi3", "gpt2", "opt")
VISION_FAMILIES = ("idefics3", "smolvlm", "llava", "chameleon")
NEITHER: tuple[Function | None, Function | None] = None, None  # of attention and the MLP has a norm in some place


def knows(hf_model: Any) -> bool:
    """Whether it is worth converting. The result is checked against transformers all the same."""
    config = hf_model.config
    if getattr(config, "quantization_config", None) or any(map(_is_altered, hf_model.modules())):
        return False
    if config.model_type in VISION_FAMILIES:
        return config.get_text_config().model_type in ("llama", "mistral", "qwen2", "chameleon")
    return config.model_type in TEXT_FAMILIES


def _is_altered(module: nn.Module) -> bool:
    """By an adapter or a hook, which converting would drop. In 16 bits the check could miss a small one."""
    code = [type(module), *module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    known = "torch.nn.modules", "transformers.", StoredLinear.__module__
    return any(not getattr(part, "__module__", "").startswith(known) for part in code)


def convert(hf_model: Any, device: torch.device) -> NativeDecoder:
    """Consumes `hf_model`'s text layers."""
    hf_model.requires_grad_(False)
    converters: dict[str, Callable[[Any, torch.device], NativeDecoder]] = {"gpt2": _gpt2, "opt": _opt}
    return converters.get(hf_model.config.model_type, _rotary)(hf_model, device)


def _drain(layers: nn.ModuleList) -> Iterator[Any]:
    while len(layers):
        yield layers.pop(0)


def _linear(owner: Any, device: torch.device, first: Function | None, *alternatives: tuple[str, ...]) -> Linear:
    names = next(names for names in alternatives if hasattr(owner, names[0]))
    return Linear([getattr(owner, name) for name in names], device, first)


def _rotary(hf_model: Any, device: torch.device) -> NativeDecoder:
    body = (
        getattr(hf_model.model, "text_model", None) or getattr(hf_model.model, "language_model", None) or hf_model.model
    )
    config, attentions = body.config, [layer.self_attn for layer in body.layers]
    kv_heads = config.num_key_value_heads
    always = getattr(config, "sliding_window", None) if config.model_type in ("mistral", "phi3") else None
    group, head_dim = config.num_attention_heads // kv_heads, attentions[0].head_dim
    layers = tuple(
        LayerSpec(kv_heads, group, head_dim, head_dim, attention.scaling, getattr(attention, "sliding_window", always))
        for attention in attentions
    )
    del attentions
    head = Linear([hf_model.lm_head], device)
    del hf_model.lm_head
    body.embed_tokens.to(device)
    return NativeDecoder(
        ModelSpec(layers),
        tokens=body.embed_tokens.forward,
        blocks=[_rotary_block(layer, device, getattr(config, "swin_norm", False)) for layer in _drain(body.layers)],
        final=[norm(body.norm, device)],
        head=head,
        anchor=body.embed_tokens.weight,
        rotary=Rotary(body.rotary_emb, len(layers)),
        logit_cap=getattr(config, "final_logit_softcapping", None),
    )


def _rotary_block(layer: Any, device: torch.device, norm_after: bool) -> Block:
    attention, mlp = layer.self_attn, layer.mlp
    norms = norm(layer.input_layernorm, device), norm(layer.post_attention_layernorm, device)
    before, after = (NEITHER, norms) if norm_after else (norms, NEITHER)
    if hasattr(layer, "pre_feedforward_layernorm"):
        before = norms[0], norm(layer.pre_feedforward_layernorm, device)
        after = norms[1], norm(layer.post_feedforward_layernorm, device)
    return Block(
        qkv=_linear(attention, device, before[0], ("qkv_proj",), ("q_proj", "k_proj", "v_proj")),
        out=Linear([attention.o_proj], device),
        up=_linear(mlp, device, before[1], ("gate_up_proj",), ("gate_proj", "up_proj")),
        down=Linear([mlp.down_proj], device, Gate(activation(getattr(mlp, "act_fn", None) or mlp.activation_fn))),
        attention_norms=Norms(after[0]),
        mlp_norms=Norms(after[1]),
        query_norm=norm(attention.q_norm, device) if hasattr(attention, "q_norm") else None,
        key_norm=norm(attention.k_norm, device) if hasattr(attention, "k_norm") else None,
    )


def _ungrouped(attentions: list[Any]) -> ModelSpec:
    layers = (
        LayerSpec(attention.num_heads, 1, attention.head_dim, attention.head_dim, attention.scaling)
        for attention in attentions
    )
    return ModelSpec(tuple(layers), learned_positions=True)


def _gpt2(hf_model: Any, device: torch.device) -> NativeDecoder:
    body = hf_model.transformer
    spec = _ungrouped([layer.attn for layer in body.h])
    head = Linear([hf_model.lm_head], device)
    blocks = [
        Block(
            qkv=Linear([layer.attn.c_attn], device, norm(layer.ln_1, device)),
            out=Linear([layer.attn.c_proj], device),
            up=Linear([layer.mlp.c_fc], device, norm(layer.ln_2, device)),
            down=Linear([layer.mlp.c_proj], device, activation(layer.mlp.act)),
        )
        for layer in _drain(body.h)
    ]
    body.wte.to(device)
    positions = body.wpe.weight.detach().to(device)
    final = [norm(body.ln_f, device)]
    return NativeDecoder(spec, body.wte.forward, blocks, final, head, body.wte.weight, learned_positions=positions)


def _opt(hf_model: Any, device: torch.device) -> NativeDecoder:
    body = hf_model.model.decoder
    spec = _ungrouped([layer.self_attn for layer in body.layers])
    head = Linear([hf_model.lm_head], device)
    blocks = [_opt_block(layer, device, hf_model.config.do_layer_norm_before) for layer in _drain(body.layers)]
    final = [norm(body.final_layer_norm, device)] if body.final_layer_norm else []
    if body.project_out:
        final.append(Linear([body.project_out], device))
    tokens = nn.Sequential(*filter(None, [body.embed_tokens, body.project_in])).to(device)
    positions: Tensor = body.embed_positions.weight.detach()[body.embed_positions.offset :].to(device)
    return NativeDecoder(
        spec, tokens.forward, blocks, final, head, body.embed_tokens.weight, learned_positions=positions
    )


def _opt_block(layer: Any, device: torch.device, norm_before: bool) -> Block:
    norms = norm(layer.self_attn_layer_norm, device), norm(layer.final_layer_norm, device)
    before, merged = (norms, NEITHER) if norm_before else (NEITHER, norms)
    return Block(
        qkv=_linear(layer.self_attn, device, before[0], ("q_proj", "k_proj", "v_proj")),
        out=Linear([layer.self_attn.out_proj], device),
        up=Linear([layer.fc1], device, before[1]),
        down=Linear([layer.fc2], device, activation(layer.activation_fn)),
        attention_norms=Norms(merged=merged[0]),
        mlp_norms=Norms(merged=merged[1]),
    )
