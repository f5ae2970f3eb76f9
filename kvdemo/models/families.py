"""Takes a stock transformers model apart into a Decoder. Each layer is freed as it is converted."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kvdemo.errors import RequestError
from kvdemo.geometry import Geometry
from kvdemo.models.decoder import Block, Decoder, Function, Norms
from kvdemo.models.linear import Linear
from kvdemo.models.rope import Rotary

# Each is tested against stock transformers. Others may look alike and be silently wrong.
TEXT_FAMILIES = ("llama", "qwen2", "qwen3", "mistral", "gemma3_text", "phi3", "gpt2", "opt")
VISION_FAMILIES = ("idefics3", "smolvlm", "llava", "chameleon")


def refuse_family(name: str, family: object, known: tuple[str, ...]) -> RequestError:
    return RequestError(f"{name} is of the family {family!r}, which is not supported. Supported: {', '.join(known)}.")


def convert(stock: Any, device: torch.device) -> Decoder:
    """Consumes `stock`'s text layers."""
    stock.requires_grad_(False)
    converters: dict[str, Callable[[Any, torch.device], Decoder]] = {"gpt2": _gpt2, "opt": _opt}
    return converters.get(stock.config.model_type, _rotary)(stock, device)


def _drain(layers: nn.ModuleList) -> Iterator[Any]:
    while len(layers):
        yield layers.pop(0)


def _norm(module: Any, device: torch.device) -> Function:
    """The module's function, without nn.Module's per-call cost."""
    module.to(device)
    weight = module.weight
    if type(module) is nn.LayerNorm:
        bias, shape = module.bias, module.normalized_shape
        return lambda x: F.layer_norm(x, shape, weight, bias, module.eps)
    if type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon"):
        size, eps = tuple(weight.shape), module.variance_epsilon
        if weight.device.type != "cpu" or weight.dtype != torch.float32:
            return lambda x: torch.rms_norm(x, size, weight, eps)
        # The same in four operations. On a CPU torch takes ten, and for a few rows their overhead is the whole cost.
        gain, floor = weight.detach() * size[0] ** 0.5, torch.tensor((eps * size[0]) ** 0.5)
        return lambda x: (x * gain).div_(torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot_(floor))
    forward: Function = module.forward
    return forward


def _activation(module: Any) -> Function:
    name = type(module).__name__
    if name == "NewGELUActivation":  # the same formula, in one operation
        return lambda x: F.gelu(x, approximate="tanh")
    forward: Function = F.silu if "SiLU" in name else module.forward
    return forward


def _linear(owner: Any, device: torch.device, *alternatives: tuple[str, ...]) -> Linear:
    names = next(names for names in alternatives if hasattr(owner, names[0]))
    return Linear([getattr(owner, name) for name in names], device)


def _rotary(stock: Any, device: torch.device) -> Decoder:
    body = getattr(stock.model, "text_model", None) or getattr(stock.model, "language_model", None) or stock.model
    config, attentions = body.config, [layer.self_attn for layer in body.layers]
    kv_heads = config.num_key_value_heads
    always = getattr(config, "sliding_window", None) if config.model_type in ("mistral", "phi3") else None
    geometry = Geometry(
        layers=len(attentions),
        kv_heads=kv_heads,
        group=config.num_attention_heads // kv_heads,
        head_dim=attentions[0].head_dim,
        scales=tuple(attention.scaling for attention in attentions),
        windows=tuple(getattr(attention, "sliding_window", always) for attention in attentions),
    )
    del attentions
    head = Linear([stock.lm_head], device)
    del stock.lm_head
    body.embed_tokens.to(device)
    return Decoder(
        geometry,
        tokens=body.embed_tokens.forward,
        blocks=[_rotary_block(layer, device, getattr(config, "swin_norm", False)) for layer in _drain(body.layers)],
        final=[_norm(body.norm, device)],
        head=head,
        anchor=body.embed_tokens.weight,
        rotary=Rotary(body.rotary_emb, geometry.layers),
        logit_cap=getattr(config, "final_logit_softcapping", None),
    )


