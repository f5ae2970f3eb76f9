"""A model's shape from its config alone."""

from collections import Counter
from dataclasses import replace
from typing import Any

from kvdemo.calculator.shapes import MAX_DIMENSION, MAX_LAYERS, Layers, Shape, whole_number
from kvdemo.errors import RequestError, brief
from kvdemo.validation import convert

Fields = dict[str, Any]

ATTENTION = ("full_attention", "sliding_attention", "chunked_attention", "hybrid")
RECURRENT = ("linear_attention", "conv", "hybrid")
STATELESS = ("mlp", "moe")
LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
# What a config must state, each under one of its names. transformers leaves these out only of a nested text_config.
ESSENTIALS = (LAYER_COUNTS, ("hidden_size", "n_embd", "n_embed", "head_dim"), ("num_attention_heads", "n_head"))
NESTED = ("linear_attn_config", "per_layer_config")  # the only objects within a config that bear on its shape


def shape_of(config: Fields) -> Shape:
    text = convert(config.get("text_config") or config, dict, "text_config")
    _number(text, *LAYER_COUNTS, limit=MAX_LAYERS)
    kinds = _with_defaults(text, nested=bool(config.get("text_config"))) or _as_stated(text)
    found = Counter(part for kind, fields in kinds for part in _parts(kind, fields))
    if not found:
        raise RequestError("The config does not state its layers, heads and hidden size.")
    return [replace(layers, count=count) for layers, count in found.items()]


def _with_defaults(config: Fields, nested: bool) -> list[tuple[str, Fields]] | None:
    """Each layer's type and fields, if transformers knows the family. A published config omits its class's defaults."""
    if not isinstance(family := config.get("model_type"), str):
        return None
    from transformers import CONFIG_MAPPING  # slow, and a built-in shape needs none of it
    from transformers.cache_utils import get_layer_types_and_kwargs

    if family not in CONFIG_MAPPING or "backbone_config" in CONFIG_MAPPING[family].sub_configs:
        return None
    if not (nested or _states_essentials(config, CONFIG_MAPPING[family])):
        return None  # the class's defaults would stand in for them, and they are some other model's
    for name, value in config.items():  # a config class builds lists of such lengths
        if "layer" in name and isinstance(value, int) and value > MAX_LAYERS * 100:
            raise RequestError(f"{name} cannot be {brief(value)}.")
    plain = {name: value for name, value in config.items() if name in NESTED or not _holds_object(value)}
    try:
        known = CONFIG_MAPPING[family].from_dict(plain).get_text_config(decoder=True)
        kinds, layers = get_layer_types_and_kwargs(known)[0], list(known.per_layer_config)
        shared = getattr(known, "kv_sharing_modes", None) or [None] * len(layers)
        return [
            ("shared" if mode == "reuse" else "mlp" if kind == "dummy" else kind, _fields(layer))
            for kind, mode, layer in zip(kinds, shared, layers, strict=True)
        ]
    except Exception as error:  # config classes raise all kinds
        raise RequestError(f"transformers cannot read this {family} config: {brief(str(error), 300)}") from None


def _states_essentials(config: Fields, family: Any) -> bool:
    """Those that the `family`'s class has. Mamba's has no heads, and one that nests its text model has none at all."""
    names = [(family.attribute_map.get(usual[0], usual[0]), *usual) for usual in ESSENTIALS]
    wanted = [group for group in names if group[0] in family.__dataclass_fields__]
    return bool(wanted) and all(any(config.get(name) is not None for name in group) for group in wanted)


def _holds_object(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and any(map(_holds_object, value)))


def _fields(config: Any) -> Fields:
    fields = vars(config) | {name: getattr(config, name, None) for name in (*config.attribute_map, "head_dim")}
    if "num_key_value_heads" not in (*config.__dataclass_fields__, *config.attribute_map):
        fields.pop("num_key_value_heads", None)  # the family has no grouped heads, whatever the file says
    return fields


