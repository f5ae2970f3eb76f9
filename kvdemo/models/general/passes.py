"""One forward pass of a transformers model, in which every attention layer calls back.

The model is given a cache that stores no keys or values, and an attention function registered under kvdemo's name.
That function finds its pass in a context variable, because some families drop keyword arguments on the way.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, DynamicCache

from kvdemo.cache.state import State

ATTENTION = "kvdemo"
Pair = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Call:
    """What one layer hands to its attention. Tensors are [row, head, token, head_dim]."""

    module: Any
    layer: int | None  # the model's own number, if the layer has just cached something
    cached: Pair | None  # the keys and values, or for latent attention what they are made from
    queries: Tensor
    keys: Tensor
    values: Tensor
    options: dict[str, Any]


class Pass(DynamicCache):
    """Recurrent and convolution layers use it as a transformers cache."""

    def __init__(
        self, config: Any, attend: Callable[[Call], Tensor], prompt_length: int, seen: Callable[[], int] = lambda: 0
    ) -> None:
        """`attend` gives [row, token, head, value width]."""
        super().__init__(config=config)
        self.attend, self.prompt_length, self._seen = attend, prompt_length, seen
        self.replace: Callable[[int, Tensor, Tensor], Pair] | None = None  # changes what a layer gets back
        self.asked_length = False
        self._latest: tuple[int, Pair] | tuple[None, None] = None, None

    def run(self, model: Any, differentiable: bool = False, **inputs: Any) -> Tensor:
        """The model's logits."""
        token = _current.set(self)
        try:
            with torch.inference_mode(not differentiable):
                return model.forward(**inputs, cache=self, use_cache=True, return_dict=True).logits
        finally:
            _current.reset(token)

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Pair:
        self._latest = layer_idx, (key_states, value_states)
        return self.replace(layer_idx, key_states, value_states) if self.replace else (key_states, value_states)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        self.asked_length = True
        return self._seen()

    def call(self, module: Any, queries: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]) -> Tensor:
        (layer, cached), self._latest = self._latest, (None, None)
        return self.attend(Call(module, layer, cached, queries, keys, values, options))

    @contextlib.contextmanager
    def hooks(
        self,
        modules: list[Any],
        before: Callable[[Tensor], None] | None = None,
        after: Callable[[Tensor], Tensor] | None = None,
    ) -> Iterator[None]:
        """Show the modules' input to `before`, and let `after` replace their output. Other passes are not affected."""

        def on_input(module: Any, positional: tuple[Any, ...], named: dict[str, Any]) -> None:
            if before and _current.get(None) is self:
                before(positional[0] if positional else named["hidden_states"])

        def on_output(module: Any, positional: tuple[Any, ...], output: Any) -> Any:
            if after and _current.get(None) is self:
                return (after(output[0]), *output[1:]) if isinstance(output, tuple) else after(output)
            return None

        with contextlib.ExitStack() as stack:
            for module in modules if before or after else ():
                stack.enter_context(module.register_forward_pre_hook(on_input, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(on_output))
            yield

    def load_states(self, states: list[State], dtypes: dict[str, torch.dtype]) -> None:
        """Start each row from its own recurrent state, which is left as it is."""
        for name in states[0]:
            layer, kind, number = name.split(".")
            rows = torch.cat([state[name] for state in states]).to(dtypes[name])
            update = self.update_conv_state if kind == "conv" else self.update_recurrent_state
            update(rows, int(layer), int(number))

    def states(self, rows: int) -> list[State]:
        found = {
            f"{index}.{kind}.{number}": tensor
            for index, layer in enumerate(self.layers)
            for kind in ("conv", "recurrent")
            for number, tensor in getattr(layer, f"{kind}_states", {}).items()
            if tensor is not None
        }
        return [{name: tensor[row : row + 1] for name, tensor in found.items()} for row in range(rows)]


_current: ContextVar[Pass] = ContextVar("kvdemo_pass")


def current_pass() -> Pass:
    return _current.get()


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    return current_pass().call(module, query, key, value, options | {"mask": attention_mask}), None


AttentionInterface.register(ATTENTION, _attention)
