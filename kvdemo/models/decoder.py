"""A lean decoder that every supported family fits. The caller owns attention, so no request's state lives here."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from kvdemo.geometry import Geometry
from kvdemo.models.linear import Linear
from kvdemo.models.pointwise import Function
from kvdemo.models.rope import Rope, Rotary, turn

# (layer, queries, keys and values as [T, query heads + 2 kv_heads, d]) → [T, query heads × d]
Attend = Callable[[int, Tensor], Tensor]

ROWS_AT_ONCE = 512  # bounds the MLP's activations on long contexts


@dataclass(frozen=True, slots=True)
class Norms:
    """How attention's or the MLP's branch rejoins. A norm before the branch belongs to its first Linear."""

    after: Function | None = None  # on the branch: Gemma 3, Chameleon
    merged: Function | None = None  # on the sum: OPT-350M

    def merge(self, x: Tensor, branch: Tensor) -> Tensor:
        x = (self.after(branch) if self.after else branch).add_(x)
        return self.merged(x) if self.merged else x


@dataclass(slots=True)
class Block:
    qkv: Linear
    out: Linear
    up: Linear  # gate and up together, where the MLP is gated
    down: Linear  # with the activation
    attention_norms: Norms = Norms()
    mlp_norms: Norms = Norms()
    query_norm: Function | None = None
    key_norm: Function | None = None

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        """Everything after attention."""
        x = self.attention_norms.merge(x, self.out(attended))
        return self.mlp_norms.merge(x, self.down(self.up(x)))


@dataclass
class Decoder:
    geometry: Geometry
    tokens: Function  # ids → embeddings
    blocks: list[Block]
    final: list[Function]  # from the last layer to the head's input
    head: Linear
    anchor: Tensor  # any plain weight: a ZeroGPU worker learns its device from it
    rotary: Rotary | None = None
    learned_positions: Tensor | None = None  # [position, hidden]
    logit_cap: float | None = None
    banned: Tensor | None = None  # ids that the model never writes

    @property
    def device(self) -> torch.device:
        return self.anchor.device

    @property
    def dtype(self) -> torch.dtype:
        return self.anchor.dtype

    @property
    def linear_bytes(self) -> int:
        """The weights that one step must read."""
        return self.head.nbytes + sum(b.qkv.nbytes + b.out.nbytes + b.up.nbytes + b.down.nbytes for b in self.blocks)

    def rope(self, prompt_length: int) -> Rope | None:
        return self.rotary.for_prompt(prompt_length, self.device) if self.rotary else None

    def layers(
        self, x: Tensor, positions: Tensor, tables: Tensor | None, kinds: tuple[int, ...], attend: Attend, last: bool
    ) -> Iterator[Tensor]:
        """Run embeddings [T, hidden] through the layers, yielding after each.

        `tables` and `kinds` are a Rope's. Without `last`, the last layer stops once attention has seen it.
        """
        heads, kv_heads = self.geometry.query_heads, self.geometry.kv_heads
        turns = [] if tables is None else [table.unbind() for table in tables]
        if self.learned_positions is not None:
            x = x + self.learned_positions.index_select(0, positions)
        count = x.shape[0]
        for index, block in enumerate(self.blocks):
            projected = block.qkv(x).view(count, heads + 2 * kv_heads, -1)
            if block.query_norm and block.key_norm:
                projected[:, :heads] = block.query_norm(projected[:, :heads])
                projected[:, heads : heads + kv_heads] = block.key_norm(projected[:, heads : heads + kv_heads])
            if turns:
                turn(projected[:, : heads + kv_heads], *turns[kinds[index]])
            attended = attend(index, projected)
            if last or index + 1 < len(self.blocks):
                if count <= ROWS_AT_ONCE:
                    x = block.finish(x, attended)
                else:
                    parts = -(-count // ROWS_AT_ONCE)
                    x = torch.cat(list(map(block.finish, x.tensor_split(parts), attended.tensor_split(parts))))
            yield x

    def logits(self, x: Tensor) -> Tensor:
        for function in self.final:
            x = function(x)
        logits = self.head(x).float()
        if self.logit_cap:
            logits = torch.tanh(logits / self.logit_cap) * self.logit_cap
        if self.banned is not None:
            logits.index_fill_(1, self.banned, -1e30)  # finite, so that drift and sampling stay numbers
        return logits
