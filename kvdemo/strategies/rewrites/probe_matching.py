"""The rewrite of `auto`: move the survivors' keys, biases and values until the probes get their old attention output.

Each head is fitted alone, and one chunk of the context at a time, so the cost grows in line with the context.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvdemo.parts import KV, Grid, ModelSpec, Probed, Reader, Rewrite, Rewriter, Steps
from kvdemo.strategies.latent import refuse_latent
from kvdemo.strategies.probes import STRIDE, probe_tokens
from kvdemo.strategies.rewrites.chunk_fit import KEYS, VALUES, ChunkFit, queries_of

CHUNK = 1024  # tokens, roughly
OTHER_QUERIES = 0.5  # a chunk is fitted to the probes that are about it, and to this many as many from elsewhere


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
        reading = probe_tokens(min(n, CHUNK)) * 48 * sum(widest.projection_widths)
        fitting = probe_tokens(chunk) * widest.group * 4 * (2 * chunk + 8 * widest.key_width)
        return probe_tokens(n) * kept + max(reading, fitting)


class _Fitter(Rewriter):
    def __init__(self, reader: Reader, probed: list[Probed]) -> None:
        self._spec, self._n, self._layers, self._probed = reader.spec, reader.n, reader.layers, probed
        self.nbytes = sum(tensor.nbytes for layer in probed for tensor in vars(layer).values())

    def entries(self, layer: int, keep: Tensor, bits: Tensor | None = None) -> Steps[KV]:
        full, spec, probed = self._layers[layer], self._spec.layers[layer], self._probed[layer]
        keys, values = (part.to(torch.float32, copy=True) for part in (full.keys, full.values))
        keep, bias, first = keep.to(keys.device), keys.new_zeros(keep.shape), spec.first_visible(self._n)
        grids = () if bits is None else _grids(keys, values, keep, bits.to(keys.device).long())
        for chunk in torch.arange(first, self._n, device=keys.device).tensor_split(
            max(1, round(keep.shape[1] / CHUNK))
        ):
            own, rows = chunk - first, _rows_for(probed, chunk)
            for head in range(spec.kv_heads):
                kept = keep[head, own]
                if not kept.any() or (kept.all() and not grids):
                    continue
                entries = KV(keys[None, head, own], values[None, head, own])
                queries, dropped = yield from queries_of(probed, spec, head, rows, entries, chunk, kept)
                fit, at = ChunkFit(queries, dropped, chunk, keys[head, own], values[head, own], kept), own[kept]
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


def _grids(keys: Tensor, values: Tensor, keep: Tensor, bits: Tensor) -> tuple[Grid, ...]:
    """With their steps still to be found."""
    grids = []
    for format, vectors in ((KEYS, keys), (VALUES, values)):
        centres = torch.stack([format.centre(own[kept]) for own, kept in zip(vectors, keep, strict=True)])
        grids.append(Grid(bits, vectors.new_zeros(bits.shape), centres.nan_to_num()))
    return tuple(grids)


def _rows_for(probed: Probed, chunk: Tensor) -> Tensor:
    about = (probed.places > chunk[:1] - STRIDE) & (probed.places <= chunk[-1:]) if len(chunk) else probed.places < 0
    own, others = about.nonzero()[:, 0], (~about).nonzero()[:, 0]
    chosen = torch.randperm(len(others), generator=torch.Generator().manual_seed(0)).to(others.device)
    return torch.cat([own, others[chosen[: max(int(OTHER_QUERIES * len(own)), 1024)]]])
