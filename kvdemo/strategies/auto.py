"""kvdemo's own strategy: keep what made-up questions read, refit it, and give each entry the bits that it needs.

The refit moves the survivors' keys, biases and values until the probes get their old attention output. Each head is
fitted alone, and one chunk of the context at a time, so the cost grows in line with the context.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kvdemo.parts import (
    KV,
    MIXED_BITS,
    PROBE_STRIDE,
    Budget,
    Compaction,
    Encoding,
    Evicting,
    Grid,
    MixedBits,
    ModelSpec,
    Probed,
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
from kvdemo.strategies.common.chunk_fit import FEWEST_ROWS, KEYS, VALUES, ChunkFit, queries_of
from kvdemo.strategies.common.latent import refuse_latent

CHUNK = 1024  # tokens, roughly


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
        for own, spec, layer in zip(scores, reader.spec.layers, probed, strict=True):
            own[: spec.kv_heads, spec.first_visible(reader.n) :] = (layer.squares / len(layer.positions)).sqrt().cpu()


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
        return _Fitter(reader, (yield from reader.probes()))

    def working_bytes(self, spec: ModelSpec, n: int) -> int:
        """The probes' queries and outputs, one pass of probes, and one chunk's weights and queries."""
        kept = sum(layer.query_heads * (2 * layer.key_width + 2 * layer.value_width + 20) for layer in spec.layers)
        widest, chunk = max(spec.layers, key=lambda layer: sum(layer.projection_widths)), min(n, 2 * CHUNK)
        probing = probe_tokens(min(n, CHUNK)) * 48 * sum(widest.projection_widths)
        fitting = probe_tokens(chunk) * widest.group * 4 * (2 * chunk + 8 * widest.key_width)
        return probe_tokens(n) * kept + max(probing, fitting)


class _Fitter(Rewriter):
    def __init__(self, reader: Reader, probed: list[Probed]) -> None:
        self._spec, self._n, self._layers, self._probed = reader.spec, reader.n, reader.layers, probed
        self._protected = reader.protected  # a system prompt stays as it is
        self.nbytes = sum(tensor.nbytes for layer in probed for tensor in vars(layer).values())

    def entries(self, layer: int, keep: Tensor, bits: Tensor | None = None) -> Steps[KV]:
        full, spec, probed = self._layers[layer], self._spec.layers[layer], self._probed[layer]
        keys, values = (part.to(torch.float32, copy=True) for part in (full.keys, full.values))
        keep, first = keep.to(keys.device), spec.first_visible(self._n)
        bias = keys.new_zeros(keep.shape) if full.bias is None else full.bias.clone()
        grids = () if bits is None else _grids(KV(keys, values, grids=full.grids), bits.to(keys.device).long())
        document = torch.arange(max(first, self._protected), self._n, device=keys.device)
        for chunk in document.tensor_split(max(1, round(len(document) / CHUNK))) if len(document) else ():
            local, rows = chunk - first, _rows_for(probed, chunk)
            for head in range(spec.kv_heads):
                kept = keep[head, local]
                if not kept.any() or (kept.all() and not grids):
                    continue
                entries = KV(keys[None, head, local], values[None, head, local], bias[None, head, local])
                entries = entries if full.bias is not None else replace(entries, bias=None)
                queries, dropped = yield from queries_of(probed, spec, head, rows, entries, chunk, kept)
                fit, at = ChunkFit(queries, dropped, chunk, entries, kept), local[kept]
                yield from fit.descend()
                if grids:
                    grids[0].steps[head, at] = fit.round_keys(grids[0].bits[head, at], grids[0].centres[head])
                    yield
                    grids[1].steps[head, at] = fit.round_values(grids[1].bits[head, at], grids[1].centres[head])
                else:
                    if full.keys.dtype != torch.float32:
                        fit.move_keys(fit.keys.to(full.keys.dtype).float())
                    fit.solve_values()
                keys[head, at], values[head, at], bias[head, at] = fit.keys, fit.values, fit.bias
                yield
        return KV(keys, values, bias, grids) if grids else KV(keys.to(full.keys), values.to(full.values), bias)


def _grids(entries: KV, bits: Tensor) -> tuple[Grid, ...]:
    """With their steps still to be found. A cache that is already on grids keeps its centres."""
    sides = (KEYS, entries.keys), (VALUES, entries.values)
    centres = [grid.centres for grid in entries.grids] or [torch.stack(list(map(f.centre, own))) for f, own in sides]
    return tuple(Grid(bits, entries.keys.new_zeros(bits.shape), own) for own in centres)


def _rows_for(probed: Probed, chunk: Tensor) -> Tensor:
    """The queries of the probes that quote the chunk. If those are few, their neighbours' too."""
    distances = (2 * probed.places + PROBE_STRIDE - 2 * chunk.float().mean()).abs()
    return distances.argsort(stable=True)[: max(FEWEST_ROWS, int((distances < len(chunk) + PROBE_STRIDE).sum()))]