def _as_stated(config: Fields) -> list[tuple[str, Fields]]:
    count, kinds = _number(config, *LAYER_COUNTS), config.get("layer_types")
    if not isinstance(kinds, list):
        kinds = ["sliding_attention" if _slides(config, layer) else "full_attention" for layer in range(count)]
    return [(kind, config) for kind in kinds[:count]]


def _slides(config: Fields, layer: int) -> bool:
    if not config.get("sliding_window") or config.get("use_sliding_window") is False:
        return False
    if config.get("use_sliding_window"):  # as in Qwen
        return layer >= convert(config.get("max_window_layers", 28), int, "max_window_layers")
    period = _number(config, "sliding_window_pattern")  # every so many layers, one is global
    return not period or (layer + 1) % period > 0


def _parts(kind: str, fields: Fields) -> list[Layers]:
    """What one layer holds."""
    if kind not in (*ATTENTION, *RECURRENT, *STATELESS, "shared"):
        raise RequestError(f"The calculator does not know what a layer of type {brief(kind)} holds.")
    parts = [Layers("shared", 1)] if kind == "shared" else []
    parts += [_attention(kind, fields)] if kind in ATTENTION else []
    return parts + ([Layers("recurrent", 1, state=_state(kind, fields))] if kind in RECURRENT else [])


def _attention(kind: str, fields: Fields) -> Layers:
    stated = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}.get(kind)
    window = _required(fields, stated) if stated else None
    if latent := _number(fields, "kv_lora_rank"):
        return Layers("latent", 1, 1, latent + _number(fields, "qk_rope_head_dim"), latent, window)
    heads = _number(fields, "num_attention_heads", "n_head")
    width = _number(fields, "head_dim", "attention_head_dim", "kv_channels")
    width = width or (heads and _number(fields, "hidden_size", "n_embd") // heads)
    if not (heads and width):
        raise RequestError("The config does not state its layers, heads and hidden size.")
    if fields.get("multi_query") and not fields.get("new_decoder_architecture"):  # Falcon 7B, StarCoder
        kv_heads = 1
    else:
        kv_heads = _number(fields, "num_key_value_heads", "num_kv_heads", "multi_query_group_num") or heads
    return Layers("sliding" if window else "full", 1, kv_heads, width, _number(fields, "v_head_dim") or width, window)


def _state(kind: str, fields: Fields) -> int:
    """The numbers in a layer's recurrent state and in the last inputs of its convolution."""

    def field(*names: str) -> int:
        return _required(fields, *names)

    if kind == "conv":  # LFM2
        return field("hidden_size") * field("conv_L_cache")
    if "linear_num_value_heads" in fields:  # Gated DeltaNet
        keys = field("linear_num_key_heads") * field("linear_key_head_dim")
        values = field("linear_num_value_heads") * field("linear_value_head_dim")
        return values * field("linear_key_head_dim") + (2 * keys + values) * field("linear_conv_kernel_dim")
    if "linear_head_dim" in fields:  # Kimi's delta attention
        width = field("linear_head_dim")
        return field("linear_num_heads") * width * (width + 3 * field("linear_conv_kernel_dim"))
    if "mamba_head_dim" in fields:  # Mamba and Mamba-2 from here on
        inner = field("mamba_num_heads") * field("mamba_head_dim")
    else:
        inner = _number(fields, "mamba_d_ssm") or field("mamba_expand", "expand") * field("hidden_size")
    state = field("mamba_d_state", "ssm_state_size", "state_size")
    groups = _number(fields, "mamba_n_groups", "mamba_ngroups", "n_groups")
    return inner * state + (inner + 2 * groups * state) * field("mamba_d_conv", "conv_kernel")


def _number(fields: Fields, *names: str, limit: int = MAX_DIMENSION) -> int:
    """Under the first of the names that publishers give it, or 0."""
    name = next((name for name in names if fields.get(name) is not None), None)
    return whole_number(fields[name], name, limit) if name else 0


def _required(fields: Fields, *names: str) -> int:
    if not (number := _number(fields, *names)):
        raise RequestError(f"The config does not state {names[0]}, so the size of some layers is unknown.")
    return number
