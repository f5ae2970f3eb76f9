"""q4_0 on the terms of the evicting strategies: the context is quantised after an exact prefill, and nothing else is.

No engine stores a cache so. This lane holds the rounded numbers whole, and is credited with its codes' bytes.
"""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

import kvdemo
from kvdemo.engine.plan import resolve
from kvdemo.models.model import Model
from kvdemo.parts import KV, NUMBER_BYTES, Reader, Recipe, Replaced, Rewrite, Rewriter, Steps, Strategy
from kvdemo.schema.rows import Row
from kvdemo.strategies.llama_cpp import Q4

SIZE = 4.5 / 16


@dataclass(frozen=True)
class Rounded(Rewrite):
    def analyse(self, reader: Reader, observed: list[Any]) -> Steps[Rewriter]:
        yield from ()
        keys, values = Q4.formats(0)
        return Replaced([KV(keys.round_trip(layer.keys), values.round_trip(layer.values)) for layer in reader.layers])


class ContextAlone(Strategy):
    name, title = "context_alone", "q4_0 on the context alone"

    def recipe(self) -> Recipe:
        return Recipe(rewrite=Rounded())


def credit(results: kvdemo.Results, model: Model, rows: list[Row]) -> None:
    prompts = (resolve(model, kvdemo.Request(context=row["context"], question="?")).prompt for row in rows)
    saved = (1 - SIZE) * fmean(model.spec.cache_bytes(len(prompt.context), NUMBER_BYTES) for prompt in prompts)
    full, *others = results.data["summary"]
    lane = next(row for row in others if row["strategy"] == ContextAlone.name)
    lane["size"], lane["held_bytes"] = SIZE, lane["held_bytes"] - saved
    lane["held_share"] = lane["held_bytes"] / full["held_bytes"]
