"""The first operation: read many tokens behind a checkpoint, in the model's own precision."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvdemo.attention import tiled
from kvdemo.attention.held import attend_held
from kvdemo.attention.layer import Layer
from kvdemo.cache.entries import KV
from kvdemo.cache.memory import Memory
from kvdemo.cache.shared_prefix import Prefix
from kvdemo.cache.state import State
from kvdemo.cache.transfer import upload
from kvdemo.engine.checkpoint import Checkpoint
from kvdemo.models.decoder import Batch, Decoder, Wanted
from kvdemo.schema.events import Progress
from kvdemo.steps import Steps

Visit = Callable[[Layer], Steps[None]]


@dataclass(frozen=True)
class Tokens:
    """What one pass reads: rows of one length, laid end to end."""

    x: Tensor  # their embeddings
    positions: Tensor  # [row, token], on the host
    position_ids: Tensor | None = None  # a picture's own

    @classmethod
    def at(cls, x: Tensor, first: int) -> "Tokens":
        return cls(x, torch.arange(first, first + len(x))[None])

    def behind(self, checkpoint: Checkpoint) -> Batch:
        rows, positions = len(self.positions), upload(self.positions.flatten(), self.x.device)
        return Batch(
            self.x, positions, [checkpoint.positioning] * rows, [checkpoint.state] * rows, None, self.position_ids
        )


def embed(decoder: Decoder, ids: list[int]) -> Tensor:
    return decoder.tokens(upload(ids, decoder.device))


def forward(
    decoder: Decoder,
    behind: Checkpoint,
    tokens: Tokens,
    attend: Callable[[int, Tensor, Tensor | None], Steps[Tensor]],
    stage: str | None = None,
    *,
    hidden_states: bool = False,
    wanted: Wanted = None,
) -> Steps[tuple[Tensor, State]]:
    """One pass, which gives the `wanted` logits and the recurrent state after it.

    `attend` gets a layer's number, its queries, keys and values in a row for each token, and with `hidden_states` the
    attention's input. It returns the attention's result.
    """
    batch, inputs, depth = tokens.behind(behind), list[Tensor](), len(behind.spec.layers)
    batch.on_hidden_states = inputs.append if hidden_states else None

    def attend_and_tell(index: int, projected: Tensor) -> Steps[Tensor]:
        result = yield from attend(index, projected, inputs.pop() if inputs else None)
        yield Progress(stage, (index + 1) / depth) if stage else None
        return result

    logits = yield from decoder.forward(batch, attend_and_tell, wanted)
    return logits, batch.states[0]


def read(
    decoder: Decoder,
    checkpoint: Checkpoint,
    ids: list[int],
    tokens: Tokens | None = None,
    visit: Visit | None = None,
    stage: str | None = None,
    *,
    hidden_states: bool = False,
    memory: Memory | None = None,
    on_logits: Callable[[Tensor], None] | None = None,
) -> Steps[Checkpoint]:
    """A new checkpoint that has `ids` as fresh entries. `visit` sees each layer of those tokens as it passes.

    `tokens` stand in for the ids' own embeddings and positions. `on_logits` gets all the tokens' logits.
    """
    spec, seen, n = checkpoint.spec, len(checkpoint.ids), len(checkpoint.ids) + len(ids)
    tokens, memory = tokens or Tokens.at(embed(decoder, ids), seen), memory or Memory(decoder.device)
    fresh = [Prefix.empty(group, n, decoder.dtype, memory, seen) for group in spec.groups]

    def attend(index: int, projected: Tensor, hidden: Tensor | None) -> Steps[Tensor]:
        layer, (group, place) = Layer.from_projected(spec.layers[index], index, projected), spec.places[index]
        fresh[group].keys[place] = layer.keys[:, fresh[group].first - seen :]
        fresh[group].values[place] = layer.values[:, fresh[group].first - seen :]
        if hidden is not None:
            layer.declared["hidden_states"] = hidden
        yield from visit(layer) if visit else ()
        if is_unread(checkpoint, index) and not on_logits:
            return projected
        return (yield from _attend_behind(layer, checkpoint.entries(index), seen) if seen else layer.rows())

    wanted = slice(None) if on_logits else None
    logits, state = yield from forward(
        decoder, checkpoint, tokens, attend, stage, hidden_states=hidden_states, wanted=wanted
    )
    if on_logits:
        on_logits(logits)
    return replace(checkpoint, ids=checkpoint.ids + ids, fresh=[*checkpoint.fresh, fresh], fresh_state=state)


def is_unread(checkpoint: Checkpoint, layer: int) -> bool:
    """Whether nothing depends on that layer's attention, in a pass that wants no logits."""
    return layer + 1 == len(checkpoint.spec.layers) and not checkpoint.spec.state_shapes


def _attend_behind(layer: Layer, held: KV, seen: int) -> Steps[Tensor]:
    positions = torch.arange(seen, seen + layer.n)
    among = yield from tiled.attend(layer.spec, layer.queries, layer.keys, layer.values, positions, positions)
    found = yield from attend_held(layer.spec, layer.queries, held, positions, among)
    return found.outputs.to(layer.values.dtype).permute(2, 0, 1, 3).flatten(1)
