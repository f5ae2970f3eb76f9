"""The first stage: one pass over the context, which every lane's scorer watches."""

from typing import Any

import torch

from kvdemo.attention.layer import Layer
from kvdemo.cache.memory import Memory
from kvdemo.cache.shared_prefix import Prefix
from kvdemo.engine.context import Context, analysing_parts, identity, prefilled
from kvdemo.engine.context_reader import ContextReader
from kvdemo.engine.controls import Controls
from kvdemo.engine.probe_runner import ProbeFrame
from kvdemo.engine.scores import combine, rank, refuse_nan
from kvdemo.models.model import Model
from kvdemo.models.prompt import Prompt
from kvdemo.parts import Rewrite
from kvdemo.parts.recipes import Recipe, needs_of
from kvdemo.schema.events import Progress
from kvdemo.steps import Steps


def prefill(
    model: Model,
    prompt: Prompt,
    seed: int,
    recipes: list[Recipe],
    memory: Memory,
    controls: Controls,
    exact: bool = True,
) -> Steps[tuple[Context, ContextReader]]:
    """Unless the `exact` keys and values are wanted, the context serves only recipes that make their own, once."""
    spec, n = model.spec, len(prompt.context)
    scorers, rewrites = analysing_parts(recipes, prompt)
    prefixes = [Prefix.empty(group, n * exact, model.decoder.dtype, memory) for group in spec.groups]
    if prompt.picture:
        yield Progress("Encoding the picture", 0.0)
    reader = ContextReader(model, prompt, seed, prefixes, controls, needs := needs_of(prefilled(recipes, prompt)))
    own = identity(model, prompt, seed) if exact else None
    context = Context(own, prompt.context, prefixes, reader.layers, reader.positioning, prompt.protected)
    context.probes, context.picture = ProbeFrame.of(model, prompt, seed), bool(prompt.picture)
    tables = {
        scorer: torch.zeros(len(spec.layers), spec.kv_heads, n, dtype=torch.float32)
        for scorer in scorers
        if not scorer.inputs
    }
    observed: dict[Rewrite, list[Any]] = {rewrite: [] for rewrite in rewrites}

    def score(layer: Layer) -> Steps[None]:
        if "received" in needs:
            yield from layer.weigh()
        for scorer, table in tables.items():
            table[layer.index, : layer.spec.kv_heads] = scorer.score(layer)
            refuse_nan(table[layer.index], scorer, layer.index)
            yield
        for rewrite, results in observed.items():
            results.append(rewrite.observe(layer))

    if n and exact:
        yield from reader.prefill(score)
        context.state = reader.state
    for scorer in scorers:
        if scorer.inputs:
            tables[scorer] = yield from combine(spec, scorer, context.analyses, 0.0, context.protected)
        elif n:
            yield from scorer.rescore(tables[scorer], reader)
        context.analyses[scorer] = yield from rank(spec, scorer, tables[scorer], context.protected)
    for rewrite in rewrites if n else []:
        context.rewriters[rewrite] = yield from rewrite.analyse(reader, observed[rewrite])
    return context, reader
