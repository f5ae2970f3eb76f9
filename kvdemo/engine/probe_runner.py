"""Runs the probes through the model, each behind the same cache."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from kvdemo.attention.layer import Layer
from kvdemo.attention.probe_attention import attend_probes
from kvdemo.cache.entries import KV
from kvdemo.cache.state import State
from kvdemo.models.decoder import Batch, Decoder, Positioning
from kvdemo.models.model import Model
from kvdemo.models.prompt import Prompt
from kvdemo.parts import Probed
from kvdemo.parts.probes import QUESTION_WORDS, Probe
from kvdemo.schema.events import Progress
from kvdemo.steps import Steps

ROWS_AT_ONCE = 28  # those of one chunk
STAGE = "Asking made-up questions"


@dataclass(frozen=True)
class ProbeFrame:
    """All that probes need besides the text."""

    leads: list[list[int]]  # the question words
    closing: list[int]  # from a question's end to the answer
    opening: int  # the context's first tokens, which are the chat template's
    seed: int
    max_positions: int

    @classmethod
    def of(cls, model: Model, prompt: Prompt, seed: int) -> "ProbeFrame":
        tokenizer = model.tokenizer
        encode: Callable[[str], list[int]] = tokenizer.encode if tokenizer.reads_text else lambda text: []
        leads = [encode(f"\n{word}") for word in QUESTION_WORDS]
        return cls(leads, encode("?") + prompt.closing, prompt.opening, seed, model.max_positions)


class Behind(Protocol):
    def __getitem__(self, layer: int, /) -> KV: ...


def read_probes(
    decoder: Decoder,
    frame: ProbeFrame,
    probes: list[Probe],
    embeddings: Tensor,
    start: int,
    n: int,
    behind: Behind,
    state: State,
    positioning: Positioning,
) -> Steps[list[Probed]]:
    """`embeddings` are those of the text from position `start` on. The cache has seen n tokens.

    If its entries have positions of their own, `squares` is by position.
    """
    device, depth = decoder.device, len(decoder.spec.layers)

    def row(probe: Probe) -> Tensor:
        lead, closing = (
            decoder.tokens(torch.tensor(ids, dtype=torch.long, device=device))
            for ids in (frame.leads[probe.lead], frame.closing)
        )
        asked, quoted = (embeddings[[at - start for at in places]] for places in (probe.asked, probe.quoted))
        return torch.cat([lead, asked, closing, quoted])

    rows, room = list(map(row, probes)), frame.max_positions - n
    length = min(*map(len, rows), max(1, room) if decoder.spec.learned_positions else len(rows[0]))
    delays = [min(probe.delay, max(0, room - length)) for probe in probes]
    positions = (n + torch.tensor(delays)[:, None] + torch.arange(length)).to(device)
    places = torch.tensor([probe.quoted[0] for probe in probes], device=device).repeat_interleave(length)
    passes = torch.arange(len(probes)).tensor_split(-(-len(probes) // ROWS_AT_ONCE))
    found: list[list[tuple[Tensor, ...]]] = [[] for _ in range(depth)]

    def read(number: int, batch_rows: list[int]) -> Steps[None]:
        def attend(index: int, projected: Tensor) -> Steps[Tensor]:
            spec, held = decoder.spec.layers[index], behind[index]
            fresh = Layer.from_projected(spec, index, projected)
            queries, outputs, normalisers, squares = yield from attend_probes(fresh, held, n, positions[batch_rows])
            if held.positions is not None:
                spread = squares.new_zeros((len(squares), n + 1))
                squares = spread.scatter_(1, held.positions.clamp(max=n).long(), squares)[:, :n]
            found[index].append((queries, outputs.bfloat16(), normalisers, squares))
            yield Progress(STAGE, (number + (index + 1) / depth) / len(passes))
            return outputs.to(projected.dtype).unflatten(1, (-1, spec.group)).transpose(0, 1).flatten(1)

        x = torch.cat([rows[row][:length] for row in batch_rows])
        batch = Batch(x, positions[batch_rows].flatten(), [positioning] * len(batch_rows), [state] * len(batch_rows))
        yield from decoder.forward(batch, attend, None)

    for number, batch_rows in enumerate(passes):
        yield from read(number, batch_rows.tolist())
    probed = []
    for spec in decoder.spec.layers:
        queries, outputs, normalisers, squares = zip(*found.pop(0), strict=True)
        probed.append(
            Probed(
                queries=torch.cat(queries, 1),
                outputs=torch.cat(outputs, 1),
                normalisers=torch.cat(normalisers, 1),
                positions=positions.flatten().repeat_interleave(spec.group),
                places=places.repeat_interleave(spec.group),
                squares=torch.stack(squares).sum(0),
            )
        )
        yield
    return probed
