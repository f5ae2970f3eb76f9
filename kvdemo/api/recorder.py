"""A run that keeps its attention, for a notebook or an export."""

import base64
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvdemo.cache.shared_prefix import SharedPrefixCache
from kvdemo.engine.controls import Controls
from kvdemo.engine.decode import Run
from kvdemo.engine.lane_state import LaneState
from kvdemo.engine.plan import Plan
from kvdemo.engine.scheduler import stream_run
from kvdemo.engine.tracer import Tracer
from kvdemo.errors import RequestError
from kvdemo.io.image import data_uri
from kvdemo.limits import MAX_ATTENTION_BYTES
from kvdemo.models.model import Model
from kvdemo.models.text_stream import label
from kvdemo.schema.events import EntryBits, Event, Finished, LaneStart, Started, Step, Token


def pack(array: NDArray[Any]) -> str:
    """As little-endian base64."""
    return base64.b64encode(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()).decode()


def prompt_view(model: Model, plan: Plan, pieces: list[str]) -> dict[str, Any]:
    """What the page draws of a prompt: the tokens whose labels are not their `pieces` of the text, and the picture."""
    ids, picture = plan.prompt.context + plan.prompt.question, plan.prompt.picture
    labels = {token: label(model.tokenizer, token) for token in set(ids)}
    return {
        "labels": {str(at): labels[token] for at, token in enumerate(ids) if labels[token] != pieces[at]},
        "picture": picture and {"uri": data_uri(picture.seen), "positions": picture.positions, "grid": picture.grid},
    }


def _bits_view(bits: EntryBits | None) -> dict[str, Any] | None:
    """Two entries' own bits share a byte, with the first in its high half."""
    if bits is None or bits.own is None:
        return None if bits is None else dict(vars(bits))
    pairs = np.pad(bits.own, (0, len(bits.own) % 2)).reshape(-1, 2)
    return vars(bits) | {"own": pack(pairs[:, 0] << 4 | pairs[:, 1])}


def lane_view(lane: LaneStart) -> dict[str, Any]:
    preview = lane.preview
    return {
        "preview": preview and vars(preview) | {"rank": pack(preview.rank), "counts": pack(preview.counts)},
        "plot": lane.plot,
        "error": None if lane.error is None else pack(lane.error),
        "entry_bits": _bits_view(lane.bits),
        "full_text_bytes": lane.full_text_bytes,
    }


def token_view(model: Model, token: Token) -> dict[str, Any]:
    """A lane's view in a report has a list under each of these names."""
    frame = token.frame
    assert frame
    arrays: dict[str, Any] = {"attention": frame.mean, "peak": frame.peak, "missed": frame.missed, "flips": frame.flips}
    figures = {"labels": label(model.tokenizer, token.id), "held": frame.held_bytes, "shares": frame.held_share}
    figures |= {"text_bytes": frame.text_bytes, "new_bits": _bits_view(frame.bits)}
    return figures | {name: pack(array) for name, array in arrays.items()}


class _Recorder(Tracer):
    """It keeps every KV head's mean weights, unrounded."""

    def __init__(self, model: Model, plan: Plan) -> None:
        super().__init__(model.spec, plan, detail_bytes=0)
        self.weights: dict[LaneState, list[NDArray[np.float32]]] = defaultdict(list)

    def look(self, lanes: list[LaneState], reference: SharedPrefixCache | None, position: int) -> None:
        super().look(lanes, reference, position)
        weights = self.by_position(lanes, reference, position, lambda group: group.latest / group.layers.spec.group)
        for lane, row in zip(lanes, weights[self._rows(lanes, reference)[0]].cpu().numpy(), strict=True):
            self.weights[lane].append(row)


def recorded_run(model: Model, plan: Plan, controls: Controls | None) -> Iterator[Event]:
    """Its report has each head's attention, and a `view` as the page saves one."""
    spec = model.spec
    if (
        needed := 4 * len(plan.lanes) * plan.decoding.steps * len(spec.layers) * spec.kv_heads * plan.end
    ) > MAX_ATTENTION_BYTES:
        raise RequestError(
            f"Keeping the attention would take {needed / 1e9:.1f} GB, and the limit is {MAX_ATTENTION_BYTES / 1e9:g}. "
            "Use fewer lanes or new tokens, or a shorter context."
        )
    return _events(model, plan, controls)


def _events(model: Model, plan: Plan, controls: Controls | None) -> Iterator[Event]:
    recorder, views = _Recorder(model, plan), list[dict[str, Any]]()
    for event in stream_run(Run(model, plan, controls, recorder)):
        if isinstance(event, Started):
            views = [lane_view(lane) | {"end": plan.end} for lane in event.lanes]
            continue
        for token in event.tokens if isinstance(event, Step) else ():
            for name, value in token_view(model, token).items():
                views[token.lane].setdefault(name, []).append(value)
        if isinstance(event, Finished):
            event.report.view = prompt_view(model, plan, event.report.prompt_pieces) | {"lanes": views}
            event.report.keep_attention([np.stack(recorder.weights.pop(lane)) for lane in list(recorder.weights)])
        yield event
