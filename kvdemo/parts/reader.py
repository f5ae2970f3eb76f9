"""What a part can read after the prefill."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from kvdemo.attention.layer import Layer
from kvdemo.attention.tiled import Attended
from kvdemo.cache.entries import KV
from kvdemo.cache.state import State
from kvdemo.schema.spec import ModelSpec
from kvdemo.steps import Steps

REPLAY_CHUNK = 2048
GRADIENT_CHUNK = 512
LOGITS_AT_ONCE = 256  # tokens, for the need "logprobs"


@dataclass(frozen=True)
class Replay:
    """The model repeating context positions `start` to `stop`, behind the full cache."""

    start: int
    stop: int
    queries: list[Tensor]  # per layer [kv_head, group, length, head_dim]; the first is at position n
    keys: list[Tensor]  # per layer [kv_head, length, head_dim]
    hidden_states: list[Tensor]  # per layer [length, hidden], if a part needs them
    gradients: list[Tensor]  # per layer [length, hidden], from `gradient_replays` alone
    # Per layer, if a part needs it: the queries' attention over the context alone, with each entry's peak weight.
    over_context: list[Attended] = field(default_factory=list)
    # By layer, where they came at no cost, [kv_head, group, length]: the log denominators over the replay's keys alone.
    own_normalisers: dict[int, Tensor] = field(default_factory=dict)


class Chunk(NamedTuple):
    """About a thousand tokens of the context, with the probes that ask about them."""

    start: int
    stop: int
    queries: slice


@dataclass(frozen=True)
class Probed:
    """One layer's attention while it read the probes: made-up questions and answers, each behind the full cache."""

    queries: Tensor  # [kv_head, query, head_dim], in 16 bits
    outputs: Tensor  # [kv_head, query, head_dim], likewise
    normalisers: Tensor  # [kv_head, query]: the log of the softmax's denominator
    rest: Tensor  # as `outputs`: the part of each that comes from outside the query's chunk
    rest_shares: Tensor  # [kv_head, query]: the weight of that part
    squares: Tensor  # [kv_head, entry]: each entry's squared weights, summed over the queries of its chunk
    positions: Tensor  # [query]
    places: Tensor  # [query]: the position in the context that its probe is about
    chunks: tuple[Chunk, ...]

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in vars(self).values() if isinstance(field, Tensor))


@runtime_checkable
class Reader(Protocol):
    """Lets a part run the model again after the prefill."""

    spec: ModelSpec
    n: int  # the context's tokens
    protected: int  # how many of them, at its start, are a system prompt

    @property
    def layers(self) -> Sequence[KV]: ...

    def replays(self) -> Steps[list[Replay]]:
        """Ask the model to repeat the context, chunk by chunk. It does so once, however many parts ask."""

    def gradient_replays(self) -> Steps[list[Replay]]:
        """Likewise, in shorter chunks, with the gradient of the last layer's squared output by each attention's."""

    def output_projection(self, layer: int) -> Tensor:
        """[kv_head, group, value width, hidden]: from a query head's result to what it adds to the hidden state."""

    def probes(self) -> Steps[list[Probed]]:
        """Read probes that cover the whole context. It does so once, however many parts ask."""

    def reread(self, cache: list[KV]) -> Steps[list[KV]]:
        """Feed the context again behind `cache`, and return the new entries, their keys rotated back by n positions."""

    def read_through(self, alter: Callable[[Layer], KV], stage: str) -> Steps[tuple[list[KV], State]]:
        """Prefill afresh, with each layer attending to its entries as `alter` gives them. Return them unaltered."""
