"""A lean decoder for the families that it knows, with fused and packed products."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from kvdemo.models.decoder import Attend, Batch, DifferentiableAttend, Wanted
from kvdemo.models.native.linear import Linear
from kvdemo.models.native.pointwise import Function, apply_rope_compiled
from kvdemo.models.rope import Rope, Rotary, apply_rope
from kvdemo.schema.spec import ModelSpec
from kvdemo.steps import Steps

ROWS_AT_ONCE = 512  # bounds the MLP's activations on long contexts
FEWEST_ROWS = 128
STEP_WORK = 1 << 33  # tokens × weights in one step on a CPU: about 0.2 s on two cores


@dataclass(frozen=True, slots=True)
class Norms:
    """How attention's or the MLP's branch rejoins. A norm before the branch belongs to its first Linear."""

    after: Function | None = None  # on the branch: Gemma 3, Chameleon
    merged: Function | None = None  # on the sum: OPT-350M

    def merge(self, x: Tensor, branch: Tensor) -> Tensor:
        x = (self.after(branch) if self.after else branch).add_(x)
        return self.merged(x) if self.merged else x

    def through(self, x: Tensor, last: Linear, hidden: Tensor) -> Tensor:
        """`merge`, with the branch that `last` makes of `hidden`."""
        return self.merge(x, last(hidden)) if self.after or self.merged else last.plus(hidden, x)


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
        """Everything after attention. It may use `x` up."""
        return self.add_mlp(self.attention_norms.through(x, self.out, attended))

    def add_mlp(self, x: Tensor) -> Tensor:
        return self.mlp_norms.through(x, self.down, self.up(x))

    def unpacked(self) -> "Block":
        """A copy that autograd can follow."""
        qkv, out, up, down = (linear.unpacked() for linear in (self.qkv, self.out, self.up, self.down))
        return replace(self, qkv=qkv, out=out, up=up, down=down)


@dataclass(eq=False)
class NativeDecoder:
    spec: ModelSpec
    tokens: Function  # ids → embeddings
    blocks: list[Block]
    final: list[Function]  # from the last layer to the head's input
    head: Linear
    anchor: Tensor  # any plain weight: a ZeroGPU worker learns its device from it
    rotary: Rotary | None = None
    learned_positions: Tensor | None = None  # [position, hidden]
    logit_cap: float | None = None
    banned: Tensor | None = None  # ids that the model never writes
    reads_tables: bool = True
    mixes_requests: bool = True
    lacks: dict[str, str] = field(default_factory=dict)
    int8: bool = False

    @property
    def kernel(self) -> str:
        return self.head.kernel

    @property
    def device(self) -> torch.device:
        return self.anchor.device

    @property
    def dtype(self) -> torch.dtype:
        return self.anchor.dtype

    @property
    def linear_bytes(self) -> int:
        return sum(linear.nbytes for linear in self._linears)

    @property
    def _linears(self) -> list[Linear]:
        return [self.head, *(linear for b in self.blocks for linear in (b.qkv, b.out, b.up, b.down))]

    def quantise(self) -> None:
        for linear in self._linears:
            linear.quantise()
        self.int8 = True

    def rope(self, prompt_length: int) -> Rope | None:
        return self.rotary.for_prompt(prompt_length, self.device) if self.rotary else None

    def working_bytes(self, tokens: int) -> int:
        block, rows = self.blocks[0], min(tokens, self._rows_at_once)
        per_token = 4 * block.out.outputs + block.qkv.outputs
        return (tokens * per_token + rows * 2 * block.up.outputs) * self.dtype.itemsize

    def gradient_bytes(self, tokens: int, behind: int) -> int:
        """Each layer's input and gradient, and one layer's weights, activations, keys, values and mask."""
        block, layer = self.blocks[0], self.spec.layers[0]
        hidden, wide = block.out.outputs, block.qkv.outputs + 2 * block.up.outputs
        attending = (tokens + behind) * (4 * layer.numbers(1) + 3 * tokens)
        return 4 * (2 * len(self.blocks) * tokens * hidden + (hidden + 4 * tokens) * wide + attending)

    def output_projection(self, layer: int) -> Tensor:
        return self.blocks[layer].out.weight().T

    @property
    def _rows_at_once(self) -> int:
        if self.device.type != "cpu" or self.head.leaves_many_rows:
            return ROWS_AT_ONCE
        block = self.blocks[0]
        weights = block.out.outputs * (block.qkv.outputs + 2 * block.up.outputs)  # roughly
        return max(FEWEST_ROWS, min(ROWS_AT_ONCE, STEP_WORK // weights))

    def _start(self, batch: Batch) -> tuple[Tensor, list[tuple[Tensor, ...]]]:
        """The first layer's input, and each layer's cosines and sines."""
        x, tables, rope = batch.x, batch.tables, batch.positionings[0].rope
        x = x.clone() if self.learned_positions is None else x + self.learned_positions.index_select(0, batch.positions)
        if rope and tables is None:
            tables = rope.tables(batch.positions, x.dtype)
        cos_and_sin = [] if tables is None else [table.unbind() for table in tables]
        return x, [cos_and_sin[kind] for kind in rope.kinds] if rope else [()] * len(self.blocks)

    def forward(self, batch: Batch, attend: Attend, wanted: Wanted) -> Steps[Tensor]:
        (x, cos_and_sin), rows = self._start(batch), self._rows_at_once
        for index, block in enumerate(self.blocks):
            if batch.on_hidden_states:
                batch.on_hidden_states(block.qkv.first(x) if block.qkv.first else x.clone())
            project = functools.partial(self._project, block, index)
            projected = yield from _by_rows(project, 4 * rows, x, *cos_and_sin[index])
            attended = yield from attend(index, projected)
            del projected
            if wanted is not None or index + 1 < len(self.blocks):
                x = yield from _by_rows(block.finish, rows, x, attended)
        if wanted is None:
            return x
        return self._logits(x.view(len(batch.states), -1, x.shape[1])[:, wanted].flatten(0, 1))

    def gradients(self, batch: Batch, attend: DifferentiableAttend) -> Steps[list[Tensor]]:
        """Forward with the packed weights, then back one layer at a time, which is unpacked and computed again."""
        (x, cos_and_sin), inputs, gradients = self._start(batch), [], []
        for index, block in enumerate(self.blocks):
            inputs.append(x.clone())
            x = block.finish(x, attend(index, self._project(block, index, x, *cos_and_sin[index])))
            yield
        gradient = 2 * x
        for index in reversed(range(len(self.blocks))):
            with torch.inference_mode(False), torch.autograd.graph.allow_mutation_on_saved_tensors():
                block, x = self.blocks[index].unpacked(), inputs.pop().clone().requires_grad_()
                branch = block.out(attend(index, self._project(block, index, x, *map(torch.clone, cos_and_sin[index]))))
                output = block.add_mlp(block.attention_norms.merge(x, branch.clone()))
                gradient, at_branch = torch.autograd.grad(output, (x, branch), gradient.clone())
            gradients.append(at_branch)
            yield
        return gradients[::-1]

    def _project(self, block: Block, index: int, x: Tensor, *cos_and_sin: Tensor) -> Tensor:
        spec = self.spec.layers[index]
        heads, with_keys = spec.query_heads, spec.query_heads + spec.kv_heads
        projected = block.qkv(x)
        if block.query_norm and block.key_norm:
            by_head = projected.view(len(x), -1, spec.key_width)
            by_head[:, :heads] = block.query_norm(by_head[:, :heads])
            by_head[:, heads:with_keys] = block.key_norm(by_head[:, heads:with_keys])
        if cos_and_sin and block.qkv.kernel == "numba":
            apply_rope_compiled(projected, with_keys, spec.key_width, *cos_and_sin)
        elif cos_and_sin:
            apply_rope(projected.view(len(x), -1, spec.key_width)[:, :with_keys], *cos_and_sin)
        return projected

    def _logits(self, x: Tensor) -> Tensor:
        for function in self.final:
            x = function(x)
        logits = self.head(x).float()
        if self.logit_cap:
            logits = torch.tanh(logits / self.logit_cap) * self.logit_cap
        if self.banned is not None:
            logits.index_fill_(1, self.banned, -1e30)  # finite, so that drift and sampling stay numbers
        return logits


def _by_rows(function: Callable[..., Tensor], most: int, *inputs: Tensor) -> Steps[Tensor]:
    """Apply a function of each row alone to at most `most` rows at a time."""
    if (count := inputs[0].shape[0]) <= most:
        return function(*inputs)
    results = []
    for part in zip(*(tensor.tensor_split(-(-count // most)) for tensor in inputs), strict=True):
        results.append(function(*part))
        yield
    return torch.cat(results)
