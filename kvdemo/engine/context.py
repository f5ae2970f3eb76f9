"""The prefill: read the context once, and keep all that any ratio will need."""

from collections.abc import Generator, Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from kvdemo.cache.memory import Memory
from kvdemo.engine.controls import Controls
from kvdemo.engine.prompt import Job
from kvdemo.engine.reader import ContextReader
from kvdemo.engine.scoring import naming_failures, score_layer
from kvdemo.events import Progress
from kvdemo.models.model import Model
from kvdemo.models.rope import Rope
from kvdemo.strategies import Layer, Ranking, Strategy
from kvdemo.strategies.base import KV, Analysis


@dataclass
class Context:
    """The full keys and values, so that lowering the ratio brings tokens back. Runs only read it."""

    identity: Hashable
    keys: Tensor  # [layer, kv_head, d, n]
    values: Tensor  # [layer, kv_head, n, d], stored transposed like the keys
    rope: Rope | None
    analyses: dict[Strategy, Analysis] = field(default_factory=dict)

    @property
    def layers(self) -> list[KV]:
        return [KV(keys.mT, values) for keys, values in zip(self.keys, self.values, strict=True)]

    @property
    def nbytes(self) -> int:
        """Every tensor that it holds, statistics included."""
        tensors = [self.keys, self.values]
        for analysis in self.analyses.values():
            tensors += [*analysis.queries, *(layer.values for layer in analysis.layers)]
            tensors += [value for value in vars(analysis.ranking).values() if isinstance(value, Tensor)]
        start = self.values.untyped_storage().data_ptr()
        others = {storage.data_ptr(): storage.nbytes() for storage in (t.untyped_storage() for t in tensors[2:])}
        others.pop(start, None)
        return self.keys.nbytes + self.values.nbytes + sum(others.values())

    def serves(self, model: Model, job: Job) -> bool:
        return self.identity == _identity(model, job) and all(
            lane.build() in self.analyses for lane in job.request.lanes
        )


def _identity(model: Model, job: Job) -> Hashable:
    rotary = model.decoder.rotary
    length = job.prompt.length if rotary and rotary.follows_length else None
    return model.name, tuple(job.prompt.context), hash(job.request.image), job.request.seed, length


def prefill(
    model: Model, job: Job, strategies: list[Strategy], memory: Memory, controls: Controls
) -> Generator[Progress, None, tuple[Context, ContextReader]]:
    """Run the context through the model, letting each strategy score each layer as it passes."""
    geometry, n = model.geometry, len(job.prompt.context)
    layers, heads, dim = geometry.layers, geometry.kv_heads, geometry.head_dim
    context = Context(
        _identity(model, job),
        memory.zeros((layers, heads, dim, n), model.decoder.dtype),
        memory.zeros((layers, heads, dim, n), model.decoder.dtype).mT,
        model.decoder.rope(job.prompt.length),
    )
    scores = {strategy: torch.zeros(layers, heads, n) for strategy in strategies}
    if job.prompt.picture:
        yield Progress("Reading the picture", 0.0)
    reader = ContextReader(model, job, context.layers, context.rope, controls)
    if not n:
        context.analyses = {strategy: Analysis(Ranking(table), reader.layers) for strategy, table in scores.items()}
        return context, reader

    def visit(layer: Layer) -> None:
        context.keys[layer.index], context.values[layer.index] = layer.keys.mT, layer.values
        for strategy, table in scores.items():
            table[layer.index] = score_layer(strategy, layer)

    for index, _ in enumerate(reader.feed(reader.embeddings, None, visit)):
        yield Progress("Reading the context", (index + 1) / layers)
    for strategy, table in scores.items():
        if strategy.passes():
            yield Progress(f"{strategy.title}: reading the context again", 0.0)
        with naming_failures(strategy):
            context.analyses[strategy] = strategy.analyse(table, reader)
    return context, reader
