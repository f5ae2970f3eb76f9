"""Runs the scorers and rewrites of some recipes on a context: in its prefill, or on one stretch of a checkpoint."""

from typing import Any, cast

import torch
from torch import Tensor

from kvdemo.attention.layer import Layer
from kvdemo.cache.memory import Memory
from kvdemo.cache.transfer import upload
from kvdemo.engine.context import Context, analysing_parts, identity, prefilled
from kvdemo.engine.context_reader import ContextReader
from kvdemo.engine.controls import Controls
from kvdemo.engine.phrases import Phrases
from kvdemo.engine.probe_reader import ProbeReader
from kvdemo.engine.scores import combine, rank
from kvdemo.engine.stopwatch import PREFILL, Stopwatch
from kvdemo.engine.stretch import Stretch
from kvdemo.models.decoder import Decoder
from kvdemo.models.model import Model
from kvdemo.models.prompt import Prompt
from kvdemo.parts import Reader, Recipe, Rewrite, Scorer
from kvdemo.parts.probes import Delays
from kvdemo.parts.recipes import needs_of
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
    timed: bool = False,
) -> Steps[tuple[Context, ContextReader]]:
    """One pass over the context, which every lane's scorer watches.

    Unless the `exact` keys and values are wanted, there is no pass, and the context serves only recipes that make
    their own. If it is `timed`, the context's stopwatch notes what each part took.
    """
    (scorers, rewrites), phrases = analysing_parts(recipes, prompt), Phrases.of(model, prompt, seed)
    if prompt.picture:
        yield Progress("Encoding the picture", 0.0)
    needs, stopwatch = needs_of(prefilled(recipes, prompt)), Stopwatch(model.decoder.device if timed else None)
    reader = ContextReader(model, prompt, phrases, controls, needs)
    reader.stopwatch = stopwatch
    tables = {scorer: _zeros(reader, model.decoder.device) for scorer in scorers}
    observed: dict[Rewrite, list[Any]] = {rewrite: [] for rewrite in rewrites}

    def score(layer: Layer) -> Steps[None]:
        if "received" in needs:
            yield from layer.weigh()
        for scorer, table in tables.items():
            if not scorer.inputs:
                with stopwatch.timing(scorer):
                    table[layer.index, : layer.spec.kv_heads] = scorer.score(layer)
                yield
        for rewrite, results in observed.items():
            with stopwatch.timing(rewrite):
                results.append(rewrite.observe(layer))

    if reader.n and exact:
        yield from stopwatch.timed(PREFILL, reader.prefill(score, memory))
    context = Context(reader.layers, phrases, identity(model, prompt, seed) if exact else None, bool(prompt.picture))
    context.stopwatch = stopwatch
    yield from _analyse(context, reader, tables, observed)
    return context, reader


def analyse_stretch(
    decoder: Decoder, stretch: Stretch, recipe: Recipe, phrases: Phrases, delays: Delays
) -> Steps[Context]:
    """For a recipe with a compaction, whose parts need only the entries and the probes."""
    assert recipe.scorer and recipe.rewrite
    context, reader = Context(stretch, phrases), ProbeReader(decoder, stretch, phrases, delays)
    gone = upload(~stretch.checkpoint.tables()[0][..., stretch.start : stretch.stop], decoder.device)
    yield from _analyse(
        context, cast(Reader, reader), {recipe.scorer: _zeros(reader, decoder.device)}, {recipe.rewrite: []}, gone
    )
    return context


def _zeros(reader: ProbeReader, device: torch.device) -> Tensor:
    return torch.zeros((len(reader.spec.layers), reader.spec.kv_heads, reader.n), dtype=torch.float32, device=device)


def _analyse(
    context: Context,
    reader: Reader,
    tables: dict[Scorer, Tensor],
    observed: dict[Rewrite, list[Any]],
    gone: Tensor | None = None,
) -> Steps[None]:
    """`tables` has each scorer's scores so far, a scorer after its inputs. Entries that are `gone` rank last."""
    spec, timed = context.layers.spec, context.stopwatch.timed

    def analyse(scorer: Scorer, scores: Tensor) -> Steps[None]:
        if scorer.inputs:
            scores.copy_((yield from combine(spec, scorer, context.analyses, 0.0, context.protected)))
        elif context.n:
            yield from scorer.rescore(scores, reader)
        scores = scores if gone is None else scores.masked_fill_(gone, -torch.inf)
        context.analyses[scorer] = yield from rank(spec, scorer, scores, context.protected, context.layers.start)

    for scorer in list(tables):
        yield from timed(scorer, analyse(scorer, tables.pop(scorer)))
    for rewrite, results in observed.items() if context.n else ():
        context.rewriters[rewrite] = yield from timed(rewrite, rewrite.analyse(reader, results))
