"""Runs the probes through the model, each behind the context's full cache."""

import torch
from torch import Tensor

from kvdemo.attention.layer import Layer
from kvdemo.attention.probe_attention import attend_probes
from kvdemo.cache.state import State
from kvdemo.models.decoder import Batch, Decoder, Positioning
from kvdemo.parts import KV, Probed
from kvdemo.parts.probes import Probe
from kvdemo.schema.events import Progress
from kvdemo.steps import Steps

ROWS_AT_ONCE = 24
STAGE = "Asking made-up questions"


def read_probes(
    decoder: Decoder,
    probes: list[Probe],
    rows: list[Tensor],
    room: int | None,
    n: int,
    behind: list[KV],
    state: State,
    positioning: Positioning,
) -> Steps[list[Probed]]:
    """`rows` has each probe's input. `room` is the positions that the model has left, if they end."""
    length = min(min(map(len, rows)), room or len(rows[0]))
    delays = [min(probe.delay, room - length) if room else probe.delay for probe in probes]
    positions = (n + torch.tensor(delays)[:, None] + torch.arange(length)).to(decoder.device)
    places = torch.tensor([probe.quoted[0] for probe in probes], device=decoder.device).repeat_interleave(length)
    passes = torch.arange(len(probes)).tensor_split(-(-len(probes) // ROWS_AT_ONCE))
    found: list[list[tuple[Tensor, ...]]] = [[] for _ in behind]

    def read(number: int, batch_rows: list[int]) -> Steps[None]:
        def attend(index: int, projected: Tensor) -> Steps[Tensor]:
            spec, full = decoder.spec.layers[index], behind[index]
            fresh = Layer.from_projected(spec, index, projected)
            queries, outputs, *rest = yield from attend_probes(fresh, full.keys, full.values, n, positions[batch_rows])
            found[index].append((queries, outputs.bfloat16(), *rest))
            yield Progress(STAGE, (number + (index + 1) / len(behind)) / len(passes))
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
