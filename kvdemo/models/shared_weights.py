"""A second handle on a transformers model, so that kvdemo never changes the user's own."""

import copy
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import PreTrainedConfig, PreTrainedModel

from kvdemo.errors import RequestError


def language_model(given: object) -> Any:
    """The transformers model itself, also from inside a wrapper such as PEFT's or torch.compile's."""
    modules = given.modules() if isinstance(given, nn.Module) else ()
    hf_model = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if hf_model is None or not hf_model.can_generate() or hf_model.config.is_encoder_decoder:
        found = type(given if hf_model is None else hf_model).__name__
        raise RequestError(f"A causal language model is needed, as AutoModelForCausalLM loads one, not {found}.")
    devices = {str(weight.device) for weight in hf_model.parameters()}
    if len(devices) > 1:
        raise RequestError(f"The model's weights must be on one device; they are on {', '.join(sorted(devices))}.")
    return hf_model


def sharing_weights(hf_model: Any) -> Any:
    """A copy in evaluation mode, whose modules, lists of hooks and config are its own. No weight is copied."""
    copies: dict[int, Any] = {}

    def twin_of(value: Any) -> Any:
        if id(value) not in copies:
            if isinstance(value, nn.Module):
                copy_module(value)
            elif isinstance(value, PreTrainedConfig):
                return copy.deepcopy(value, copies)
            elif type(value) is nn.Parameter:  # moving or freezing it then leaves the user's alone
                copies[id(value)] = nn.Parameter(value.detach(), requires_grad=False)
            elif isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
                return MethodType(value.__func__, twin_of(value.__self__))
        return copies.get(id(value), value)

    def copy_module(module: nn.Module) -> None:
        twin = copies[id(module)] = object.__new__(type(module))
        state = {name: twin_of(value) for name, value in vars(module).items() if name != "_compiled_call_impl"}
        for name in ("_modules", "_parameters"):
            state[name] = {key: twin_of(value) for key, value in state[name].items()}
        state |= {name: copy.copy(value) for name, value in state.items() if "_hooks" in name}
        state["_buffers"] = {key: _own_buffer(key, value) for key, value in state["_buffers"].items()}
        vars(twin).update(state, training=False)

    twin = twin_of(hf_model)
    vars(twin).pop("forward", None)  # a stand-in, as `for_generate` sets, would lead back to the user's model
    return twin


class _Converted(nn.Module):
    def __init__(self, convert: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = convert


def with_weights_as(hf_model: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    """As `sharing_weights`. Each unquantised weight is converted only while it is used, so this takes little memory."""
    twin = sharing_weights(hf_model)
    for module in list(twin.modules()):
        for name, weight in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if weight.is_floating_point() and type(weight) in (nn.Parameter, Tensor):
                if isinstance(weight, nn.Parameter):
                    parametrize.register_parametrization(module, name, _Converted(convert), unsafe=True)
                else:
                    setattr(module, name, convert(weight))
    return twin


def with_own_weights(hf_model: Any) -> Any:
    """As `sharing_weights`, but later changes to `hf_model` do not reach it."""
    twin = sharing_weights(hf_model)
    for weight in twin.parameters():
        weight.data = weight.data.clone()
    return twin


def _own_buffer(name: str, buffer: Tensor | None) -> Tensor | None:
    """Rotary frequencies are rewritten in place. Other buffers can be quantised weights, and are shared."""
    return buffer.clone() if buffer is not None and name.endswith("inv_freq") else buffer
