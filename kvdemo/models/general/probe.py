"""Finds out what a model's layers are like by watching single tokens pass through them."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kvdemo.cache.state import State
from kvdemo.models.check import Unsupported
from kvdemo.models.general.passes import Call, Pair, Pass
from kvdemo.models.rope import Rope
from kvdemo.schema.spec import LayerSpec, ModelSpec

TOKEN = 7  # any that is not padding
OUTPUT_NAMES = ("o_proj", "out_proj", "dense", "c_proj", "wo", "proj")
LATER = 101  # a position at which all but the slowest rotary frequencies have rotated


@dataclass(frozen=True)
class Observation:
    calls: list[Call]
    state: State
    depth: int  # all the model's layers
    windows: list[int | None]  # of each of those, as transformers' cache has them
    asked_length: bool


def observe(model: Any, position: int = 0, bases: dict[int, Pair] | None = None) -> Observation:
    """Pass one token through the model. A layer in `bases` gets those back from its cache."""
    calls = []

    def attend(call: Call) -> Tensor:  # a lone token attends to itself
        calls.append(call)
        return call.values[:, :, :1].repeat_interleave(call.queries.shape[1] // call.values.shape[1], 1).transpose(1, 2)

    watched = Pass(model.config, attend, LATER + 1)
    watched.replace = lambda layer, *cached: (bases or {}).get(layer, cached)
    token, at = (torch.tensor([[number]], device=model.device) for number in (TOKEN, position))
    watched.run(model, input_ids=token, position_ids=at)
    windows = [getattr(layer, "sliding_window", None) for layer in watched.layers]
    return Observation(calls, watched.states(1)[0], len(watched.layers), windows, watched.asked_length)


def describe(seen: Observation) -> ModelSpec:
    if not seen.calls:
        raise Unsupported("no layer of it calls transformers' attention interface, where kvdemo's cache joins in")
    numbers = [call.layer for call in seen.calls]
    if None in numbers or len(set(numbers)) < len(numbers):
        raise Unsupported("its layers share their keys and values, or attend to them more than once")
    return ModelSpec(
        tuple(_layer(call, seen.windows[call.layer or 0]) for call in seen.calls),
        without_attention=tuple(layer for layer in range(seen.depth) if layer not in numbers),
        state_shapes=tuple((name, tuple(tensor.shape[1:])) for name, tensor in seen.state.items()),
    )


def _layer(call: Call, window: int | None) -> LayerSpec:
    assert call.cached
    if call.options["mask"] is not None:
        raise Unsupported("it adds a mask or a bias of its own to its attention")
    (_, heads, _, head_dim), (first, second), sinks = call.queries.shape, call.cached, call.options.get("s_aux")
    spec = LayerSpec(
        kv_heads=call.keys.shape[1],
        group=heads // call.keys.shape[1],
        key_width=head_dim,
        value_width=call.values.shape[3],
        scale=float(call.options.get("scaling") or head_dim**-0.5),
        window=window,
        softcap=call.options.get("softcap"),
        sink_logits=None if sinks is None else tuple(sinks.tolist()),
    )
    if (first.shape, second.shape) == (call.keys.shape, call.values.shape):
        return spec
    if (first.shape[3], second.shape[3]) == (head_dim, spec.value_width):  # it repeats its heads after caching them
        return replace(spec, kv_heads=first.shape[1], group=heads // first.shape[1])
    if first.shape[1] != 1 or second.shape[1] != 1:
        raise Unsupported("what its layers cache is neither their keys and values nor one latent vector")
    latent = first.shape[3]
    return replace(spec, kv_heads=1, group=heads, key_width=latent + second.shape[3], value_width=latent, latent=True)


def output_module(attention: Any) -> Any:
    """The projection that follows an attention module's heads, or None."""
    return next((module for name, module in attention.named_children() if name in OUTPUT_NAMES), None)


def last_layer(model: Any, attention: Any) -> Any:
    """The last of the list of layers in which an attention module lies, or None."""
    lists = (module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    return next((layers[-1] for layers in lists if attention in layers.modules()), None)


def lacks(model: Any, seen: Observation) -> dict[str, str]:
    """The needs of strategies that the model cannot meet, and why."""
    attentions, found = [call.module for call in seen.calls], {}
    if seen.state:
        found["gradients"] = "kvdemo takes none through this model's recurrent or convolution layers"
    if last_layer(model, attentions[-1]) is None:
        found["gradients"] = "kvdemo cannot tell which of this model's modules is its last layer"
    if any(output_module(attention) is None for attention in attentions):
        found |= dict.fromkeys(
            ("output_projection", "gradients"), "kvdemo finds no such projection in this model's attention"
        )
    return found


def latent_maps(model: Any, seen: Observation, spec: ModelSpec) -> dict[int, Pair]:
    """For each latent layer, the matrices [head, latent channel, head_dim] that make its keys and its values.

    Both are linear in what the layer caches, so handing it an identity matrix as its cache reveals them.
    """
    bases = {}
    for call, layer in zip(seen.calls, spec.layers, strict=True):
        if layer.latent and call.cached and call.layer is not None:
            identity = torch.eye(layer.key_width, dtype=torch.float32).to(call.cached[0])[None, None]
            bases[call.layer] = identity[..., : layer.value_width], identity[..., layer.value_width :]
    calls = observe(model, bases=bases).calls if bases else []
    return {
        index: (call.keys[0], call.values[0, :, : spec.layers[index].value_width].contiguous())
        for index, call in enumerate(calls)
        if call.layer in bases
    }


def find_rotation(model: Any, first: Observation, rope: Rope) -> Rope | None:
    """`rope` with the pairing of channels, and each layer's kind, that rotate the keys as the model does."""
    pairs = [
        (early.keys, late.keys.float()) for early, late in zip(first.calls, observe(model, LATER).calls, strict=True)
    ]
    if any(keys.shape[3] < 2 * rope.frequencies.shape[1] for keys, _ in pairs):
        return None
    at, kinds = torch.tensor([LATER], device=model.device), tuple(range(len(rope.gains)))
    for interleaved in (False, True):
        trial = replace(rope, kinds=kinds, interleaved=interleaved)
        errors = [
            [(trial.rotate(kind, early, at, 0) - late).norm() / late.norm() for kind in kinds] for early, late in pairs
        ]
        least, best = torch.tensor(errors, dtype=torch.float32).min(1)
        if least.max() < (1e-3 if model.dtype == torch.float32 else 0.1):
            return replace(trial, kinds=tuple(best.tolist()))
    return None
