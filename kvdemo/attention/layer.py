"""One layer's attention over many tokens at once, and the statistics that scorers read from it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from kvdemo.attention import sdpa, tiled
from kvdemo.attention.logits import sink_table
from kvdemo.cache.transfer import upload
from kvdemo.errors import RequestError
from kvdemo.schema.spec import LayerSpec
from kvdemo.steps import Steps, T, finish


def _unrotated(vectors: Tensor, positions: Tensor) -> Tensor:
    return vectors


def undeclared(need: str) -> RequestError:
    return RequestError(f"A plug-in uses {need} without declaring it. Add needs = ({need!r},) to its class.")


class TokenText:
    """The context's tokens, which all layers share. Their text is decoded only if a scorer asks for it."""

    def __init__(self, ids: list[int], decode: Callable[[list[int]], list[str]]) -> None:
        self.ids, self._decode = ids, decode

    @cached_property
    def pieces(self) -> tuple[str, ...]:
        return tuple(self._decode(self.ids))


@dataclass
class Layer:
    """Tensors of one layer. The queries belong to the last of the n keys; in a prefill, to all of them."""

    spec: LayerSpec
    index: int
    queries: Tensor  # [kv_head, group, q, head_dim], after RoPE
    keys: Tensor  # [kv_head, n, head_dim], after RoPE
    values: Tensor  # [kv_head, n, head_dim]
    rotate: Callable[[Tensor, Tensor], Tensor] = _unrotated  # (vectors [..., T, head_dim], positions [T]): applies RoPE
    unrotate: Callable[[Tensor, Tensor], Tensor] = _unrotated  # its inverse
    seed: int = 0
    check_stop: Callable[[], None] = lambda: None  # a scorer cannot pause, so this is called between its tiles
    declared: dict[str, Tensor] = field(default_factory=dict)  # by need: what is there only if a part has asked for it
    text: TokenText | None = None  # in a prefill
    _output: Tensor | None = field(default=None, init=False)  # if it came with a statistic

    @classmethod
    def from_projected(
        cls, spec: LayerSpec, index: int, projected: Tensor, behind: tuple[Tensor, Tensor] | None = None
    ) -> "Layer":
        """From each token's queries, keys and values in a row, following the keys and values `behind`."""
        queries, keys, values = projected.split(spec.projection_widths, 1)
        keys, values = (part.unflatten(1, (spec.kv_heads, -1)).transpose(0, 1) for part in (keys, values))
        if behind:
            keys, values = torch.cat([behind[0], keys], 1), torch.cat([behind[1], values], 1)
        queries = queries.unflatten(1, (spec.kv_heads, spec.group, -1)).permute(1, 2, 0, 3)
        return cls(spec, index, queries, keys.contiguous(), values.contiguous())

    def rows(self) -> Steps[Tensor]:
        """`output` as [q, query heads × head_dim]."""
        return (yield from self.output()).permute(2, 0, 1, 3).flatten(1)

    @property
    def n(self) -> int:
        return self.keys.shape[1]

    @property
    def scale(self) -> float:
        return self.spec.scale

    @cached_property
    def positions(self) -> Tensor:
        """0 to n − 1."""
        return torch.arange(self.n, device=self.keys.device)

    @property
    def token_ids(self) -> Tensor:
        """[n]."""
        return upload(self._text().ids, self.keys.device)

    @property
    def tokens(self) -> tuple[str, ...]:
        """Each token's text. Joined, they give the context, with the chat template's opening."""
        return self._text().pieces

    def _text(self) -> TokenText:
        if self.text is None:
            raise RequestError(
                "A scorer that reads the tokens cannot score again while decoding, where each head holds other tokens."
            )
        return self.text

    @property
    def logprobs(self) -> Tensor:
        """[n], in float32: each token's log-probability given those before it, and 0 for the first."""
        return self._declared("logprobs")

    @property
    def hidden_states(self) -> Tensor:
        """[n, hidden]: what the attention's projections read, which is after any norm."""
        return self._declared("hidden_states")

    @property
    def output_projection(self) -> Tensor:
        """[kv_head, group, value width, hidden]: from a query head's result to what it adds to the hidden state."""
        return self._declared("output_projection")

    def _declared(self, need: str) -> Tensor:
        if need not in self.declared:
            raise undeclared(need)
        return self.declared[need]

    @cached_property
    def unrotated_keys(self) -> Tensor:
        """[kv_head, n, head_dim]: the keys before RoPE."""
        return self.unrotate(self.keys, self.positions)

    def copy(self, needs: tuple[str, ...]) -> "Layer":
        """With tensors of its own, and of the declared ones only those in `needs`."""
        declared = {need: tensor.clone() for need, tensor in self.declared.items() if need in needs}
        return replace(
            self, queries=self.queries.clone(), keys=self.keys.clone(), values=self.values.clone(), declared=declared
        )

    @property
    def received(self) -> Tensor:
        """[kv_head, n]: attention paid to each position, summed over all queries, averaged over the group."""
        return self._declared("received")

    def recent_attention(self, count: int) -> Tensor:
        """[kv_head, group, n]: the mean attention row of the last `count` queries."""
        count = min(count, self.queries.shape[2])
        return self._at_once(self._attend(count, None, "sum")).gathered / count

    def output(self) -> Steps[Tensor]:
        """[kv_head, group, q, head_dim]: the attention's result."""
        if self._output is not None:
            return self._output
        if sdpa.serves(self.spec, self.keys.device, self.keys.dtype):
            return (yield from sdpa.attend(self.spec, self.queries, self.keys, self.values))
        return (yield from self._attend(self.queries.shape[2], self.values, None)).outputs.to(self.values.dtype)

    def weigh(self) -> Steps[None]:
        """Compute `received`, and `output` with it."""
        found = yield from self._attend(self.queries.shape[2], self.values, "sum")
        self._output, self.declared["received"] = found.outputs.to(self.values.dtype), found.gathered.mean(1)

    def in_two_parts(self, statistic: tiled.Statistic | None) -> Steps[tuple[tiled.Attended, Tensor]]:
        """The attention over only the keys before the queries' own, and the normalisers over only their own.

        `output` is put together from the two.
        """
        past, alone = self.n - self.queries.shape[2], replace(self.spec, sink_logits=None)
        queries, keys, values = self.queries, self.keys, self.values
        seen, asking = torch.arange(self.n).tensor_split([past])
        earlier = yield from tiled.attend(alone, queries, keys[:, :past], values[:, :past], asking, seen, statistic)
        current = yield from tiled.attend(alone, queries, keys[:, past:], values[:, past:], asking, asking)
        total = earlier.normalisers.logaddexp(current.normalisers)[..., None]
        if (sinks := sink_table(self.spec, keys.device)) is not None:
            total = total.logaddexp(sinks)
        shares = [(part.normalisers[..., None] - total).exp_() for part in (current, earlier)]
        self._output = current.outputs.mul_(shares[0]).addcmul_(earlier.outputs, shares[1]).to(values.dtype)
        return earlier, current.normalisers

    def _attend(self, count: int, values: Tensor | None, statistic: tiled.Statistic | None) -> Steps[tiled.Attended]:
        """With the last `count` queries."""
        queries, seen = self.queries[:, :, self.queries.shape[2] - count :], torch.arange(self.n)
        return tiled.attend(self.spec, queries, self.keys, values, seen[self.n - count :], seen, statistic)

    def _at_once(self, steps: Steps[T]) -> T:
        return finish(steps, between=self.check_stop)
