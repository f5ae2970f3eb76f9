"""Asks a stretch of a checkpoint made-up questions, and notes the attention that they pay it."""

import itertools
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from kvdemo.attention.layer import Layer
from kvdemo.attention.probe_attention import attend_probes
from kvdemo.cache.entries import span_of
from kvdemo.cache.transfer import upload
from kvdemo.engine.phrases import Phrases
from kvdemo.engine.read import Tokens, embed, forward
from kvdemo.engine.stopwatch import Stopwatch
from kvdemo.engine.stretch import Stretch
from kvdemo.models.decoder import Decoder
from kvdemo.parts import Chunk, Probed
from kvdemo.parts.probes import CHUNK_PROBES, FEWEST, Delays, Probe, make_probes
from kvdemo.schema.events import Progress
from kvdemo.steps import Steps

STAGE = "Asking made-up questions"
FEWEST_LATER = 6  # for a stretch that follows others


class ProbeReader:
    """The part of a `Reader` that any stretch has. Its positions count from the stretch's start."""

    def __init__(self, decoder: Decoder, stretch: Stretch, phrases: Phrases, delays: Delays) -> None:
        self._decoder, self._phrases, self._delays, self.layers = decoder, phrases, delays, stretch
        self.spec, self.n = stretch.spec, stretch.n
        self.protected = max(0, stretch.checkpoint.protected.opening - stretch.start)
        self.stopwatch = Stopwatch()
        self._probed: list[Probed] | None = None

    def embeddings(self) -> Tensor:
        """Of the stretch's tokens."""
        return embed(self._decoder, self.layers.checkpoint.ids[self.layers.start : self.layers.stop])

    def probes(self) -> Steps[list[Probed]]:
        if self._probed is None:
            self._probed = yield from self.stopwatch.timed("probes", self._probe())
        return self._probed

    def _probe(self) -> Steps[list[Probed]]:
        stretch, phrases, device = self.layers, self._phrases, self._decoder.device
        first, fewest = min(self.protected, self.n - 1), FEWEST_LATER if stretch.start else FEWEST
        probes = make_probes(
            first, self.n, phrases.seed + stretch.start, self._delays, phrases.opening - stretch.start, fewest
        )
        x, positions = self._rows(probes)
        passes = torch.arange(len(probes)).tensor_split(-(-len(probes) // CHUNK_PROBES))
        rows = [slice(int(part[0]), int(part[-1]) + 1) for part in passes]
        bounds = list(itertools.pairwise([0, *(probes[part.start].quoted[0] for part in rows[1:]), self.n]))
        found: list[list[tuple[Tensor, ...]]] = [[] for _ in self.spec.layers]
        for part, chunk in zip(rows, bounds, strict=True):
            for _ in self._ask(Tokens(x[part].flatten(0, 1), positions[part]), *chunk, found):
                yield Progress(STAGE, sum(map(len, found)) / (len(found) * len(rows)))

        length, probed = positions.shape[1], []
        places = torch.tensor([probe.quoted[0] for probe in probes]).repeat_interleave(length)
        for spec in self.spec.layers:
            tables = (torch.cat(parts, 1) if len(parts) > 1 else parts[0] for parts in zip(*found.pop(0), strict=True))
            queries, outputs, normalisers, rest, shares, squares = tables
            where = upload(
                torch.stack([positions.flatten() - stretch.start, places]).repeat_interleave(spec.group, 1), device
            )
            each = length * spec.group
            chunks = tuple(
                Chunk(*chunk, slice(part.start * each, part.stop * each))
                for part, chunk in zip(rows, bounds, strict=True)
            )
            probed.append(Probed(queries, outputs, normalisers, rest, shares, squares, where[0], where[1], chunks))
            yield
        return probed

    def _rows(self, probes: list[Probe]) -> tuple[Tensor, Tensor]:
        """The probes' embeddings [probe, token, hidden], and their positions. They are cut to one length."""
        phrases, seen = self._phrases, len(self.layers.checkpoint.ids)
        words = sorted({token for ids in (*phrases.leads, phrases.mark, phrases.closing) for token in ids})
        place = {token: self.n + at for at, token in enumerate(words)}  # in the embeddings of the text and the words
        closing = [place[token] for token in phrases.mark + phrases.closing]
        rows = [[*map(place.__getitem__, phrases.leads[one.lead]), *one.asked, *closing, *one.quoted] for one in probes]
        room = phrases.max_positions - seen
        length = min(*map(len, rows), max(1, room) if self.spec.learned_positions else len(rows[0]))
        delays = torch.tensor([min(probe.delay, max(0, room - length)) for probe in probes])
        table = torch.cat([self.embeddings(), embed(self._decoder, words)])
        return table[upload([row[:length] for row in rows], table.device)], seen + delays[:, None] + torch.arange(
            length
        )

    def _ask(self, tokens: Tokens, start: int, stop: int, found: list[list[tuple[Tensor, ...]]]) -> Steps[None]:
        """One pass of the probes about the chunk from `start` to `stop`. It adds each layer's tables to `found`."""
        stretch = self.layers

        def attend(index: int, projected: Tensor, _: Tensor | None) -> Steps[Tensor]:
            spec, held, last = self.spec.layers[index], stretch.all_entries(index), stretch.start + stop
            first = min(last, max(stretch.first(index), stretch.start + start))
            fitted = min(last, max(first, stretch.start + self.protected))  # a system prompt belongs to the rest
            chunk = replace(held.between(fitted, last), positions=span_of(fitted, last))
            fresh = Layer.from_projected(spec, index, projected)
            queries, rest, whole = yield from attend_probes(fresh, held.without(fitted, last), chunk, tokens.positions)
            shares = rest.share_of(whole)
            by_query = (
                queries,
                whole.outputs.bfloat16(),
                whole.normalisers,
                (rest.outputs * shares).bfloat16(),
                shares[..., 0],
            )
            squares = F.pad(whole.gathered.sum(1), (fitted - first, 0))
            found[index].append((*(table.transpose(1, 2).flatten(1, 2) for table in by_query), squares))
            return whole.outputs.to(projected.dtype).permute(2, 0, 1, 3).flatten(1)

        yield from forward(self._decoder, stretch.checkpoint, tokens, attend)
