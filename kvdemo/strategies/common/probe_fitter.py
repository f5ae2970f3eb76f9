"""The rewriter of `auto`: it gathers all layers' survivors, fits them in batches, and hands them back by layer."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from kvdemo.parts import KV, Grid, Probed, Reader, Rewriter, Steps, upload
from kvdemo.strategies.common.chunk_fit import KEYS, VALUES, ChunkFit, Head, Survivors, Whitening, heads_at_once
from kvdemo.strategies.common.head_batches import in_batches


@dataclass(frozen=True)
class _Table:
    """The survivors of some layers of one shape, in the order of layer, head and position. A last row takes padding."""

    layers: tuple[int, ...]
    keep: Tensor  # [layer, kv_head, n], on the host
    exact: Tensor  # likewise: those that stay, with the most bits
    dtype: torch.dtype  # of the entries that they came from
    keys: Tensor  # [row, head_dim]
    values: Tensor
    bias: Tensor  # [row]
    positions: Tensor
    bits: Tensor | None
    steps: Tensor  # [row, 2]: of the keys' grids and the values'
    centres: list[Tensor]  # for each of those two, [layer × kv_head, head_dim]


class ProbeFitter(Rewriter):
    def __init__(self, reader: Reader, probed: list[Probed]) -> None:
        self.spec, self.n, self.layers, self._probed = reader.spec, reader.n, reader.layers, probed
        self._protected = reader.protected  # a system prompt stays as it is
        self._whitenings: dict[tuple[int, int], Whitening] = {}  # by layer and chunk, for every ratio
        self.nbytes = sum(layer.nbytes for layer in probed)

    def entries(self, layer: int, keep: Tensor, bits: Tensor | None = None) -> Steps[KV]:
        """For one layer alone."""
        place = layer, slice(len(keep)), slice(self.n - keep.shape[1], None)
        keeps = torch.zeros((len(self.spec.layers), self.spec.kv_heads, self.n), dtype=torch.bool)
        keeps[place], all_bits = keep, None if bits is None else keeps.byte()
        if all_bits is not None and bits is not None:
            all_bits[place] = bits
        return (yield from (yield from self.for_mask(keeps, all_bits)).entries(layer, keep, bits))

    def for_mask(self, keep: Tensor, bits: Tensor | None) -> Steps[Rewriter]:
        tables = []
        for group in self.spec.groups:
            part = list(group.layers), slice(group.spec.kv_heads)
            survivors = keep[part] & (torch.arange(self.n) >= self._protected)
            tables.append((yield from self._gather(group.layers, survivors, None if bits is None else bits[part])))
            for chunk in range(len(self._probed[0].chunks)):
                yield from self._fit_chunk(tables[-1], chunk)
        return _Fitted(self, tables)

    def _gather(self, layers: tuple[int, ...], keep: Tensor, bits: Tensor | None) -> Steps[_Table]:
        spec, device, counts = self.spec.layers[layers[0]], self._probed[0].queries.device, keep.sum((1, 2)).tolist()
        places, first = upload(keep.nonzero(), device), spec.first_visible(self.n)
        widths = [spec.key_width, spec.value_width, 1, 2]
        table = torch.zeros((len(places) + 1, sum(widths)), dtype=torch.float32, device=device)
        (keys, values, bias, steps), centres, done = table.split(widths, 1), [], 0
        for layer, count in zip(layers, counts, strict=True):
            full, rows = self.layers[layer], slice(done, done := done + count)
            at = places[rows, 1], places[rows, 2] - first
            keys[rows], values[rows] = full.keys[at], full.values[at]
            if full.bias is not None:
                bias[rows, 0] = full.bias[at]
            # A cache that is already on grids keeps its centres.
            centres.append(
                [grid.centres for grid in full.grids]
                or [KEYS.centre(full.keys.float()), VALUES.centre(full.values.float())]
            )
            yield
        exact = keep if bits is None else keep & (bits == KEYS.bits[-1])
        positions = torch.cat([places[:, 2], places.new_zeros(1)])
        by_row = None if bits is None else upload(torch.cat([bits[keep].long(), torch.tensor([KEYS.bits[0]])]), device)
        return _Table(
            layers,
            keep,
            exact,
            full.keys.dtype,
            keys,
            values,
            bias[:, 0],
            positions,
            by_row,
            steps,
            list(map(torch.cat, zip(*centres, strict=True))),
        )

    def _fit_chunk(self, table: _Table, chunk: int) -> Steps[None]:
        (start, stop, rows), keep, device = self._probed[0].chunks[chunk], table.keep.flatten(0, 1), table.keys.device
        spec, counts = self.spec.layers[table.layers[0]], keep[:, start:stop].sum(1)
        firsts = keep.sum(1).cumsum(0) - keep[:, start:].sum(1)
        # A head that has lost nothing needs no fit, unless its entries are rounded more than new ones are.
        whole = stop - max(start, self._protected, spec.first_visible(self.n))
        counts *= table.exact.flatten(0, 1)[:, start:stop].sum(1) < whole
        most = functools.partial(heads_at_once, spec, rows.stop - rows.start, device=device)
        for batch in in_batches(counts.tolist(), most, device):
            places = torch.arange(int(counts[batch[0]]))
            real = places < counts[batch, None]
            index = upload(torch.where(real, firsts[batch, None] + places, -1), device)
            heads = [self._head(table.layers[at // spec.kv_heads], at % spec.kv_heads, chunk) for at in batch]
            entries = table.keys[index], table.values[index], table.bias[index], table.positions[index]
            fit = ChunkFit(heads, Survivors(*entries, upload(real, device)))
            yield from fit.descend()
            fit.sample()
            if table.bits is None:
                fit.move_keys(fit.keys.to(table.dtype).float())
                fit.solve_values()
            else:
                bits, centres = table.bits[index], [side[upload(batch, device)] for side in table.centres]
                key_steps = fit.round_keys(bits, centres[0])
                yield
                table.steps[index] = torch.stack([key_steps, fit.round_values(bits, centres[1])], 2)
            table.keys[index], table.values[index], table.bias[index] = fit.keys, fit.values, fit.bias
            table.keys[-1] = table.values[-1] = table.bias[-1] = 0
            yield

    def _head(self, layer: int, head: int, chunk: int) -> Head:
        spec, probed = self.spec.layers[layer], self._probed[layer]
        rows = probed.chunks[chunk].queries
        if (layer, chunk) not in self._whitenings:
            self._whitenings[layer, chunk] = Whitening.of(spec, probed.queries[:, rows])
        return Head(spec, head, probed, rows, self._whitenings[layer, chunk])


class _Fitted(Rewriter):
    """The result for one mask."""

    def __init__(self, fitter: ProbeFitter, tables: list[_Table]) -> None:
        self._fitter, self._tables = fitter, tables

    def entries(self, layer: int, keep: Tensor, bits: Tensor | None = None) -> Steps[KV]:
        (group, index), full = self._fitter.spec.places[layer], self._fitter.layers[layer]
        table, device = self._tables[group], full.keys.device
        mask, done = table.keep[index, :, self._fitter.n - keep.shape[1] :], int(table.keep[:index].sum())
        at, rows = tuple(upload(mask.nonzero(), device).T), slice(done, done + int(mask.sum()))
        dtype = full.keys.dtype if table.bits is None else torch.float32
        keys, values = (
            vectors.to(dtype, copy=True, memory_format=torch.contiguous_format) for vectors in (full.keys, full.values)
        )
        bias = keys.new_zeros(mask.shape, dtype=torch.float32) if full.bias is None else full.bias.clone()
        keys[at], values[at], bias[at] = table.keys[rows].to(dtype), table.values[rows].to(dtype), table.bias[rows]
        yield
        if bits is None:
            return KV(keys, values, bias)
        steps, bits = bias.new_zeros((*mask.shape, 2)), upload(bits, device).long()
        steps[at], centres = (
            table.steps[rows],
            (side.unflatten(0, (len(table.layers), -1))[index] for side in table.centres),
        )
        bits = bits * (steps[..., 0] > 0)  # the cache itself rounds those that had no fit
        return KV(keys, values, bias, tuple(Grid(bits, *side) for side in zip(steps.unbind(2), centres, strict=True)))
