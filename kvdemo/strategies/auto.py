"""kvdemo's own strategy: keep what made-up questions read, refit it, and give each entry the bits that it needs.

The refit moves the survivors' keys, biases and values until the probes get their old attention output. Each head has
its own fit, for one chunk of the context at a time, so the cost grows in line with the context.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from kvdemo.parts import (
    MIXED_BITS,
    Budget,
    Compaction,
    Encoding,
    Evicting,
    MixedBits,
    ModelSpec,
    Reader,
    Recipe,
    Rewrite,
    Rewriter,
    Scorer,
    Steps,
    probe_tokens,
    register,
)
from kvdemo.strategies.common.allocators import AcrossLayers
from kvdemo.strategies.common.chunk_fit import QUERY_NUMBERS
from kvdemo.strategies.common.latent import refuse_latent
from kvdemo.strategies.common.probe_fitter import ProbeFitter

CHUNK_TOKENS = 1232  # the most in a chunk
# The odds that an entry has one more bit, against those that it has the one before. Spending a bit wherever the score
# doubles, which evens out the errors, gives this factor on real text. In this form, a size follows from counts alone.
# Where very few entries stay, more of them in fewer bits do better, and the factor falls towards the least.
ODDS_PER_BIT, LEAST_ODDS = 0.53, 0.4


@register
class Auto(Evicting):
    name = "auto"
    title = "Auto"
    idea = "Refit what stays"
    summary = (
        "Makes the best cache that it can of a given size: it keeps what made-up questions read, refits that to stand "
        "in for the rest, and gives each entry the bits that it needs."
    )
    default_size = 1 / 16
    lends_scores = False

    @property
    def chooses_bits(self) -> bool:
        return (self.keys, self.values, self.bits) == (None, None, None)

    def recipe(self) -> Recipe:
        encoding = MIXED_BITS if self.chooses_bits else Encoding()
        return Recipe(
            ProbeAttention(sinks=1), WithBits(self.chooses_bits), None, ProbeMatching(), encoding, Compaction()
        )


@dataclass(frozen=True)
class WithBits(AcrossLayers):
    """The better an entry's place, the more bits it gets. The more entries stay, the more bits they all get."""

    mixed: bool  # or else the lane names its formats

    def planes(self, budget: Budget, n: int) -> list[Budget]:
        if not self.mixed:
            return []
        removed = budget.share_removed(n) if budget.entries else budget.ratio
        factor = min(ODDS_PER_BIT, LEAST_ODDS + 1 - removed)
        odds = [(1 - removed) * factor**extra for extra in range(1, len(MixedBits.bits))]
        return [budget] * MixedBits.bits[0] + [Budget(removed / (removed + kept)) for kept in odds]

    def details(self, spec: ModelSpec, n: int, budget: Budget, kept: int, planes: list[int]) -> dict[str, Any]:
        if not kept:
            return {}
        share = kept / sum(layer.kv_heads * layer.visible(n) for layer in spec.layers)
        text = f"Kept {share:.1%} of the entries, and refitted them to made-up questions."
        if not planes:
            return {"choice": text, "kept_share": share}
        mean, fewest, most = sum(planes) / kept, planes.count(kept), len(planes) - planes.count(0)
        bits = f"{most} bits" if fewest == most else f"{fewest} to {most} bits, {mean:.1f} on average"
        return {"choice": f"{text} They are rotated and stored in {bits}.", "kept_share": share, "mean_bits": mean}


@dataclass(frozen=True)
class ProbeAttention(Scorer):
    needs = ("probes",)

    def rescore(self, scores: Tensor, reader: Reader) -> Steps[None]:
        probed = yield from reader.probes()
        for table, spec, layer in zip(scores, reader.spec.layers, probed, strict=True):
            table[: spec.kv_heads, spec.first_visible(reader.n) :] = (layer.squares / len(layer.positions)).sqrt()


@dataclass(frozen=True)
class ProbeMatching(Rewrite):
    needs = ("probes",)
    fits = True

    @property
    def passes(self) -> int:
        return 4

    def check(self, spec: ModelSpec, n: int, limit: int) -> None:
        refuse_latent(spec)

    def analyse(self, reader: Reader, observed: list[Any]) -> Steps[Rewriter]:
        return ProbeFitter(reader, (yield from reader.probes()))

    def working_bytes(self, spec: ModelSpec, n: int) -> int:
        """The probes' queries and outputs, and the more of one pass of probes and the survivors with one batch."""
        kept = sum(layer.query_heads * (2 * layer.key_width + 4 * layer.value_width + 24) for layer in spec.layers)
        widest = max(spec.layers, key=lambda layer: sum(layer.projection_widths))
        probes = probe_tokens(min(n, CHUNK_TOKENS))
        queries = probes * sum(layer.query_heads * (layer.key_width + 2 * layer.value_width) for layer in spec.layers)
        fitting = spec.cache_bytes(n, 4) // 2 + 8 * min(queries, QUERY_NUMBERS["cpu"])
        return probe_tokens(n) * kept + max(probes * 48 * sum(widest.projection_widths), fitting)