def _rotary_block(layer: Any, device: torch.device, norm_after: bool) -> Block:
    attention, mlp = layer.self_attn, layer.mlp
    first, second = _norm(layer.input_layernorm, device), _norm(layer.post_attention_layernorm, device)
    if hasattr(layer, "pre_feedforward_layernorm"):
        around_mlp = _norm(layer.pre_feedforward_layernorm, device), _norm(layer.post_feedforward_layernorm, device)
        norms = Norms(first, second), Norms(*around_mlp)
    else:
        norms = (Norms(after=first), Norms(after=second)) if norm_after else (Norms(first), Norms(second))
    return Block(
        attention_norms=norms[0],
        qkv=_linear(attention, device, ("qkv_proj",), ("q_proj", "k_proj", "v_proj")),
        out=Linear([attention.o_proj], device),
        mlp_norms=norms[1],
        up=_linear(mlp, device, ("gate_up_proj",), ("gate_proj", "up_proj")),
        activation=_activation(getattr(mlp, "act_fn", None) or mlp.activation_fn),
        down=Linear([mlp.down_proj], device),
        query_norm=_norm(attention.q_norm, device) if hasattr(attention, "q_norm") else None,
        key_norm=_norm(attention.k_norm, device) if hasattr(attention, "k_norm") else None,
    )


def _ungrouped(attentions: list[Any]) -> Geometry:
    first, scales = attentions[0], tuple(attention.scaling for attention in attentions)
    return Geometry(len(scales), first.num_heads, 1, first.head_dim, scales, (None,) * len(scales))


def _gpt2(stock: Any, device: torch.device) -> Decoder:
    body = stock.transformer
    geometry = _ungrouped([layer.attn for layer in body.h])
    head = Linear([stock.lm_head], device)
    blocks = [
        Block(
            attention_norms=Norms(_norm(layer.ln_1, device)),
            qkv=Linear([layer.attn.c_attn], device),
            out=Linear([layer.attn.c_proj], device),
            mlp_norms=Norms(_norm(layer.ln_2, device)),
            up=Linear([layer.mlp.c_fc], device),
            activation=_activation(layer.mlp.act),
            down=Linear([layer.mlp.c_proj], device),
            gated=False,
        )
        for layer in _drain(body.h)
    ]
    body.wte.to(device)
    positions = body.wpe.weight.detach().to(device)
    final = [_norm(body.ln_f, device)]
    return Decoder(geometry, body.wte.forward, blocks, final, head, body.wte.weight, learned_positions=positions)


def _opt(stock: Any, device: torch.device) -> Decoder:
    body = stock.model.decoder
    geometry = _ungrouped([layer.self_attn for layer in body.layers])
    head = Linear([stock.lm_head], device)
    place = "before" if stock.config.do_layer_norm_before else "merged"
    blocks = [
        Block(
            attention_norms=Norms(**{place: _norm(layer.self_attn_layer_norm, device)}),
            qkv=_linear(layer.self_attn, device, ("q_proj", "k_proj", "v_proj")),
            out=Linear([layer.self_attn.out_proj], device),
            mlp_norms=Norms(**{place: _norm(layer.final_layer_norm, device)}),
            up=Linear([layer.fc1], device),
            activation=_activation(layer.activation_fn),
            down=Linear([layer.fc2], device),
            gated=False,
        )
        for layer in _drain(body.layers)
    ]
    final = [_norm(body.final_layer_norm, device)] if body.final_layer_norm else []
    if body.project_out:
        final.append(Linear([body.project_out], device))
    tokens = nn.Sequential(*filter(None, [body.embed_tokens, body.project_in])).to(device)
    positions: Tensor = body.embed_positions.weight.detach()[body.embed_positions.offset :].to(device)
    return Decoder(geometry, tokens.forward, blocks, final, head, body.embed_tokens.weight, learned_positions=positions)
