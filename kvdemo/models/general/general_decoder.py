"""Runs a transformers model as it is, with the lanes as the rows of a batch."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kvdemo.kernels.thread_teams import end_team
from kvdemo.models.decoder import Attend, Batch, DifferentiableAttend, Wanted
from kvdemo.models.general import probe
from kvdemo.models.general.passes import ATTENTION, Call, Pair, Pass, current_pass
from kvdemo.models.rope import Rope, Rotary
from kvdemo.steps import Steps, finish, from_callbacks, pause


class _LastLayerSeen(Exception):
    """Ends a pass of which nothing more is wanted."""


class _HeldRotary(nn.Module):
    """Stands in for a rotary module that would change its frequencies, and so mix them up within one cache."""

    def __init__(self, rotary: Rotary) -> None:
        super().__init__()
        self._held = functools.lru_cache(8)(rotary.held)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self._held(current_pass().prompt_length).to(x.device)(x, *args, **kwargs)


class GeneralDecoder:
    reads_tables = False
    kernel = "transformers"

    def __init__(self, model: Any, dtype: torch.dtype | None = None) -> None:
        """`model` becomes the decoder's own: see `sharing_weights`. `dtype` is its caches', if not the model's."""
        self.model, self.dtype = model, dtype or model.dtype
        self.embeds = False  # whether `tokens` gives embeddings, as pictures need; otherwise the model gets the ids
        self._anchor = next(model.parameters())
        self._config = model.config.get_text_config(decoder=True)
        self._config._attn_implementation = ATTENTION
        self.rotary, has_rotary = self._take_rotary()
        seen = probe.observe(model)
        self.spec = probe.describe(seen)
        self._attentions, self.lacks = [call.module for call in seen.calls], probe.lacks(model, seen)
        self.mixes_requests = not (seen.asked_length or (self.rotary and self.rotary.follows_length))
        self._latest_rope: dict[tuple[torch.device, int], Rope] = {}
        self._state_dtypes = {name: tensor.dtype for name, tensor in seen.state.items()}
        self._latent_maps = probe.latent_maps(model, seen, self.spec)
        self._rotation: Rope | None = None
        if self.rotary and not self._latent_maps:
            self._rotation = probe.find_rotation(model, seen, self._frequencies(self.rotary, probe.LATER + 1))
        known = self._rotation is not None or not has_rotary
        self.spec = replace(self.spec, learned_positions=not has_rotary, rotation_known=known)

    def _take_rotary(self) -> tuple[Rotary | None, bool]:
        """The model's rotary frequencies if they can be read, and whether it has any."""
        names = [name for name, _ in self.model.get_decoder().named_modules() if "rotary" in name.rpartition(".")[2]]
        if len(names) != 1:
            return None, bool(names)
        try:
            rotary = Rotary(self.model.get_decoder().get_submodule(names[0]), 1)
            rotary.for_prompt(1, self.device)
        except (AttributeError, TypeError, ValueError, RuntimeError):
            return None, True
        if rotary.follows_length:
            self.model.get_decoder().set_submodule(names[0], _HeldRotary(rotary))
        return rotary, True

    def move_to(self, device: torch.device) -> None:
        if self.device.type != device.type or device.index not in (None, self.device.index):
            self._anchor = next(self.model.to(device).parameters())
            self._latent_maps = {i: (k.to(device), v.to(device)) for i, (k, v) in self._latent_maps.items()}

    @property
    def device(self) -> torch.device:
        return self._anchor.device

    @property
    def linear_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.model.parameters())

    def tokens(self, ids: Tensor) -> Tensor:
        return self.model.get_input_embeddings()(ids) if self.embeds else ids

    def rope(self, prompt_length: int) -> Rope | None:
        if not (self.rotary and self._rotation):
            return None
        key = self.device, prompt_length * self.rotary.follows_length
        if (rope := self._latest_rope.get(key)) is None:
            with torch.inference_mode(False):  # it outlives the run, and a later one may take gradients
                rope = self._frequencies(self.rotary, prompt_length)
            rope = replace(rope, kinds=self._rotation.kinds, interleaved=self._rotation.interleaved)
            self._latest_rope = {key: rope}
        return rope

    def _frequencies(self, rotary: Rotary, prompt_length: int) -> Rope:
        """With one more kind, without RoPE: some families leave the positions out of some layers."""
        rope = rotary.for_prompt(prompt_length, self.device)
        return Rope(F.pad(rope.frequencies, (0, 0, 0, 1)), F.pad(rope.gains, (0, 1), value=1), ())

    def working_bytes(self, tokens: int) -> int:
        """The model takes all tokens through a layer at once. A recurrent one keeps its state for each chunk of 64."""
        hidden = self._config.hidden_size
        inner = getattr(self._config, "intermediate_size", None)
        experts = getattr(self._config, "num_experts_per_tok", None) or 1
        routed = getattr(self._config, "moe_intermediate_size", None) or inner
        mlp = max(size if isinstance(size, int) else 4 * hidden for size in (inner, routed and experts * routed))
        attention = max(sum(layer.projection_widths) for layer in self.spec.layers)
        recurrent = 24 * hidden if self.spec.state_shapes else 0
        return tokens * ((4 * hidden + 3 * attention + 3 * mlp) * self.dtype.itemsize + 4 * recurrent)

    def gradient_bytes(self, tokens: int, behind: int) -> int:
        """Autograd holds every layer's activations, keys, values and mask."""
        attending = (tokens + behind) * sum(layer.numbers(1) + tokens for layer in self.spec.layers)
        return len(self.spec.layers) * self.working_bytes(tokens) + 4 * attending

    def output_projection(self, layer: int) -> Tensor:
        """Read off the module's results, so that quantised weights and adapters count as they do in a pass."""
        spec, maps = self.spec.layers[layer], self._latent_maps.get(layer)
        size = spec.query_heads * (maps[1].shape[2] if maps else spec.value_width)
        rows = torch.eye(size + 1, size, dtype=self.model.dtype, device=self.device)  # the last one gives the bias
        results = probe.output_module(self._attentions[layer])(rows)
        matrix = results[:-1] - results[-1]
        return (maps[1] @ matrix.unflatten(0, (spec.query_heads, -1))).flatten(0, 1) if maps else matrix

    def forward(self, batch: Batch, attend: Attend, wanted: Wanted) -> Steps[Tensor]:
        if len(batch.x) == len(batch.states):  # a decoding step does not pause
            return self._run(batch, attend, wanted, finish)
        end_team()
        return (yield from from_callbacks(functools.partial(self._run, batch, attend, wanted)))

    @torch.inference_mode()
    def _run(self, batch: Batch, attend: Attend, wanted: Wanted, take: Callable[[Steps[Tensor]], Tensor]) -> Tensor:
        def attend_layer(index: int, projected: Tensor) -> Tensor:
            result = take(attend(index, projected))
            if wanted is None and index + 1 == len(self.spec.layers) and not self.spec.state_shapes:
                raise _LastLayerSeen
            return result

        rows, (current, inputs), hear = len(batch.states), self._new_pass(batch, attend_layer), batch.on_hidden_states
        offsets = torch.arange(len(batch.x) // rows, device=self.device)[slice(-1, None) if wanted is None else wanted]
        before = (lambda hidden: hear(hidden.flatten(0, 1))) if hear else None
        with contextlib.suppress(_LastLayerSeen), current.hooks(self._attentions, before):
            logits = current.run(self.model, **inputs, logits_to_keep=offsets)
            batch.states = current.states(rows)
            if logits.shape[1] != len(offsets):  # a family that gives all logits whatever is asked
                logits = logits[:, offsets]
            return logits.flatten(0, 1).float().clamp(min=-1e30)  # finite, so that drift and sampling stay numbers
        return batch.x

    def gradients(self, batch: Batch, attend: DifferentiableAttend) -> Steps[list[Tensor]]:
        end_team()
        return (yield from from_callbacks(functools.partial(self._gradients, batch, attend)))

    def _gradients(
        self, batch: Batch, attend: DifferentiableAttend, take: Callable[[Steps[None]], None]
    ) -> list[Tensor]:
        """Zeros are added to each attention's output, and the gradients are theirs. It pauses at each, both ways."""
        zeros, objective = [], []

        def add_zeros(output: Tensor) -> Tensor:
            zeros.append(torch.zeros_like(output, requires_grad=True))
            zeros[-1].register_hook(lambda gradient: take(pause()))
            take(pause())
            return output + zeros[-1]

        def end(output: Tensor) -> Tensor:
            objective.append(output.float().square().sum())
            raise _LastLayerSeen

        current, inputs = self._new_pass(replace(batch, x=batch.x.clone()), attend)
        last = probe.last_layer(self.model, self._attentions[-1])
        with (
            contextlib.suppress(_LastLayerSeen),
            current.hooks(self._attentions, after=add_zeros),
            current.hooks([last], after=end),
        ):
            current.run(self.model, differentiable=True, **inputs)
        # A GPU has one autograd thread for all runs, and a pause on it would hold up the others for good.
        with torch.autograd.set_multithreading_enabled(False):
            return [gradient.flatten(0, 1) for gradient in torch.autograd.grad(objective, zeros)]

    def _new_pass(self, batch: Batch, attend: Callable[[int, Tensor], Tensor]) -> tuple[Pass, dict[str, Any]]:
        """With the model's inputs for it."""
        rows, layers = len(batch.states), iter(range(len(self.spec.layers)))
        positions = batch.positions.view(rows, -1)

        def attend_layer(call: Call) -> Tensor:
            index = next(layers)
            maps = self._latent_maps.get(index)
            if maps and not torch.is_inference_mode_enabled():  # autograd can keep no tensor that was made in that mode
                maps = maps[0].clone(), maps[1].clone()
            result = attend(index, self._projected(index, call, maps))
            result = result.to(call.queries.dtype).view(*positions.shape, call.queries.shape[1], -1)
            return torch.einsum("rthl,hlv->rthv", result, maps[1]) if maps else result

        current = Pass(
            self.model.config, attend_layer, batch.positionings[0].prompt_length, lambda: int(positions[0, 0])
        )
        current.load_states(batch.states, self._state_dtypes)
        shifts = positions.new_tensor([[positioning.shift] for positioning in batch.positionings])
        return current, {
            "inputs_embeds" if self.embeds else "input_ids": batch.x.unflatten(0, (rows, -1)),
            "position_ids": positions + shifts if batch.position_ids is None else batch.position_ids,
        }

    def _projected(self, index: int, call: Call, maps: Pair | None) -> Tensor:
        """Each token's queries, keys and values in a row."""
        queries, keys, values = call.queries, call.keys, call.values
        if maps:  # the queries move to the latent space, so the keys need not leave it
            assert call.cached
            queries, keys, values = queries @ maps[0].mT, torch.cat(call.cached, 3), call.cached[0]
        elif repeats := keys.shape[1] // self.spec.layers[index].kv_heads - 1:
            keys, values = keys[:, :: repeats + 1], values[:, :: repeats + 1]
        parts = [part.transpose(1, 2).flatten(2) for part in (queries, keys, values)]
        return torch.cat(parts, 2).flatten(0, 1).to(self.dtype)
