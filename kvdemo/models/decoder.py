"""What the engine needs of a model's layers. The caller owns attention, so no request's state lives in a decoder.

There are two: `native` takes the families that it knows apart for speed, and `general` runs any transformers model.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from kvdemo.cache.state import State
from kvdemo.models.rope import Rope, Rotary
from kvdemo.schema.spec import ModelSpec
from kvdemo.steps import Steps

# (layer, each token's queries, keys and values in a row) → the attention's result [T, query heads × head_dim]
Attend = Callable[[int, Tensor], Steps[Tensor]]
DifferentiableAttend = Callable[[int, Tensor], Tensor]  # the same in one step, which autograd can follow
Wanted = slice | Tensor | None  # the tokens of each row whose logits are wanted


@dataclass(frozen=True)
class Positioning:
    """How the tokens of one context, and all that follow it, get their positions."""

    prompt_length: int  # some rotary schemes choose their frequencies by it
    rope: Rope | None
    shift: int = 0  # on the position ids after the context, where a picture has taken fewer ids than tokens

    @classmethod
    def of(cls, decoder: "Decoder", prompt_length: int, position_ids: Tensor | None) -> "Positioning":
        """`position_ids` are the context's, if it has a picture with positions of its own."""
        shift = 0 if position_ids is None else int(position_ids.max()) + 1 - position_ids.shape[-1]
        return cls(prompt_length, decoder.rope(prompt_length), shift)


@dataclass
class Batch:
    """The tokens of one pass: rows of one length, laid end to end."""

    x: Tensor  # what `Decoder.tokens` gives
    positions: Tensor  # [row × length]
    positionings: list[Positioning]  # for each row
    states: list[State]  # for each row; the pass replaces the list
    tables: Tensor | None = None  # `Rope.tables` of the positions, if the caller keeps them in a buffer
    position_ids: Tensor | None = None  # [axis, 1, length]: a picture's own, in place of `positions`
    on_hidden_states: Callable[[Tensor], None] | None = (
        None  # hears each attention's input [T, hidden], before `attend`
    )


class Decoder(Protocol):
    spec: ModelSpec
    rotary: Rotary | None
    reads_tables: bool  # whether it uses Batch.tables; only such a pass can be captured as a CUDA graph
    mixes_requests: bool  # whether rows at different positions can share a pass
    lacks: dict[str, str]  # for each need of a strategy that it cannot meet, why

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def kernel(self) -> str:
        """What multiplies, for the report."""

    @property
    def linear_bytes(self) -> int:
        """The weights that one step must read."""

    @property
    def tokens(self) -> Callable[[Tensor], Tensor]:
        """Ids [T] → the input of the first layer, a row for each."""

    def rope(self, prompt_length: int) -> Rope | None: ...

    def working_bytes(self, tokens: int) -> int:
        """The most that `forward` holds at once, apart from what `attend` does."""

    def gradient_bytes(self, tokens: int, behind: int) -> int:
        """The same for `gradients`, whose attention reads `behind` more tokens."""

    def output_projection(self, layer: int) -> Tensor:
        """[query heads × value width, hidden], without its bias."""

    def gradients(self, batch: Batch, attend: DifferentiableAttend) -> Steps[list[Tensor]]:
        """For each attention [T, hidden]: the gradient, by what it adds, of the last layer's summed squared output.

        `attend` may be called more than once for a layer.
        """

    def forward(self, batch: Batch, attend: Attend, wanted: Wanted) -> Steps[Tensor]:
        """float32 logits [row × wanted, vocabulary].

        With none wanted, it may stop once the last attention has seen its tokens, and returns nothing of use.
        """
